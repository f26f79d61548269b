#include "models/hugging_face/config_mapper.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid::models {

void ConfigMapper::aliases(const std::map<std::string, std::string>& key_by_alias) {
  for (const auto& [alias, key] : key_by_alias) {
    alias_by_key_[key] = alias;
  }
}

std::string ConfigMapper::spelling(const std::string& key) const {
  const auto alias = alias_by_key_.find(key);
  return alias != alias_by_key_.end() && source_.has(alias->second) ? alias->second : key;
}

ConfigMapper::Json ConfigMapper::value_or(const std::string& key, const Json& fallback) const {
  return has(key) ? given(key).raw() : fallback;
}

void ConfigMapper::nullable_integer(const std::string& key, int64_t& setting, const Json& fallback,
                                    int64_t unset, int64_t max) {
  if (!is_reading()) {
    write(key, setting == unset ? Json() : Json(setting));
    return;
  }
  const Json value = value_or(key, fallback);
  if (!value.is_null() && (!value.is_number_integer() || value < unset || value > max)) {
    throw invalid(key, fmt::format("a whole number from {} to {}", unset + 1, max));
  }
  setting = value.is_null() ? unset : value.get<int64_t>();
}

void ConfigMapper::size(const std::string& key, int64_t& setting, int64_t fallback, int64_t max) {
  optional_size(key, setting, fallback, max);
  if (setting == 0) {
    throw invalid(key, fmt::format("a whole number from 1 to {}", max));
  }
}

void ConfigMapper::optional_size(const std::string& key, int64_t& setting, const Json& fallback,
                                 int64_t max) {
  nullable_integer(key, setting, fallback, /*unset=*/0, max);
}

void ConfigMapper::token(const std::string& key, int64_t& setting, const Json& fallback) {
  nullable_integer(key, setting, fallback, /*unset=*/-1, max_size);
}

void ConfigMapper::number(const std::string& key, double& setting, const Json& fallback) {
  if (!is_reading()) {
    write(key, setting);
    return;
  }
  const Json value = value_or(key, fallback);
  if (!value.is_number() || value <= 0) {
    throw invalid(key, "a number above 0");
  }
  setting = value;
}

void ConfigMapper::optional_number(const std::string& key, double& setting, const Json& fallback) {
  if (!is_reading()) {
    write(key, setting == 0 ? Json() : Json(setting));
  } else if (value_or(key, fallback).is_null()) {
    setting = 0;
  } else {
    number(key, setting, fallback);
  }
}

void ConfigMapper::indices(const std::string& key, std::vector<int64_t>& setting) {
  if (!is_reading()) {
    write(key, setting);
    return;
  }
  const Json value = value_or(key, {});
  const auto is_index = [](const Json& each) {
    return each.is_number_integer() && each >= 0 && each <= max_size;
  };
  if (!value.is_null() && !(value.is_array() && std::ranges::all_of(value, is_index))) {
    throw invalid(key, "a list of whole numbers from 0 up");
  }
  setting = value.is_null() ? std::vector<int64_t>() : value.get<std::vector<int64_t>>();
}

void ConfigMapper::numbers(const std::string& key, std::vector<double>& setting) {
  if (!is_reading()) {
    write(key, setting);
    return;
  }
  const Json value = value_or(key, {});
  const auto is_positive = [](const Json& item) { return item.is_number() && item > 0; };
  if (!value.is_array() || value.empty() || !std::all_of(value.begin(), value.end(), is_positive)) {
    throw invalid(key, "a list of numbers above 0");
  }
  setting = value.get<std::vector<double>>();
}

void ConfigMapper::rate(const std::string& key, double& setting, double fallback) {
  if (!is_reading()) {
    write(key, setting);
    return;
  }
  const Json value = value_or(key, fallback);
  if (!value.is_number() || value < 0 || value >= 1) {
    throw invalid(key, "a number of at least 0 and below 1");
  }
  setting = value;
}

void ConfigMapper::flag(const std::string& key, std::optional<bool>& setting, bool fallback) {
  if (!is_reading()) {
    write(key, setting.value_or(fallback));
    return;
  }
  const Json value = value_or(key, fallback);
  if (!value.is_boolean()) {
    throw invalid(key, "true or false");
  }
  setting = value.get<bool>();
}

void ConfigMapper::tied_embeddings(std::optional<bool>& setting, bool fallback) {
  flag("tie_word_embeddings", setting, fallback);
  has_tied_embeddings_ = setting == true;
}

std::string ConfigMapper::activation(const std::string& key, std::string& setting,
                                     const std::vector<std::pair<std::string, std::string>>& names) {
  std::vector<std::string> known;
  for (const auto& [theirs, ours] : names) {
    if (is_reading() ? value_or(key, names.front().first) == theirs : setting == ours) {
      setting = ours;
      write(key, theirs);
      return theirs;
    }
    known.push_back(theirs);
  }
  if (is_reading()) {
    throw unsupported(key, fmt::format("\"{}\"", fmt::join(known, "\", \"")));
  }
  throw bad_input("transformers has no such model with model.activation = \"{}\"", setting);
}

void ConfigMapper::ungated_activation(const std::string& key, std::string& setting,
                                      const std::string& fallback) {
  activation(key, setting,
             {{fallback, fallback},
              {"gelu_new", "gelu_new"},
              {"gelu", "gelu"},
              {"relu", "relu"},
              {"gelu_pytorch_tanh", "gelu_new"},
              {"gelu_fast", "gelu_new"}});
}

void ConfigMapper::require(const std::string& key, const Json& value) const {
  if (const JsonValue found = given(key); found && found.raw() != value) {
    throw unsupported(key, value.is_null() ? "models without it" : value.dump());
  }
}

void ConfigMapper::allow_only(const std::vector<std::string>& keys) const {
  source_.each_member([&](const std::string& key, const JsonValue& /*value*/) {
    if (std::ranges::count(keys, key) == 0) {
      require(key, nullptr);
    }
  });
}

NoSuchFamily ConfigMapper::unsupported(const std::string& key, const std::string& supported) const {
  return NoSuchFamily(invalid(key, supported));
}

Error ConfigMapper::invalid(const std::string& key, const std::string& supported) const {
  return bad_input("{}: {} is {:.100}, but Braid supports only {}", subject_, key,
                   given(key).raw().dump(-1, ' ', /*ensure_ascii=*/true), supported);
}

ConfigMapper ConfigMapper::nested(const std::string& key) const {
  const JsonValue object = given(key);
  if (object && !object.is_object()) {
    throw invalid(key, "an object there");
  }
  return {object, fmt::format("{}: {}", subject_, key)};
}

void ConfigMapper::derived_from(const std::string& key, std::vector<std::string> sources) {
  sources_by_key_[key] = std::move(sources);
}

ConfigMapper::Json ConfigMapper::updated(Json file, const Json& before) const {
  const auto has_changed = [&](const std::string& key) {
    return before.value(key, Json()) != written_.value(key, Json());
  };
  std::set<std::string> stale = always_written_;
  for (const auto& [key, sources] : sources_by_key_) {
    if (std::ranges::any_of(sources, has_changed)) {
      stale.insert(key);
      file.erase(key);
    }
  }
  for (const auto& [key, value] : written_.items()) {
    if (has_changed(key) || stale.contains(key)) {
      file[key] = value;
    }
  }
  for (const auto& [key, alias] : alias_by_key_) {
    if (file.contains(alias) && has_changed(key)) {
      file[alias] = file[key];
    }
  }
  return file;
}

}  // namespace braid::models

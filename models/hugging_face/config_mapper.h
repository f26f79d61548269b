#pragma once

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "support/error.h"

namespace braid {

/// Ties the keys of a `config.json` to a model's settings. One list of calls serves both directions: it fills
/// the settings from the keys, or the keys from the settings.
class ConfigKeys {
 public:
  using Json = nlohmann::json;

  /// To write.
  ConfigKeys() : json_(Json::object()) {}
  /// To read. `source` names the file.
  ConfigKeys(Json json, std::string source) : json_(std::move(json)), source_(std::move(source)) {}

  bool is_reading() const { return !source_.empty(); }
  Json& json() { return json_; }

  /// The key's value, or else the class's default. To read only.
  Json get(const std::string& key, const Json& usual = {}) const { return json_.value(key, usual); }

  /// Where the key is null, the setting is `unset`.
  void count(const std::string& key, int64_t& setting, const Json& usual, int64_t unset = 0,
             int64_t most = 1 << 24) {
    if (!is_reading()) {
      return put(key, setting == unset ? Json() : Json(setting));
    }
    const Json value = get(key, usual);
    if (!value.is_null() && (!value.is_number_integer() || value < unset || value > most)) {
      throw refuse(key, fmt::format("a whole number from {} to {}", unset + 1, most));
    }
    setting = value.is_null() ? unset : value.get<int64_t>();
  }

  /// One that the model cannot do without.
  void size(const std::string& key, int64_t& setting, int64_t usual, int64_t most = 1 << 24) {
    count(key, setting, usual, 0, most);
    if (setting == 0) {
      throw refuse(key, fmt::format("a whole number from 1 to {}", most));
    }
  }

  void number(const std::string& key, double& setting, const Json& usual) {
    if (!is_reading()) {
      return put(key, setting);
    }
    const Json value = get(key, usual);
    if (!value.is_number() || value <= 0) {
      throw refuse(key, "a number above 0");
    }
    setting = value;
  }

  void rate(const std::string& key, double& setting, double usual) {
    if (!is_reading()) {
      return put(key, setting);
    }
    const Json value = get(key, usual);
    if (!value.is_number() || value < 0 || value >= 1) {
      throw refuse(key, "a number of at least 0 and below 1");
    }
    setting = value;
  }

  void flag(const std::string& key, std::optional<bool>& setting, bool usual) {
    if (!is_reading()) {
      return put(key, setting.value_or(usual));
    }
    const Json value = get(key, usual);
    if (!value.is_boolean()) {
      throw refuse(key, "true or false");
    }
    setting = value.get<bool>();
  }

  /// `names` pairs transformers' with Braid's, and starts with the class's default.
  void activation(const std::string& key, std::string& setting,
                  const std::vector<std::pair<std::string, std::string>>& names) {
    std::vector<std::string> known;
    for (const auto& [theirs, ours] : names) {
      known.push_back(theirs);
      if (is_reading() ? get(key, names.front().first) != theirs : setting != ours) {
        continue;
      }
      setting = ours;
      return put(key, theirs);
    }
    if (is_reading()) {
      throw refuse(key, fmt::format("\"{}\"", fmt::join(known, "\", \"")));
    }
    throw bad_input("transformers has no such model with model.activation = \"{}\"", setting);
  }

  /// Braid does only what this value asks for. Null counts as left out.
  void only(const std::string& key, const Json& value) const {
    if (is_reading() && !get(key).is_null() && get(key) != value) {
      throw refuse(key, value.is_null() ? "models without it" : value.dump());
    }
  }

  void put(const std::string& key, Json value) { json_[key] = std::move(value); }

  Error refuse(const std::string& key, const std::string& supported) const {
    return bad_input("{}: {} is {:.100}, but Braid supports only {}", source_, key,
                     get(key).dump(-1, ' ', true), supported);
  }

  /// The keys of an object within this one.
  ConfigKeys inside(const std::string& key) const {
    if (!get(key).is_object() && !get(key).is_null()) {
      throw refuse(key, "an object there");
    }
    return {get(key).is_null() ? Json::object() : get(key), fmt::format("{}: {}", source_, key)};
  }

 private:
  Json json_;
  std::string source_;
};

}  // namespace braid

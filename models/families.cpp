#include "models/families.h"

#include <algorithm>

namespace braid::models {
namespace {

std::vector<Family>& registered_families() {
  static std::vector<Family> families = built_in_families();
  return families;
}

decltype(ModelKey::type) option_type(const Options::Value& declared) {
  constexpr double largest = std::numeric_limits<double>::max();
  if (std::holds_alternative<bool>(declared)) {
    return ModelKey::Flag();
  }
  if (std::holds_alternative<int64_t>(declared)) {
    return ModelKey::Integer{.min = INT32_MIN, .max = INT64_MAX};
  }
  if (std::holds_alternative<double>(declared)) {
    return ModelKey::Real{.min = -largest, .max = largest};
  }
  if (std::holds_alternative<std::string>(declared)) {
    return ModelKey::Text();
  }
  return ModelKey::Path();
}

// `Options` cannot say what a key means for resumes and profiles, so the key's name decides.
void infer_policies(ModelKey& key) {
  key.on_resume = OnResume::may_change;
  for (const Family& family : all_families()) {
    if (const ModelKey* namesake = family.find_key(key.name); namesake != nullptr && !family.is_custom) {
      key.on_resume = namesake->on_resume;
      key.profile = namesake->profile;
    }
  }
  if (key.name.ends_with("dropout")) {
    key.profile = ProfileEffect::zero_or_not;
  }
  if (key.name.ends_with("layers") || key.name.starts_with("rope") ||
      std::holds_alternative<ModelKey::Path>(key.type)) {
    key.profile = ProfileEffect::none;
  }
}

}  // namespace

const ModelKey* Family::find_key(std::string_view key) const {
  const auto found = std::ranges::find(keys, key, &ModelKey::name);
  return found != keys.end() ? &*found : nullptr;
}

const std::vector<Family>& all_families() { return registered_families(); }

std::vector<std::string> family_names() {
  std::vector<std::string> names;
  for (const Family& family : all_families()) {
    names.push_back(family.name);
  }
  return names;
}

const Family& family_named(std::string_view name) {
  const auto found = std::ranges::find(all_families(), name, &Family::name);
  if (found == all_families().end()) {
    throw bad_input("this program has no model family \"{}\"", name);
  }
  return *found;
}

void add_family(const CustomFamily& custom) {
  if (std::ranges::count(all_families(), custom.name, &Family::name) > 0) {
    throw failure("the program adds a model \"{}\", but there is one of that name", custom.name);
  }
  Family family{.name = custom.name, .task = custom.task, .build = custom.build, .is_custom = true};
  for (const auto& [name, declared] : custom.options.values) {
    ModelKey key{.name = name,
                 .field = ModelField(name),
                 .type = option_type(declared),
                 .default_value = std::visit([](const auto& value) { return ModelValue(value); }, declared),
                 .is_always_saved = true};
    infer_policies(key);
    family.keys.push_back(std::move(key));
  }
  registered_families().push_back(std::move(family));
}

Presets presets() {
  Presets all;
  for (const Family& family : all_families()) {
    for (const auto& preset : family.presets) {
      all.emplace_back(preset).second.family = family.name;
    }
  }
  return all;
}

ModelConfig completed(ModelConfig config) {
  const Family& family = family_of(config);
  for (const ModelKey& key : family.keys) {
    if (key.default_value && !key.field.is_set(config)) {
      key.field.set(config, key.default_value.value_for(config));
    }
  }
  if (family.is_transformer()) {
    config.positions = std::max(config.positions, config.sequence);
  }
  return config;
}

ModelConfig base_of(ModelConfig config) {
  config.lora.reset();
  config.freeze.clear();
  return config;
}

}  // namespace braid::models

#include "config/deepspeed/translator.h"

#include <cmath>

#include "config/deepspeed/hjson.h"
#include "config/toml/toml.h"
#include "support/text.h"

namespace braid::config::deepspeed {
namespace {

const Setting* find(const Settings& settings, const std::string& key) {
  const auto found = settings.find(key);
  return found != settings.end() ? &found->second : nullptr;
}

// Hjson counts the comma after a bare word, such as Python's True, as part of the word.
std::optional<std::string> word_of(const Setting* setting) {
  const auto* text = setting != nullptr ? std::get_if<std::string>(&setting->value) : nullptr;
  if (text == nullptr) {
    return std::nullopt;
  }
  return trimmed(lower_case(text->substr(0, text->size() - (text->ends_with(',') ? 1 : 0))));
}

std::optional<double> numeric_value(const Setting& setting) {
  if (const auto number = setting.number()) {
    return number;
  }
  return number_in(word_of(&setting).value_or(""));
}

}  // namespace

bool ConfigTranslator::has(const std::string& key) const {
  const Setting* setting = find(config_, key);
  return setting != nullptr && !std::holds_alternative<Setting::Other>(setting->value) && !is_auto(key);
}

bool ConfigTranslator::has_section(const std::string& key) const {
  return has(key) && config_.at(key).is_table();
}

bool ConfigTranslator::is_auto(const std::string& key) const { return word_of(find(config_, key)) == "auto"; }

const Setting* ConfigTranslator::read(const std::string& key) {
  read_.insert(key);
  return has(key) ? &config_.at(key) : nullptr;
}

std::optional<bool> ConfigTranslator::flag(const std::string& key) {
  const Setting* setting = read(key);
  if (setting == nullptr) {
    return std::nullopt;
  }
  if (const auto* value = std::get_if<bool>(&setting->value)) {
    return *value;
  }
  if (const auto* value = std::get_if<int64_t>(&setting->value);
      value != nullptr && (*value == 0 || *value == 1)) {
    return *value == 1;
  }
  const std::optional<std::string> text = word_of(setting);
  if (text == "true" || text == "1") {
    return true;
  }
  if (text == "false" || text == "0") {
    return false;
  }
  throw reject(key, "it must be true or false");
}

std::optional<int64_t> ConfigTranslator::integer(const std::string& key, int64_t least, int64_t most) {
  const Setting* setting = read(key);
  if (setting == nullptr) {
    return std::nullopt;
  }
  const double value = numeric_value(*setting).value_or(NAN);
  if (value == std::floor(value) &&
      Bounds{static_cast<double>(least), static_cast<double>(most)}.contains(value)) {
    return static_cast<int64_t>(value);
  }
  throw reject(key, most < INT32_MAX || value > INT32_MAX
                        ? fmt::format("it must be a whole number from {} to {}", least, most)
                        : fmt::format("it must be a whole number of at least {}", least));
}

std::optional<double> ConfigTranslator::number(const std::string& key, const Bounds& bounds) {
  const Setting* setting = read(key);
  if (setting == nullptr) {
    return std::nullopt;
  }
  double value = numeric_value(*setting).value_or(NAN);
  if (const auto* list = std::get_if<std::vector<double>>(&setting->value);
      list != nullptr && !list->empty()) {
    value = list->front();
    if (std::ranges::count(*list, value) != std::ssize(*list)) {
      throw reject(key, "Braid has one group of parameters; give one number");
    }
  }
  if (!bounds.contains(value)) {
    throw reject(key, fmt::format("it must be a number {}", bounds.wording()));
  }
  return value;
}

std::optional<std::vector<double>> ConfigTranslator::numbers(const std::string& key, const Bounds& bounds) {
  const Setting* setting = read(key);
  if (setting == nullptr) {
    return std::nullopt;
  }
  const auto* list = std::get_if<std::vector<double>>(&setting->value);
  if (list == nullptr || list->empty() ||
      !std::ranges::all_of(*list, [&](double value) { return bounds.contains(value); })) {
    throw reject(key, fmt::format("it must be a list of numbers {}", bounds.wording()));
  }
  return *list;
}

std::optional<std::string> ConfigTranslator::word(const std::string& key) {
  const Setting* setting = read(key);
  if (setting != nullptr && !word_of(setting)) {
    throw reject(key, "it must be a name, in quotes");
  }
  return word_of(setting);
}

// A key that is absent has its section's line.
std::string ConfigTranslator::origin_of(std::string key) const {
  while (!config_.contains(key) && key.find('.') != std::string::npos) {
    key.erase(key.rfind('.'));
  }
  return config_.contains(key) ? config_.at(key).origin : source_;
}

std::string ConfigTranslator::subject(const std::string& key) const {
  return fmt::format("{}: {}", origin_of(key), key);
}

Error ConfigTranslator::reject(const std::string& key, const std::string& but) const {
  const Setting* setting = find(config_, key);
  return bad_input("{} is {}, but {}", subject(key), setting != nullptr ? setting->text : "missing", but);
}

void ConfigTranslator::put(const std::string& job_key, const Setting::Value& value,
                           const std::string& cause) {
  job_.try_emplace(job_key.substr(0, job_key.find('.')), Setting::table(origin_of(cause)));
  job_[job_key] = {.value = value, .text = toml_text(value), .origin = origin_of(cause)};
}

const Setting* ConfigTranslator::in_job(const std::string& job_key) const {
  return find(is_given(job_key) ? given_ : job_, job_key);
}

std::optional<double> ConfigTranslator::job_number(const std::string& job_key) const {
  const Setting* setting = in_job(job_key);
  return setting != nullptr ? numeric_value(*setting) : std::nullopt;
}

// The job's reader reports an invalid value later.
std::optional<int64_t> ConfigTranslator::job_count(const std::string& job_key) const {
  const double value = job_number(job_key).value_or(0);
  return Bounds{1, INT32_MAX}.contains(value) ? std::optional(static_cast<int64_t>(value)) : std::nullopt;
}

std::optional<std::filesystem::path> ConfigTranslator::job_path(const std::string& job_key) const {
  const Setting* setting = in_job(job_key);
  const auto* path = setting != nullptr ? std::get_if<std::string>(&setting->value) : nullptr;
  return path != nullptr ? std::optional(job_file_.parent_path() / *path) : std::nullopt;
}

std::string ConfigTranslator::job_word(const std::string& job_key) const {
  return word_of(in_job(job_key)).value_or("");
}

}  // namespace braid::config::deepspeed

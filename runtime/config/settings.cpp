#include "runtime/config/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

bool within(double value, const Bounds& bounds) { return bounds.least <= value && value <= bounds.most; }

}  // namespace

const Setting* Section::find(const std::string& key) const {
  const auto found = settings_->find(name_ + "." + key);
  return found != settings_->end() ? &found->second : nullptr;
}

std::string Section::subject(const std::string& key) const {
  const Setting* setting = find(key);
  return fmt::format("{}: {}.{}", setting != nullptr ? setting->origin : file_.string(), label(), key);
}

Error Section::reject(const std::string& key, const std::string& but) const {
  const Setting* setting = find(key);
  return bad_input("{} is {}, but {}", subject(key), setting != nullptr ? setting->text : "not set", but);
}

Error Section::missing(const std::string& key) const {
  if (name_ == label()) {
    return bad_input("{}: {}.{} is missing; add it under [{}]", file_.string(), name_, key, name_);
  }
  return bad_input("{}: {}.{} is missing; add it under [[{}]]", settings_->at(name_).origin, label(), key,
                   label());
}

bool Section::has_string(const std::string& key) const {
  return has(key) && std::holds_alternative<std::string>(find(key)->value);
}

bool Section::has_strings(const std::string& key) const {
  return has(key) && std::holds_alternative<std::vector<std::string>>(find(key)->value);
}

void Section::refuse_unless(bool applies, const std::string& key, const std::string& where) const {
  if (!applies && has(key)) throw reject(key, "it applies only to " + where + "; remove it");
}

template <class T>
std::optional<T> Section::exactly(const std::string& key, const std::string& rule) const {
  if (!has(key)) return std::nullopt;
  const T* value = std::get_if<T>(&find(key)->value);
  if (value == nullptr) throw reject(key, rule);
  return *value;
}

std::optional<bool> Section::flag(const std::string& key) const {
  return exactly<bool>(key, "it must be true or false, without quotes");
}

std::optional<int64_t> Section::integer(const std::string& key, int64_t least, int64_t most) const {
  if (!has(key)) return std::nullopt;
  const Setting::Value& given = find(key)->value;
  std::optional<int64_t> value;
  if (const auto* whole = std::get_if<int64_t>(&given)) value = *whole;
  // People write 1e5 for a count.
  if (const auto* real = std::get_if<double>(&given);
      real != nullptr && std::abs(*real) < 1e15 && *real == std::floor(*real)) {
    value = static_cast<int64_t>(*real);
  }
  if (value && least <= *value && *value <= most) return value;
  const std::string range = most < INT32_MAX || value > most ? fmt::format("from {} to {}", least, most)
                                                             : fmt::format("of at least {}", least);
  throw reject(key, "it must be a whole number " + range + (has_string(key) ? ", without quotes" : ""));
}

std::optional<double> Section::number(const std::string& key, const Bounds& bounds) const {
  if (!has(key)) return std::nullopt;
  const std::string rule =
      fmt::format("it must be a number {}{}", bounds.wording, has_string(key) ? ", without quotes" : "");
  const auto* whole = std::get_if<int64_t>(&find(key)->value);
  const double value =
      whole != nullptr ? static_cast<double>(*whole) : exactly<double>(key, rule).value_or(0);
  if (!within(value, bounds)) throw reject(key, rule);
  return value;
}

std::optional<std::vector<double>> Section::numbers(const std::string& key, const Bounds& bounds) const {
  const std::string rule = fmt::format("it must be a list of numbers {}", bounds.wording);
  auto values = exactly<std::vector<double>>(key, rule);
  if (values && !std::ranges::all_of(*values, [&](double value) { return within(value, bounds); })) {
    throw reject(key, rule);
  }
  return values;
}

std::optional<std::string> Section::text(const std::string& key) const {
  return exactly<std::string>(key, "it must be a name, in quotes");
}

std::optional<std::string> Section::choice(const std::string& key,
                                           const std::vector<std::string>& choices) const {
  const std::string rule =
      fmt::format("it must be {}\"{}\"", choices.size() > 1 ? "one of " : "", fmt::join(choices, "\", \""));
  auto value = exactly<std::string>(key, rule);
  if (!value) return value;
  value = lower_case(*value);
  if (std::ranges::count(choices, *value) == 0) throw reject(key, rule);
  return value;
}

std::filesystem::path Section::resolve(const std::string& key, const std::string& path) const {
  if (path.empty()) throw reject(key, "it must be a path, in quotes");
  if (path.starts_with("~/")) throw reject(key, "only a shell expands ~; write the path in full");
  return file_.parent_path() / path;
}

std::optional<std::filesystem::path> Section::path(const std::string& key) const {
  const auto value = exactly<std::string>(key, "it must be a path, in quotes");
  return value ? std::optional(resolve(key, *value)) : std::nullopt;
}

std::vector<std::filesystem::path> Section::paths(const std::string& key) const {
  if (!has_strings(key)) {
    const auto one = path(key);
    return one ? std::vector{*one} : std::vector<std::filesystem::path>();
  }
  std::vector<std::filesystem::path> all;
  for (const std::string& each : std::get<std::vector<std::string>>(find(key)->value)) {
    all.push_back(resolve(key, each));
  }
  return all;
}

std::optional<int64_t> Section::bytes(const std::string& key) const {
  const std::string rule = R"(it must be a size with its unit, such as "2GiB" or "500MB")";
  if (!has_string(key)) {
    const auto count = exactly<int64_t>(key, rule);
    if (count && *count < mebibyte) throw reject(key, rule);
    return count;
  }
  const auto size = parse_bytes(std::get<std::string>(find(key)->value));
  if (!size) throw reject(key, rule);
  return size;
}

std::optional<double> Section::duration(const std::string& key) const {
  const std::string rule = R"(a time must be above 0 and have its unit, such as "30s", "10m" or "2h")";
  const auto given = exactly<std::string>(key, rule);
  if (!given) return std::nullopt;
  const auto value = parse_duration(*given);
  if (!value) throw reject(key, rule);
  return value;
}

std::optional<double> Section::rate(const std::string& key) const {
  const std::string rule = R"(it must be a rate with its unit, such as "100Gbit/s" or "12.5GB/s")";
  const auto given = exactly<std::string>(key, rule);
  if (!given) return std::nullopt;
  const auto value = parse_rate(*given);
  if (!value) throw reject(key, rule);
  return value;
}

}  // namespace braid

#include "config/toml/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "support/files.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::config {
namespace {

constexpr size_t max_quoted_bytes = 200;

}  // namespace

bool has_bare_point(std::string_view number) {
  const size_t point = number.find('.');
  const auto is_digit = [&](size_t at) {
    return at < number.size() && number[at] >= '0' && number[at] <= '9';
  };
  return point != std::string_view::npos && is_digit(point - 1) != is_digit(point + 1);
}

std::optional<double> Setting::number() const {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return static_cast<double>(*integer);
  }
  const auto* real = std::get_if<double>(&value);
  return real != nullptr ? std::optional(*real) : std::nullopt;
}

std::string Bounds::wording() const {
  if (least == -largest_number) {
    return "that is finite";
  }
  if (most < largest_number) {
    return fmt::format("from {} to {}", least, most);
  }
  return (least == smallest_positive ? "above 0" : fmt::format("of at least {}", least)) + ", and finite";
}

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
  const std::string text = setting != nullptr ? setting->text : "not set";
  return bad_input("{} is {:.{}}{}, but {}", subject(key), text, max_quoted_bytes,
                   text.size() > max_quoted_bytes ? "..." : "", but);
}

// --set makes a string of whatever is not TOML, such as .02 or 007.
std::string Section::spelling_advice(const std::string& key) const {
  if (!has_string(key)) {
    return "";
  }
  const auto& text = std::get<std::string>(find(key)->value);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    return ", without quotes";
  }
  const size_t digits = text.find_first_not_of('-');
  const bool has_leading_zero =
      text.size() > digits + 1 && text[digits] == '0' && std::isdigit(text[digits + 1]) != 0;
  const char* rule = has_leading_zero       ? " and leading zeros"
                     : has_bare_point(text) ? " and with a digit on each side of its point"
                                            : "";
  return fmt::format(", without quotes{}; write {}", rule, value);
}

Error Section::missing(const std::string& key) const {
  if (name_ == label()) {
    return bad_input("{}: {}.{} is missing; add it under [{}]", file_.string(), name_, key, name_);
  }
  return bad_input("{}: {}.{} is missing; add it under [[{}]]", settings_->at(name_).origin, label(), key,
                   label());
}

void Section::require(const std::string& key) const {
  if (!has(key)) {
    throw missing(key);
  }
}

bool Section::has_string(const std::string& key) const {
  return has(key) && std::holds_alternative<std::string>(find(key)->value);
}

bool Section::has_strings(const std::string& key) const {
  return has(key) && std::holds_alternative<std::vector<std::string>>(find(key)->value);
}

void Section::refuse_unless(bool applies, const std::string& key, const std::string& where) const {
  if (!applies && has(key)) {
    throw reject(key, "it applies only to " + where + "; remove it");
  }
}

template <class T>
std::optional<T> Section::exactly(const std::string& key, const std::string& rule) const {
  if (!has(key)) {
    return std::nullopt;
  }
  const T* value = std::get_if<T>(&find(key)->value);
  if (value == nullptr) {
    throw reject(key, rule);
  }
  return *value;
}

std::optional<bool> Section::flag(const std::string& key) const {
  return exactly<bool>(key, "it must be true or false, without quotes");
}

std::optional<int64_t> Section::integer(const std::string& key, int64_t least, int64_t most) const {
  if (!has(key)) {
    return std::nullopt;
  }
  const Setting::Value& given = find(key)->value;
  std::optional<int64_t> value;
  if (const auto* exact = std::get_if<int64_t>(&given)) {
    value = *exact;
  }
  // People write 1e5 for a count.
  const auto* real = std::get_if<double>(&given);
  if (real != nullptr && std::abs(*real) < 1e15 && *real == std::floor(*real)) {
    value = static_cast<int64_t>(*real);
  }
  if (value && least <= *value && *value <= most) {
    return value;
  }
  if (real != nullptr && *real >= 1e15 && *real <= static_cast<double>(most)) {
    throw reject(key, "so large a whole number must be written in digits alone");
  }
  const bool is_too_large = value > most || (real != nullptr && *real > static_cast<double>(most));
  const std::string range = most < INT32_MAX || is_too_large ? fmt::format("from {} to {}", least, most)
                                                             : fmt::format("of at least {}", least);
  throw reject(key, "it must be a whole number " + range + spelling_advice(key));
}

std::optional<double> Section::number(const std::string& key, const Bounds& bounds) const {
  if (!has(key)) {
    return std::nullopt;
  }
  const std::string rule = fmt::format("it must be a number {}{}", bounds.wording(), spelling_advice(key));
  const std::optional<double> value = find(key)->number();
  if (!value || !bounds.contains(*value)) {
    throw reject(key, rule);
  }
  return value;
}

std::optional<std::vector<double>> Section::numbers(const std::string& key, const Bounds& bounds) const {
  const std::string rule = fmt::format("it must be a list of numbers {}", bounds.wording());
  auto values = exactly<std::vector<double>>(key, rule);
  if (values && !std::ranges::all_of(*values, [&](double value) { return bounds.contains(value); })) {
    throw reject(key, rule);
  }
  return values;
}

std::optional<std::string> Section::text(const std::string& key) const {
  return exactly<std::string>(key, "it must be a name, in quotes");
}

std::vector<std::string> Section::texts(const std::string& key, const std::string& example) const {
  if (has_string(key)) {
    return {std::get<std::string>(find(key)->value)};
  }
  // An empty list has no type of its own.
  const auto* numbers = has(key) ? std::get_if<std::vector<double>>(&find(key)->value) : nullptr;
  if (!has(key) || (numbers != nullptr && numbers->empty())) {
    return {};
  }
  return required(key, exactly<std::vector<std::string>>(
                           key, "it must be a list of names in quotes, such as " + example));
}

std::optional<std::string> Section::choice(const std::string& key,
                                           const std::vector<std::string>& choices) const {
  const std::string rule =
      fmt::format("it must be {}\"{}\"", choices.size() > 1 ? "one of " : "", fmt::join(choices, "\", \""));
  auto value = exactly<std::string>(key, rule);
  if (!value) {
    return value;
  }
  value = lower_case(*value);
  if (std::ranges::count(choices, *value) == 0) {
    throw reject(key, rule);
  }
  return value;
}

std::filesystem::path Section::resolve(const std::string& key, const std::string& path) const {
  if (path.empty()) {
    throw reject(key, "it must be a path, in quotes");
  }
  if (path.starts_with("~/")) {
    throw reject(key, "only a shell expands ~; write the path in full");
  }
  if (is_in_bucket(path)) {
    return bucket_path(key, path);
  }
  if (const auto problem = wrong_url_problem(path)) {
    throw bad_input("{} {}", subject(key), *problem);
  }
  return file_.parent_path() / path;
}

std::filesystem::path Section::bucket_path(const std::string& key, const std::string& url) const try {
  return absolute_path(url);
} catch (const Error& error) {
  throw bad_input("{}: {}", subject(key), error.what());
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
    if (count && *count < mebibyte) {
      throw reject(key, rule);
    }
    return count;
  }
  const auto size = parse_bytes(std::get<std::string>(find(key)->value));
  if (!size) {
    throw reject(key, rule);
  }
  return size;
}

std::optional<double> Section::duration(const std::string& key) const {
  const std::string rule = R"(a time must be above 0 and have its unit, such as "30s", "10m" or "2h")";
  const auto given = exactly<std::string>(key, rule);
  if (!given) {
    return std::nullopt;
  }
  const auto value = parse_duration(*given);
  if (!value) {
    throw reject(key, rule);
  }
  return value;
}

std::optional<double> Section::rate(const std::string& key) const {
  const std::string rule = R"(it must be a rate with its unit, such as "100Gbit/s" or "12.5GB/s")";
  const auto given = exactly<std::string>(key, rule);
  if (!given) {
    return std::nullopt;
  }
  const auto value = parse_rate(*given);
  if (!value) {
    throw reject(key, rule);
  }
  return value;
}

}  // namespace braid::config

#include "support/units.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

#include "support/text.h"

namespace braid {
namespace {

// The number that starts a text, and the rest without its spaces.
std::pair<double, std::string> split_unit(std::string_view text) {
  double number = 0;
  const char* rest = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  std::string unit(rest, text.data() + text.size());
  std::erase(unit, ' ');
  return {number, unit};
}

std::optional<double> in_units(double number, std::string unit, const std::map<std::string, double>& units) {
  unit = lower_case(unit);
  if (!units.contains(unit)) {
    return std::nullopt;
  }
  const double value = number * units.at(unit);
  return value >= 1 && value < 1e18 ? std::optional(value) : std::nullopt;
}

const std::map<std::string, double>& byte_units() {
  static const std::map<std::string, double> units = {
      {"b", 1},          {"kb", 1e3},       {"mb", 1e6},
      {"gb", 1e9},       {"tb", 1e12},      {"kib", kibibyte},
      {"mib", mebibyte}, {"gib", gibibyte}, {"tib", 1024 * gibibyte}};
  return units;
}

}  // namespace

std::optional<int64_t> parse_bytes(std::string_view text) {
  const auto [number, unit] = split_unit(text);
  const std::optional<double> bytes = in_units(number, unit, byte_units());
  return bytes ? std::optional<int64_t>(std::llround(*bytes)) : std::nullopt;
}

std::optional<double> parse_rate(std::string_view text) {
  auto [number, unit] = split_unit(text);
  if (!unit.ends_with("/s") && !unit.ends_with("ps")) {
    return std::nullopt;
  }
  unit.resize(unit.size() - 2);
  const bool spelt_out = unit.ends_with("bit") || unit.ends_with("Bit");
  if (spelt_out) {
    unit.resize(unit.size() - 2);
  }
  // All in lower case, "gb/s" might mean either.
  if (!spelt_out && (unit == "gb" || unit == "mb" || unit == "tb")) {
    return std::nullopt;
  }
  return in_units(spelt_out || unit.ends_with('b') ? number / 8 : number, unit, byte_units());
}

std::optional<double> parse_duration(std::string_view text) {
  const auto [number, unit] = split_unit(text);
  const auto microseconds = in_units(number, unit,
                                     {{"us", 1},
                                      {"µs", 1},
                                      {"ms", 1e3},
                                      {"s", 1e6},
                                      {"m", 60e6},
                                      {"min", 60e6},
                                      {"h", 3600e6},
                                      {"d", 86400e6}});
  return microseconds ? std::optional(*microseconds / 1e6) : std::nullopt;
}

std::string format_bytes(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (bytes >= gibibyte) {
    return fmt::format("{:.2f} GiB", value / gibibyte);
  }
  if (bytes >= mebibyte) {
    return fmt::format("{:.1f} MiB", value / mebibyte);
  }
  if (bytes >= kibibyte) {
    return fmt::format("{:.1f} KiB", value / kibibyte);
  }
  return fmt::format("{} B", bytes);
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? fmt::format("{:.1f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

std::string format_clock(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) {
    return fmt::format("{}s", whole);
  }
  if (whole < 3600) {
    return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  }
  if (whole < 2 * int64_t{86400}) {
    return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  }
  return fmt::format("{}d{:02}h", whole / 86400, whole / 3600 % 24);
}

std::string format_count(int64_t count) { return fmt::format("{}", fmt::group_digits(count)); }

}  // namespace braid

#include "support/units.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

namespace braid {

std::optional<int64_t> parse_bytes(std::string_view text) {
  static const std::map<std::string, double> units = {
      {"b", 1},          {"kb", 1e3},       {"mb", 1e6},
      {"gb", 1e9},       {"tb", 1e12},      {"kib", kibibyte},
      {"mib", mebibyte}, {"gib", gibibyte}, {"tib", 1024 * gibibyte}};
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string unit(rest, text.data() + text.size());
  std::erase(unit, ' ');
  std::ranges::transform(unit, unit.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (error != std::errc() || !units.contains(unit)) return std::nullopt;
  const double bytes = number * units.at(unit);
  if (bytes >= 1 && bytes < 1e18) return std::llround(bytes);
  return std::nullopt;
}

std::string format_bytes(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (bytes >= gibibyte) return fmt::format("{:.2f} GiB", value / gibibyte);
  if (bytes >= mebibyte) return fmt::format("{:.1f} MiB", value / mebibyte);
  if (bytes >= kibibyte) return fmt::format("{:.1f} KiB", value / kibibyte);
  return fmt::format("{} B", bytes);
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? fmt::format("{:.1f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

std::string format_clock(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string format_count(int64_t count) { return fmt::format("{}", fmt::group_digits(count)); }

}  // namespace braid

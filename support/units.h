// Parses and formats sizes, rates, times and counts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace braid {

inline constexpr int64_t kibibyte = 1024;
inline constexpr int64_t mebibyte = 1024 * kibibyte;
inline constexpr int64_t gibibyte = 1024 * mebibyte;

/// Reads a positive size with its unit, such as "2GiB" or "1.5 GB". Empty if it is anything else.
std::optional<int64_t> parse_bytes(std::string_view text);

/// Reads a positive rate, such as "100Gbit/s" or "12.5 GB/s", as bytes a second. "Gb" is bits and "GB" is
/// bytes.
std::optional<double> parse_rate(std::string_view text);

/// Reads a positive time, such as "90m", "12h" or "3d", as seconds.
std::optional<double> parse_duration(std::string_view text);

/// "1.50 GiB"
std::string format_bytes(int64_t bytes);

/// "12.3 ms" or "4.20 s"
std::string format_seconds(double seconds);

/// "42s", "3m07s", "1h05m" or "3d04h"
std::string format_clock(double seconds);

/// "1,234,567"
std::string format_count(int64_t count);

}  // namespace braid

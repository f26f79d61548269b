// Checksums of files and strings.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace braid {

/// XXH3's 128-bit hash of a stream of bytes. It finds accidents, not forgeries.
class Checksum {
 public:
  static constexpr size_t digits = 32;

  Checksum();
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  /// In hexadecimal, as `xxh128sum` prints it.
  std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string checksum_of(std::string_view text);

}  // namespace braid

// The job's token: the secret with which its nodes authenticate each other.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace braid::launch {

inline constexpr const char* token_variable = "BRAID_JOB_TOKEN";

/// 64 hexadecimal digits from the system's secure source.
std::string new_secret();

/// This user's secret, in a file that only they can read. The first call creates it. It is bad input if
/// others can read it.
struct UserSecret {
  std::filesystem::path file;
  std::string text;
};
UserSecret user_secret();

/// HMAC-SHA256, which has 32 bytes.
std::string hmac_sha256(std::string_view key, std::string_view text);

std::string to_hex(std::string_view bytes);
/// It stops at the first pair that is not two digits.
std::string from_hex(std::string_view digits);

}  // namespace braid::launch

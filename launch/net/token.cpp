#include "launch/net/token.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <sys/random.h>
#include <unistd.h>

#include <charconv>

#include "support/encoding.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::launch {

std::string new_secret() {
  std::string bytes(32, '\0');
  if (::getentropy(bytes.data(), bytes.size()) != 0) {
    throw failure("cannot make a secret: {}", system_reason());
  }
  return to_hex(bytes);
}

// Ranks on many nodes may all try at once. A link, unlike a rename, lets only the first succeed.
UserSecret user_secret() {
  const auto path = user_config("token");
  if (!path) {
    throw bad_input("the job needs a token, but neither {} nor HOME is set", token_variable);
  }
  const std::filesystem::path& file = *path;
  if (is_absent(file)) {
    make_folder(file.parent_path());
    std::string draft = file.string() + ".XXXXXX";
    const std::string secret = new_secret();
    const int descriptor = ::mkstemp(draft.data());
    const bool is_written =
        descriptor >= 0 && ::write(descriptor, secret.data(), secret.size()) == std::ssize(secret) &&
        ::fsync(descriptor) == 0 && (::link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST);
    const std::string reason = system_reason();
    ::close(descriptor);
    ::unlink(draft.c_str());
    if (!is_written) {
      throw bad_input("cannot keep a token in {}: {}; set {}", file.string(), reason, token_variable);
    }
  }
  const std::string text = split_at(read_text_file(file), "\n\r").front();
  using std::filesystem::perms;
  if (const perms mode = std::filesystem::status(file).permissions();
      (mode & (perms::group_all | perms::others_all)) != perms::none) {
    throw bad_input(
        "{} has the permissions {:04o}, but a token must be accessible to its owner alone. "
        "Run `chmod 600 {}`, or delete it if others may have read it",
        file.string(), static_cast<unsigned>(mode), quoted_for_shell(file));
  }
  if (text.empty()) {
    throw bad_input("{} is empty; delete it, or set {}", file.string(), token_variable);
  }
  return {file, text};
}

std::string hmac_sha256(std::string_view key, std::string_view text) {
  std::string signature(SHA256_DIGEST_LENGTH, '\0');
  if (::HMAC(::EVP_sha256(), key.data(), static_cast<int>(key.size()),
             reinterpret_cast<const unsigned char*>(text.data()), text.size(),
             reinterpret_cast<unsigned char*>(signature.data()), nullptr) == nullptr) {
    throw failure("OpenSSL cannot compute HMAC-SHA256");
  }
  return signature;
}

std::string to_hex(std::string_view bytes) {
  std::string digits;
  for (const char byte : bytes) {
    digits += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  }
  return digits;
}

std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (; digits.size() >= 2; digits.remove_prefix(2)) {
    unsigned char byte = 0;
    const std::string_view pair = digits.substr(0, 2);
    if (std::from_chars(pair.begin(), pair.end(), byte, 16).ptr != pair.end()) {
      break;
    }
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace braid::launch

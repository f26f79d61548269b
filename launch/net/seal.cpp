#include "launch/net/seal.h"

#include <fmt/format.h>

#include <algorithm>

#include "launch/net/token.h"
#include "support/text.h"
#include "support/version.h"

namespace braid {
namespace {

std::string placed(bool from_dialler, size_t number, std::string_view message) {
  return fmt::format("{} {} {}", from_dialler, number, message);
}

}  // namespace

// Every version must greet with these four lines, to be able to tell another what is wrong.
Seal::Seal(const Credentials& credentials, bool has_dialled)
    : token_(credentials.token),
      has_dialled_(has_dialled),
      greeting_(
          fmt::format("braid\n{}\n{}\n{}", protocol_version(), credentials.is_established, new_secret())) {}

std::optional<Break> Seal::accept_greeting(const std::string& theirs) {
  const std::vector<std::string> lines = split_at(theirs, "\n");
  const auto is_printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
  if (lines.size() < 4 || lines[0] != "braid" || !std::ranges::all_of(lines[1], is_printable)) {
    return Break{Break::Kind::garbage, "it does not speak Braid's protocol"};
  }
  peer_is_established_ = lines[2] == "true";
  if (lines[1] != protocol_version()) {
    return Break{
        Break::Kind::version,
        fmt::format("it runs Braid version {:.40}, and this node runs {}", lines[1], protocol_version()),
        peer_is_established_};
  }
  key_ = sign(token_, has_dialled_ ? greeting_ + theirs : theirs + greeting_);
  return std::nullopt;
}

Break Seal::wrong_token() const {
  return {Break::Kind::token, fmt::format("it has another token ({})", token_variable), peer_is_established_};
}

std::string Seal::wrap(const std::string& message) {
  return sign(key_, placed(has_dialled_, sent_++, message)) + message;
}

std::optional<std::string> Seal::unwrap(const std::string& frame) {
  std::string message = frame.substr(std::min(frame.size(), signature_bytes));
  if (!is_signature(frame.substr(0, signature_bytes), key_, placed(!has_dialled_, received_++, message))) {
    return std::nullopt;
  }
  return message;
}

}  // namespace braid

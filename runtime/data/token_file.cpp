#include <algorithm>
#include <map>

#include "runtime/data/token_source.h"
#include "support/error.h"
#include "support/files.h"
#include "support/units.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

template <class Id>
class TokenFile final : public TokenSource {
 public:
  TokenFile(const fs::path& path, int64_t header_bytes, int64_t vocab)
      : path_(path), file_(path), vocab_(vocab) {
    const std::span<const std::byte> bytes = file_.bytes().subspan(header_bytes);
    if (bytes.size() % sizeof(Id) != 0) {
      throw bad_input(
          "{} holds {} bytes, which is not a whole number of {}-byte tokens; check data.dtype, and that the "
          "file is complete",
          path.string(), format_count(std::ssize(bytes)), sizeof(Id));
    }
    ids_ = {reinterpret_cast<const Id*>(bytes.data()), bytes.size() / sizeof(Id)};
  }

  int64_t size() const override { return std::ssize(ids_); }

  void read(int64_t start, std::span<int64_t> tokens) const override {
    std::ranges::copy(ids_.subspan(start, tokens.size()), tokens.begin());
    file_.drop_pages();
    const auto stray = std::ranges::find_if(tokens, [&](int64_t id) { return id < 0 || id >= vocab_; });
    if (stray == tokens.end()) return;
    throw bad_input("{}: token {} at position {} is outside the vocabulary, as model.vocab is {}; {}",
                    path_.string(), *stray, start + (stray - tokens.begin()), vocab_,
                    sizeof(Id) == 1 ? "bytes need a vocabulary of 256" : "raise it, or check data.dtype");
  }

 private:
  fs::path path_;
  MappedFile file_;
  int64_t vocab_;
  std::span<const Id> ids_;
};

template <class Id>
std::shared_ptr<TokenSource> open_as(const fs::path& path, int64_t header_bytes, int64_t vocab) {
  return std::make_shared<TokenFile<Id>>(path, header_bytes, vocab);
}

// llm.c starts a file with 256 integers, of which these are the first.
struct Header {
  int32_t magic = 0;
  int32_t version = 0;
  int32_t count = 0;

  static constexpr int64_t bytes = 1024;

  std::optional<std::string> dtype() const {
    if (magic == 20240520 && version == 1) return "uint16";
    if (magic == 20240801 && version == 7) return "uint32";
    return std::nullopt;
  }
};

}  // namespace

std::shared_ptr<TokenSource> open_text(const fs::path& path, int64_t vocab) {
  return open_as<uint8_t>(path, 0, vocab);
}

std::shared_ptr<TokenSource> open_tokens(const fs::path& path, const std::optional<std::string>& dtype,
                                         int64_t vocab) {
  static const std::map<std::string, decltype(&open_as<uint8_t>)> openers = {{"uint8", &open_as<uint8_t>},
                                                                             {"uint16", &open_as<uint16_t>},
                                                                             {"uint32", &open_as<uint32_t>},
                                                                             {"int32", &open_as<int32_t>},
                                                                             {"int64", &open_as<int64_t>}};
  Header header;
  if (const File file(path, File::Mode::read); file.size() >= Header::bytes) {
    file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  }
  const auto stated = header.dtype();
  if (!stated) {
    if (!dtype) {
      throw bad_input(R"({} has no header to say what its tokens are; set data.dtype, such as "uint16")",
                      path.string());
    }
    return openers.at(*dtype)(path, 0, vocab);
  }
  if (dtype && dtype != stated) {
    throw bad_input("data.dtype is {}, but the header of {} says {}; remove it", *dtype, path.string(),
                    *stated);
  }
  auto source = openers.at(*stated)(path, Header::bytes, vocab);
  if (source->size() != header.count) {
    throw bad_input("{} holds {} tokens, but its header says {}; copy or make it again", path.string(),
                    format_count(source->size()), format_count(header.count));
  }
  return source;
}

}  // namespace braid

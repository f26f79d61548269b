#include <algorithm>

#include "data/tokenizers/assembly.h"
#include "data/tokenizers/vocabulary.h"

namespace braid::data {
namespace {

constexpr Token byte_count = 256;
constexpr Token nul = 0x00;
constexpr Token etx = 0x03;
constexpr Token sub = 0x1A;

// ASCII stands for itself, and the rest falls back on bytes. In GPT-2's alphabet NUL would be the special
// token "Ā", and that letter in a text would be taken for it.
std::string tokenizer_json() {
  std::string vocabulary;
  for (Token id = 0; id < byte_count; ++id) {
    const auto byte = static_cast<char>(id);
    const std::string token = id < 0x80 ? std::string(1, byte) : text::byte_token(byte);
    vocabulary += fmt::format("{}{}: {}", id == 0 ? "" : ", ", text::in_quotes(token), id);
  }
  return fmt::format(R"({{
  "version": "1.0",
  "added_tokens": [],
  "decoder": {{"type": "Sequence", "decoders": [{{"type": "ByteFallback"}}, {{"type": "Fuse"}}]}},
  "model": {{"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {{{}}}}}
}}
)",
                     vocabulary);
}

class ByteTokenizer final : public Tokenizer {
 public:
  std::vector<Token> encode(std::string_view text) const override {
    std::vector<Token> ids(text.size());
    std::ranges::transform(text, ids.begin(), [](unsigned char byte) { return byte; });
    return ids;
  }

  std::string decode(std::span<const Token> tokens, bool keeps_specials) const override {
    std::string text;
    for (const Token id : tokens) {
      if (keeps_specials || (id != nul && id != etx && id != sub)) {
        text += spelling(id);
      }
    }
    return text;
  }

  std::string spelling(Token id) const override {
    return id >= 0 && id < byte_count ? std::string(1, static_cast<char>(id)) : "";
  }

  int64_t size() const override { return byte_count; }
  const SpecialTokens& specials() const override { return specials_; }
  std::optional<std::string> chat_template() const override { return std::nullopt; }

  std::optional<std::string> special_text(const std::string& name) const override {
    if (name == "pad_token") {
      return std::string(1, nul);
    }
    if (name == "eos_token") {
      return std::string(1, etx);
    }
    if (name == "mask_token") {
      return std::string(1, sub);
    }
    return std::nullopt;
  }

  std::string fingerprint() const override { return "bytes"; }

  FileSet files() const override {
    text::TokenizerSettings settings;
    for (const char* name : text::special_names) {
      settings.assume(name, special_text(name).value_or(""));
    }
    return text::assemble(text::parts_from_tokenizer_json(tokenizer_json()), settings, "bytes")->files();
  }

 private:
  SpecialTokens specials_{.end = etx, .pad = nul, .mask = sub, .all = {nul, etx, sub}};
};

}  // namespace

std::shared_ptr<const Tokenizer> byte_tokenizer() { return std::make_shared<ByteTokenizer>(); }

}  // namespace braid::data

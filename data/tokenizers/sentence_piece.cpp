#include <sentencepiece_processor.h>

#include <algorithm>

#include "data/tokenizers/assembly.h"
#include "data/tokenizers/characters/character_map.h"

namespace braid::data::text {
namespace {

using Processor = sentencepiece::SentencePieceProcessor;

constexpr int max_sentinels = 10'000;

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<unsigned char>(bytes[0]);
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) {
      break;
    }
  }
  return value;
}

// The strings or messages with that number in a protocol buffer. Whether it is well formed is left to the
// library.
std::vector<std::string_view> fields_of(std::string_view message, uint64_t number) {
  enum WireType { varint = 0, fixed64 = 1, counted = 2, fixed32 = 5 };
  std::vector<std::string_view> fields;
  while (!message.empty()) {
    const uint64_t tag = take_varint(message);
    const uint64_t type = tag & 7;
    if (type == varint) {
      take_varint(message);
    }
    const uint64_t size = type == counted   ? take_varint(message)
                          : type == fixed64 ? 8
                          : type == fixed32 ? 4
                                            : 0;
    if (size > message.size()) {
      break;
    }
    if (type == counted && tag >> 3 == number) {
      fields.push_back(message.substr(0, size));
    }
    message.remove_prefix(size);
  }
  return fields;
}

// The library would follow a damaged map out of its memory.
void check_character_maps(std::string_view file) {
  constexpr int normalizer_spec = 3;
  constexpr int denormalizer_spec = 5;
  constexpr int precompiled_charsmap = 2;
  for (const int number : {normalizer_spec, denormalizer_spec}) {
    for (const std::string_view spec : fields_of(file, number)) {
      for (const std::string_view bytes : fields_of(spec, precompiled_charsmap)) {
        if (!bytes.empty()) {
          const CharacterMap checked(bytes);
        }
      }
    }
  }
}

void load(Processor& processor, std::string_view file) {
  if (const auto status = processor.LoadFromSerializedProto(file); !status.ok()) {
    throw bad_input("it is neither JSON nor a SentencePiece model ({}); name the model's tokenizer.json",
                    repair_utf8(status.error_message()));
  }
}

class SentencePieceCore final : public TokenizerCore {
 public:
  /// If `spaces_first_only`, text after an added token is not given a space at its start.
  SentencePieceCore(const std::string& file, bool spaces_first_only) {
    check_character_maps(file);
    load(processor_, file);
    for (Token id = 0; id < processor_.GetPieceSize(); ++id) {
      const std::string& piece = processor_.IdToPiece(id);
      if (repair_utf8(piece) != piece) {
        throw bad_input("its piece {} is not UTF-8; get the file again", id);
      }
    }
    if (!spaces_first_only) {
      return;
    }
    // Fields that are appended to a protocol buffer override: normalizer_spec { add_dummy_prefix: false }.
    unspaced_ = std::make_unique<Processor>();
    load(*unspaced_, file + std::string{0x1A, 0x02, 0x18, 0x00});
  }

  std::string normalize(std::string_view text) const override { return std::string(text); }

  void encode(Piece piece, std::vector<Token>& ids) const override {
    std::vector<int> found;
    check((unspaced_ && !piece.is_first ? *unspaced_ : processor_).Encode(piece.text, &found));
    ids.insert(ids.end(), found.begin(), found.end());
  }

  std::string decode(std::vector<std::string> tokens) const override {
    std::string text;
    check(processor_.Decode(tokens, &text));
    return repair_utf8(text);
  }

  Token size() const override { return processor_.GetPieceSize(); }
  std::string_view text_of(Token id) const override { return processor_.IdToPiece(id); }

  std::optional<Token> find(std::string_view token) const override {
    const Token id = processor_.PieceToId(token);
    return text_of(id) == token ? std::optional(id) : std::nullopt;
  }

  const Processor& processor() const { return processor_; }

 private:
  static void check(const sentencepiece::util::Status& status) {
    if (!status.ok()) {
      throw bad_input("SentencePiece failed: {}; get the model again", status.error_message());
    }
  }

  Processor processor_;
  std::unique_ptr<Processor> unspaced_;
};

std::vector<AddedToken> control_tokens(const Processor& processor) {
  std::vector<AddedToken> tokens;
  for (Token id = 0; id < processor.GetPieceSize(); ++id) {
    if (!processor.IsControl(id) && !processor.IsUnknown(id)) {
      continue;
    }
    tokens.push_back({.content = processor.IdToPiece(id), .id = id, .is_special = true});
  }
  return tokens;
}

// They follow the pieces, with the last first.
void add_sentinels(const TokenizerSettings& settings, std::vector<AddedToken>& tokens) {
  const JsonValue stated = settings.config["extra_ids"];
  const auto count = static_cast<int>(stated.integer_or(100, 0, INT32_MAX));
  if (count > max_sentinels) {
    throw stated.error(fmt::format("it may be at most {}", max_sentinels));
  }
  for (int i = count - 1; i >= 0; --i) {
    tokens.push_back({.content = fmt::format("<extra_id_{}>", i), .is_special = true});
  }
}

Token id_of_named(const TokenizerCore& core, const TokenizerSettings& settings, const std::string& name) {
  const auto token = settings.named.find(name);
  const std::optional<Token> id =
      token == settings.named.end() ? std::nullopt : core.find(token->second.content);
  if (!id) {
    throw bad_input("it lacks the {} that goes around each text; name one in tokenizer_config.json", name);
  }
  return *id;
}

}  // namespace

TokenizerParts parts_from_sentence_piece(std::string file, TokenizerSettings& settings) {
  const std::string& family = settings.family;
  const bool is_t5 = family == "t5" || family == "mt5";
  const bool is_llama = family == "llama" || family == "mistral" || family == "gemma";
  if (!is_t5 && !is_llama && !family.empty() && family != "sentencepiecebackend") {
    throw bad_input(
        "it belongs to a tokenizer of the kind {}, which may change the text or the ids; use its "
        "tokenizer.json, or move the model to a folder of its own for SentencePiece's own ids",
        excerpt(family));
  }
  const bool is_legacy = is_t5 || settings.flag_or("legacy", !is_llama);
  auto core = std::make_unique<SentencePieceCore>(file, !is_legacy);
  const Processor& processor = core->processor();

  TokenizerParts parts{
      .added = control_tokens(processor), .file_name = "tokenizer.model", .file = std::move(file)};
  // What the config says of how these are matched comes first.
  std::erase_if(parts.added, [&](const AddedToken& token) {
    return std::ranges::any_of(settings.added, [&](const AddedToken& other) { return other.id == token.id; });
  });
  if (is_t5) {
    add_sentinels(settings, parts.added);
  }
  for (const auto& [name, id] : {std::pair{"bos_token", processor.bos_id()},
                                 {"eos_token", processor.eos_id()},
                                 {"unk_token", processor.unk_id()},
                                 {"pad_token", processor.pad_id()}}) {
    if (id >= 0) {
      settings.assume(name, processor.IdToPiece(id));
    }
  }

  const std::string pattern = settings.config["special_tokens_pattern"].string_or("");
  const bool begins = settings.flag_or("add_bos_token", is_llama || pattern.starts_with("bos"));
  const bool ends = settings.flag_or("add_eos_token", is_t5 || pattern.ends_with("eos"));
  if (begins) {
    parts.prefix = {id_of_named(*core, settings, "bos_token")};
  }
  if (ends) {
    parts.suffix = {id_of_named(*core, settings, "eos_token")};
  }
  parts.pair = TextFrame{
      .prefix = parts.prefix, .separator = ends ? parts.suffix : parts.prefix, .suffix = parts.suffix};
  // Of transformers' classes only this one runs the library itself. The others convert the model, inexactly.
  parts.config = {
      {"tokenizer_class", in_quotes("SentencePieceBackend")},
      {"legacy", is_legacy ? "true" : "false"},
      {"special_tokens_pattern", in_quotes(begins ? (ends ? "bos_eos" : "bos") : (ends ? "eos" : "none"))}};
  parts.core = std::move(core);
  return parts;
}

}  // namespace braid::data::text

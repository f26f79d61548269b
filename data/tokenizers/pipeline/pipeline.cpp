#include "data/tokenizers/assembly.h"
#include "data/tokenizers/pipeline/stages.h"
#include "support/first_error.h"

namespace braid::data::text {
namespace {

constexpr size_t max_steps = 64;

// Old files do not name the model's type.
std::string model_type(const JsonValue& model) {
  if (model["type"]) {
    return model["type"].string();
  }
  if (model["merges"]) {
    return "BPE";
  }
  if (model["vocab"].is_list()) {
    return "Unigram";
  }
  return model["continuing_subword_prefix"] ? "WordPiece" : "";
}

Model model_from(const JsonValue& model, const Vocabulary& vocabulary) {
  const std::string type = model_type(model);
  if (type == "BPE") {
    return bpe_model(model, vocabulary);
  }
  if (type == "WordPiece") {
    return word_piece_model(model, vocabulary);
  }
  if (type == "Unigram") {
    return unigram_model(model, vocabulary);
  }
  throw unsupported_value(model["type"], "BPE, WordPiece and Unigram");
}

class Pipeline final : public TokenizerCore {
 public:
  explicit Pipeline(const JsonValue& file)
      : vocabulary_(file["model"]["vocab"]),
        model_(model_from(file["model"], vocabulary_)),
        normalizer_(normalizer_from(file["normalizer"])),
        pre_tokenizer_(pre_tokenizer_from(file["pre_tokenizer"])),
        decoder_(decoder_from(file["decoder"])) {}

  std::string normalize(std::string_view text) const override { return normalizer_(text); }

  void encode(Piece piece, std::vector<Token>& ids) const override {
    pre_tokenizer_(piece, [&](Piece word) { model_(word.text, ids); });
  }

  std::string decode(std::vector<std::string> tokens) const override { return decoder_(std::move(tokens)); }
  Token size() const override { return vocabulary_.size(); }
  std::optional<Token> find(std::string_view token) const override { return vocabulary_.find(token); }
  std::string_view text_of(Token id) const override { return vocabulary_.text_of(id); }

 private:
  Vocabulary vocabulary_;
  Model model_;
  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  Decoder decoder_;
};

// A template's special tokens before, between and after its texts, and those texts' names in order.
struct TemplateRuns {
  std::vector<std::vector<Token>> runs{1};
  std::string texts;
};

TemplateRuns runs_of(const JsonValue& processor, const char* key) {
  TemplateRuns found;
  for (const JsonValue& part : processor[key].items()) {
    if (part["Sequence"]) {
      found.texts += part["Sequence"]["id"].string_or("A");
      found.runs.emplace_back();
      continue;
    }
    const JsonValue ids = processor["special_tokens"][part["SpecialToken"]["id"].string()]["ids"];
    if (!ids) {
      throw ids.error("the template uses that token");
    }
    for (const JsonValue& id : ids.items()) {
      found.runs.back().push_back(token_id_from(id));
    }
  }
  return found;
}

// Few jobs need it, so one that cannot be used is an error only for those.
std::optional<TextFrame> pair_template(const JsonValue& processor) {
  TemplateRuns pair;
  FirstError().attempt([&] { pair = runs_of(processor, "pair"); });
  if (pair.texts != "AB" || pair.runs.size() != 3) {
    return std::nullopt;
  }
  return TextFrame{.prefix = pair.runs[0], .separator = pair.runs[1], .suffix = pair.runs[2]};
}

void add_frames(const TextFrame& single, std::optional<TextFrame> pair, TokenizerParts& parts) {
  parts.prefix.insert(parts.prefix.begin(), single.prefix.begin(), single.prefix.end());
  parts.suffix.insert(parts.suffix.end(), single.suffix.begin(), single.suffix.end());
  const bool is_only_frame = parts.pair && parts.pair->size() == 0;
  parts.pair = is_only_frame ? std::move(pair) : std::nullopt;
}

void apply_post_processor(const JsonValue& processor, TokenizerParts& parts) {
  const std::string type = processor["type"].string();
  if (type == "TemplateProcessing") {
    const TemplateRuns single = runs_of(processor, "single");
    if (single.runs.size() != 2) {
      throw processor["single"].error("it must hold the text exactly once");
    }
    add_frames({.prefix = single.runs[0], .suffix = single.runs[1]}, pair_template(processor), parts);
  } else if (type == "BertProcessing" || type == "RobertaProcessing") {
    const Token start = token_id_from(processor["cls"].at(1));
    const Token end = token_id_from(processor["sep"].at(1));
    const TextFrame frame{.prefix = {start},
                          .separator = std::vector<Token>(type == "BertProcessing" ? 1 : 2, end),
                          .suffix = {end}};
    add_frames(frame, frame, parts);
  } else if (type != "ByteLevel") {
    throw unsupported_value(processor["type"],
                            "TemplateProcessing, BertProcessing, RobertaProcessing and ByteLevel");
  }
}

}  // namespace

std::vector<JsonValue> steps_of(const JsonValue& entry, std::string_view key) {
  if (!entry) {
    return {};
  }
  if (entry["type"].string() != "Sequence") {
    return {entry};
  }
  std::vector<JsonValue> steps;
  for (const JsonValue& item : entry[key].items()) {
    for (const JsonValue& step : steps_of(item, key)) {
      steps.push_back(step);
    }
    if (steps.size() > max_steps) {
      throw entry[key].error(fmt::format("it may have {} steps", max_steps));
    }
  }
  return steps;
}

TokenizerParts parts_from_tokenizer_json(std::string file) {
  const JsonValue document = JsonValue::parse(file);
  // transformers' classes for single models would replace the file's stages with their own.
  TokenizerParts parts{.core = std::make_unique<Pipeline>(document),
                       .file_name = "tokenizer.json",
                       .file = std::move(file),
                       .config = {{"tokenizer_class", in_quotes("PreTrainedTokenizerFast")}}};
  for (const JsonValue& entry : document["added_tokens"].items()) {
    parts.added.push_back(added_token_from(entry));
  }
  for (const JsonValue& step : steps_of(document["post_processor"], "processors")) {
    apply_post_processor(step, parts);
  }
  return parts;
}

}  // namespace braid::data::text

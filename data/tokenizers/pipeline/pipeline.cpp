#include "data/tokenizers/assembly.h"
#include "data/tokenizers/pipeline/stages.h"

namespace braid::text {
namespace {

constexpr size_t most_steps = 64;

// Old files do not name the model's type.
std::string model_type(const Json& model) {
  if (model["type"]) {
    return model["type"].text();
  }
  if (model["merges"]) {
    return "BPE";
  }
  if (model["vocab"].is_list()) {
    return "Unigram";
  }
  return model["continuing_subword_prefix"] ? "WordPiece" : "";
}

Model model_from(const Json& model, const Vocabulary& vocabulary) {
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
  throw model["type"].unsupported("BPE, WordPiece and Unigram");
}

class Pipeline final : public Core {
 public:
  explicit Pipeline(const Json& file)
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

void apply_template(const Json& processor, Recipe& recipe) {
  std::vector<Token> prefix;
  int texts = 0;
  for (const Json& part : processor["single"].items()) {
    if (part["Sequence"]) {
      ++texts;
      continue;
    }
    const Json ids = processor["special_tokens"][part["SpecialToken"]["id"].text()]["ids"];
    if (!ids) {
      throw ids.wrong("the template uses that token");
    }
    for (const Json& id : ids.items()) {
      (texts == 0 ? prefix : recipe.suffix).push_back(id.count());
    }
  }
  if (texts != 1) {
    throw processor["single"].wrong("it must hold the text exactly once");
  }
  recipe.prefix.insert(recipe.prefix.begin(), prefix.begin(), prefix.end());
}

void apply_post_processor(const Json& processor, Recipe& recipe) {
  const std::string type = processor["type"].text();
  if (type == "TemplateProcessing") {
    apply_template(processor, recipe);
  } else if (type == "BertProcessing" || type == "RobertaProcessing") {
    recipe.prefix.insert(recipe.prefix.begin(), processor["cls"].at(1).count());
    recipe.suffix.push_back(processor["sep"].at(1).count());
  } else if (type != "ByteLevel") {
    throw processor["type"].unsupported(
        "TemplateProcessing, BertProcessing, RobertaProcessing and ByteLevel");
  }
}

}  // namespace

std::vector<Json> steps_of(const Json& entry, std::string_view key) {
  if (!entry) {
    return {};
  }
  if (entry["type"].text() != "Sequence") {
    return {entry};
  }
  std::vector<Json> steps;
  for (const Json& item : entry[key].items()) {
    for (const Json& step : steps_of(item, key)) {
      steps.push_back(step);
    }
    if (steps.size() > most_steps) {
      throw entry[key].wrong(fmt::format("it may have {} steps", most_steps));
    }
  }
  return steps;
}

Recipe pipeline_recipe(std::string file) {
  const Json document = Json::parse(file);
  // transformers' classes for single models would replace the file's stages with their own.
  Recipe recipe{.core = std::make_unique<Pipeline>(document),
                .file_name = "tokenizer.json",
                .file = std::move(file),
                .config = {{"tokenizer_class", in_quotes("PreTrainedTokenizerFast")}}};
  for (const Json& entry : document["added_tokens"].items()) {
    recipe.added.push_back(added_token_from(entry));
  }
  for (const Json& step : steps_of(document["post_processor"], "processors")) {
    apply_post_processor(step, recipe);
  }
  return recipe;
}

}  // namespace braid::text

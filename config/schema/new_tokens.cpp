#include "config/schema/new_tokens.h"

#include <set>

#include "data/tokenizers/tokenizer.h"
#include "models/families.h"
#include "models/new_tokens.h"

namespace braid::config {
namespace {

std::vector<std::string> read_token_texts(const Section& section, const models::ModelConfig& model) {
  using data::NewTokens;
  constexpr const char* key = "add_tokens";
  const models::Family& family = models::family_of(model);
  // A user's model may have a key of that name.
  if (family.find_key(key) != nullptr) {
    return {};
  }
  std::vector<std::string> texts = section.texts(key, R"(["<tool>"])");
  if (!texts.empty() && family.is_imported) {
    throw section.reject(key,
                         "an imported model's graph fixes its vocabulary; add the tokens in transformers, "
                         "call resize_token_embeddings, and import the result");
  }
  section.refuse_unless(texts.empty() || family.is_transformer(), key, "Braid's text models");
  if (std::ssize(texts) > NewTokens::max_count) {
    throw bad_input("{} has {} tokens, but a job may add at most {}; add more in transformers",
                    add_tokens_key, texts.size(), NewTokens::max_count);
  }
  std::set<std::string_view> seen;
  for (const std::string& text : texts) {
    if (text.empty() || std::ssize(text) > NewTokens::max_bytes) {
      throw section.reject(key, fmt::format("a token must have 1 to {} bytes, and one has {}; remove it",
                                            NewTokens::max_bytes, text.size()));
    }
    if (!seen.insert(text).second) {
      throw section.reject(key, fmt::format("it has {:?} twice; remove one", text));
    }
  }
  return texts;
}

void refuse_known_tokens(const Section& section, const std::vector<std::string>& texts,
                         const data::Tokenizer& tokenizer) {
  const std::set<std::string> wanted(texts.begin(), texts.end());
  for (data::Token id = 0; id < tokenizer.size(); ++id) {
    if (const std::string text = tokenizer.spelling(id); wanted.contains(text)) {
      throw section.reject("add_tokens",
                           fmt::format("the tokenizer already has {:?}, as token {}; remove it", text, id));
    }
  }
}

}  // namespace

void read_new_tokens(const Section& section, const std::optional<std::filesystem::path>& tokenizer,
                     models::ModelConfig& model) {
  std::vector<std::string> texts = read_token_texts(section, model);
  if (texts.empty()) {
    return;
  }
  if (!tokenizer) {
    throw section.reject("add_tokens", "the job has no tokenizer to add them to; set data.tokenizer");
  }
  const auto base = data::open_tokenizer(*tokenizer);
  refuse_known_tokens(section, texts, *base);
  models::add_tokens(model, {.texts = std::move(texts), .first_id = base->size()});
}

data::NewTokens saved_new_tokens(const Section& section, const models::ModelConfig& model) {
  std::vector<std::string> texts = read_token_texts(section, model);
  if (texts.empty()) {
    return {};
  }
  constexpr const char* key = "first_new_token";
  const int64_t first = section.required(key, section.integer(key, 1, model.vocab - std::ssize(texts)));
  return {.texts = std::move(texts), .first_id = first};
}

}  // namespace braid::config

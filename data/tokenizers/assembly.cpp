#include "data/tokenizers/assembly.h"

#include <algorithm>

#include "support/checksum.h"
#include "support/files.h"

namespace braid::data::text {
namespace {

// For a name that the files do not specify, the first of these that is a special token.
const std::map<std::string, std::vector<std::string>>& conventions() {
  static const std::map<std::string, std::vector<std::string>> table = {
      {"bos_token", {"<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"}},
      {"eos_token", {"</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"}},
      {"unk_token", {"<unk>", "[UNK]", "<|endoftext|>"}},
      {"pad_token", {"<pad>", "[PAD]", "<|padding|>"}},
      {"cls_token", {"[CLS]"}},
      {"sep_token", {"[SEP]"}},
      {"mask_token", {"<mask>", "[MASK]"}}};
  return table;
}

class AssembledTokenizer final : public Tokenizer {
 public:
  AssembledTokenizer(TokenizerParts parts, const TokenizerSettings& settings, std::string subject)
      : parts_(std::move(parts)),
        subject_(std::move(subject)),
        chat_template_(settings.chat_template),
        original_config_(settings.config),
        size_(parts_.core->size()) {
    for (const AddedToken& token : parts_.added) {
      add(token);
    }
    for (const AddedToken& token : settings.added) {
      add(token);
    }
    for (const char* name : special_names) {
      name_special(name, settings);
    }
    add_new_tokens();
    gather_specials();
    make_finders();
    if (const JsonValue length = settings.config["model_max_length"]; length && length.number() < INT32_MAX) {
      parts_.config["model_max_length"] = fmt::format("{:.0f}", length.number());
    }
  }

  std::vector<Token> encode(std::string_view text) const override {
    return with_subject(subject_, [&] {
      require_utf8(text, "the text");
      std::vector<Token> ids;
      raw_finder_.split({text, true}, ids, [&](Piece raw) {
        const std::string normalized = parts_.core->normalize(raw.text);
        normalized_finder_.split({normalized, raw.is_first}, ids,
                                 [&](Piece piece) { parts_.core->encode(piece, ids); });
      });
      return ids;
    });
  }

  std::string decode(std::span<const Token> tokens, bool keeps_specials) const override {
    std::vector<std::string> texts;
    for (const Token id : tokens) {
      if (!keeps_specials && std::ranges::binary_search(specials_.all, id)) {
        continue;
      }
      if (const std::string_view text = text_of(id); !text.empty()) {
        texts.emplace_back(text);
      }
    }
    return with_subject(subject_, [&] { return parts_.core->decode(std::move(texts)); });
  }

  std::string spelling(Token id) const override { return std::string(text_of(id)); }
  int64_t size() const override { return size_; }
  const SpecialTokens& specials() const override { return specials_; }
  bool truncates_left() const override {
    const JsonValue side = original_config_["truncation_side"];
    return side.is_string() && side.string() == "left";
  }
  std::optional<std::string> chat_template() const override { return chat_template_; }

  std::optional<std::string> special_text(const std::string& name) const override {
    const std::optional<Token> id = named(name);
    return id ? std::optional(std::string(text_of(*id))) : std::nullopt;
  }

  std::string fingerprint() const override {
    std::string facts = checksum_of(parts_.file);
    for (const auto& [key, value] : config()) {
      if (key != "model_max_length") {
        facts += key + value;
      }
    }
    return checksum_of(facts);
  }

  FileSet files() const override {
    FileSet all{{parts_.file_name, parts_.file},
                {"tokenizer_config.json", config_text(config(), original_config_)}};
    if (chat_template_) {
      all["chat_template.jinja"] = *chat_template_;
    }
    return all;
  }

 private:
  std::string_view text_of(Token id) const {
    if (const auto found = added_.find(id); found != added_.end()) {
      return found->second.content;
    }
    return id >= 0 && id < parts_.core->size() ? parts_.core->text_of(id) : "";
  }

  std::optional<Token> named(const std::string& name) const {
    const auto found = named_.find(name);
    return found == named_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<Token> find(const std::string& content) const {
    const auto found = added_ids_.find(content);
    return found == added_ids_.end() ? parts_.core->find(content) : found->second;
  }

  // A token keeps the id that it has, or takes the next, whatever id a file states: so the two must agree.
  void add(AddedToken token) {
    if (token.content.empty()) {
      return;
    }
    const Token id = find(token.content).value_or(size_);
    if (token.id.value_or(id) != id) {
      throw bad_input("the added token {} has the id {}, but the vocabulary gives it {}; correct the id",
                      excerpt(token.content), token.id.value_or(id), id);
    }
    token.id = id;
    size_ = std::max(size_, id + 1);
    added_ids_.emplace(token.content, id);
    AddedToken& kept = added_.emplace(id, token).first->second;
    kept.is_special = kept.is_special || token.is_special;
  }

  void add_new_tokens() {
    int64_t id = parts_.new_tokens.first_id;
    for (const std::string& content : parts_.new_tokens.texts) {
      if (find(content) || id != size_) {
        throw bad_input(
            "the model adds {} as token {}, but this tokenizer {}; set data.tokenizer to the one that it was "
            "added to",
            excerpt(content), id, find(content) ? "has it already" : fmt::format("has {} tokens", size_));
      }
      add({.content = content});
      ++id;
    }
  }

  void name_special(const std::string& name, const TokenizerSettings& settings) {
    if (const auto stated = settings.named.find(name); stated != settings.named.end()) {
      AddedToken token = stated->second;
      if (token.content.empty()) {
        return;
      }
      token.is_special = true;
      add(token);
      named_[name] = added_ids_.at(token.content);
      return;
    }
    for (const std::string& content : conventions().at(name)) {
      const auto found = added_ids_.find(content);
      if (found == added_ids_.end() || !added_.at(found->second).is_special) {
        continue;
      }
      named_[name] = found->second;
      return;
    }
    // RoBERTa's are its <s> and </s>.
    if (parts_.prefix.size() != 1 || parts_.suffix.size() != 1) {
      return;
    }
    const Token id = name == "cls_token" ? parts_.prefix[0] : name == "sep_token" ? parts_.suffix[0] : -1;
    if (added_.contains(id) && added_.at(id).is_special) {
      named_[name] = id;
    }
  }

  void gather_specials() {
    specials_ = {.begin = named("bos_token") ? named("bos_token") : named("cls_token"),
                 .end = named("eos_token") ? named("eos_token") : named("sep_token"),
                 .pad = named("pad_token"),
                 .mask = named("mask_token"),
                 .first_sentinel = find("<extra_id_0>"),
                 .prefix = parts_.prefix,
                 .suffix = parts_.suffix,
                 .pair = parts_.pair};
    for (const auto& [id, token] : added_) {
      if (token.is_special) {
        specials_.all.push_back(id);
      }
    }
    for (const auto* ids : {&parts_.prefix, &parts_.suffix}) {
      for (const Token id : *ids) {
        if (id < size_) {
          continue;
        }
        throw bad_input("the post-processor adds the id {}, but the ids end at {}; correct it", id,
                        size_ - 1);
      }
    }
  }

  void make_finders() {
    std::vector<AddedToken> raw;
    std::vector<AddedToken> normalized;
    for (auto [id, token] : added_) {
      if (token.is_normalized) {
        token.content = parts_.core->normalize(token.content);
      }
      (token.is_normalized ? normalized : raw).push_back(token);
    }
    raw_finder_ = AddedTokenFinder(std::move(raw));
    normalized_finder_ = AddedTokenFinder(std::move(normalized));
  }

  std::map<std::string, std::string> config() const {
    std::map<std::string, std::string> result = parts_.config;
    for (const char* name : special_names) {
      const std::optional<std::string> text = special_text(name);
      result[name] = text ? in_quotes(*text) : "null";
    }
    std::string added;
    for (const auto& [id, token] : added_) {
      added += fmt::format("{}\n    \"{}\": {}", added.empty() ? "" : ",", id, to_json(token));
    }
    result["added_tokens_decoder"] = fmt::format("{{{}\n  }}", added);
    result["clean_up_tokenization_spaces"] = "false";
    return result;
  }

  TokenizerParts parts_;
  std::string subject_;
  std::optional<std::string> chat_template_;
  JsonValue original_config_;
  Token size_;
  std::map<Token, AddedToken> added_;
  std::map<std::string, Token> added_ids_;
  std::map<std::string, Token> named_;
  SpecialTokens specials_;
  AddedTokenFinder raw_finder_;
  AddedTokenFinder normalized_finder_;
};

}  // namespace

std::shared_ptr<const Tokenizer> assemble(TokenizerParts parts, const TokenizerSettings& settings,
                                          std::string subject) {
  return std::make_shared<AssembledTokenizer>(std::move(parts), settings, std::move(subject));
}

}  // namespace braid::data::text

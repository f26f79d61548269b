// The files that transformers keeps beside a tokenizer.
#pragma once

#include <array>
#include <map>

#include "data/tokenizers/added_tokens.h"
#include "data/tokenizers/input_checks.h"

namespace braid::data::text {

inline constexpr std::array special_names = {"bos_token", "eos_token", "unk_token", "pad_token",
                                             "cls_token", "sep_token", "mask_token"};

struct TokenizerSettings {
  /// "gpt2" for a GPT2Tokenizer, or else config.json's model type. It may be empty.
  std::string family;
  /// By `special_names`. One with no content is declared not to exist, and one that is absent is unspecified.
  std::map<std::string, AddedToken> named;
  /// Those with ids come first, in the order of their ids.
  std::vector<AddedToken> added;
  std::optional<std::string> chat_template;
  /// tokenizer_config.json, or null.
  JsonValue config;

  /// A switch in `config`.
  bool flag_or(std::string_view key, bool otherwise) const;
  /// Names a special token, unless the files have.
  void assume(const std::string& name, const std::string& content);
};

/// From those of `files` that hold settings. `folder` is for messages.
TokenizerSettings read_settings(const FileSet& files, const std::filesystem::path& folder);

/// An entry of a list of added tokens, or a string for a special one.
AddedToken added_token_from(const JsonValue& entry);

/// `token` as tokenizer_config.json has it.
std::string to_json(const AddedToken& token);

/// A tokenizer_config.json with these keys, whose values are JSON, and with those of `original` that do not
/// say how to tokenize.
std::string config_text(std::map<std::string, std::string> keys, const JsonValue& original);

}  // namespace braid::data::text

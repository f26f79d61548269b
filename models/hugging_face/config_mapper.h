// Pairs the keys of transformers' `config.json` with those of a model family.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "support/error.h"
#include "support/json.h"

namespace braid::models {

/// A `config.json` that is valid, but of an architecture or a setting that the built-in families lack.
class NoSuchFamily : public Error {
 public:
  explicit NoSuchFamily(const Error& error) : Error(error) {}
};

/// One list of calls serves both directions. When reading, each call fills a `setting` from its key, or from
/// `fallback`, the default of transformers' class. When writing, it fills the key from the setting. A value
/// that Braid does not support is bad input.
class ConfigMapper {
 public:
  using Json = nlohmann::json;

  static constexpr int64_t max_size = 1 << 24;

  /// To write.
  ConfigMapper() = default;
  /// To read `source`. `subject` names it in messages.
  ConfigMapper(JsonValue source, std::string subject)
      : source_(std::move(source)), subject_(std::move(subject)) {}

  bool is_reading() const { return !subject_.empty(); }

  /// The class's `attribute_map`. From here on, an alias that the file has overrides the key that it names.
  void aliases(const std::map<std::string, std::string>& key_by_alias);

  /// A positive integer.
  void size(const std::string& key, int64_t& setting, int64_t fallback, int64_t max = max_size);
  /// The same, but null stands for a setting of zero.
  void optional_size(const std::string& key, int64_t& setting, const Json& fallback = {},
                     int64_t max = max_size);
  /// A token id. Null stands for a setting of -1.
  void token(const std::string& key, int64_t& setting, const Json& fallback = {});
  /// A number above zero. Without a fallback, the file must have it.
  void number(const std::string& key, double& setting, const Json& fallback = {});
  /// The same, but null stands for a setting of zero.
  void optional_number(const std::string& key, double& setting, const Json& fallback = {});
  /// A list of numbers above zero, which the file must have.
  void numbers(const std::string& key, std::vector<double>& setting);
  /// A list of whole numbers from 0 up. Null stands for none.
  void indices(const std::string& key, std::vector<int64_t>& setting);
  /// A dropout rate, or another number from 0 to below 1.
  void rate(const std::string& key, double& setting, double fallback);
  void flag(const std::string& key, std::optional<bool>& setting, bool fallback);
  /// The flag `tie_word_embeddings`, which also says whether the files may leave out the output layer.
  void tied_embeddings(std::optional<bool>& setting, bool fallback);
  /// `names` pairs transformers' names with Braid's, and starts with the fallback. It returns transformers'.
  std::string activation(const std::string& key, std::string& setting,
                         const std::vector<std::pair<std::string, std::string>>& names);
  /// Any GELU, or ReLU.
  void ungated_activation(const std::string& key, std::string& setting, const std::string& fallback);

  /// Refuses a file in which the key is neither this value, nor null, nor absent. It writes nothing.
  void require(const std::string& key, const Json& value) const;
  /// Refuses a file that has any other key than these, unless it is null.
  void allow_only(const std::vector<std::string>& keys) const;
  /// "config.json: KEY is VALUE, but Braid supports only SUPPORTED"
  NoSuchFamily unsupported(const std::string& key, const std::string& supported) const;
  /// The same words, for a value that importing the model would not help with.
  Error invalid(const std::string& key, const std::string& supported) const;

  // For keys that the calls above do not cover. When writing, the file seems empty.
  bool has(const std::string& key) const { return source_.has(spelling(key)); }
  JsonValue given(const std::string& key) const { return source_[spelling(key)]; }
  /// The fallback replaces an absent key, but not a null one.
  Json value_or(const std::string& key, const Json& fallback) const;
  /// A reader for the object under `key`.
  ConfigMapper nested(const std::string& key) const;
  void write(const std::string& key, Json value) { written_[key] = std::move(value); }

  // An export keeps each key of the base model's file that training has not changed, except as these say.
  /// If any of `sources` has changed, `key` is written again, or removed if nothing writes it.
  void derived_from(const std::string& key, std::vector<std::string> sources);
  void always_write(const std::string& key) { always_written_.insert(key); }

  // The results.
  const Json& written() const { return written_; }
  bool has_tied_embeddings() const { return has_tied_embeddings_; }
  /// The base model's `file`, with the changes from `before`, which is what that model would have written.
  Json updated(Json file, const Json& before) const;

 private:
  std::string spelling(const std::string& key) const;
  void nullable_integer(const std::string& key, int64_t& setting, const Json& fallback, int64_t unset,
                        int64_t max);

  JsonValue source_;
  std::string subject_;
  Json written_ = Json::object();
  std::map<std::string, std::string> alias_by_key_;
  std::map<std::string, std::vector<std::string>> sources_by_key_;
  std::set<std::string> always_written_;
  bool has_tied_embeddings_ = false;
};

}  // namespace braid::models

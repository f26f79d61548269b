// The values of a job's [model] table, which docs/models.md explains.
#pragma once

#include <any>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <typeindex>
#include <variant>
#include <vector>

#include "data/tokenizers/new_tokens.h"
#include "support/options.h"

namespace braid::models {

struct ImportedModel;

/// Modules as PEFT selects them: `all_linear`, a regular expression for the whole name, or a list of names'
/// last parts.
using LoraTargets = std::variant<std::string, std::vector<std::string>>;
inline constexpr const char* all_linear = "all-linear";

/// A job's [lora] table.
struct LoraConfig {
  static constexpr int64_t max_rank = 1 << 16;
  static constexpr double max_alpha = 1e9;

  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rslora = false;
  LoraTargets targets = all_linear;
  /// The modules of an imported model that train in full. By default, a classifier's head does.
  std::optional<std::vector<std::string>> modules_to_save;

  double scale() const {
    return alpha / (rslora ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
  }
};

/// Its fields are the keys that many families share, or that the data loader reads. A field that still has
/// its initial value is not set, and `completed` gives it the key's default.
struct ModelConfig {
  std::string family;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t vocab = 0;
  int64_t sequence = 0;
  int64_t mlp = 0;
  std::optional<bool> tie_embeddings;
  double dropout = 0;
  double norm_eps = 0;
  int64_t positions = 0;
  int64_t head_size = 0;
  std::string activation;
  double attention_dropout = -1;
  double embedding_dropout = -1;
  int64_t pad_token = -1;
  int64_t window = 0;
  int64_t target_sequence = 0;
  int64_t classes = 0;
  int64_t image_size = 0;
  int64_t norm_group = 16;

  /// A built-in family keeps the keys that only it has in a struct that its own file defines, and reaches
  /// them as in `config.own<T5Keys>().max_distance`.
  template <class Keys>
  Keys& own() {
    return std::any_cast<Keys&>(own_keys.try_emplace(typeid(Keys), Keys()).first->second);
  }
  template <class Keys>
  Keys own() const {
    const auto found = own_keys.find(typeid(Keys));
    return found != own_keys.end() ? std::any_cast<Keys>(found->second) : Keys();
  }

  std::map<std::type_index, std::any> own_keys;
  Options options;                                ///< The keys of a user's `CustomModel`.
  std::shared_ptr<const ImportedModel> imported;  ///< Set if the model is a graph exported from PyTorch.

  data::NewTokens new_tokens;  ///< `vocab` has room for them.

  /// These apply to any family, once it has built the model.
  std::vector<std::string> freeze;  ///< Shell patterns over parameter names.
  std::optional<LoraConfig> lora;
};

}  // namespace braid::models

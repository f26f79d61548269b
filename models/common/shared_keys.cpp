#include "models/common/shared_keys.h"

#include <algorithm>

#include "models/common/text.h"

namespace braid::models {
namespace {

std::vector<ModelKey> keys_of_every_transformer() {
  using Integer = ModelKey::Integer;
  constexpr ModelKey::Real rate{.min = 0, .max = 0.999999999999};
  const auto same_as_dropout = [](const ModelConfig& model) { return model.dropout; };
  return {
      {.name = "layers",
       .field = &ModelConfig::layers,
       .type = Integer{.max = max_layers},
       .is_required = true,
       .on_resume = OnResume::fixed_by_shapes,
       .profile = ProfileEffect::none,
       .help = "The number of transformer layers"},
      {.name = "hidden",
       .field = &ModelConfig::hidden,
       .type = Integer{.max = max_hidden},
       .is_required = true,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The width of the residual stream"},
      {.name = "heads",
       .field = &ModelConfig::heads,
       .type = Integer(),
       .is_required = true,
       .help = "The number of query heads"},
      {.name = "vocab",
       .field = &ModelConfig::vocab,
       .type = Integer(),
       .is_required = true,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of token ids"},
      {.name = "sequence",
       .field = &ModelConfig::sequence,
       .type = Integer{.max = 1 << 21},
       .is_required = true,
       .on_resume = OnResume::may_change,
       .help = "The number of tokens in a sample"},
      {.name = "mlp",
       .field = &ModelConfig::mlp,
       .type = Integer(),
       .default_value = [](const ModelConfig& model) { return 4 * model.hidden; },
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The width of the MLP"},
      {.name = "positions",
       .field = &ModelConfig::positions,
       .type = Integer(),
       .default_value = [](const ModelConfig& model) { return model.sequence; },
       .on_resume = OnResume::may_change,
       .profile = ProfileEffect::none,
       .help = "The longest sequence that the model is built for"},
      {.name = "tie_embeddings",
       .field = &ModelConfig::tie_embeddings,
       .type = ModelKey::Flag(),
       .default_value = true,
       .on_resume = OnResume::fixed_by_shapes,
       .profile = ProfileEffect::none,
       .help = "Whether the output layer shares the token embedding's weights"},
      {.name = "activation",
       .field = &ModelConfig::activation,
       .type = ModelKey::Choice{activation_names()},
       .default_value = "gelu_new",
       .help = "The MLP's activation function"},
      {.name = "dropout",
       .field = &ModelConfig::dropout,
       .type = rate,
       .is_always_saved = true,
       .on_resume = OnResume::may_change,
       .profile = ProfileEffect::zero_or_not,
       .help = "The dropout rate in the residual branches"},
      {.name = "attention_dropout",
       .field = &ModelConfig::attention_dropout,
       .type = rate,
       .default_value = same_as_dropout,
       .on_resume = OnResume::may_change,
       .profile = ProfileEffect::zero_or_not,
       .help = "The dropout rate on the attention weights"},
      {.name = "embedding_dropout",
       .field = &ModelConfig::embedding_dropout,
       .type = rate,
       .default_value = same_as_dropout,
       .on_resume = OnResume::may_change,
       .profile = ProfileEffect::zero_or_not,
       .help = "The dropout rate on the embeddings"},
      {.name = "norm_eps",
       .field = &ModelConfig::norm_eps,
       .type = ModelKey::Real(),
       .default_value = 1e-5,
       .profile = ProfileEffect::none,
       .help = "The epsilon that each norm adds to the variance"},
  };
}

std::vector<ModelKey> keys_of_some_families() {
  using Integer = ModelKey::Integer;
  return {
      {.name = "kv_heads",
       .field = &ModelConfig::kv_heads,
       .type = Integer(),
       .default_value = [](const ModelConfig& model) { return model.heads; },
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of key/value heads, for grouped-query attention"},
      {.name = "head_size",
       .field = &ModelConfig::head_size,
       .type = Integer{.max = 1 << 12},
       // Where the heads do not divide the width there is no default, so a manifest must keep the key.
       .default_value =
           [](const ModelConfig& model) {
             return model.heads > 0 && model.hidden % model.heads == 0 ? model.hidden / model.heads : 0;
           },
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of features in one head"},
      {.name = "pad_token",
       .field = &ModelConfig::pad_token,
       .type = Integer{.min = 0},
       .on_resume = OnResume::may_change,
       .help = "The padding token, whose embedding is not trained by looking it up"},
      {.name = "window",
       .field = &ModelConfig::window,
       .type = Integer(),
       .help = "The sliding window: how many positions each one attends to, itself included"},
      {.name = "target_sequence",
       .field = &ModelConfig::target_sequence,
       .type = Integer{.max = 1 << 21},
       .on_resume = OnResume::may_change,
       .help = "The number of tokens in a target"},
      {.name = "classes",
       .field = &ModelConfig::classes,
       .type = Integer(),
       .is_required = true,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of classes"},
      {.name = "image_size",
       .field = &ModelConfig::image_size,
       .type = Integer{.max = 1 << 13},
       .on_resume = OnResume::may_change,
       .help = "The number of pixels on a side of an image"},
      {.name = "norm_group",
       .field = &ModelConfig::norm_group,
       .type = Integer(),
       .on_resume = OnResume::may_change,
       .help = "The number of samples that BatchNorm normalises together"},
  };
}

}  // namespace

ModelKey common_key(std::string_view name, const ModelDefault& default_value) {
  for (const std::vector<ModelKey>& keys : {keys_of_every_transformer(), keys_of_some_families()}) {
    const auto found = std::ranges::find(keys, name, &ModelKey::name);
    if (found == keys.end()) {
      continue;
    }
    ModelKey key = *found;
    if (default_value) {
      key.default_value = default_value;
    }
    return key;
  }
  throw failure("a model family asks for the common key {}, but there is none of that name", name);
}

std::vector<ModelKey> transformer_keys(const std::vector<ModelKey>& more) {
  std::vector<ModelKey> keys = keys_of_every_transformer();
  for (const ModelKey& key : more) {
    const auto earlier = std::ranges::find(keys, key.name, &ModelKey::name);
    if (earlier != keys.end()) {
      *earlier = key;
    } else {
      keys.push_back(key);
    }
  }
  return keys;
}

}  // namespace braid::models

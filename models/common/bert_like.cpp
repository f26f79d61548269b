#include "models/common/bert_like.h"

#include <ATen/ops/arange.h>

#include "parallel/nn/micro_batch.h"

namespace braid::models {
namespace {

using at::Tensor;

struct BertKeys {
  int64_t token_types = 0;
};

// How many of `flags` are set so far, within each sequence.
Tensor running_count(const Tensor& flags, const Context& context) {
  Tensor counts = flags.cumsum(1);
  const PackedRow* row = context.packed_row();
  if (row == nullptr || context.trace != nullptr) {
    return counts;
  }
  const Tensor starts = at::arange(flags.size(1), row->positions.options()).sub_(row->positions);
  return counts.sub(counts.sub(flags.to(at::kLong)).index_select(1, starts));
}

class BertEmbedding final : public Block {
 public:
  BertEmbedding(const Scope& scope, const ModelConfig& config, const TokenTable& table,
                int64_t position_padding)
      : pad_(position_padding),
        tokens_(table.embedding(scope)),
        positions_(scope / "positions", config.positions + pad_ + 1, config.hidden,
                   {.frozen_row = pad_, .is_divided = false}),
        types_(scope / "types", config.own<BertKeys>().token_types, config.hidden, {.is_divided = false}),
        norm_(scope / "norm", config.hidden, {.epsilon = config.norm_eps}),
        dropout_(scope / "dropout", config.embedding_dropout) {}

  std::vector<std::string> inputs() const override { return {}; }

  // Every token is of the first type.
  Values forward(const Values& /*inputs*/, const Context& context) const override {
    const Tensor& tokens = context.field("tokens");
    const Tensor is_counted = tokens.ne(pad_);
    const Tensor position_ids = running_count(is_counted, context).mul(is_counted).add(pad_);
    const Tensor typed = add(tokens_(tokens, context), types_(tokens.mul(0), context), context);
    return {{"hidden",
             dropout_(norm_(add(typed, positions_(position_ids, context), context), context), context)}};
  }

 private:
  int64_t pad_;
  TokenEmbedding tokens_;
  TokenEmbedding positions_;
  TokenEmbedding types_;
  Norm norm_;
  Dropout dropout_;
};

class BertHead final : public Block {
 public:
  BertHead(const Scope& scope, const ModelConfig& config, const TokenTable& table, Activation activation)
      : vocab_(config.vocab),
        activation_(activation),
        dense_(scope / "dense", config.hidden, config.hidden),
        norm_(scope / "norm", config.hidden, {.epsilon = config.norm_eps}),
        output_(table.output(scope, /*has_bias=*/true)) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& all_positions) const override {
    const auto [hidden, targets, context] =
        at_target_positions(inputs.at("hidden"), all_positions.field("targets"), all_positions);
    const Tensor x = norm_(activate(activation_, dense_(hidden, context), context), context);
    return predict_tokens(output_, x, targets, vocab_, context);
  }

 private:
  int64_t vocab_;
  Activation activation_;
  Linear dense_;
  Norm norm_;
  ColumnLinear output_;
};

}  // namespace

std::vector<ModelKey> bert_like_keys(int token_types, const std::vector<ModelKey>& more) {
  std::vector<ModelKey> keys = {common_key("activation", "gelu"),
                                common_key("pad_token"),
                                {.name = "token_types",
                                 .field = &BertKeys::token_types,
                                 .type = ModelKey::Integer(),
                                 .default_value = token_types,
                                 .on_resume = OnResume::fixed_by_shapes,
                                 .help = "The number of rows in the table of token types"}};
  keys.insert(keys.end(), more.begin(), more.end());
  return transformer_keys(keys);
}

void validate_bert_like(const GivenModelKeys& given, const ModelConfig& config) {
  if (!config.activation.empty() && is_gated(activation_named(config.activation))) {
    throw given.reject("activation", "this family's cannot be gated");
  }
}

void build_bert_like(Model& model, const ModelConfig& config, const BertLikeOptions& options) {
  model.add_field("tokens", sequence_field(config.sequence));
  model.add_field("targets", sequence_field(config.sequence));
  model.add_field("length", {});
  TransformerConfig layer = standard_layer(config);
  layer.post_norm = true;
  layer.attention.causal = false;
  layer.attention.length_field = "length";

  const TokenTable table(model, config);
  model.add<BertEmbedding>("embedding", "embedding", config, table, options.position_padding);
  for (int64_t index = 0; index < config.layers; ++index) {
    model.add<TransformerLayer>("layer." + std::to_string(index), "layer", layer);
  }
  model.add<BertHead>("head", "head", config, table, options.head_activation.value_or(layer.activation));
}

ModelConfig bert_like_preset(int64_t vocab, int64_t layers, int64_t hidden, int64_t heads, int64_t mlp) {
  return {.layers = layers,
          .hidden = hidden,
          .heads = heads,
          .vocab = vocab,
          .sequence = 512,
          .mlp = mlp,
          .positions = 512};
}

void map_bert_like_config(ConfigMapper& keys, ModelConfig& model) {
  keys.size("hidden_size", model.hidden, 768);
  keys.size("num_hidden_layers", model.layers, 12, max_layers);
  keys.size("num_attention_heads", model.heads, 12);
  keys.size("intermediate_size", model.mlp, 3072);
  keys.size("type_vocab_size", model.own<BertKeys>().token_types, 2);
  keys.ungated_activation("hidden_act", model.activation, "gelu");
  keys.rate("hidden_dropout_prob", model.dropout, 0.1);
  keys.rate("attention_probs_dropout_prob", model.attention_dropout, 0.1);
  keys.number("layer_norm_eps", model.norm_eps, 1e-12);
  keys.tied_embeddings(model.tie_embeddings, true);
  keys.require("position_embedding_type", "absolute");
  keys.require("is_decoder", false);
}

TensorNames bert_like_tensor_names(const ModelConfig& config, const std::string& body,
                                   const std::string& head) {
  TensorNames names{.modules = {{"embedding.tokens", body + ".embeddings.word_embeddings"},
                                {"embedding.positions", body + ".embeddings.position_embeddings"},
                                {"embedding.types", body + ".embeddings.token_type_embeddings"},
                                {"embedding.norm", body + ".embeddings.LayerNorm"},
                                {"head.output", config.tie_embeddings == true ? head : head + ".decoder"}},
                    .output_weight = head + ".decoder.weight"};
  names.add_layers(config.layers, "layer", body + ".encoder.layer",
                   {{"attention.q", "attention.self.query"},
                    {"attention.k", "attention.self.key"},
                    {"attention.v", "attention.self.value"},
                    {"attention.out", "attention.output.dense"},
                    {"attention_norm", "attention.output.LayerNorm"},
                    {"mlp.up", "intermediate.dense"},
                    {"mlp.down", "output.dense"},
                    {"mlp_norm", "output.LayerNorm"}});
  // transformers has the output layer's bias under two names.
  const std::string bias = head + ".bias";
  const std::string decoder_bias = head + ".decoder.bias";
  names.alternatives = {{bias, {decoder_bias}}, {decoder_bias, {bias}}};
  names.copies = {{decoder_bias, bias}};
  return names;
}

}  // namespace braid::models

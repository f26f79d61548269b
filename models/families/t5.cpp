// T5: an encoder and a decoder, with RMSNorm, no biases, scores that are not scaled, and one table of
// position biases for each stack. The encoder's output is the value "memory", which stays live across
// pipeline cuts.
#include <cmath>

#include "models/common/text.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

float inverse_root(int64_t size) { return 1 / std::sqrt(static_cast<float>(size)); }

// The end of a stack.
class FinalNorm {
 public:
  FinalNorm(const Scope& scope, const ModelConfig& config)
      : norm_(scope / "norm", config.hidden, {.centered = false, .epsilon = config.norm_eps}),
        dropout_(scope / "norm_dropout", config.dropout) {}

  Tensor operator()(const Tensor& x, const Context& context) const {
    return dropout_(norm_(x, context), context);
  }

 private:
  Norm norm_;
  Dropout dropout_;
};

// The start of a stack. The decoder's also ends the encoder.
class T5Embedding final : public Block {
 public:
  T5Embedding(const Scope& scope, const ModelConfig& config, const TokenTable& table, bool is_decoder)
      : tokens_(table.embedding(scope)), dropout_(scope / "dropout", config.embedding_dropout) {
    if (is_decoder) {
      encoder_end_.emplace(scope, config);
    }
  }

  std::vector<std::string> inputs() const override {
    return std::vector<std::string>(encoder_end_ ? 1 : 0, "hidden");
  }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor& tokens = context.field(encoder_end_ ? "target_tokens" : "tokens");
    Values outputs{{"hidden", dropout_(tokens_(tokens, context), context)}};
    if (encoder_end_) {
      outputs["memory"] = (*encoder_end_)(inputs.at("hidden"), context);
    }
    return outputs;
  }

 private:
  TokenEmbedding tokens_;
  Dropout dropout_;
  std::optional<FinalNorm> encoder_end_;
};

class T5Head final : public Block {
 public:
  T5Head(const Scope& scope, const ModelConfig& config, const TokenTable& table)
      : vocab_(config.vocab),
        is_scaled_(config.scale_output == true),
        end_(scope, config),
        output_(table.output(scope)) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    Tensor x = end_(inputs.at("hidden"), context);
    if (is_scaled_) {
      x = scale(x, 1 / std::sqrt(static_cast<double>(x.size(2))), context);
    }
    return predict_tokens(output_, x, context.field("targets"), vocab_, context);
  }

 private:
  int64_t vocab_;
  bool is_scaled_;
  FinalNorm end_;
  ColumnLinear output_;
};

// The small initial queries stand in for the scaling of scores.
TransformerConfig layer_of(const ModelConfig& config) {
  TransformerConfig layer = usual_layer(config);
  layer.norm.centered = false;
  layer.mlp_dropout = config.dropout;
  layer.up = layer.attention.input = {.bias = false, .deviation = inverse_root(config.hidden)};
  layer.down = {.bias = false, .deviation = inverse_root(config.mlp)};
  layer.attention.output = {.bias = false, .deviation = inverse_root(config.heads * config.head_size)};
  layer.attention.query_gain = inverse_root(config.head_size);
  layer.attention.scales = false;
  layer.attention.length_field = "length";
  return layer;
}

void add_stack(Model& model, const ModelConfig& config, bool is_decoder) {
  const std::string name = is_decoder ? "decoder" : "encoder";
  TransformerConfig layer = layer_of(config);
  layer.attention.causal = layer.reads_memory = is_decoder;
  layer.attention.bias.emplace(model.shared_scope(name + ".positions"), config.heads, config.position_buckets,
                               config.max_distance, inverse_root(config.hidden));
  for (int64_t index = 0; index < (is_decoder ? config.decoder_layers : config.layers); ++index) {
    model.add<TransformerLayer>(fmt::format("{}.{}", name, index), name + " layer", layer);
  }
}

void complete_t5(ModelConfig& config) {
  if (config.activation.empty()) {
    config.activation = "relu";
  }
  if (config.norm_eps == 0) {
    config.norm_eps = 1e-6;
  }
  if (config.decoder_layers == 0) {
    config.decoder_layers = config.layers;
  }
  // Enough for span corruption's targets.
  if (config.target_sequence == 0) {
    config.target_sequence = ceil_div(config.sequence, 4) + 2;
  }
  config.scale_output = config.scale_output.value_or(config.tie_embeddings.value_or(true));
}

void build_t5(Model& model, const ModelConfig& config) {
  if (config.max_distance <= config.position_buckets / 2) {
    throw bad_input("model.max_distance is {}, but it must exceed half of model.position_buckets",
                    config.max_distance);
  }
  model.add_field("tokens", {{config.sequence}});
  model.add_field("length", {});
  model.add_field("target_tokens", {{config.target_sequence}});
  model.add_field("targets", {{config.target_sequence}});
  const TokenTable table(model, config, /*is_shared=*/true,
                         config.scale_output == false && config.tie_embeddings == true ? 0.02F : 1);
  model.add<T5Embedding>("embedding", "embedding", config, table, /*is_decoder=*/false);
  add_stack(model, config, /*is_decoder=*/false);
  model.add<T5Embedding>("bridge", "bridge", config, table, /*is_decoder=*/true);
  add_stack(model, config, /*is_decoder=*/true);
  model.add<T5Head>("head", "head", config, table);
}

}  // namespace

Family t5() {
  return {
      "t5",
      Task::source_to_target,
      {"decoder_layers", "target_sequence", "head_size", "position_buckets", "max_distance", "scale_output"},
      complete_t5,
      build_t5};
}

}  // namespace braid

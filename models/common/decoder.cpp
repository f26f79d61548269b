#include "models/common/decoder.h"

namespace braid::models {
namespace {

class EmbeddingBlock final : public Block {
 public:
  EmbeddingBlock(const Scope& scope, const ModelConfig& config, const DecoderConfig& decoder,
                 const TokenTable& table)
      : tokens_(table.embedding(scope)),
        multiplier_(decoder.embedding_multiplier),
        dropout_(scope / "dropout", config.embedding_dropout) {
    if (table.width() != config.hidden) {
      project_in_.emplace(scope / "projection", table.width(), config.hidden, LinearOptions{.bias = false});
    }
    if (decoder.learns_positions) {
      positions_.emplace(scope / "positions", config.positions, config.hidden, 0.02F,
                         decoder.unused_positions);
    }
  }

  std::vector<std::string> inputs() const override { return {}; }

  Values forward(const Values& /*inputs*/, const Context& context) const override {
    at::Tensor x = tokens_(context.field("tokens"), context);
    if (multiplier_ != 1) {
      x = scale(x, multiplier_, context);
    }
    if (project_in_) {
      x = (*project_in_)(x, context);
    }
    if (positions_) {
      x = (*positions_)(x, context);
    }
    return {{"hidden", dropout_(x, context)}};
  }

 private:
  TokenEmbedding tokens_;
  double multiplier_;
  std::optional<Linear> project_in_;
  std::optional<PositionEmbedding> positions_;
  Dropout dropout_;
};

class HeadBlock final : public Block {
 public:
  HeadBlock(const Scope& scope, const ModelConfig& config, const DecoderConfig& decoder,
            const TokenTable& table)
      : vocab_(config.vocab, decoder.logit_cap),
        multiplier_(decoder.logit_multiplier),
        output_(table.output(scope)) {
    if (const TransformerConfig& layer = decoder.layers.front().second; !layer.post_norm) {
      norm_.emplace(scope / "norm", config.hidden, layer.norm);
    }
    if (table.width() != config.hidden) {
      project_out_.emplace(scope / "projection", config.hidden, table.width(), LinearOptions{.bias = false});
    }
  }

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    at::Tensor x = inputs.at("hidden");
    if (norm_) {
      x = (*norm_)(x, context);
    }
    if (project_out_) {
      x = (*project_out_)(x, context);
    }
    // The output layer has no bias, so this scales the logits, at a fraction of the cost.
    if (multiplier_ != 1) {
      x = scale(x, multiplier_, context);
    }
    return predict_tokens(output_, x, context.field("targets"), vocab_, context);
  }

 private:
  OutputVocabulary vocab_;
  double multiplier_;
  std::optional<Norm> norm_;
  std::optional<Linear> project_out_;
  ColumnLinear output_;
};

}  // namespace

void build_decoder(Model& model, const ModelConfig& config, const DecoderConfig& decoder) {
  model.add_field("tokens", sequence_field(config.sequence));
  model.add_field("targets", sequence_field(config.sequence));
  model.allow_context_parallelism(config.heads);
  const TokenTable table(model, config, {.width = decoder.embedding_size});
  model.add<EmbeddingBlock>("embedding", "embedding", config, decoder, table);
  for (int64_t index = 0; index < config.layers; ++index) {
    const auto& [kind, layer] = decoder.layers[index % decoder.layers.size()];
    model.add<TransformerLayer>("layer." + std::to_string(index), kind, layer);
  }
  model.add<HeadBlock>("head", "head", config, decoder, table);
}

}  // namespace braid::models

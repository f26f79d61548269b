#include "models/decoder.h"

#include "parallel/layers/vocabulary.h"

namespace braid {
namespace {

using SharedTable = std::optional<TokenEmbedding>;

TokenEmbedding token_table(const Scope& scope, const DecoderConfig& config) {
  return {scope, config.vocab, config.layer.attention.hidden, config.layer.input.deviation};
}

ColumnLinear output_layer(const Scope& scope, const DecoderConfig& config) {
  return {scope,
          config.layer.attention.hidden,
          {{"output", vocabulary_features(config.vocab)}},
          {.bias = false, .deviation = config.layer.input.deviation}};
}

class EmbeddingBlock final : public Block {
 public:
  EmbeddingBlock(const Scope& scope, const DecoderConfig& config, const SharedTable& shared)
      : tokens_(shared ? *shared : token_table(scope / "tokens", config)),
        dropout_(scope / "dropout", config.layer.attention.dropout) {
    if (config.learned_positions > 0) {
      positions_.emplace(scope / "positions", config.learned_positions, config.layer.attention.hidden,
                         config.layer.input.deviation);
    }
  }

  std::vector<std::string> inputs() const override { return {}; }

  Values forward(const Values& /*inputs*/, const Context& context) const override {
    at::Tensor x = tokens_(context.field("tokens"), context);
    if (positions_) x = (*positions_)(x, context);
    return {{"hidden", dropout_(x, context)}};
  }

 private:
  TokenEmbedding tokens_;
  std::optional<PositionEmbedding> positions_;
  Dropout dropout_;
};

class HeadBlock final : public Block {
 public:
  HeadBlock(const Scope& scope, const DecoderConfig& config, const SharedTable& shared)
      : vocab_(config.vocab),
        norm_(scope / "norm", config.layer.attention.hidden, config.layer.norm),
        output_(shared ? ColumnLinear(shared->weight()) : output_layer(scope, config)) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const at::Tensor logits = output_(norm_(inputs.at("hidden"), context), context);
    return {{loss_value, cross_entropy(logits, context.field("targets"), vocab_, context)}};
  }

 private:
  int64_t vocab_;
  Norm norm_;
  ColumnLinear output_;
};

}  // namespace

std::unique_ptr<Model> decoder(const DecoderConfig& config, Precision precision) {
  auto model = std::make_unique<Model>(
      precision, std::map<std::string, Shape>{{"tokens", {config.sequence}}, {"targets", {config.sequence}}});
  SharedTable shared;
  if (config.tie_embeddings) shared = token_table(model->shared_scope("embedding.tokens"), config);
  model->add<EmbeddingBlock>("embedding", "embedding", config, shared);
  for (int64_t index = 0; index < config.layers; ++index) {
    model->add<TransformerLayer>("layer." + std::to_string(index), "layer", config.layer);
  }
  model->add<HeadBlock>("head", "head", config, shared);
  return model;
}

}  // namespace braid

// BERT: a post-norm encoder that guesses masked tokens. RoBERTa differs in how it counts positions.
#include "models/common/text.h"

namespace braid {
namespace {

using at::Tensor;

class BertEmbedding final : public Block {
 public:
  BertEmbedding(const Scope& scope, const ModelConfig& config, const TokenTable& table)
      : pad_(config.family == "roberta" ? config.pad_token : -1),
        tokens_(table.embedding(scope)),
        positions_(scope / "positions", config.positions + pad_ + 1, config.hidden,
                   {.frozen_row = pad_, .is_divided = false}),
        types_(scope / "types", config.token_types, config.hidden, {.is_divided = false}),
        norm_(scope / "norm", config.hidden, {.epsilon = config.norm_eps}),
        dropout_(scope / "dropout", config.embedding_dropout) {}

  std::vector<std::string> inputs() const override { return {}; }

  // RoBERTa's positions count from the pad id + 1, and skip padding. BERT's are the same with a pad id of -1.
  // Every token is of the first type.
  Values forward(const Values& /*inputs*/, const Context& context) const override {
    const Tensor& tokens = context.field("tokens");
    const Tensor counts = tokens.ne(pad_);
    const Tensor places = counts.cumsum(1).mul(counts).add(pad_);
    const Tensor typed = add(tokens_(tokens, context), types_(tokens.mul(0), context), context);
    return {{"hidden", dropout_(norm_(add(typed, positions_(places, context), context), context), context)}};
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
  BertHead(const Scope& scope, const ModelConfig& config, const TokenTable& table)
      : vocab_(config.vocab),
        activation_(config.family == "roberta" ? Activation::gelu : usual_layer(config).activation),
        dense_(scope / "dense", config.hidden, config.hidden),
        norm_(scope / "norm", config.hidden, {.epsilon = config.norm_eps}),
        output_(table.output(scope, /*has_bias=*/true)) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor x = norm_(activate(activation_, dense_(inputs.at("hidden"), context), context), context);
    return predict_tokens(output_, x, context.field("targets"), vocab_, context);
  }

 private:
  int64_t vocab_;
  Activation activation_;
  Linear dense_;
  Norm norm_;
  ColumnLinear output_;
};

void complete_bert(ModelConfig& config) {
  const bool is_roberta = config.family == "roberta";
  if (config.activation.empty()) {
    config.activation = "gelu";
  }
  if (config.token_types == 0) {
    config.token_types = is_roberta ? 1 : 2;
  }
  if (config.norm_eps == 0 && !is_roberta) {
    config.norm_eps = 1e-12;
  }
  if (config.pad_token < 0 && is_roberta) {
    config.pad_token = 1;
  }
  config.post_norm = true;
}

void build_bert(Model& model, const ModelConfig& config) {
  model.add_field("tokens", {{config.sequence}});
  model.add_field("targets", {{config.sequence}});
  model.add_field("length", {});
  TransformerConfig layer = usual_layer(config);
  layer.attention.causal = false;
  layer.attention.length_field = "length";

  const TokenTable table(model, config, /*is_shared=*/false);
  model.add<BertEmbedding>("embedding", "embedding", config, table);
  for (int64_t index = 0; index < config.layers; ++index) {
    model.add<TransformerLayer>("layer." + std::to_string(index), "layer", layer);
  }
  model.add<BertHead>("head", "head", config, table);
}

}  // namespace

Family bert() {
  return {"bert", Task::masked_tokens, {"token_types", "pad_token"}, complete_bert, build_bert};
}

Family roberta() { return {"roberta", Task::masked_tokens, bert().keys, complete_bert, build_bert}; }

}  // namespace braid

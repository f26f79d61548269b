#include "models/hugging_face/names.h"

#include <algorithm>

#include "models/families.h"
#include "models/hugging_face/config.h"
#include "support/error.h"

namespace braid {
namespace {

// Braid's names and transformers', without the ".weight" or ".bias".
using Names = std::map<std::string, std::string>;

// `ours` and `theirs` come before each layer's number.
void add_layers(Names& names, int64_t count, const std::string& ours, const std::string& theirs,
                const Names& parts) {
  for (int64_t layer = 0; layer < count; ++layer) {
    for (const auto& [our_part, their_part] : parts) {
      names[fmt::format("{}.{}.{}", ours, layer, our_part)] =
          fmt::format("{}.{}.{}", theirs, layer, their_part);
    }
  }
}

// `pattern` makes their name of q, k or v.
Names with_attention(Names parts, const std::string& ours, const std::string& pattern,
                     const std::string& out) {
  for (const char* part : {"q", "k", "v"}) {
    parts[ours + "." + part] = fmt::format(fmt::runtime(pattern), part);
  }
  parts[ours + ".out"] = out;
  return parts;
}

Names gpt_names(const ModelConfig& config) {
  Names names{{"embedding.tokens", "transformer.wte"},
              {"embedding.positions", "transformer.wpe"},
              {"head.norm", "transformer.ln_f"},
              {"head.output", "lm_head"}};
  const Names parts{
      {"attention_norm", "ln_1"}, {"mlp_norm", "ln_2"}, {"mlp.up", "mlp.c_fc"}, {"mlp.down", "mlp.c_proj"}};
  add_layers(names, config.layers, "layer", "transformer.h",
             config.family == "gpt2"
                 ? with_attention(parts, "attention", "attn.c_attn", "attn.c_proj")
                 : with_attention(parts, "attention", "attn.attention.{}_proj", "attn.attention.out_proj"));
  return names;
}

Names opt_names(const ModelConfig& config) {
  Names names{{"embedding.tokens", "model.decoder.embed_tokens"},
              {"embedding.positions", "model.decoder.embed_positions"},
              {"embedding.projection", "model.decoder.project_in"},
              {"head.projection", "model.decoder.project_out"},
              {"head.norm", "model.decoder.final_layer_norm"},
              {"head.output", "lm_head"}};
  const Names parts{{"attention_norm", "self_attn_layer_norm"},
                    {"mlp_norm", "final_layer_norm"},
                    {"mlp.up", "fc1"},
                    {"mlp.down", "fc2"}};
  add_layers(names, config.layers, "layer", "model.decoder.layers",
             with_attention(parts, "attention", "self_attn.{}_proj", "self_attn.out_proj"));
  return names;
}

Names llama_names(const ModelConfig& config) {
  Names names{
      {"embedding.tokens", "model.embed_tokens"}, {"head.norm", "model.norm"}, {"head.output", "lm_head"}};
  const Names parts{{"attention_norm", "input_layernorm"},
                    {"mlp_norm", "post_attention_layernorm"},
                    {"mlp.gate", "mlp.gate_proj"},
                    {"mlp.up", "mlp.up_proj"},
                    {"mlp.down", "mlp.down_proj"}};
  add_layers(names, config.layers, "layer", "model.layers",
             with_attention(parts, "attention", "self_attn.{}_proj", "self_attn.o_proj"));
  return names;
}

bool is_bert(const ModelConfig& config) { return config.family == "bert" || config.family == "roberta"; }

std::string bert_head(const ModelConfig& config) {
  return config.family == "bert" ? "cls.predictions" : "lm_head";
}

Names bert_names(const ModelConfig& config) {
  const std::string embeddings = config.family + ".embeddings.";
  const bool is_original = config.family == "bert";
  Names names{{"embedding.tokens", embeddings + "word_embeddings"},
              {"embedding.positions", embeddings + "position_embeddings"},
              {"embedding.types", embeddings + "token_type_embeddings"},
              {"embedding.norm", embeddings + "LayerNorm"},
              {"head.dense", is_original ? "cls.predictions.transform.dense" : "lm_head.dense"},
              {"head.norm", is_original ? "cls.predictions.transform.LayerNorm" : "lm_head.layer_norm"},
              {"head.output", bert_head(config) + (config.tie_embeddings == true ? "" : ".decoder")}};
  add_layers(names, config.layers, "layer", config.family + ".encoder.layer",
             {{"attention.q", "attention.self.query"},
              {"attention.k", "attention.self.key"},
              {"attention.v", "attention.self.value"},
              {"attention.out", "attention.output.dense"},
              {"attention_norm", "attention.output.LayerNorm"},
              {"mlp.up", "intermediate.dense"},
              {"mlp.down", "output.dense"},
              {"mlp_norm", "output.LayerNorm"}});
  return names;
}

Names t5_names(const ModelConfig& config) {
  Names names{{"embedding.tokens", "shared"},
              {"bridge.norm", "encoder.final_layer_norm"},
              {"head.norm", "decoder.final_layer_norm"},
              {"head.output", "lm_head"}};
  const bool is_gated = config.activation.ends_with("glu");
  for (const std::string stack : {"encoder", "decoder"}) {
    const std::string mlp = stack == "encoder" ? "layer.1." : "layer.2.";
    Names parts{{"attention_norm", "layer.0.layer_norm"},
                {"cross_norm", "layer.1.layer_norm"},
                {"mlp_norm", mlp + "layer_norm"},
                {"mlp.gate", mlp + "DenseReluDense.wi_0"},
                {"mlp.up", mlp + (is_gated ? "DenseReluDense.wi_1" : "DenseReluDense.wi")},
                {"mlp.down", mlp + "DenseReluDense.wo"}};
    parts = with_attention(parts, "attention", "layer.0.SelfAttention.{}", "layer.0.SelfAttention.o");
    parts = with_attention(parts, "cross", "layer.1.EncDecAttention.{}", "layer.1.EncDecAttention.o");
    add_layers(names, stack == "encoder" ? config.layers : config.decoder_layers, stack, stack + ".block",
               parts);
    names[stack + ".positions"] = stack + ".block.0.layer.0.SelfAttention.relative_attention_bias";
  }
  return names;
}

Names names_of(const ModelConfig& config) {
  if (config.family.starts_with("gpt")) {
    return gpt_names(config);
  }
  if (is_bert(config)) {
    return bert_names(config);
  }
  return config.family == "opt"  ? opt_names(config)
         : config.family == "t5" ? t5_names(config)
                                 : llama_names(config);
}

}  // namespace

Shape ForeignTensor::shape(const ModelSpec& spec) const {
  Shape stacked = spec.parameters[parameters.front()].shape;
  for (size_t part = 1; part < parameters.size(); ++part) {
    stacked[0] += spec.parameters[parameters[part]].shape[0];
  }
  if (is_transposed) {
    std::ranges::reverse(stacked);
  }
  return stacked;
}

std::vector<ForeignTensor> foreign_tensors(const ModelConfig& config, const ModelSpec& spec) {
  const bool is_renamed = has_hugging_face_form(config);
  const Names names = is_renamed ? names_of(completed(config)) : Names();
  std::vector<ForeignTensor> tensors;
  for (int index = 0; index < std::ssize(spec.parameters); ++index) {
    const ParameterSpec& parameter = spec.parameters[index];
    const size_t dot = parameter.name.rfind('.');
    const std::string layer = parameter.name.substr(0, dot);
    if (is_renamed && !names.contains(layer)) {
      throw bad_input(
          "the model has {}, but transformers' {} has no such layer; check the keys beside model.from", layer,
          config.family);
    }
    const std::string name = is_renamed ? names.at(layer) + parameter.name.substr(dot) : parameter.name;
    // GPT-2's layers store their matrices as [inputs, outputs].
    const bool is_transposed =
        config.family == "gpt2" && parameter.name.starts_with("layer.") && parameter.shape.size() == 2;
    if (tensors.empty() || tensors.back().name != name) {
      tensors.push_back({name, {}, is_transposed});
    }
    tensors.back().parameters.push_back(index);
    // To transformers 4, a T5 whose output is not scaled is not tied either.
    if (name == "shared.weight" && config.tie_embeddings != false && config.scale_output == false) {
      tensors.push_back({"lm_head.weight", {index}, false, /*is_copy=*/true});
    }
    if (name.ends_with(".decoder.bias") && is_renamed) {
      tensors.push_back({bert_head(config) + ".bias", {index}, false, /*is_copy=*/true});
    }
  }
  return tensors;
}

std::vector<std::string> spellings_of(const std::string& name, const ModelConfig& config, bool tied) {
  std::vector<std::string> embedding{names_of(completed(config)).at("embedding.tokens") + ".weight"};
  if (config.family == "t5") {
    embedding.insert(embedding.end(), {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"});
  }
  const std::string head = is_bert(config) ? bert_head(config) + ".decoder" : "lm_head";
  std::vector<std::string> names{name};
  if (name == embedding.front()) {
    names = embedding;
  }
  if (tied && name == embedding.front()) {
    names.push_back(head + ".weight");
  }
  if (tied && name == head + ".weight") {
    names.insert(names.end(), embedding.begin(), embedding.end());
  }
  const std::string bias = bert_head(config) + ".bias";
  if (name == bias || name == head + ".bias") {
    names.push_back(name == bias ? head + ".bias" : bias);
  }
  for (const auto& [usual, old] :
       {std::pair("LayerNorm.weight", "LayerNorm.gamma"), {"LayerNorm.bias", "LayerNorm.beta"}}) {
    if (name.ends_with(usual)) {
      names.push_back(name.substr(0, name.rfind(usual)) + old);
    }
  }
  // A model that was saved without its head lacks the first part of each name.
  for (const std::string& full : std::vector(names)) {
    if (full.starts_with("transformer.") || full.starts_with("model.")) {
      names.push_back(full.substr(full.find('.') + 1));
    }
  }
  return names;
}

}  // namespace braid

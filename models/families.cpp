#include "models/families.h"

#include <algorithm>

#include "parallel/nn/model.h"
#include "support/error.h"

namespace braid {
namespace {

std::vector<Family>& families() {
  static std::vector all = {gpt2(),    gpt_neo(), opt(),     llama(), qwen2(),
                            mistral(), bert(),    roberta(), t5(),    wideresnet()};
  return all;
}

}  // namespace

std::vector<std::string> family_names() {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    names.push_back(family.name);
  }
  return names;
}

const Family& family_named(std::string_view name) {
  const auto found = std::ranges::find(families(), name, &Family::name);
  if (found == families().end()) {
    throw bad_input("this program has no model family \"{}\"", name);
  }
  return *found;
}

void add_family(Family family) {
  if (std::ranges::count(families(), family.name, &Family::name) > 0) {
    throw failure("the program adds a model \"{}\", but there is one of that name", family.name);
  }
  families().push_back(std::move(family));
}

ModelConfig completed(ModelConfig config) {
  const Family& family = family_named(config.family);
  if (family.complete) {
    family.complete(config);
  }
  if (config.norm_eps == 0) {
    config.norm_eps = 1e-5;
  }
  if (!family.is_transformer()) {
    return config;
  }
  if (config.kv_heads == 0) {
    config.kv_heads = config.heads;
  }
  if (config.head_size == 0) {
    config.head_size = config.hidden / std::max<int64_t>(1, config.heads);
  }
  if (config.mlp == 0) {
    config.mlp = 4 * config.hidden;
  }
  if (config.embedding_size == 0) {
    config.embedding_size = config.hidden;
  }
  if (config.activation.empty()) {
    config.activation = "gelu_new";
  }
  if (config.attention_dropout < 0) {
    config.attention_dropout = config.dropout;
  }
  if (config.embedding_dropout < 0) {
    config.embedding_dropout = config.dropout;
  }
  config.positions = std::max(config.positions, config.sequence);
  config.tie_embeddings = config.tie_embeddings.value_or(true);
  config.post_norm = config.post_norm.value_or(false);
  return config;
}

std::unique_ptr<Model> build_model(const ModelConfig& config, Precision precision) {
  auto model = std::make_unique<Model>(precision);
  family_named(config.family).build(*model, completed(config));
  model->check();
  return model;
}

}  // namespace braid

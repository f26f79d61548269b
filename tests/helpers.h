// Scratch folders, a matcher for errors, and small models and jobs.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <initializer_list>

#include "device.h"
#include "fails_with.h"
#include "models/families.h"
#include "support/error.h"

namespace braid {

/// A folder that lasts as long as this object.
class Scratch {
 public:
  Scratch() {
    std::string name = std::filesystem::temp_directory_path() / "braid-test-XXXXXX";
    path_ = ::mkdtemp(name.data());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path_); }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

  std::filesystem::path write(const std::string& name, const std::string& content) const {
    std::ofstream(path_ / name, std::ios::binary) << content;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

/// Sets any key of the model's family, even one that only its own file can name the field of.
inline void set_model_key(models::ModelConfig& model, const std::string& key,
                          const models::ModelValue& value) {
  models::family_named(model.family).find_key(key)->field.set(model, value);
}

/// `form` is the depth of the CIFAR form, or the stages of the large one. `model` has the common keys.
inline models::ModelConfig wideresnet_model(const models::ModelValue& form, int64_t width,
                                            models::ModelConfig model) {
  model.family = "wideresnet";
  set_model_key(model, std::holds_alternative<int64_t>(form) ? "depth" : "stages", form);
  set_model_key(model, "width", width);
  return model;
}

/// A small model whose sizes are divisible by none of 2, 3 and 4 ranks.
inline models::ModelConfig awkward_model(const std::string& family, bool tied = true) {
  if (family == "wideresnet") {
    return wideresnet_model(std::vector<int64_t>{2, 2}, 7,
                            {.dropout = 0.15, .classes = 5, .image_size = 13, .norm_group = 3});
  }
  const bool rotates = models::family_named(family).find_key("rope_theta") != nullptr;
  models::ModelConfig model{.family = family,
                            .layers = 5,
                            .hidden = rotates ? 20 : 21,
                            .heads = rotates ? 10 : 7,
                            .kv_heads = rotates ? 5 : 7,
                            .vocab = 53,
                            .sequence = 11,
                            .mlp = 37,
                            .tie_embeddings = tied,
                            .dropout = 0.15};
  if (models::family_named(family).find_key("window") != nullptr) {
    model.window = 4;
  }
  if (family == "gemma2") {
    set_model_key(model, "attention_cap", 0.05);
    set_model_key(model, "logit_cap", 0.9);
  }
  if (family == "gemma3_text") {
    model.head_size = 6;
    set_model_key(model, "global_every", 2);
  }
  if (models::family_named(family).find_key("experts") != nullptr) {
    model.layers = 3;
    set_model_key(model, "experts", 5);
    set_model_key(model, "balance_loss", 0.3);
  }
  if (family == "qwen3_moe") {
    set_model_key(model, "active_experts", 3);
    set_model_key(model, "normalize_routing", false);
    set_model_key(model, "dense_layers", std::vector<int64_t>{1});
  }
  if (family.starts_with("granite")) {
    set_model_key(model, "residual_multiplier", 0.4);
    set_model_key(model, "logits_scaling", 0.5);
  }
  if (family == "opt" && !tied) {
    set_model_key(model, "post_norm", true);
    set_model_key(model, "embedding_size", 13);
  }
  if (family != "t5") {
    return model;
  }
  model.layers = 2;
  set_model_key(model, "decoder_layers", 2);
  model.head_size = 5;
  model.target_sequence = 7;
  set_model_key(model, "position_buckets", 8);
  set_model_key(model, "max_distance", 9);
  model.activation = tied ? "relu" : "geglu";
  return model;
}

/// Trains such a model with dropout and with gradient clipping that takes effect. An epoch ends in the middle
/// of step 3.
inline config::Job awkward_job(const std::string& family, bool tied = true) {
  config::Job job{
      .model = awkward_model(family, tied),
      .data = {.sources = {{.validation_fraction = 0.48, .samples = 29}}},
      .train = {
          .steps = 5, .batch = 11, .seed = 7, .precision = Precision::fp64, .clip = 0.25, .eval_every = 2}};
  job.train.device = device_choice();
  job.optimizer = {.lr = 1e-2, .weight_decay = 0.1};
  job.lr_schedule = {.type = config::ScheduleType::cosine, .warmup_steps = 2, .min_lr = 1e-3};
  if (family == "opt") {
    job.train.clip = 0.02;  // Its narrow embeddings give small gradients.
  }
  // Adam moves each weight by the rate, and BatchNorm's inputs so far that rounding would soon grow to
  // percents.
  if (family == "wideresnet") {
    job.optimizer = {.type = config::OptimizerType::sgd, .lr = 2e-2, .weight_decay = 0.1, .momentum = 0.9};
  }
  return job;
}

/// The same without dropout, and in sizes that suit a GPU's wide loads and fused attention.
inline config::Job aligned_job(const std::string& family, Precision precision) {
  config::Job job = awkward_job(family);
  job.model = {.family = family,
               .layers = 2,
               .hidden = 64,
               .heads = 4,
               .kv_heads = 2,
               .vocab = 64,
               .sequence = 16,
               .mlp = 96};
  job.train.precision = precision;
  job.train.loss_scale = 1024;
  return job;
}

/// Most of its memory goes to activations, which the planner has ways to shrink.
inline config::Job activation_heavy_job(int ranks, int64_t scale = 1) {
  config::Job job = awkward_job("gpt2");
  job.model = {.family = "gpt2",
               .layers = 8,
               .hidden = 16,
               .heads = 2,
               .kv_heads = 2,
               .vocab = 64,
               .sequence = 16 * scale,
               .mlp = 1024};
  job.data.sources[0].validation_fraction = 0;
  job.train.precision = Precision::fp32;
  job.train.steps = 2;
  job.train.batch = int64_t{32} * ranks;
  job.parallel = {.data = ranks, .micro_batch = 32};
  return job;
}

}  // namespace braid

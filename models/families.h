#pragma once

#include <array>
#include <functional>
#include <memory>

#include "models/config.h"
#include "data/datasets/task.h"
#include "support/precision.h"

namespace braid {

class Model;

struct Family {
  std::string name;
  Task task = Task::custom;
  std::vector<std::string> keys;  ///< Those of [model] that it takes, beyond what all of its task's do.
  /// Fills in the defaults in which it differs from GPT-2, and refuses what it cannot build.
  std::function<void(ModelConfig&)> complete;
  std::function<void(Model&, const ModelConfig&)> build;
  std::optional<Options> options;  ///< Set if a user's program has added it. It then has no other keys.

  bool is_transformer() const { return !options && is_text(task); }
};

/// What `model.activation` may be, in the order of `Activation`.
inline constexpr std::array activation_names = {"gelu_new", "gelu", "relu", "swiglu", "geglu"};

/// The values that `model.family` may take.
std::vector<std::string> family_names();
const Family& family_named(std::string_view name);
/// Only before any job is read.
void add_family(Family family);

/// With every default filled in.
ModelConfig completed(ModelConfig config);

std::unique_ptr<Model> build_model(const ModelConfig& config, Precision precision);

Family gpt2();
Family gpt_neo();
Family opt();
Family llama();
Family qwen2();
Family mistral();
Family bert();
Family roberta();
Family t5();
Family wideresnet();

}  // namespace braid

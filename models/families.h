// The model families: what one declares, and the registry that finds it by name. Each built-in family is one
// file in models/families/.
#pragma once

#include <memory>

#include "data/datasets/task.h"
#include "models/key.h"
#include "support/error.h"
#include "support/precision.h"

namespace braid {
class Model;
}  // namespace braid

namespace braid::models {

class ConfigMapper;
struct TensorNames;

/// How a family is read from a Hugging Face folder, and exported to one. The family's name is the
/// `model_type`.
struct HuggingFaceAdapter {
  /// The classes of transformers that hold all of its weights. An export names the first.
  std::vector<std::string> classes;
  /// Pairs the keys of `config.json` with the model's, for both reading and writing.
  std::function<void(ConfigMapper&, ModelConfig&)> map_config;
  /// It is given a completed config.
  std::function<TensorNames(const ModelConfig&)> tensor_names;
  /// The `model_type` of multimodal folders whose `text_config` is a model of this family, if there are any.
  std::string multimodal_type;
  /// The modules of custom code that `auto_map` may name, because transformers has since adopted them.
  std::vector<std::string> adopted_modules;
};

/// A job's [model] table as the user wrote it, for a family's checks.
struct GivenModelKeys {
  std::function<bool(const std::string& key)> has;
  /// The error "job.toml:14: model.KEY is 5, but RULE".
  std::function<Error(const std::string& key, const std::string& rule)> reject;
  /// Throws unless the table has the key.
  std::function<void(const std::string& key)> require;
};

/// The shapes of well-known models, by the names that `model.preset` takes.
using Presets = std::vector<std::pair<std::string, ModelConfig>>;

struct Family {
  std::string name;
  /// Other spellings of the name. They match in any case, and whatever their dashes and underscores.
  std::vector<std::string> aliases;
  Task task = Task::custom;
  /// All the keys that it takes.
  std::vector<ModelKey> keys;
  /// Optional. It refuses combinations of keys, before any default is filled in.
  std::function<void(const GivenModelKeys&, ModelConfig&)> validate;
  /// Declares the fields that the model reads, and adds its blocks. It is given a completed config.
  std::function<void(Model&, const ModelConfig&)> build;
  /// Whether it learns a vector for each position, so that pretrained weights limit `model.sequence`.
  bool has_position_table = false;
  /// They need not set `ModelConfig::family`.
  Presets presets;
  std::optional<HuggingFaceAdapter> hugging_face;
  bool is_custom = false;    ///< A user's program has added it.
  bool is_imported = false;  ///< Its models are graphs, and no job names it.

  /// Whether it is one of Braid's own text models.
  bool is_transformer() const { return !is_custom && !is_imported && is_text(task); }
  /// Null if it does not take that key.
  const ModelKey* find_key(std::string_view key) const;
};

/// The list in models/families/registry.cpp.
std::vector<Family> built_in_families();

/// The built-in families, and then those that the program has added.
const std::vector<Family>& all_families();
/// The values that `model.family` may take.
std::vector<std::string> family_names();
const Family& family_named(std::string_view name);

/// The family of the imported models that learn this task. It is in models/common/imported_family.cpp.
const Family& imported_family(Task task);

const Family& family_of(const ModelConfig& config);
inline Task task_of(const ModelConfig& config) { return family_of(config).task; }
/// Whether the default precision must be fp32, as its loss in bf16 is markedly another.
bool needs_fp32(const ModelConfig& config);
/// For messages: the family's name, or the class of an imported module.
std::string model_name(const ModelConfig& config);
/// Whether its samples may be packed into one row, as DPO, isolated documents and a key/value cache need.
bool can_pack(const ModelConfig& config);

/// The values that `model.preset` may take: those of every family, each with its `family` set.
Presets presets();

/// The parts of a user's `CustomModel`.
struct CustomFamily {
  std::string name;
  Task task = Task::custom;
  std::function<void(Model&, const ModelConfig&)> build;  ///< Its keys are in `ModelConfig::options`.
  Options options;                                        ///< Its keys, with their defaults.
};

/// Registers a user's model as a family. Call it before any job is read.
void add_family(const CustomFamily& custom);

/// With every default filled in.
ModelConfig completed(ModelConfig config);

/// Without adapters or frozen parameters.
ModelConfig base_of(ModelConfig config);

/// The family's model, with its adapters and frozen parameters. It is in models/common/build_model.cpp.
std::unique_ptr<Model> build_model(const ModelConfig& config, Precision precision);

}  // namespace braid::models

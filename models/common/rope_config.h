// The keys of rotary position embeddings in transformers' config.json.
#pragma once

#include "models/common/rope.h"
#include "models/hugging_face/config_mapper.h"

namespace braid::models {

/// How one of transformers' config classes holds them.
struct RopeConfigClass {
  double theta = 10000;  ///< The default.
  /// The class's names of the types of scaling, each with its usual name. An export takes the first that
  /// fits.
  std::vector<std::pair<std::string, std::string>> types = {{"default", "default"},
                                                            {"linear", "linear"},
                                                            {"llama3", "llama3"},
                                                            {"yarn", "yarn"},
                                                            {"longrope", "longrope"}};
  std::string type_key = "rope_type";  ///< Under which an export writes the type.
  /// If not zero, `original_max_position_embeddings` is a key of the class itself, with this default.
  int64_t original_positions = 0;
  bool has_fraction = false;  ///< The model follows `partial_rotary_factor`.
  /// If not zero, the sliding layers have a base of their own, with this default, and `rope_parameters` has
  /// an object for each type of layer.
  double local_theta = 0;
};

/// It reads both `rope_parameters` and the older `rope_theta` and `rope_scaling`. It writes the older form,
/// which every release of transformers reads. `model.positions` must be mapped first.
void map_rope_config(ConfigMapper& keys, ModelConfig& model, const RopeConfigClass& config_class);

}  // namespace braid::models

#include "models/common/rope_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "models/families.h"

namespace braid::models {
namespace {

constexpr const char* original_positions_key = "original_max_position_embeddings";

// What YaRN and LongRoPE take for a `factor` that is left out.
double context_growth(const ModelConfig& model) {
  return static_cast<double>(model.positions) / static_cast<double>(model.own<RopeKeys>().original_positions);
}

// The object that holds the scaling. Where each type of layer has its own, it is the global layers'.
ConfigMapper scaling_reader(const ConfigMapper& keys, const RopeConfigClass& config_class) {
  const bool has_older_form = !keys.given("rope_scaling").raw().empty();
  if (config_class.local_theta == 0) {
    return keys.nested(has_older_form ? "rope_scaling" : "rope_parameters");
  }
  if (has_older_form) {
    keys.require("rope_parameters", nullptr);
    return keys.nested("rope_scaling");
  }
  return keys.nested("rope_parameters").nested("full_attention");
}

void read_local_theta(ConfigMapper& keys, RopeKeys& rope, double fallback) {
  const ConfigMapper by_layer_type = keys.nested("rope_parameters");
  by_layer_type.allow_only({"full_attention", "sliding_attention", "rope_type"});
  by_layer_type.require("rope_type", "default");
  ConfigMapper local = by_layer_type.nested("sliding_attention");
  local.require("rope_type", "default");
  local.allow_only({"rope_type", "rope_theta"});
  keys.number("rope_local_base_freq", rope.local_theta, fallback);
  local.number("rope_theta", rope.local_theta, rope.local_theta);
}

std::string read_rope_type(const ConfigMapper& scaling, const RopeConfigClass& config_class) {
  const std::string key = !scaling.given("rope_type") && scaling.given("type") ? "type" : "rope_type";
  std::vector<std::string> known;
  for (const auto& [theirs, usual] : config_class.types) {
    if (scaling.value_or(key, "default") == theirs) {
      return usual;
    }
    known.push_back(theirs);
  }
  throw scaling.unsupported(key, fmt::format("\"{}\"", fmt::join(known, "\", \"")));
}

void read_rope_fraction(ConfigMapper& keys, ConfigMapper& scaling, RopeKeys& rope,
                        const RopeConfigClass& config_class) {
  const char* key = "partial_rotary_factor";
  if (config_class.has_fraction) {
    ConfigMapper& holder = scaling.given(key) ? scaling : keys;
    holder.number(key, rope.fraction, 1);
    if (rope.fraction > 1) {
      throw holder.unsupported(key, "a number above 0 and at most 1");
    }
  }
  keys.require(key, rope.fraction);
  scaling.require(key, rope.fraction);
}

// The outer key overrides the inner one, except where each type of layer has an object of its own.
void read_original_positions(ConfigMapper& keys, ConfigMapper& scaling, ModelConfig& model,
                             const RopeConfigClass& config_class) {
  int64_t& original = model.own<RopeKeys>().original_positions;
  if (config_class.original_positions > 0) {
    keys.size(original_positions_key, original, config_class.original_positions);
    return;
  }
  const bool is_outer = keys.given(original_positions_key) && config_class.local_theta == 0;
  (is_outer ? keys : scaling).size(original_positions_key, original, model.positions);
}

void map_yarn_ramp(ConfigMapper& scaling, RopeKeys& rope) {
  scaling.optional_number("beta_slow", rope.low_turns);
  scaling.optional_number("beta_fast", rope.high_turns);
  scaling.flag("truncate", rope.truncate, true);
}

// DeepSeek's way of giving YaRN's attention factor.
void read_mscale(ConfigMapper& scaling, RopeKeys& rope) {
  double above = 0;
  double below = 0;
  scaling.optional_number("mscale", above);
  scaling.optional_number("mscale_all_dim", below);
  if (rope.attention_factor == 0 && above > 0 && below > 0) {
    const double growth = 0.1 * std::log(std::max(rope.factor, 1.0));
    rope.attention_factor = (1 + above * growth) / (1 + below * growth);
  }
}

void map_llama3_ramp(ConfigMapper& scaling, RopeKeys& rope) {
  scaling.number("low_freq_factor", rope.low_turns);
  scaling.number("high_freq_factor", rope.high_turns);
}

void map_longrope_factors(ConfigMapper& scaling, RopeKeys& rope) {
  scaling.numbers("short_factor", rope.short_factors);
  scaling.numbers("long_factor", rope.long_factors);
}

// What the file leaves out stays unset, so that its default follows any key that the job changes.
void read_yarn_or_longrope(ConfigMapper& scaling, ModelConfig& model) {
  RopeKeys& rope = model.own<RopeKeys>();
  scaling.optional_number("factor", rope.factor);
  if (rope.factor == 0) {
    rope.factor = context_growth(model);
  }
  scaling.optional_number("attention_factor", rope.attention_factor);
  std::vector<std::string> known{
      "rope_type",           "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor",
      original_positions_key};
  if (rope.type == "yarn") {
    map_yarn_ramp(scaling, rope);
    read_mscale(scaling, rope);
    known.insert(known.end(), {"beta_slow", "beta_fast", "truncate", "mscale", "mscale_all_dim"});
  } else {
    map_longrope_factors(scaling, rope);
    known.insert(known.end(), {"short_factor", "long_factor"});
  }
  scaling.allow_only(known);
}

void read_rope(ConfigMapper& keys, ModelConfig& model, const RopeConfigClass& config_class) {
  RopeKeys& rope = model.own<RopeKeys>();
  ConfigMapper scaling = scaling_reader(keys, config_class);
  const std::string type = read_rope_type(scaling, config_class);
  keys.number("rope_theta", rope.theta, config_class.theta);
  scaling.number("rope_theta", rope.theta, rope.theta);
  read_rope_fraction(keys, scaling, rope, config_class);
  keys.require("rope_interleaved", false);
  if (config_class.local_theta > 0) {
    read_local_theta(keys, rope, config_class.local_theta);
    scaling.require("truncate", true);  // transformers does not look for it there.
  }
  if (type == "linear" || type == "llama3") {
    scaling.number("factor", rope.factor);
  }
  if (type == "default" || type == "linear") {
    return;
  }
  read_original_positions(keys, scaling, model, config_class);
  if (type == "llama3") {
    map_llama3_ramp(scaling, rope);
  } else {
    rope.type = type;
    read_yarn_or_longrope(scaling, model);
  }
}

std::string exported_rope_type(const RopeKeys& rope, const RopeConfigClass& config_class) {
  const auto found =
      std::ranges::find(config_class.types, rope.type, &std::pair<std::string, std::string>::second);
  if (found == config_class.types.end()) {
    throw bad_input("transformers has no such model with model.rope_type = \"{}\"", rope.type);
  }
  if (rope.type == "yarn" && rope.truncate == false && config_class.local_theta > 0) {
    throw bad_input("transformers has no such model with model.rope_truncate = false");
  }
  return found->first;
}

bool has_usual_attention_factor(ModelConfig model) {
  const double factor = std::exchange(model.own<RopeKeys>().attention_factor, 0);
  return completed(model).own<RopeKeys>().attention_factor == factor;
}

// Release 4 refuses a Phi-3 whose LongRoPE has any key but the type and the lists, so none is written
// needlessly.
ConfigMapper::Json written_scaling(ConfigMapper& keys, ModelConfig& model,
                                   const RopeConfigClass& config_class) {
  RopeKeys& rope = model.own<RopeKeys>();
  ConfigMapper scaling;
  scaling.write(config_class.type_key, exported_rope_type(rope, config_class));
  if (rope.type != "longrope" || rope.factor != context_growth(model)) {
    scaling.write("factor", rope.factor);
  }
  if (rope.type == "linear") {
    return scaling.written();
  }
  (config_class.original_positions > 0 ? keys : scaling)
      .write(original_positions_key, rope.original_positions);
  if (rope.type == "llama3") {
    map_llama3_ramp(scaling, rope);
    return scaling.written();
  }
  if (rope.type == "yarn") {
    map_yarn_ramp(scaling, rope);
  } else {
    map_longrope_factors(scaling, rope);
  }
  if (!has_usual_attention_factor(model)) {
    scaling.write("attention_factor", rope.attention_factor);
  }
  return scaling.written();
}

void write_rope(ConfigMapper& keys, ModelConfig& model, const RopeConfigClass& config_class) {
  const RopeKeys& rope = model.own<RopeKeys>();
  keys.write("rope_theta", rope.theta);
  if (config_class.local_theta > 0) {
    keys.write("rope_local_base_freq", rope.local_theta);
  }
  if (rope.fraction != 1) {
    keys.write("partial_rotary_factor", rope.fraction);
  }
  if (rope.type != "linear" || rope.factor != 1) {
    keys.write("rope_scaling", written_scaling(keys, model, config_class));
  }
  // If one of these changes, all replace the base model's. That may have left the original positions implied.
  const std::vector<std::string> all{"rope_theta",           "rope_scaling",          "rope_parameters",
                                     "rope_local_base_freq", "partial_rotary_factor", original_positions_key};
  std::vector<std::string> sources = all;
  if (rope.type != "linear") {
    sources.emplace_back("max_position_embeddings");
  }
  for (const std::string& key : all) {
    keys.derived_from(key, sources);
  }
}

}  // namespace

void map_rope_config(ConfigMapper& keys, ModelConfig& model, const RopeConfigClass& config_class) {
  if (keys.is_reading()) {
    read_rope(keys, model, config_class);
  } else {
    write_rope(keys, model, config_class);
  }
}

}  // namespace braid::models

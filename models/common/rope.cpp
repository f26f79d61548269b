#include "models/common/rope.h"

#include <cmath>

#include "support/error.h"

namespace braid::models {
namespace {

// The two papers' formulas.
double usual_attention_factor(const ModelConfig& model) {
  const RopeKeys rope = model.own<RopeKeys>();
  if (rope.factor > 1 && rope.type == "yarn") {
    return 1 + 0.1 * std::log(rope.factor);
  }
  if (rope.factor > 1 && rope.type == "longrope" && rope.original_positions > 1) {
    return std::sqrt(1 + std::log(rope.factor) / std::log(static_cast<double>(rope.original_positions)));
  }
  return 1;
}

std::vector<ModelKey> rope_scaling_keys() {
  return {
      {.name = "rope_factor",
       .field = &RopeKeys::factor,
       .type = ModelKey::Real(),
       .default_value = 1.0,
       .help = "The RoPE scaling factor: how many times longer the context has become"},
      {.name = "rope_original_positions",
       .field = &RopeKeys::original_positions,
       .type = ModelKey::Integer(),
       .help = "The context length before RoPE scaling"},
      {.name = "rope_type",
       .field = &RopeKeys::type,
       .type = ModelKey::Choice{{"linear", "llama3", "yarn", "longrope"}},
       .default_value =
           [](const ModelConfig& model) {
             return std::string(model.own<RopeKeys>().original_positions > 0 ? "llama3" : "linear");
           },
       .help = "The kind of RoPE scaling"},
      {.name = "rope_low_turns",
       .field = &RopeKeys::low_turns,
       .type = ModelKey::Real(),
       .default_value = 1.0,
       .help = "Llama 3.1's low_freq_factor, or YaRN's beta_slow"},
      {.name = "rope_high_turns",
       .field = &RopeKeys::high_turns,
       .type = ModelKey::Real(),
       .default_value =
           [](const ModelConfig& model) { return model.own<RopeKeys>().type == "yarn" ? 32.0 : 4.0; },
       .help = "Llama 3.1's high_freq_factor, or YaRN's beta_fast"},
      {.name = "rope_truncate",
       .field = &RopeKeys::truncate,
       .type = ModelKey::Flag(),
       .default_value = true,
       .help = "Whether YaRN rounds the ends of its ramp to whole pairs of features"},
      {.name = "rope_attention_factor",
       .field = &RopeKeys::attention_factor,
       .type = ModelKey::Real(),
       .default_value = usual_attention_factor,
       .help = "What YaRN and LongRoPE multiply the cosines and sines by"},
      {.name = "rope_short_factors",
       .field = &RopeKeys::short_factors,
       .type = ModelKey::RealList(),
       .help = "LongRoPE's divisor of each frequency, for a sequence within the original positions"},
      {.name = "rope_long_factors",
       .field = &RopeKeys::long_factors,
       .type = ModelKey::RealList(),
       .help = "LongRoPE's divisor of each frequency, for a longer sequence"},
  };
}

void check_rope_keys(const RopeKeys& rope) {
  if (rope.high_turns <= rope.low_turns) {
    throw bad_input("model.rope_high_turns is {}, but it must exceed model.rope_low_turns", rope.high_turns);
  }
  if (rope.type != "linear" && rope.original_positions == 0) {
    throw bad_input(
        "model.rope_type is \"{}\", which needs model.rope_original_positions; set that to the context "
        "length that the model was first trained on",
        rope.type);
  }
  if (rope.type == "yarn" && rope.theta <= 1) {
    throw bad_input("model.rope_theta is {}, but YaRN needs frequencies that fall; make it more than 1",
                    rope.theta);
  }
  if (rope.type == "longrope" &&
      (rope.short_factors.empty() || rope.short_factors.size() != rope.long_factors.size())) {
    throw bad_input(
        "model.rope_short_factors has {} numbers and model.rope_long_factors {}, but LongRoPE needs one of "
        "each for "
        "every pair of a head's features that turns; give both lists",
        rope.short_factors.size(), rope.long_factors.size());
  }
}

}  // namespace

std::vector<ModelKey> rope_keys(double theta) {
  std::vector<ModelKey> keys = rope_scaling_keys();
  keys.insert(keys.begin(), {.name = "rope_theta",
                             .field = &RopeKeys::theta,
                             .type = ModelKey::Real(),
                             .default_value = theta,
                             .help = "The base of the rotary frequencies"});
  for (ModelKey& key : keys) {
    key.profile = ProfileEffect::none;
  }
  return keys;
}

Rotary rotary_of(const ModelConfig& config) {
  const RopeKeys rope = config.own<RopeKeys>();
  check_rope_keys(rope);
  Rotary rotary{.base = rope.theta, .fraction = rope.fraction};
  if (rope.type == "longrope") {
    rotary.pair_factors = config.sequence > rope.original_positions ? rope.long_factors : rope.short_factors;
    rotary.attention_factor = rope.attention_factor;
    return rotary;
  }
  rotary.factor = rope.factor;
  if (rope.type == "linear") {
    return rotary;
  }
  rotary.original_positions = rope.original_positions;
  rotary.low_turns = rope.low_turns;
  rotary.high_turns = rope.high_turns;
  if (rope.type == "yarn") {
    rotary.ramp = rope.truncate == false ? RotaryRamp::yarn_untruncated : RotaryRamp::yarn;
    rotary.attention_factor = rope.attention_factor;
  }
  return rotary;
}

}  // namespace braid::models

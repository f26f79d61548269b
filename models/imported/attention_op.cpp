// The op braid.attention.
#include "models/imported/operands.h"
#include "models/imported/ops.h"
#include "parallel/nn/layers/attention.h"

namespace braid::models {
namespace {

using at::Tensor;

void read_position_terms(NodeReader& node, AttentionConfig& config) {
  std::vector<double> frequencies = node.numbers("frequencies");
  const double factor = node.number("rotary_factor", 1);
  if (2 * std::ssize(frequencies) > config.head_size) {
    throw node.must_be("frequencies", "at most one for each pair of a head's features");
  }
  if (!frequencies.empty()) {
    config.rotary =
        Rotary{.attention_factor = factor, .frequencies = RotaryFrequencies(std::move(frequencies))};
  }
  config.slopes = node.numbers("slopes");
  if (!config.slopes.empty() && std::ssize(config.slopes) != config.heads) {
    throw node.must_be("slopes", "empty, or one for each head");
  }
}

void read_attention_mask(NodeReader& node, AttentionConfig& config) {
  config.causal = node.flag("causal", true);
  config.window = node.integer("window", {0, INT32_MAX}, 0);
  config.length_field = node.text("length_field", "");
  if (!config.causal && config.window > 0) {
    throw node.must_be("window", "0 unless it is causal");
  }
  const GraphField* length = node.field_named(config.length_field);
  if (!config.length_field.empty() &&
      (config.causal || length == nullptr || length->is_real || !length->shape.empty())) {
    throw node.must_be("length_field", "a field that is one integer, and null if it is causal");
  }
}

AttentionConfig read_attention_config(NodeReader& node) {
  constexpr Range sizes{1, (1 << 16) + 1};
  AttentionConfig config{.heads = node.integer("heads", sizes),
                         .head_size = node.integer("head_size", sizes)};
  config.kv_heads = node.integer("kv_heads", sizes, config.heads);
  if (config.heads % config.kv_heads != 0) {
    throw node.must_be("kv_heads", "a divisor of heads");
  }
  if (const std::optional<double> scale = node.optional_number("scale")) {
    config.scales = false;
    config.score_multiplier = *scale;
  }
  config.soft_cap = node.number("soft_cap", 0);
  if (config.soft_cap < 0) {
    throw node.must_be("soft_cap", "at least 0");
  }
  read_attention_mask(node, config);
  read_position_terms(node, config);
  return config;
}

// Whether rotary positions may overwrite the input. The results of other ops may be views, or be saved for
// backward.
bool owns_input(NodeReader& node) {
  const std::string producer = node.producer_of("input");
  return node.is_only_user_of("input") && (producer == "braid.linear" || producer == "aten.cat.default");
}

class GraphAttention {
 public:
  explicit GraphAttention(NodeReader& node)
      : input_(node.input("input")),
        memory_(node.optional_input("memory")),
        split_(node.split("split")),
        config_(read_attention_config(node)),
        copies_input_(config_.rotary && !owns_input(node)) {
    const DropoutSite site(node);
    config_.dropout = site.rate;
    site_ = site.rate > 0 ? site.name : node.id();  // It also names the layer in caches.
    node.use_once(fmt::format("the attention site {:?}", site_));
    if (memory_ && (config_.causal || config_.rotary || !config_.slopes.empty())) {
      throw bad_input("with a memory, it cannot be causal, or have frequencies or slopes");
    }
    if (split_) {
      units_ = node.graph().splits[*split_].count;
    }
    if (config_.kv_heads % units_ != 0 && (config_.kv_heads > 1 || config_.heads % units_ != 0)) {
      throw node.must_be("split",
                         "one whose count divides the key/value heads, or the heads if those share one");
    }
  }

  Division division() const { return split_ && !memory_ ? Division::features : Division::unsupported; }
  // Under a tracer, only LibTorch's own profiler sees a copy.
  bool is_traceable() const { return !copies_input_; }

  NodeResults operator()(Frame& frame) const {
    const LocalHeads heads = local_heads(frame);
    const int64_t key_features = 2 * heads.kv_heads * config_.head_size;
    const Tensor qkv =
        sequences(frame, input_, heads.queries.size() * config_.head_size + (memory_ ? 0 : key_features));
    const Tensor memory = memory_ ? sequences(frame, *memory_, key_features) : Tensor();
    require_shape(!memory_ || memory.size(0) == qkv.size(0), qkv, "its memory has another number of samples");
    const bool is_keyed = config_.dropout > 0 || !config_.length_field.empty();
    require_shape(!is_keyed || qkv.size(0) == frame.samples, qkv, "it needs the samples first");
    return {attend(copies_input_ ? qkv.clone() : qkv, memory, config_, heads, site_, frame.context)};
  }

 private:
  // If all the query heads share one key/value head, every rank has it.
  LocalHeads local_heads(const Frame& frame) const {
    const Range own = split_ ? frame.units(*split_) : Range{0, 1};
    const int64_t queries = config_.heads / units_;
    return {.queries = {own.begin * queries, own.end * queries},
            .kv_heads = std::max<int64_t>(1, own.size() * (config_.kv_heads / units_))};
  }

  static Tensor sequences(const Frame& frame, int slot, int64_t features) {
    Tensor x = layer_operand(frame, slot);
    require_shape(x.dim() == 3, x, "it takes [samples, positions, features]");
    require_features(x, features);
    require_shape(!frame.graph.packs || (x.size(0) == frame.samples && x.size(1) == frame.positions), x,
                  "in a model that packs, it takes every position of every sample");
    return x;
  }

  int input_;
  std::optional<int> memory_;
  std::optional<int> split_;
  AttentionConfig config_;
  bool copies_input_;
  int64_t units_ = 1;
  std::string site_;
};

}  // namespace

CompiledNode compile_attention(NodeReader& node) {
  const GraphAttention attention(node);
  return {.run = attention, .is_traceable = attention.is_traceable(), .division = attention.division()};
}

}  // namespace braid::models

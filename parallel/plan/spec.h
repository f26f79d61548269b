// A model as the planner and the verifier see it: names, shapes and costs, but no tensors.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "parallel/plan/axis.h"
#include "support/precision.h"
#include "support/range.h"

namespace braid {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);

/// The shape of `samples` samples, each of `sample_shape`.
Shape batched(int64_t samples, Shape sample_shape);

/// How tensor parallelism divides a parameter: along `axis`, in whole `unit`s of `granule` entries.
struct TensorSplit {
  int axis = 0;
  int64_t granule = 1;
  std::string unit;  ///< For messages: "key/value head".
};

/// Initial values are normal with this mean and deviation, or else uniform within `bound` of the mean.
struct Initializer {
  float mean = 0;
  float deviation = 0;
  float bound = 0;
};

struct ParameterSpec {
  std::string name;
  Shape shape;
  Initializer initializer;
  std::optional<TensorSplit> split;  ///< Without one, every rank of a tensor group holds all of it.
  int bucket = 0;
  /// It is a running mean, such as BatchNorm keeps, and not learnt. In place of a gradient, its layer adds up
  /// the values that each group of samples gave.
  bool is_statistic = false;
  double momentum = 0.1;  ///< How far a statistic moves towards the groups' mean in each step.
  /// It never changes, so it has only working weights: no master copy, gradient or moments.
  bool is_frozen = false;
  /// It belongs to an `AdapterSpec` or a `TokenRowsSpec`, so the base model lacks it.
  bool is_adapter = false;
  /// Its first dimension counts the experts of a mixture, which expert parallelism divides. Its `split` is
  /// along a later one.
  bool has_experts = false;

  /// Weight decay applies to matrices, not to biases and norms.
  bool decays() const { return shape.size() > 1; }
};

/// Consecutive parameters of one bucket, used as one tensor stacked along their first dimension. That
/// is how q, k and v stay separate in the model, and are still multiplied at once.
struct ParameterRef {
  int first = -1;
  int count = 1;

  explicit operator bool() const { return first >= 0; }
};

/// LoRA's low-rank term of a linear layer: its output gains `scale` × B × A × dropout(x).
struct AdapterSpec {
  std::string name;
  ParameterRef weight;  ///< What it adapts. Several weights share one A where other tools fuse them.
  ParameterRef a;       ///< [rank, inputs]
  ParameterRef b;       ///< [outputs, rank], for each of the weights.
  double scale = 1;
  double dropout = 0;
};

/// The rows that train in a frozen table of tokens, which is an embedding, an output layer or both. They are
/// a parameter of their own, and layers use them in place of the table's rows from `first` on.
struct TokenRowsSpec {
  ParameterRef table;
  ParameterRef rows;  ///< [tokens, features], which tensor ranks do not divide.
  int64_t first = 0;
};

/// Parameters that lie in one flat buffer, and are gathered and reduced together. A block's frozen and
/// trained parameters are in different buckets, and its experts and a weight that several blocks share have
/// their own.
struct BucketSpec {
  std::string name;
  std::vector<int> parameters;  ///< In ascending order.
  bool is_frozen = false;       ///< As each of its parameters is.
  bool has_experts = false;     ///< As each of its parameters has.
};

/// A mixture of experts.
struct ExpertLayerSpec {
  std::string name;
  int64_t experts = 0;
};

/// The rows of tokens that a text model works on. An encoder-decoder's `input` is its encoder's. `targets`
/// are those positions of the last row that have a target. Under context parallelism `input` is a rank's part
/// of `whole_input`.
enum class Stream { input, decoder, targets, whole_input };
inline constexpr size_t stream_count = 4;

class LengthProfile;

/// An activation that passes from block to block.
struct ValueSpec {
  std::string name;
  Shape sample_shape;
  Stream stream = Stream::input;  ///< In a packed micro-batch, what its positions are.
  bool is_scalar = false;         ///< It is one number for the whole micro-batch, as the loss is.

  bool operator==(const ValueSpec&) const = default;
};

/// A part of each sample, which the data supplies.
struct FieldSpec {
  Shape shape;
  bool is_real = false;  ///< Blocks then get it in the model's precision. Otherwise it is 64-bit integers.
  /// The data may have no integer outside it. An embedding or a loss that is given the field narrows it.
  Range allowed{-(int64_t{1} << 61), int64_t{1} << 61};
  /// If set, it has an entry for each position of that stream, and packing removes its padding.
  std::optional<Stream> stream;
  bool is_wide = false;  ///< Real numbers stay in the type of master weights, as regression targets must.
  /// What fills it while a block is measured. By default that is 0, or 1 for a single number.
  std::optional<int64_t> blank;
};

struct BlockSpec {
  std::string name;
  std::string
      kind;  ///< Blocks of one kind have the same shapes and costs, and so the same frozen parameters.
  std::vector<std::string> inputs;
  std::vector<ValueSpec> outputs;  ///< An output replaces any earlier value of its name.
  std::vector<int> buckets;
  /// Under sequence parallelism, it takes and returns a part of `hidden_value`.
  bool divides_positions = false;
  Stream stream = Stream::input;  ///< That of its `hidden_value`.
};

enum class CollectiveKind { all_reduce, reduce_scatter, all_gather, exchange, all_to_all };

struct Collective {
  CollectiveKind kind = CollectiveKind::all_reduce;
  int64_t bytes = 0;  ///< Of the whole buffer. An all-to-all's are those that a rank is expected to send.
  parallel::Axis axis = parallel::Axis::tensor;  ///< Of a block's own.

  bool operator==(const Collective&) const = default;
};

/// Ways for a block to keep less for its backward pass.
struct ActivationMemoryOptions {
  bool sequence_parallel = false;    ///< Tensor ranks divide the positions wherever they cannot the features.
  bool selective_recompute = false;  ///< Norms and activations run again, so their outputs are not kept.

  auto operator<=>(const ActivationMemoryOptions&) const = default;
};

/// The part of a micro-batch that one rank runs, and how.
struct BlockShape {
  int64_t samples = 1;
  Share tensor;
  ActivationMemoryOptions activation_memory;
  Share context;
  Share expert;
  int spare_replicas = 0;  ///< Those of its expert group that hold no experts, and only send tokens.
};

/// What a block costs one rank for one micro-batch.
struct BlockDescription {
  double flops = 0;            ///< In the matrix products of the forward pass.
  double attention_flops = 0;  ///< The part of those that is attention's.
  double hiding_flops = 0;     ///< Those of backward that run while its collectives are in flight.
  double scores = 0;           ///< Attention's, masked ones included. A fused kernel never stores them.
  int operations = 0;
  int64_t streamed_bytes = 0;  ///< Read and written by the forward pass, weights included.
  int64_t input_bytes = 0;
  int64_t saved_bytes = 0;    ///< Kept from forward to backward, the block's inputs included.
  int64_t scratch_bytes = 0;  ///< The most that either pass needs on top of that.
  std::vector<Collective> forward_collectives;  ///< In order.
  std::vector<Collective> backward_collectives;
  double weight_flops = 0;       ///< Those of backward that may be deferred: its linear weights' gradients.
  int64_t deferred_bytes = 0;    ///< What they need, which is kept until then.
  int64_t recomputed_bytes = 0;  ///< Read and written by selective recompute.
  double frozen_flops = 0;       ///< The part of `flops` whose weights are frozen, and so take no gradient.
  double expert_flops = 0;  ///< The part that is this rank's experts', if all experts are chosen equally.

  double backward_flops() const { return 2 * flops - frozen_flops; }
};

/// The value that the last block leaves: the sum of the micro-batch's losses.
inline constexpr const char* loss_value = "loss";
/// A classifier's also leaves this: how many of the targets it has predicted correctly.
inline constexpr const char* hits_value = "hits";
/// Under DPO it also leaves the log-probability of each answer.
inline constexpr const char* log_probabilities_value = "log_probabilities";

/// The value that passes from one transformer layer to the next: [samples, positions, features].
inline constexpr const char* hidden_value = "hidden";
/// An encoder's output, which its decoder's layers attend to.
inline constexpr const char* memory_value = "memory";

struct ModelSpec {
  Precision precision = Precision::fp32;
  int64_t sample_bytes = 0;  ///< Of the data that the model reads for one sample.
  int64_t sample_group = 1;  ///< A batch is divided only at multiples of this many samples.
  std::map<std::string, FieldSpec> fields;
  std::vector<ParameterSpec> parameters;
  std::vector<BucketSpec> buckets;
  std::vector<BlockSpec> blocks;
  std::vector<AdapterSpec> adapters;  ///< In the order of their weights.
  std::vector<TokenRowsSpec> token_rows;
  std::vector<ExpertLayerSpec> expert_layers;
  /// The number of query heads, if the model supports context parallelism. Otherwise zero.
  int64_t context_heads = 0;
  /// Of packed samples, it gives the time of average ones, and the memory of the most that fit.
  std::function<BlockDescription(int block, BlockShape shape)> describe;
  /// If set, a micro-batch's samples are packed into one row, with no padding.
  std::shared_ptr<const LengthProfile> lengths;
  /// If set, each sample is a preference pair, and the loss is DPO's.
  std::optional<double> dpo_beta;

  int block_count() const { return static_cast<int>(blocks.size()); }
  int bucket_count() const { return static_cast<int>(buckets.size()); }
  /// Without the statistics.
  int64_t parameter_count() const;
  /// Without the frozen parameters either.
  int64_t trained_parameter_count() const;
  /// Null unless the parameter is a table that has them.
  const TokenRowsSpec* token_rows_of(int table) const;
  bool counts_hits() const;
  /// The other single numbers that the last block leaves. Like the loss, each is a sum, and its mean is
  /// reported.
  std::vector<std::string> metric_names() const;
  /// Whether its blocks can run on packed samples.
  bool can_pack() const;
  /// The most that any layer has. Zero for a dense model.
  int64_t expert_count() const;
  /// The most tokens that a sample may have, if the model supports context parallelism.
  int64_t longest_sample() const;

  /// The type of a bucket's weights in the training state: that of master weights, unless it is frozen.
  Precision state_precision(int bucket) const {
    return buckets[bucket].is_frozen ? precision : master_of(precision);
  }
  /// The first block with a bucket that is not frozen, or `block_count` if none has one. Earlier blocks have
  /// no backward pass.
  int first_trained_block() const;

  /// The values that blocks before `cut` produce, and blocks from `cut` on read.
  std::vector<ValueSpec> live_values(int cut) const;
  /// A value's size for one sample, of average length. The second sums those that are live.
  int64_t value_bytes(const ValueSpec& value) const;
  int64_t live_bytes(int cut) const;
  /// Whether the blocks on both sides divide positions, so that the stream may cross in parts.
  bool divides_across(int cut) const {
    return cut > 0 && cut < block_count() && blocks[cut - 1].divides_positions &&
           blocks[cut].divides_positions;
  }
};

}  // namespace braid

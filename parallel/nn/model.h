// A model as a list of blocks, and the scopes in which their layers declare parameters.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "parallel/nn/block.h"
#include "parallel/plan/lengths.h"

namespace braid {

namespace kernels {
class Device;
}  // namespace kernels

/// Where a layer declares its parameters. Names nest: `scope / "attention" / "q"`.
class Scope {
 public:
  Scope(ModelSpec& spec, std::string name) : spec_(&spec), name_(std::move(name)) {}

  Scope operator/(const std::string& part) const { return {*spec_, name_ + "." + part}; }
  const std::string& name() const { return name_; }

  ParameterRef parameter(const std::string& name, Shape shape, Initializer initializer,
                         std::optional<TensorSplit> split = {}) const;
  /// A running mean that starts at `initial`. See `ParameterSpec::is_statistic`.
  ParameterRef statistic(const std::string& name, Shape shape, float initial,
                         std::optional<TensorSplit> split = {}) const;
  /// Declares this scope a mixture of `experts`, and returns its index among the model's.
  int expert_layer(int64_t experts) const;
  /// Adds a parameter to this scope's bucket as it is, without the scope's name before its own.
  ParameterRef declare(ParameterSpec parameter) const;

 private:
  ModelSpec* spec_;
  std::string name_;
};

/// What all of a model's LoRA adapters have in common. See `AdapterSpec`.
struct AdapterOptions {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
};

/// A model's blocks, in order, with the spec that is derived from them.
class Model {
 public:
  explicit Model(Precision precision);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// Declares a field that the data must supply, before any block that reads it.
  void add_field(const std::string& name, const FieldSpec& field);
  /// The blocks that are added from now on work on the positions of `Stream::decoder`.
  void start_decoder() { stream_ = Stream::decoder; }
  /// For a decoder with this number of query heads: its blocks are made of the kit's layers, read only the
  /// fields "tokens" and "targets", mix positions only in causal self-attention, and end in `predict_tokens`.
  void allow_context_parallelism(int64_t heads) { spec_.context_heads = heads; }
  /// For a model with `BatchNorm`: the size of its groups.
  void keep_samples_in_groups_of(int64_t samples);

  /// Appends a block, made from a scope of its own and `arguments`. Blocks of one `kind` must have the same
  /// shapes, as only one of them is measured.
  template <class BlockType, class... Arguments>
  void add(const std::string& name, const std::string& kind, const Arguments&... arguments) {
    add_block(name, kind, std::make_unique<BlockType>(open_bucket(name), arguments...));
  }

  /// Appends a block whose parameters are all declared already, in shared scopes.
  void add_block(const std::string& name, const std::string& kind, std::unique_ptr<Block> block);
  /// The same for a block that has the kind, the inputs and the outputs of the block `original`. It is not
  /// traced, which saves running a `PlainBlock` on zeros, so the caller says what it uses.
  void add_repeat(const std::string& name, int original, std::unique_ptr<Block> block,
                  const std::vector<ParameterRef>& parameters,
                  const std::vector<ParameterRef>& linear_weights);

  /// Where to declare a layer that several blocks will use, before adding any more of them.
  Scope shared_scope(const std::string& name) { return open_bucket(name); }

  /// Throws bad input unless the blocks end in a loss, and use all that was declared.
  void check() const;

  /// The stacked weights of each linear layer, except the output layer of a vocabulary's loss.
  const std::vector<ParameterRef>& linear_weights() const { return linear_weights_; }
  /// `[lora]`, `model.add_tokens` and `model.freeze` call these in this order, after the last block is added.
  /// An adapter's `weights` are some of one linear layer's. See parallel/nn/parameter_groups.h.
  void add_adapters(const std::vector<ParameterRef>& weights, const AdapterOptions& options);
  void add_token_rows(ParameterRef table, Range ids);
  void freeze(const std::vector<int>& parameters);

  /// Runs the blocks on `device`, which must outlive the model, and derives their costs from its kernels.
  void place_on(const kernels::Device& device);
  /// Only derives their costs from `kernels`, to plan for a device that is not present.
  void describe_with(const kernels::Kernels& kernels);
  /// From now on the samples are packed, and have these lengths. The spec must allow that. Given `dpo_beta`,
  /// they are preference pairs.
  void pack_samples(const LengthProfile& lengths, std::optional<double> dpo_beta = {});
  const kernels::Device& device() const { return *device_; }
  const kernels::Kernels& kernels() const { return *kernels_; }

  const ModelSpec& spec() const { return spec_; }
  const Block& block(int index) const { return *blocks_[index]; }

 private:
  struct TracedBlock {
    BlockDescription description;
    std::vector<ValueSpec> outputs;
    std::vector<int> buckets;
    std::map<std::string, Range> limits;  // By field.
    std::vector<std::string> used_once;
    std::vector<ParameterRef> linear_weights;
  };

  void check_context_parallelism() const;
  Scope open_bucket(const std::string& name);
  void add_linear_weights(const std::vector<ParameterRef>& weights);
  bool is_plain(int block) const;
  TracedBlock trace(int block, BlockShape shape, const std::optional<Lengths>& lengths = {}) const;
  TracedBlock run_traced(int block, BlockShape shape, const std::optional<Lengths>& lengths) const;
  BlockDescription describe_packed(int block, BlockShape shape) const;
  BlockDescription describe_by_extrapolation(int block, BlockShape shape) const;
  BlockDescription describe(int block, BlockShape shape) const;

  ModelSpec spec_;
  const kernels::Device* device_;
  const kernels::Kernels* kernels_;

  std::vector<std::unique_ptr<Block>> blocks_;
  Stream stream_ = Stream::input;
  bool has_groups_ = false;
  std::set<std::string> used_once_;
  std::vector<ParameterRef> linear_weights_;
  mutable std::mutex mutex_;
  mutable std::map<std::tuple<std::string, int64_t, std::array<int, 7>, ActivationMemoryOptions>,
                   BlockDescription>
      descriptions_;
};

}  // namespace braid

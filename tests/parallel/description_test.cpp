// The planner and the verifier rely on a block's description. These tests compare it with a real run.
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "helpers.h"
#include "kernels/cpu/memory_pool.h"
#include "models/families.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/linear.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/nn/model.h"
#include "parallel/nn/sequence_parallel.h"
#include "parallel/plan/length_profile.h"
#include "planner/cost/memory.h"

namespace braid::parallel {
namespace {

using at::Tensor;

// All of a rank's groups record into one list. The sizes of an all-to-all depend on the data, so it has none.
class RecordingGroup final : public Communicator {
 public:
  RecordingGroup(Axis axis, Share member, std::vector<Collective>& seen)
      : axis_(axis), member_(member), seen_(seen) {}

  int rank() const override { return member_.index; }
  int size() const override { return member_.parts; }
  Work all_reduce(const Tensor& data) override { return record(CollectiveKind::all_reduce, data.nbytes()); }
  Work reduce_scatter(const Tensor& data) override {
    return record(CollectiveKind::reduce_scatter, data.nbytes());
  }
  Work all_gather(const Tensor& data) override { return record(CollectiveKind::all_gather, data.nbytes()); }
  Work exchange(const std::vector<Message>& /*sends*/, const std::vector<Message>& /*receives*/) override {
    return record(CollectiveKind::all_to_all, 0);
  }
  std::unique_ptr<Communicator> subgroup(const std::vector<int>& /*ranks*/) override { return nullptr; }
  std::unique_ptr<Communicator> on_channel(Channel /*channel*/) override { return nullptr; }

  Communicator* unless_alone() { return member_.parts > 1 ? this : nullptr; }

 private:
  Work record(CollectiveKind kind, size_t bytes) {
    seen_.push_back({kind, static_cast<int64_t>(bytes), axis_});
    return {};
  }

  Axis axis_;
  Share member_;
  std::vector<Collective>& seen_;
};

std::vector<Collective> without_all_to_all_sizes(std::vector<Collective> collectives) {
  for (Collective& collective : collectives) {
    collective.bytes = collective.kind == CollectiveKind::all_to_all ? 0 : collective.bytes;
  }
  return collectives;
}

class CountingKernels final : public kernels::Kernels {
 public:
  void matmul(const Tensor& out, const Tensor& a, const Tensor& b,
              const kernels::MatmulOptions& options) const override {
    flops += 2 * out.numel() * a.size(1);
    kernels::Kernels::matmul(out, a, b, options);
  }

  // Two products, over the scores that the causal mask leaves.
  kernels::Attention attention(const Tensor& qkv, const kernels::AttentionOptions& options) const override {
    flops += qkv.size(0) * options.heads * (qkv.size(1) * options.keys(qkv) / (options.causal ? 2 : 1)) *
             options.head_size * 2 * 2;
    return kernels::Kernels::attention(qkv, options);
  }

  mutable int64_t flops = 0;
};

enum class Until { forward, deferral, backward };

struct Observed {
  std::vector<Collective> forward_collectives;
  std::vector<Collective> backward_collectives;
  int64_t saved_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t deferred_bytes = 0;
};

Observed run_block(const Model& model, int block, BlockShape shape, const kernels::Kernels& kernels,
                   Until until) {
  const ModelSpec& spec = model.spec();
  Parameters parameters(spec, shape.tensor, shape.expert);
  for (const int bucket : spec.blocks[block].buckets) {
    const int64_t size = bucket_elements(spec, bucket, shape.tensor, shape.expert);
    parameters.buffers(bucket) = {at::full({size}, 0.01, kernels::scalar_type(spec.precision)),
                                  at::zeros({size}, kernels::scalar_type(master_of(spec.precision)))};
  }
  std::vector<Collective> seen;
  RecordingGroup tensor_group(Axis::tensor, shape.tensor, seen);
  RecordingGroup context_group(Axis::context, shape.context, seen);
  RecordingGroup expert_group(Axis::expert, shape.expert, seen);
  const MicroBatch data = blank_micro_batch(
      spec, shape.samples, spec.lengths ? std::optional(spec.lengths->largest(shape.samples)) : std::nullopt,
      at::kCPU, shape.context);
  DeferredWeightGradients deferred;
  Context context{.kernels = &kernels,
                  .parameters = &parameters,
                  .fields = &data.fields,
                  .packing = data.packed(),
                  .stream = spec.blocks[block].stream,
                  .tensor = shape.tensor,
                  .tensor_group = tensor_group.unless_alone(),
                  .context_part = shape.context,
                  .context_group = context_group.unless_alone(),
                  .expert_part = shape.expert,
                  .expert_group = expert_group.unless_alone(),
                  .training = true,
                  .has_blank_data = true};
  context.selective_recompute = shape.activation_memory.selective_recompute;
  context.deferred = &deferred;
  Values constants;
  context.constants = &constants;

  int64_t before = kernels::memory_pool::usage().used_bytes;
  kernels::memory_pool::reset_peak();
  Values values;
  for (const ValueSpec& value : spec.live_values(block)) {
    values[value.name] = at::full(data.shape_of(value), 1, kernels::scalar_type(spec.precision));
  }
  if (shape.activation_memory.sequence_parallel && spec.blocks[block].divides_positions) {
    context.divided_positions = values.at(hidden_value).size(1);
    values[hidden_value] = own_positions(values[hidden_value], shape.tensor);
    kernels::memory_pool::reset_peak();
  }
  BlockGraph graph = BlockGraph::record(model.block(block), values, context);
  Observed observed{.forward_collectives = std::exchange(seen, {})};

  // A plan has these once, and not for each block and micro-batch.
  for (const auto& [name, constant] : constants) {
    before += static_cast<int64_t>(constant.nbytes());
  }
  observed.saved_bytes = kernels::memory_pool::usage().used_bytes - before;
  for (const ValueSpec& output : spec.blocks[block].outputs) {
    observed.saved_bytes -= static_cast<int64_t>(values.at(output.name).nbytes());
  }
  if (until != Until::forward) {
    std::erase_if(values, [&](const auto& value) {
      return std::ranges::count(spec.blocks[block].outputs, value.first, &ValueSpec::name) == 0;
    });
    const auto pass = [&] { std::move(graph).backward(values); };
    if (until == Until::backward) {
      pass();
    } else {
      const DeferredWeightGradients::Tasks work = deferred.collect(pass);
      values.clear();
      observed.deferred_bytes = kernels::memory_pool::usage().used_bytes - before;
    }
  }
  observed.backward_collectives = std::exchange(seen, {});
  observed.peak_bytes = kernels::memory_pool::usage().peak_used_bytes - before;
  return observed;
}

// Plain operations around a layer of the kit's.
class Gate final : public PlainBlock {
 public:
  explicit Gate(const Scope& scope)
      : weight_(scope.parameter("weight", {96, 160}, {})),
        up_(scope, 96, {{"up", {300}}}),
        down_(scope / "down", {300}, 160) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor& x = inputs.at("hidden");
    const Tensor narrow = x.matmul(context.weight(weight_).t()).tanh();
    return {{"hidden", down_(up_(narrow, context), context).sigmoid().mul(x)}};
  }

 private:
  ParameterRef weight_;
  ColumnLinear up_;
  RowLinear down_;
};

models::ModelConfig config_to_describe(const std::string& family) {
  if (family.ends_with("LoRA")) {
    models::ModelConfig config = config_to_describe(family.substr(0, family.find(' ')));
    config.lora = {.rank = 24, .dropout = family == "llama with LoRA" ? 0 : 0.1};
    return config;
  }
  if (family == "partly frozen") {
    models::ModelConfig config = config_to_describe("gpt2");
    config.freeze = {"embedding.*", "*.k.weight", "*.up.*", "*.down.weight", "*.out.*"};
    return config;
  }
  if (family == "basic") {
    return wideresnet_model(10, 2, {.dropout = 0.1, .classes = 10, .norm_group = 4});
  }
  if (family == "bottleneck") {
    return wideresnet_model(std::vector<int64_t>{1, 2}, 40,
                            {.classes = 10, .image_size = 48, .norm_group = 4});
  }
  return {.family = family,
          .layers = 1,
          .hidden = 160,
          .heads = 10,
          .kv_heads = family == "gpt2" || family == "llama" ? 5 : 10,
          .vocab = 1001,
          .sequence = 128,
          .dropout = 0.1,
          .activation = family == "t5" ? "geglu" : ""};
}

template <class Check>
void for_each_block(std::initializer_list<const char*> families, std::initializer_list<Precision> precisions,
                    const Check& check) {
  for (const char* family : families) {
    for (const Precision precision : precisions) {
      const auto model = models::build_model(config_to_describe(family), precision);
      for (int block = 0; block < model->spec().block_count(); ++block) {
        for (const BlockShape shape :
             {BlockShape{8, {0, 1}}, BlockShape{7, {2, 3}}, BlockShape{3, {1, 3}, {true, true}}}) {
          SCOPED_TRACE(fmt::format("{} {} block {} on {} ranks", family, name_of(precision), block,
                                   shape.tensor.parts));
          check(*model, block, shape, model->spec().describe(block, shape));
        }
      }
    }
  }
}

void expect_matches_the_run(const Model& model, int block, BlockShape shape,
                            const BlockDescription& predicted) {
  const Observed actual = run_block(model, block, shape, model.kernels(), Until::backward);
  EXPECT_EQ(actual.forward_collectives, without_all_to_all_sizes(predicted.forward_collectives));
  EXPECT_EQ(actual.backward_collectives, without_all_to_all_sizes(predicted.backward_collectives));
  constexpr int64_t a_few_numbers_a_token = int64_t{24} * 1024;
  EXPECT_NEAR(actual.saved_bytes, predicted.saved_bytes, a_few_numbers_a_token);
  // Matrix products take a bounded working space, which the planner counts once for the whole rank.
  const int64_t product_space = model.spec().precision == Precision::fp64 ? 0 : planner::allocator_slack(0);
  EXPECT_LE(actual.peak_bytes, predicted.saved_bytes + predicted.scratch_bytes + product_space);
}

TEST(Description, ListsTheCollectivesAndBytesOfTheRealRun) {
  for_each_block({"gpt2", "llama", "opt", "roberta", "t5", "gemma2", "qwen3", "granite", "mixtral", "basic",
                  "bottleneck"},
                 {Precision::fp64, Precision::fp32, Precision::bf16}, expect_matches_the_run);
}

// With blank data, every token of the expert group comes to this rank, and chooses only its experts.
TEST(Description, BoundsTheWorstRoutingAndListsTheAllToAlls) {
  models::ModelConfig config = config_to_describe("mixtral");
  config.kv_heads = 2;
  config.mlp = 200;
  for (const Precision precision : {Precision::fp64, Precision::fp32, Precision::bf16}) {
    const auto model = models::build_model(config, precision);
    for (const BlockShape shape : {BlockShape{.samples = 8, .expert = {0, 4}},
                                   BlockShape{.samples = 5, .context = {0, 3}, .expert = {0, 8}},
                                   BlockShape{.samples = 7,
                                              .tensor = {1, 2},
                                              .activation_memory = {true, true},
                                              .context = {1, 2},
                                              .expert = {1, 2}}}) {
      SCOPED_TRACE(fmt::format("{} on {} expert ranks", name_of(precision), shape.expert.parts));
      const BlockDescription predicted = model->spec().describe(1, shape);
      const Observed actual = run_block(*model, 1, shape, model->kernels(), Until::backward);
      EXPECT_EQ(actual.forward_collectives, without_all_to_all_sizes(predicted.forward_collectives));
      EXPECT_EQ(actual.backward_collectives, without_all_to_all_sizes(predicted.backward_collectives));
      // The row's rotary table is counted in no block, as all share it.
      EXPECT_LE(actual.saved_bytes, predicted.saved_bytes + 192L * 1024);
      EXPECT_GT(actual.saved_bytes, predicted.saved_bytes * 3 / 4);
      EXPECT_LE(actual.peak_bytes,
                predicted.saved_bytes + predicted.scratch_bytes + planner::allocator_slack(0));
    }
  }
}

TEST(Description, ListsThoseOfAdaptersAndFrozenLayersToo) {
  for_each_block({"llama with LoRA", "roberta with LoRA", "partly frozen"}, {Precision::bf16},
                 expect_matches_the_run);
}

TEST(Description, BoundsTheMemoryOfTheLargestPackedMicroBatch) {
  for (const std::string family : {"gpt2", "llama with LoRA", "roberta", "t5"}) {
    const int64_t decoder = family == "t5" ? 30 : 0;
    const Lengths usual{
        .sequences = {40}, .decoder_sequences = std::vector<int64_t>(decoder / 30, 9), .targets = 9};
    const auto model = models::build_model(config_to_describe(family), Precision::fp32);
    model->pack_samples(LengthProfile({usual}, {.sample = {128, decoder}, .sequence = 128}));
    for (int block = 0; block < model->spec().block_count(); ++block) {
      SCOPED_TRACE(fmt::format("{} block {}", family, block));
      const BlockShape shape{9, {0, 1}};
      const BlockDescription predicted = model->spec().describe(block, shape);
      const Observed actual = run_block(*model, block, shape, model->kernels(), Until::backward);
      // The row's rotary table is counted in no block, as all share it.
      EXPECT_NEAR(actual.saved_bytes, predicted.saved_bytes, 48 * 1024);
      EXPECT_LE(actual.peak_bytes,
                predicted.saved_bytes + predicted.scratch_bytes + planner::allocator_slack(0));
    }
  }
}

TEST(Description, CountsWhatDeferredWeightGradientsKeep) {
  for_each_block({"gpt2", "llama", "llama with LoRA", "partly frozen"}, {Precision::fp32},
                 [](const Model& model, int block, BlockShape shape, const BlockDescription& predicted) {
                   const Observed actual = run_block(model, block, shape, model.kernels(), Until::deferral);
                   EXPECT_NEAR(actual.deferred_bytes, predicted.deferred_bytes, 4096);
                 });
}

TEST(Description, ShrinksWithSequenceParallelismAndSelectiveRecompute) {
  models::ModelConfig config = config_to_describe("gpt2");
  config.heads = config.kv_heads = 4;
  const auto model = models::build_model(config, Precision::fp32);
  const auto rows_saved = [&](ActivationMemoryOptions activation_memory) {
    return static_cast<double>(model->spec().describe(1, {1, {0, 4}, activation_memory}).saved_bytes) /
           (128 * 160 * 4);
  };
  // Four values are replicated on each rank, and twelve values' worth is divided by features.
  EXPECT_EQ(rows_saved({}), 4 + 12 / 4.0);
  EXPECT_EQ(rows_saved({.sequence_parallel = true}), 16 / 4.0);
  EXPECT_EQ(rows_saved({.selective_recompute = true}), 2 + 8 / 4.0);
}

TEST(Description, OfAChunkedLossNeverHoldsAllTheLogits) {
  models::ModelConfig config = config_to_describe("gpt2");
  config.vocab = 16384;
  const auto model = models::build_model(config, Precision::fp32);
  const int head = model->spec().block_count() - 1;
  const BlockShape shape{12, {}, {.selective_recompute = true}};
  const int64_t logits = 12 * config.sequence * config.vocab * 4;
  const BlockDescription predicted = model->spec().describe(head, shape);
  EXPECT_LT(predicted.saved_bytes + predicted.scratch_bytes, logits / 3);
  EXPECT_LT(run_block(*model, head, shape, model->kernels(), Until::backward).peak_bytes, logits / 5);
}

TEST(Description, OfAPlainBlockIsMeasured) {
  Model model(Precision::fp32);
  model.add_field("x", {{128, 160}, /*is_real=*/true});
  struct Start final : PlainBlock {
    explicit Start(const Scope& /*scope*/) {}
    std::vector<std::string> inputs() const override { return {}; }
    Values forward(const Values& /*inputs*/, const Context& context) const override {
      return {{"hidden", context.field("x")}};
    }
  };
  model.add<Start>("start", "start");
  model.add<Gate>("gate", "gate");
  const BlockShape shape{7, {2, 3}};
  const BlockDescription predicted = model.spec().describe(1, shape);
  expect_matches_the_run(model, 1, shape, predicted);
  EXPECT_EQ(predicted.flops, 2 * 7 * 128 * (160 * 96 + 96 * 100 + 100 * 160));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"last block", "loss"}, [&] { model.check(); }));
}

TEST(Description, CountsTheArithmeticOfTheRealRun) {
  for_each_block({"gpt2", "llama", "mixtral", "roberta", "t5"}, {Precision::fp32},
                 [](const Model& model, int block, BlockShape shape, const BlockDescription& predicted) {
                   const CountingKernels counter;
                   // A head may leave its forward product to backward, which computes two more.
                   const bool is_head = block + 1 == model.spec().block_count();
                   run_block(model, block, shape, counter, is_head ? Until::backward : Until::forward);
                   EXPECT_EQ(counter.flops, (is_head ? 3 : 1) * predicted.flops);
                 });
}

TEST(Description, CountsNoWeightGradientsForFrozenLayers) {
  for_each_block({"llama with LoRA", "partly frozen"}, {Precision::fp32},
                 [](const Model& model, int block, BlockShape shape, const BlockDescription& predicted) {
                   const CountingKernels counter;
                   run_block(model, block, shape, counter, Until::backward);
                   // The counter does not see attention's backward.
                   EXPECT_EQ(counter.flops,
                             predicted.flops + predicted.backward_flops() - 2 * predicted.attention_flops);
                 });
}

}  // namespace
}  // namespace braid::parallel

// What a block's two passes move and allocate on a GPU.
#include <ATen/ops/full.h>

#include <numeric>
#include <ranges>

#include "helpers.h"
#include "kernels/device.h"
#include "models/families.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/nn/model.h"
#include "parallel/nn/parameters.h"
#include "simulated_gpu/machine.h"

namespace braid {
namespace {

using simulated::Traffic;

// Indices of the blocks of a model with one layer.
constexpr int layer_block = 1;
constexpr int head_block = 2;

// Measures the block's second run, when its constants are cached. Weights and their gradients do not
// count.
Traffic traffic_of(const models::ModelConfig& config, int block, BlockShape shape) {
  const std::unique_ptr<kernels::Device> gpu = kernels::open_gpu(0);
  const auto model = models::build_model(config, gpu->fastest_precision());
  model->place_on(*gpu);
  const ModelSpec& spec = model->spec();
  const auto type = at::device(gpu->id()).dtype(kernels::scalar_type(spec.precision));
  Parameters parameters(spec, shape.tensor);
  for (const int bucket : spec.blocks[block].buckets) {
    const int64_t size = parallel::bucket_elements(spec, bucket, shape.tensor);
    parameters.buffers(bucket) = {at::full({size}, 0.01, type), at::full({size}, 0, type.dtype(at::kFloat))};
  }
  const Values fields = blank_micro_batch(model->spec(), shape.samples, {}, gpu->id()).fields;
  Values constants;
  const Context context{.kernels = &model->kernels(),
                        .parameters = &parameters,
                        .fields = &fields,
                        .tensor = shape.tensor,
                        .training = true,
                        .constants = &constants};
  std::optional<Traffic>& traffic = simulated::current_gpu().traffic;
  for (int run = 0; run < 2; ++run) {
    traffic.emplace();
    Values values{{hidden_value, at::full({shape.samples, config.sequence, config.hidden}, 1, type)}};
    traffic.emplace();
    BlockGraph graph = BlockGraph::record(model->block(block), values, context);
    if (block == head_block) {
      values = {{loss_value, values.at(loss_value).add(1)}};
    }
    std::move(graph).backward(values);  // The outputs serve as their own gradients.
  }
  return std::exchange(traffic, std::nullopt).value_or(Traffic());
}

double in_units_of(int64_t elements, const Traffic& traffic) {
  const auto sizes = std::views::values(traffic.bytes);
  return static_cast<double>(std::accumulate(sizes.begin(), sizes.end(), int64_t{0})) /
         static_cast<double>(2 * elements);
}

models::ModelConfig one_layer(const char* family, int64_t hidden, int64_t heads, int64_t sequence) {
  return {.family = family, .layers = 1, .hidden = hidden, .heads = heads, .vocab = 64, .sequence = sequence};
}

TEST(Traffic, AGpt2LayerMovesAtMostFiftyResiduals) {
  const Traffic traffic = traffic_of(one_layer("gpt2", 64, 2, 64), layer_block, {.samples = 16});
  const double residuals = in_units_of(int64_t{16} * 64 * 64, traffic);
  RecordProperty("residuals", std::to_string(residuals));
  RecordProperty("launches", std::to_string(traffic.launches));
  EXPECT_LE(residuals, 50) << testing::PrintToString(traffic.bytes);
  EXPECT_GE(residuals, 40) << "the count misses something";
}

TEST(Traffic, ALlamaLayerReusesItsRotaryTable) {
  const Traffic traffic = traffic_of(one_layer("llama", 64, 2, 16), layer_block, {});
  RecordProperty("launches", std::to_string(traffic.launches));
  EXPECT_LE(traffic.launches, 12) << testing::PrintToString(traffic.bytes);
}

TEST(Traffic, WindowsAndPaddingNeverAllocateTheScoreMatrix) {
  constexpr int64_t sequence = 512;
  for (const int capability : {90, 80, 75}) {
    simulated::current_gpu().capability = capability;
    for (const char* family : {"mistral", "bert"}) {
      for (const double dropout : {0.0, 0.1}) {
        models::ModelConfig config = one_layer(family, 16, 2, sequence);
        config.dropout = dropout;
        if (config.family == "mistral") {
          config.window = 100;
        }
        EXPECT_LT(traffic_of(config, layer_block, {}).largest_allocation, sequence * sequence)
            << family << " on " << capability << " with dropout " << dropout;
      }
    }
  }
}

void expect_no_padded_copy(const Traffic& traffic) {
  EXPECT_FALSE(traffic.bytes.contains("aten::constant_pad_nd")) << testing::PrintToString(traffic.bytes);
  EXPECT_EQ(traffic.unaligned_products, 0);
}

TEST(Traffic, AnOddVocabularyIsNeitherCopiedNorMultipliedUnaligned) {
  models::ModelConfig config = one_layer("gpt2", 264, 3, 256);
  config.vocab = 1001;
  for (const Share tensor : {Share{0, 1}, {0, 3}, {1, 3}, {2, 3}}) {
    SCOPED_TRACE(fmt::format("rank {} of {}", tensor.index, tensor.parts));
    Traffic traffic = traffic_of(config, head_block, {.tensor = tensor});
    expect_no_padded_copy(traffic);
    const int64_t logits = config.sequence * config.vocab / tensor.parts;
    EXPECT_LT(traffic.bytes["copy"], logits);
  }
}

TEST(Traffic, ThreeTensorRanksDivideAnMlpWithoutPaddedCopies) {
  for (const char* family : {"gpt2", "llama"}) {
    models::ModelConfig config = one_layer(family, 264, 3, 256);
    config.mlp = 1024;
    for (int rank = 0; rank < 3; ++rank) {
      expect_no_padded_copy(traffic_of(config, layer_block, {.tensor = {rank, 3}}));
    }
  }
}

}  // namespace
}  // namespace braid

#include "helpers.h"
#include "models/families.h"
#include "parallel/model.h"
#include "runtime/verify/trial.h"

namespace braid {
namespace {

TEST(Layout, EveryElementHasExactlyOneOwner) {
  for (const char* family : {"gpt2", "llama"}) {
    const auto model = build_model(awkward_model(family), Precision::fp32);
    const ModelSpec& spec = model->spec();
    for (int seed = 0; seed < 60; ++seed) {
      const Layout layout(spec, random_plan(spec, 1 + seed % 12, 11, RandomKey(seed)));
      std::vector<std::vector<int>> owners;
      owners.reserve(spec.parameters.size());
      for (const ParameterSpec& parameter : spec.parameters) {
        owners.emplace_back(element_count(parameter.shape), 0);
      }
      for (int rank = 0; rank < layout.plan().ranks(); ++rank) {
        for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
          for (const auto& [parameter, area, offset] : layout.bucket(rank, bucket).owned_pieces) {
            const int64_t width = matrix_of(spec.parameters[parameter]).columns.size();
            for (int64_t row = area.rows.begin; row < area.rows.end; ++row) {
              for (int64_t column = area.columns.begin; column < area.columns.end; ++column) {
                ++owners[parameter][row * width + column];
              }
            }
          }
        }
      }
      for (const std::vector<int>& counts : owners) {
        ASSERT_EQ(counts, std::vector(counts.size(), 1)) << to_string(layout.plan());
      }
    }
  }
}

// Replicas sum an element in an order that depends on where it lies, so otherwise its copies would drift
// apart.
TEST(Layout, AnUnsplitParameterLiesInTheSamePlaceOnEveryTensorRank) {
  const auto model = build_model(awkward_model("gpt2"), Precision::fp32);
  const Layout layout(model->spec(), {.data = 3, .tensor = 3, .stage_blocks = {7}});
  const auto places = [&](int rank, int bucket) {
    const BucketLayout mine = layout.bucket(rank, bucket);
    std::vector<int64_t> numbers{mine.size};
    for (const Piece& piece : mine.held_pieces) {
      if (!model->spec().parameters[piece.parameter].split) numbers.push_back(piece.offset);
    }
    return numbers;
  };
  for (int bucket = 0; bucket < model->spec().bucket_count(); ++bucket) {
    EXPECT_EQ(places(0, bucket), places(2, bucket));
  }
}

TEST(Layout, ATiedWeightIsOneParameterOnTwoStages) {
  const auto tied = build_model(awkward_model("gpt2", true), Precision::fp32);
  const auto untied = build_model(awkward_model("gpt2", false), Precision::fp32);
  EXPECT_EQ(untied->spec().parameter_count() - tied->spec().parameter_count(), 53 * 21);
  const Layout layout(tied->spec(), {.pipeline = 3, .stage_blocks = {2, 3, 2}});
  EXPECT_EQ(layout.stages_of(0), (std::vector{0, 2}));
}

TEST(Plan, ReplicasRunEqualNumbersOfMicroBatchesOfUnequalSizes) {
  const Plan plan{.data = 3, .micro_batch = 1};
  ASSERT_EQ(plan.micro_batch_count(4), 2);
  EXPECT_EQ(plan.micro_batches(0, 4, 2), (std::vector<Range>{{0, 1}, {1, 2}}));
  EXPECT_EQ(plan.micro_batches(2, 4, 2), (std::vector<Range>{{3, 4}, {4, 4}}));
}

TEST(Plan, RecomputesItsFractionOfTheBlocks) {
  for (const double fraction : {0.0, 0.25, 0.5, 1.0}) {
    int count = 0;
    for (int block = 0; block < 12; ++block) count += Plan{.recompute = fraction}.recomputes(block) ? 1 : 0;
    EXPECT_EQ(count, 12 * fraction);
  }
}

TEST(ModelSpec, AValueStaysLiveUntilItsLastReader) {
  ModelSpec spec;
  spec.blocks = {{.outputs = {{"memory", {3}}}},
                 {.outputs = {{"hidden", {5}}}},
                 {.inputs = {"hidden", "memory"}, .outputs = {{"hidden", {7}}}},
                 {.inputs = {"hidden"}}};
  EXPECT_EQ(spec.live_bytes(1), 3 * 4);
  EXPECT_EQ(spec.live_bytes(2), (3 + 5) * 4);
  EXPECT_EQ(spec.live_bytes(3), 7 * 4);
}

}  // namespace
}  // namespace braid

#include "cli/verify/trial.h"
#include "helpers.h"
#include "models/families.h"
#include "parallel/nn/model.h"

namespace braid::parallel {
namespace {

TEST(Layout, EveryElementHasExactlyOneOwner) {
  for (const char* family : {"gpt2", "llama"}) {
    const auto model = models::build_model(awkward_model(family), Precision::fp32);
    const ModelSpec& spec = model->spec();
    for (int seed = 0; seed < 60; ++seed) {
      const Layout layout(spec, cli::random_plan(spec, 1 + seed % 12, 11, RandomKey(seed)));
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
  const auto model = models::build_model(awkward_model("gpt2"), Precision::fp32);
  const Layout layout(model->spec(), {.data = 3, .tensor = 3, .stage_blocks = {7}});
  const auto places = [&](int rank, int bucket) {
    const BucketLayout mine = layout.bucket(rank, bucket);
    std::vector<int64_t> numbers{mine.size};
    for (const Piece& piece : mine.held_pieces) {
      if (!model->spec().parameters[piece.parameter].split) {
        numbers.push_back(piece.offset);
      }
    }
    return numbers;
  };
  for (int bucket = 0; bucket < model->spec().bucket_count(); ++bucket) {
    EXPECT_EQ(places(0, bucket), places(2, bucket));
  }
}

TEST(Layout, ATiedWeightIsOneParameterOnTwoStages) {
  const auto tied = models::build_model(awkward_model("gpt2", true), Precision::fp32);
  const auto untied = models::build_model(awkward_model("gpt2", false), Precision::fp32);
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
    const Plan plan{.pipeline = 4, .recompute = fraction, .stage_blocks = {2, 5, 3, 4}};
    int64_t count = 0;
    for (int stage = 0; stage < 4; ++stage) {
      count += plan.recomputed_layers(stage);
    }
    EXPECT_EQ(count, 12 * fraction);
  }
}

TEST(Plan, ListsItsStagesRecomputeOnlyWhereNoFractionSaysTheSame) {
  Plan plan{.pipeline = 2, .stage_blocks = {5, 5}};
  plan.recompute_by_stage({2, 2});
  EXPECT_EQ(plan.recompute, 0.5);
  EXPECT_TRUE(plan.stage_recompute.empty());
  plan.recompute_by_stage({3, 0});
  EXPECT_EQ(plan.recomputed_layers(0), 3);
  EXPECT_EQ(plan.recomputed_layers(1), 0);
}

TEST(Plan, InterleavesChunksOfEqualLayers) {
  Plan plan{.pipeline = 2, .stage_blocks = {5, 5}, .schedule = Schedule::interleaved, .virtual_stages = 2};
  EXPECT_EQ(plan.chunks(), (std::vector<Range>{{0, 3}, {3, 5}, {5, 7}, {7, 10}}));
  plan.stage_blocks = {1, 1};
  EXPECT_EQ(plan.chunks(), (std::vector<Range>{{0, 1}, {1, 1}, {1, 1}, {1, 2}}));
}

TEST(Mesh, ShardsWithinGroupsOfNeighbours) {
  const Plan plan{.data = 6, .tensor = 2, .zero = 1, .zero_group = 3};
  EXPECT_EQ(Mesh(plan).group(Axis::shard, {0, 4, 1}), (std::vector{7, 9, 11}));
  EXPECT_EQ(Mesh(plan).group(Axis::replicate, {0, 4, 1}), (std::vector{3, 9}));
}

TEST(Mesh, GivesEachStageItsOwnTensorDegree) {
  Plan plan{.data = 2};
  plan.set_stage_tensor({3, 1});
  EXPECT_EQ(Mesh(plan).pipeline_group(1), (std::vector{3, 4, 5, 7}));
  EXPECT_EQ(Mesh(plan).group(Axis::data, {1, 0, 0}), (std::vector{6, 7}));
  plan.placement = RankPlacement::pipeline_first;
  EXPECT_EQ(Mesh(plan).pipeline_group(1), (std::vector{4, 5, 6, 7}));
  EXPECT_EQ(Mesh(plan).group(Axis::data, {1, 0, 0}), (std::vector{3, 7}));
  plan.set_stage_tensor({2, 2});
  EXPECT_TRUE(plan.stage_tensor.empty());
}

TEST(Mesh, GroupsOfEachAxisPartitionAStage) {
  const auto model = models::build_model(awkward_model("mixtral"), Precision::fp32);
  for (int seed = 0; seed < 200; ++seed) {
    const Plan plan = cli::random_plan(model->spec(), 1 + seed % 12, 11, RandomKey(seed));
    const Mesh mesh(plan);
    for (const int rank : plan.working_ranks()) {
      const MeshCoordinate place = mesh.place_of(rank);
      ASSERT_EQ(mesh.rank_at(place), rank) << to_string(plan);
      for (const Axis axis : all_axes) {
        const std::vector<int> group = mesh.group(axis, place);
        const std::vector<int> all = mesh.all_groups(axis, place.stage);
        ASSERT_EQ(group.at(mesh.share(axis, place).index), rank) << to_string(plan);
        const bool is_of_experts =
            axis == Axis::expert || axis == Axis::expert_shard || axis == Axis::expert_replicate;
        const int replicas = plan.replicas() - (is_of_experts ? plan.replicas() % plan.expert : 0);
        ASSERT_EQ(std::ssize(all), replicas * plan.tensor_of(place.stage));
        for (const int member : group) {
          ASSERT_EQ(mesh.group(axis, mesh.place_of(member)), group) << to_string(plan);
        }
        if (place.replica >= replicas || std::ssize(group) > mesh.degree(axis, place.stage)) {
          continue;  // It has replicas that are left over.
        }
        ASSERT_EQ(std::ranges::search(all, group).begin() - all.begin(),
                  (std::ranges::find(all, rank) - all.begin()) / std::ssize(group) * std::ssize(group));
      }
    }
  }
}

TEST(Plan, DividesAShortBatchInTheProportionsOfAWholeOne) {
  const Plan plan{.data = 3, .micro_batch = 4, .replica_batches = {9, 0, 3}};
  EXPECT_EQ(plan.micro_batch_count(12), 3);
  EXPECT_EQ(plan.samples_of(2, 12), (Range{9, 12}));
  EXPECT_EQ(plan.samples_of(0, 4), (Range{0, 3}));
  EXPECT_TRUE(plan.samples_of(1, 4).empty());
  EXPECT_EQ(plan.samples_of(2, 4), (Range{3, 4}));
}

TEST(Plan, PlacesItsRanksInTheirOrderAndLeavesTheOthersIdle) {
  const Plan plan{.data = 2,
                  .pipeline = 2,
                  .placement = RankPlacement::pipeline_first,
                  .rank_order = parse_ranks("5-6, 0,3").value_or(std::vector<Range>())};
  EXPECT_EQ(Mesh(plan).pipeline_group(0), (std::vector{5, 6}));
  EXPECT_EQ(Mesh(plan).pipeline_group(1), (std::vector{0, 3}));
  for (const int rank : {1, 2, 4, 7}) {
    EXPECT_FALSE(plan.uses(rank));
  }
  EXPECT_EQ(format_ranks(plan.rank_order), "5-6,0,3");
  for (const char* text : {"", "1,1", "0-3,2", "3-1", "-1", "1-2-3", "a"}) {
    EXPECT_FALSE(parse_ranks(text)) << text;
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
}  // namespace braid::parallel

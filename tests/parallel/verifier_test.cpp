#include "parallel/plan/verifier.h"
#include "long_run.h"

#include <algorithm>
#include <set>

#include "cli/verify/trial.h"
#include "helpers.h"
#include "models/families.h"
#include "parallel/nn/model.h"

namespace braid::parallel {
namespace {

void set_options(Plan& plan, RandomKey key) {
  plan.schedule = static_cast<Schedule>(key.with("schedule").below(3));
  plan.virtual_stages =
      plan.schedule == Schedule::interleaved ? 2 + static_cast<int>(key.with("rounds").below(3)) : 1;
  plan.zero_group = 2 + static_cast<int>(key.with("group").below(3));
  if (plan.data % plan.zero_group != 0) {
    plan.zero_group = 0;
  }
  plan.sequence_parallel = key.with("sequence").below(2) == 0;
}

TEST(Verifier, PassesEveryDegreeAndZeroStageUpTo64Ranks) {
  const auto model = models::build_model(
      {.family = "gpt2", .layers = 13, .hidden = 17, .heads = 17, .kv_heads = 17, .vocab = 53, .sequence = 5},
      Precision::bf16);
  const ModelSpec& spec = model->spec();
  // Among the four ZeRO stages, every third case still reaches each set of degrees.
  const int stride = is_long_run() ? 1 : 3;
  int index = 0;
  for (int ranks = 1; ranks <= 64; ++ranks) {
    for (Plan plan : planner::possible_degrees(spec, {}, ranks)) {
      for (plan.zero = 0; plan.zero <= 3; ++plan.zero, ++index) {
        if (index % stride != 0) {
          continue;
        }
        const RandomKey key = RandomKey(index);
        const int64_t batch = 1 + key.with("batch").below(int64_t{9} * plan.data);
        plan.micro_batch = 1 + key.with("micro-batch").below(3);
        plan.recompute = static_cast<double>(key.with("recompute").below(4)) / 3;
        plan.stage_blocks.assign(plan.pipeline, 1);
        for (int block = plan.pipeline; block < spec.block_count(); ++block) {
          ++plan.stage_blocks[key.with(block).below(plan.pipeline)];
        }
        set_options(plan, key);
        const Layout layout(spec, plan);
        const int count = plan.micro_batch_count(batch);
        ASSERT_NO_THROW(verify_program(layout, compile(layout, count, Purpose::train), batch))
            << to_string(plan);
        ASSERT_NO_THROW(
            verify_program(layout, compile(layout, count, Purpose::evaluate), 1 + key.below(batch)))
            << to_string(plan);
      }
    }
  }
  EXPECT_GT(index, 2000);
}

TEST(Verifier, PassesRandomContextAndExpertDegreesUpTo64Ranks) {
  const auto model = models::build_model(awkward_model("qwen3_moe"), Precision::bf16);
  int with_both = 0;
  for (int seed = 0; seed < (is_long_run() ? 2000 : 64); ++seed) {
    const int64_t batch = 1 + RandomKey(seed).below(20);
    const Plan plan = cli::random_plan(model->spec(), 1 + seed % 64, batch, RandomKey(seed).with("plan"));
    with_both += plan.context > 1 && plan.expert > 1 ? 1 : 0;
    const Layout layout(model->spec(), plan);
    for (const Purpose purpose : {Purpose::train, Purpose::evaluate}) {
      ASSERT_NO_THROW(verify_program(layout, compile(layout, plan.micro_batch_count(batch), purpose), batch))
          << to_string(plan);
    }
  }
  EXPECT_GT(with_both, 8);
}

TEST(Verifier, FindsAnAllToAllThatOnlySomeReplicasStart) {
  const auto model = models::build_model(awkward_model("mixtral"), Precision::bf16);
  ModelSpec spec = model->spec();
  const Layout layout(spec, {.data = 2, .stage_blocks = {5}, .expert = 2});
  spec.describe = [&](int block, BlockShape shape) {
    BlockDescription description = model->spec().describe(block, shape);
    if (shape.expert.index == 1 && !description.backward_collectives.empty()) {
      description.backward_collectives.pop_back();
    }
    return description;
  };
  EXPECT_THROW(verify_program(layout, compile(layout, 1, Purpose::train), 2), Error);
}

TEST(Verifier, PassesRandomStageDegreesUpTo64Ranks) {
  int largest = 0;
  for (const char* family : {"gpt2", "t5", "bert"}) {
    const auto model = models::build_model(awkward_model(family), Precision::bf16);
    const ModelSpec& spec = model->spec();
    for (int seed = 0; seed < (is_long_run() ? 2000 : 80); ++seed) {
      const RandomKey key = RandomKey(seed).with(family);
      std::vector<int> degrees(2 + key.with("stages").below(spec.block_count() - 1));
      for (int stage = 0; stage < std::ssize(degrees); ++stage) {
        degrees[stage] = 1 + static_cast<int>(key.with("tensor").with(stage).below(7));
      }
      Plan plan{.zero = seed % 4, .recompute = static_cast<double>(key.with("recompute").below(3)) / 2};
      plan.set_stage_tensor(degrees);
      const int most = 64 / plan.ranks();
      plan.data = seed % 3 == 0 ? most : 1 + static_cast<int>(key.with("data").below(most));
      plan.placement = static_cast<RankPlacement>(key.with("placement").below(2));
      plan.stage_blocks = even_stage_blocks(spec, plan.pipeline);
      set_options(plan, key);
      largest = std::max(largest, plan.ranks());
      const int64_t batch = 1 + key.with("batch").below(int64_t{4} * plan.data);
      const Layout layout(spec, plan);
      ASSERT_NO_THROW(
          verify_program(layout, compile(layout, plan.micro_batch_count(batch), Purpose::train), batch))
          << family << " on " << to_string(plan);
    }
  }
  EXPECT_EQ(largest, 64);
}

TEST(Verifier, PassesEachScheduleWithAnyNumberOfMicroBatches) {
  const auto model = models::build_model(awkward_model("gpt2"), Precision::fp32);
  for (int stages = 2; stages <= 7; ++stages) {
    for (int rounds = 1; rounds <= 4; ++rounds) {
      const Layout layout(model->spec(),
                          {.pipeline = stages,
                           .stage_blocks = even_stage_blocks(model->spec(), stages),
                           .schedule = rounds > 1 ? Schedule::interleaved : Schedule::zero_bubble,
                           .virtual_stages = rounds});
      for (int count = 1; count <= 4 * stages; ++count) {
        ASSERT_NO_THROW(verify_program(layout, compile(layout, count, Purpose::train), count))
            << count << " micro-batches on " << to_string(layout.plan());
      }
    }
  }
}

TEST(Verifier, PassesWhereverTheFirstTrainedBlockLies) {
  for (int frozen_layers = 0; frozen_layers <= 5; ++frozen_layers) {
    models::ModelConfig config = awkward_model("gpt2");
    config.freeze = {"embedding.*", "layer.3.*", "*.bias"};
    for (int layer = 0; layer < frozen_layers; ++layer) {
      config.freeze.push_back(fmt::format("layer.{}.*", layer));
    }
    const auto model = models::build_model(config, Precision::bf16);
    for (int seed = 0; seed < (is_long_run() ? 2000 : 150); ++seed) {
      const Plan plan =
          cli::random_plan(model->spec(), 1 + seed % 12, 17, RandomKey(seed).with(frozen_layers));
      const Layout layout(model->spec(), plan);
      ASSERT_NO_THROW(verify_program(layout, compile(layout, plan.micro_batch_count(17), Purpose::train), 17))
          << frozen_layers << " frozen layers on " << to_string(plan);
    }
  }
}

TEST(Program, AFrozenFirstStageOnlyRunsForwardAndOnlyZero3GathersItsWeights) {
  models::ModelConfig config = awkward_model("gpt2");
  config.freeze = {"embedding.*", "layer.[01].*"};
  const auto model = models::build_model(config, Precision::bf16);
  for (int zero = 0; zero <= 3; ++zero) {
    const Layout layout(model->spec(),
                        {.data = 2, .pipeline = 2, .zero = zero, .recompute = 1, .stage_blocks = {3, 4}});
    const Program program = compile(layout, 4, Purpose::train);
    std::set<Op> expected{Op::forward_no_save, Op::exchange, Op::await};
    if (zero == 3) {
      expected.insert({Op::gather, Op::release});
    }
    std::set<Op> ops;
    int unsent = 0;
    for (const Action& action : program.stages[0].actions) {
      ops.insert(action.op);
      EXPECT_FALSE(action.keeps_inputs);
      EXPECT_TRUE(std::ranges::none_of(action.p2p_transfers, &PipelineTransfer::gradient));
      unsent = action.op == Op::await ? 0 : unsent + (action.op == Op::exchange ? 1 : 0);
      EXPECT_LE(unsent, 1) << "its outputs must not pile up";
    }
    EXPECT_EQ(ops, expected) << "ZeRO-" << zero;
  }
}

class BrokenProgram : public testing::Test {
 protected:
  std::vector<Action>& actions(int stage) { return program_.stages[stage].actions; }

  std::vector<Action>::iterator find(int stage, Op op) {
    return std::ranges::find(actions(stage), op, &Action::op);
  }

  testing::AssertionResult is_rejected(const std::string& fault) const {
    return fails_with(ExitStatus::failed, {"invalid program", fault},
                      [&] { verify_program(layout_, program_, batch); });
  }

  static constexpr int64_t batch = 10;
  std::unique_ptr<Model> model_ = models::build_model(awkward_model("gpt2"), Precision::fp32);
  Layout layout_{
      model_->spec(),
      {.data = 2, .tensor = 2, .pipeline = 3, .zero = 3, .recompute = 0.5, .stage_blocks = {3, 2, 2}}};
  Program program_ = compile(layout_, 5, Purpose::train);
};

TEST_F(BrokenProgram, PassesUntilItIsBroken) { EXPECT_NO_THROW(verify_program(layout_, program_, batch)); }

TEST_F(BrokenProgram, IsRejectedWithAnyActionRemovedOrRepeated) {
  Plan deferring = layout_.plan();
  deferring.schedule = Schedule::zero_bubble;
  deferring.data = 4;
  deferring.zero = 1;
  deferring.zero_group = 2;
  Plan interleaved = layout_.plan();
  interleaved.schedule = Schedule::interleaved;
  interleaved.virtual_stages = 2;
  for (const Plan& plan : {Plan(layout_.plan()), deferring, interleaved}) {
    layout_ = {model_->spec(), plan};
    program_ = compile(layout_, 5, Purpose::train);
    ASSERT_NO_THROW(verify_program(layout_, program_, batch));
    for (int stage = 0; stage < 3; ++stage) {
      const std::vector<Action> whole = actions(stage);
      for (int index = 0; index < std::ssize(whole); ++index) {
        actions(stage).erase(actions(stage).begin() + index);
        ASSERT_TRUE(is_rejected("")) << "without " << to_string(whole[index], model_->spec());
        actions(stage).insert(actions(stage).begin() + index, 2, whole[index]);
        ASSERT_TRUE(is_rejected("")) << "with twice " << to_string(whole[index], model_->spec());
        actions(stage) = whole;
      }
    }
  }
}

TEST_F(BrokenProgram, DeadlocksIfPairedSendsGoBeforeTheirReceives) {
  for (StageProgram& stage : program_.stages) {
    std::vector<Action> unpaired;
    for (Action action : stage.actions) {
      if (action.p2p_transfers.size() > 1) {
        Action send{.op = Op::exchange, .transfer = stage.transfers++};
        std::ranges::copy_if(action.p2p_transfers, std::back_inserter(send.p2p_transfers),
                             &PipelineTransfer::outgoing);
        std::erase_if(action.p2p_transfers, [](const PipelineTransfer& p2p) { return p2p.outgoing; });
        unpaired.insert(unpaired.end(), {send, {.op = Op::await, .transfer = send.transfer}});
      }
      unpaired.push_back(action);
    }
    stage.actions = unpaired;
  }
  EXPECT_TRUE(is_rejected("deadlock"));
}

TEST_F(BrokenProgram, DeadlocksIfTwoGroupsAreUsedInDifferentOrders) {
  const auto tie = find(2, Op::reduce_tied_gradients);
  std::rotate(actions(2).begin(), tie, tie + 1);
  EXPECT_TRUE(
      fails_with(ExitStatus::failed, {"deadlock"}, [&] { verify_transfers(layout_, program_, batch); }));
}

TEST_F(BrokenProgram, MismatchesIfOneStageTakesMicroBatchesInAnotherOrder) {
  const auto swap_first_two = [](int& micro_batch) {
    micro_batch = micro_batch == 0 ? 1 : micro_batch == 1 ? 0 : micro_batch;
  };
  for (Action& action : actions(1)) {
    swap_first_two(action.micro_batch);
    for (PipelineTransfer& p2p : action.p2p_transfers) {
      swap_first_two(p2p.micro_batch);
    }
  }
  EXPECT_TRUE(is_rejected("mismatch"));
}

TEST_F(BrokenProgram, MayNotComputeBeforeAGatherIsAwaited) {
  const auto forward =
      std::ranges::find_if(actions(0), [](const Action& action) { return runs_block(action.op); });
  std::iter_swap(forward, forward - 1);
  EXPECT_TRUE(is_rejected("have not been gathered"));
}

TEST_F(BrokenProgram, MayNotFreeAGradientInFlight) {
  const auto close = find(1, Op::accumulate_gradient);
  std::iter_swap(close, close - 1);
  EXPECT_TRUE(is_rejected("has not been reduced"));
}

TEST(Program, OverlapsGathersAndReductionsWithCompute) {
  const auto model = models::build_model(awkward_model("gpt2", false), Precision::fp32);
  const Layout layout(model->spec(), {.data = 2, .zero = 3, .stage_blocks = {7}});
  const Program program = compile(layout, 2, Purpose::train);
  const std::vector<Action>& actions = program.stages[0].actions;
  int exposed = 0;
  for (auto start = actions.begin(); start != actions.end(); ++start) {
    if (!starts_transfer(start->op)) {
      continue;
    }
    const auto end = std::find_if(start + 1, actions.end(),
                                  [&](const Action& action) { return action.transfer == start->transfer; });
    exposed += std::none_of(start, end, [](const Action& action) { return runs_block(action.op); }) ? 1 : 0;
  }
  EXPECT_EQ(exposed, 2) << "only the first gather and the last reduction have nothing to hide behind";
}

TEST(Program, KeepsOneMicroBatchInFlightForEachRemainingStage) {
  const auto model = models::build_model(awkward_model("gpt2"), Precision::fp32);
  const Layout layout(model->spec(), {.pipeline = 4, .stage_blocks = {2, 2, 2, 1}});
  const Program program = compile(layout, 9, Purpose::train);
  for (int stage = 0; stage < 4; ++stage) {
    int saved = 0;
    int most = 0;
    for (const Action& action : program.stages[stage].actions) {
      saved += action.op == Op::forward ? 1 : action.op == Op::backward ? -1 : 0;
      most = std::max(most, saved);
    }
    EXPECT_EQ(most, (4 - stage) * layout.plan().stage_blocks[stage]);
  }
}

}  // namespace
}  // namespace braid::parallel

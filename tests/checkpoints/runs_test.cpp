// Folders that hold the checkpoints of several runs.
#include "checkpoints/cluster.h"

namespace braid::checkpoints {
namespace {

constexpr const char* other_run = "fedcba9876543210";

class SeveralRuns : public testing::Test {
 protected:
  void on(const std::string& nodes, const std::function<void(Rank&)>& body) const {
    on_nodes(scratch_ / "", nodes, model_->spec(), body);
  }

  std::map<std::string, std::string> checkpoint_files() const {
    std::map<std::string, std::string> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(scratch_ / "")) {
      const std::string path = entry.path();
      if (entry.is_regular_file() && path.find("step-") != std::string::npos) {
        files[path] = read_bytes(path);
      }
    }
    return files;
  }

  // As a release whose manifests name no run would.
  void save_unnamed(const std::string& nodes, int64_t step, const std::string& lr) const {
    on(nodes, [&](Rank& rank) {
      const parallel::TrainState state = state_at(step, rank.layout, rank.number);
      Manifest manifest = manifest_of(state);
      manifest.time = step;
      manifest.job = {{"optimizer.lr", lr}};
      Store(rank.all_runs, 2, {.job = random_id(), .timeout_seconds = 0})
          .save(manifest, rank.layout, owned_buffers(state, rank.layout, rank.number), false);
    });
  }

  Scratch scratch_;
  std::unique_ptr<Model> model_ = models::build_model(awkward_model("gpt2"), Precision::fp32);
};

TEST_F(SeveralRuns, NoneTouchesAnothersCheckpointsEvenOfTheSameSteps) {
  on("b", [](Rank& rank) {
    Store store = rank.open(1, {other_run});
    for (const int64_t step : {1, 2, 3, 9}) {
      rank.save(store, step);
    }
  });
  std::filesystem::rename(scratch_ / "b" / step_name(3), scratch_ / "b" / ready_name(step_name(3)));
  const auto theirs = checkpoint_files();
  on("ac", [](Rank& rank) {
    Store store = rank.open();
    rank.save(store, 1);
  });

  on("ab", [](Rank& rank) {
    Store store = rank.open();
    EXPECT_EQ(store.repair(rank.newest().found.value_or(CheckpointInfo())), 2);
    for (const int64_t step : {2, 3, 4}) {
      rank.save(store, step);
    }
    store.annotate(3, keep_mark, "");
    store.prune(4, {1});
    EXPECT_EQ(rank.storage.steps(), (std::vector<int64_t>{3, 4}));
    store.follow_rewind(Rewind::to(3, own_run, "", rank.storage.group()), {own_run}, /*sets_aside=*/true);
    EXPECT_EQ(Catalog::of({&rank.all_runs}).runs.size(), 2);
  });
  on("b", [](Rank& rank) {
    const CheckpointInfo found = rank.newest().found.value_or(CheckpointInfo());
    EXPECT_EQ(found.entries, std::vector{name_with_run(step_name(3), own_run)});
    EXPECT_TRUE(rank.loads_exactly(found));
  });
  EXPECT_TRUE(std::ranges::includes(checkpoint_files(), theirs));
}

TEST_F(SeveralRuns, ADamagedCheckpointBesideAnotherRunsIsLeftAlone) {
  on("a", [](Rank& rank) {
    Store store = rank.open(1, {other_run});
    for (const int64_t step : {1, 2}) {
      rank.save(store, step);
    }
  });
  flip_a_bit(scratch_ / "a" / step_name(1) / manifest_name);
  const auto theirs = checkpoint_files();
  on("a", [](Rank& rank) {
    Store store = rank.open();
    EXPECT_TRUE(store.storage().steps().empty());
    for (const int64_t step : {1, 3}) {
      rank.save(store, step);
    }
    store.prune(3, {1});
  });
  EXPECT_TRUE(std::ranges::includes(checkpoint_files(), theirs));
}

TEST_F(SeveralRuns, ADamagedCheckpointOnANodeThatHasNoneOfTheRunsIsLeftAlone) {
  on("b", [](Rank& rank) {
    Store store = rank.open(1, {other_run});
    rank.save(store, 9);
  });
  flip_a_bit(scratch_ / "b" / step_name(9) / manifest_name);
  on("a", [](Rank& rank) {
    Store store = rank.open();
    rank.save(store, 1);
  });
  on("ab", [](Rank& rank) { EXPECT_EQ(rank.open().storage().steps(), std::vector<int64_t>{1}); });
}

TEST_F(SeveralRuns, AReplicaThatNamesNoRunDoesNotJoinTheCheckpointsBesideIt) {
  save_unnamed("a", 5, "0.1");
  save_unnamed("b", 2, "0.2");
  on("ab", [&](Rank& rank) {
    const auto run = Catalog::of({&rank.all_runs}).runs.front().run;
    Store store = rank.open(2, run);
    EXPECT_EQ(store.repair(inspect(store.storage(), step_name(5), VerifyLevel::sizes).front()), 1);
    const Catalog later = Catalog::of({&rank.all_runs});
    EXPECT_EQ(later.runs.size(), 2);
    EXPECT_EQ(later.run_called(run.id).adopted, run.adopted);
  });
}

TEST_F(SeveralRuns, CheckpointsThatNameNoRunAreOneRunInOneFolderAndStaySo) {
  save_unnamed("ab", 1, "0.1");
  save_unnamed("a", 2, "0.2");
  save_unnamed("c", 5, "0.3");
  on("abc", [&](Rank& rank) {
    const std::vector<StoredRun> runs = Catalog::of({&rank.all_runs}).runs;
    ASSERT_EQ(runs.size(), 2);
    EXPECT_EQ(runs[1].sites, (std::set<std::string>{"a", "b"}));
    Store store = rank.open(2, runs[1].run);
    rank.save(store, 3);
    store.prune(3, {.count = 1, .spared_steps = {1}});
    EXPECT_EQ(store.storage().steps(), (std::vector<int64_t>{1, 3}));
    const Catalog later = Catalog::of({&rank.all_runs});
    EXPECT_EQ(later.runs.size(), 2);
    EXPECT_EQ(later.run_called(runs[1].run.id).adopted, runs[1].run.adopted);
  });
}

}  // namespace
}  // namespace braid::checkpoints

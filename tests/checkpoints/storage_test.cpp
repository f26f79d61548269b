// What must hold on shared storage of either kind. tests/s3_server.py provides the bucket.
#include "checkpoints/cluster.h"
#include "checkpoints/storage/collect.h"
#include "parallel/comm/agreement.h"
#include "support/object_store.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

class SharedStorage : public testing::TestWithParam<std::string> {
 protected:
  bool is_bucket() const { return GetParam() == "Bucket"; }

  void on(int ranks, const std::function<void(Rank&)>& body) const {
    on_nodes(root_, std::string(ranks, 'a'), model_->spec(), body);
  }

  void save_on(int ranks, const std::vector<int64_t>& steps) const {
    on(ranks, [&](Rank& rank) {
      Store store = rank.open();
      for (const int64_t step : steps) {
        rank.save(store, step);
      }
    });
  }

  fs::path shard(int64_t step, int rank) const { return folder_ / step_name(step) / shard_name(rank); }

  void replace(const fs::path& path, const std::string& content) const {
    if (is_bucket()) {
      object_store().put(path, content, std::nullopt);
    } else {
      write_text(path, content);
    }
  }

  void remove(const fs::path& path) const {
    if (!is_bucket()) {
      return remove_tree(path);
    }
    object_store().remove(path);
    for (const ObjectInfo& object : object_store().list(path, {.is_recursive = true})) {
      object_store().remove(path / object.name);
    }
  }

  Scratch scratch_;
  fs::path root_ =
      (is_bucket()
           ? fs::path(environment_variable("BRAID_TEST_BUCKET").value_or("s3://set BRAID_TEST_BUCKET")) /
                 random_id()
           : scratch_ / "") /
      "déjà vu & 100%+";
  fs::path folder_ = root_ / "a";
  std::unique_ptr<Model> model_ = models::build_model(awkward_model("gpt2"), Precision::fp32);
};

INSTANTIATE_TEST_SUITE_P(On, SharedStorage, testing::Values("Disk", "Bucket"),
                         [](const auto& info) { return info.param; });

TEST_P(SharedStorage, ShardsOfSeveralPartsLoadUnderOtherPlansAndAfterBeingSetAside) {
  models::ModelConfig config = awkward_model("gpt2");
  config.layers = 1;
  config.mlp = 60'011;
  model_ = models::build_model(config, Precision::fp32);
  save_on(2, {1});
  ASSERT_GT(open_reader(shard(1, 0))->size(), 8 * mebibyte);
  on(4, [](Rank& rank) {
    for (const parallel::Plan& plan : {parallel::Plan{.data = 2, .tensor = 2, .zero = 3, .stage_blocks = {3}},
                                       parallel::Plan{.pipeline = 3, .stage_blocks = {1, 1, 1}}}) {
      rank.layout = parallel::Layout(rank.layout.spec(), plan);
      EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1)));
    }
  });
  on(1, [](Rank& rank) {
    const std::string aside = rank.open().set_aside(1);
    EXPECT_TRUE(rank.storage.steps().empty());
    EXPECT_TRUE(rank.loads_exactly(inspect(rank.storage, aside, VerifyLevel::every_copy).front()));
  });
}

TEST_P(SharedStorage, TheNewestIntactOneIsFoundAndThoseSkippedAreNamed) {
  save_on(2, {9, 10, 11, 12});
  replace(folder_ / "step-00000012/manifest.json", "{");
  remove(shard(11, 1));
  std::string content = read_bytes(shard(10, 0));
  content.back() ^= 1;
  replace(shard(10, 0), content);
  on(1, [](Rank& rank) {
    const Search search = rank.newest();
    EXPECT_EQ(search.found.value_or(CheckpointInfo()).name, step_name(9));
    for (const char* words : {"12/manifest.json is damaged", "11/shard-00001.safetensors is missing",
                              "10/shard-00000.safetensors is damaged"}) {
      EXPECT_TRUE(search.skipped.find(words) != std::string::npos) << search.skipped;
    }
  });
}

TEST_P(SharedStorage, ACheckpointThatHasLostItsManifestIsSkippedAndNeverDeleted) {
  save_on(1, {1, 2});
  remove(folder_ / "step-00000002/manifest.json");
  on(1, [&](Rank& rank) {
    const Search search = rank.newest();
    EXPECT_EQ(search.found.value_or(CheckpointInfo()).name, step_name(1));
    EXPECT_EQ(search.skipped.find("2/manifest.json is missing") == std::string::npos, is_bucket());
    rank.open();
  });
  EXPECT_FALSE(is_absent(shard(2, 0)));
  save_on(1, {2});
  on(1, [&](Rank& rank) {
    EXPECT_EQ(rank.newest().found.value_or(CheckpointInfo()).manifest.progress.step, 2);
  });
  const auto has_shard = [&](const std::string& name) {
    return !is_absent(folder_ / name / "shard-00000.safetensors");
  };
  EXPECT_EQ(std::ranges::count_if(names_in(folder_), has_shard), 3);
}

TEST_P(SharedStorage, PruningKeepsTheNewestAndTheMarkedAndLeavesNothingOfTheRest) {
  on(2, [](Rank& rank) {
    Store store = rank.open();
    for (const int64_t step : {1, 2, 3, 4, 5}) {
      rank.save(store, step, step == 2);
    }
    store.annotate(3, keep_mark, "");
    store.annotate(5, validation_name, to_json(ValidationLoss{2.5, "old"}));
    store.annotate(5, validation_name, to_json(ValidationLoss{1.5, "new"}));
    store.prune(5, {1});
    EXPECT_EQ(rank.storage.names(step_prefix), (std::vector{step_name(2), step_name(3), step_name(5)}));
    EXPECT_EQ(validation_losses(rank.storage).at(5).loss, 1.5);
  });
}

TEST_P(SharedStorage, TwoRunsKeepTheSameStepAndPruneOnlyTheirOwn) {
  save_on(1, {1, 2});
  on(1, [](Rank& rank) {
    Store other = rank.open(1, {"fedcba9876543210"});
    rank.save(other, 2);
    rank.save(other, 3);
    EXPECT_EQ(Catalog::of({&rank.all_runs}).runs.size(), 2);
    other.prune(3, {1});
    EXPECT_EQ(other.storage().steps(), std::vector<int64_t>{3});
    EXPECT_EQ(rank.storage.steps(), (std::vector<int64_t>{1, 2}));
    EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(2)));
  });
}

TEST_P(SharedStorage, AStateThatIsNotFiniteLeavesNothingAndItsStepCanBeSavedLater) {
  on(2, [](Rank& rank) {
    Store store = rank.open();
    parallel::TrainState state = state_at(1, rank.layout, rank.number);
    state.slots[1][3][5] = rank.number == 1 ? NAN : 0;
    EXPECT_THROW(
        store.save(manifest_of(state), rank.layout, owned_buffers(state, rank.layout, rank.number), false),
        NonFiniteState);
    EXPECT_TRUE(rank.storage.names(step_prefix).empty());
    rank.save(store, 1);
    EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1)));
  });
}

TEST_P(SharedStorage, ACheckpointIsCollectedFromNodesWithItsAnnotations) {
  on_nodes(scratch_ / "nodes", "xyz", model_->spec(), [&](Rank& rank) {
    Store store = rank.open();
    rank.save(store, 1, /*keeps_permanently=*/true);
    collect(rank.inspect_step(1), rank.storage, folder_);
  });
  on(2, [](Rank& rank) {
    EXPECT_TRUE(rank.inspect_step(1).is_kept_permanently);
    EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1)));
  });
}

TEST_P(SharedStorage, AStaleWriterCanNeitherSaveNorPruneNorSetAsideNorAnnotate) {
  on(1, [](Rank& rank) {
    Store stale = rank.open();
    rank.save(stale, 1);
    {
      Store successor = rank.open();  // Its lease timeout is zero.
      rank.save(successor, 2);
    }
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"has taken over"}, [&] { rank.save(stale, 2); }));
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"has taken over"}, [&] { stale.prune(3, {1}); }));
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"has taken over"}, [&] { stale.set_aside(2); }));
    EXPECT_TRUE(
        fails_with(ExitStatus::failed, {"has taken over"}, [&] { stale.annotate(2, keep_mark, ""); }));
    EXPECT_TRUE(stale.is_taken_over());
    EXPECT_EQ(rank.storage.steps(), (std::vector<int64_t>{1, 2}));
    EXPECT_FALSE(rank.inspect_step(2).is_kept_permanently);
  });
}

TEST_P(SharedStorage, AWriterThatIsTakenOverJustBeforeItsCommitCannotMakeIt) {
  const auto stale = open_folder(folder_, {"first"});
  const fs::path draft = stale->begin_draft(step_name(1));
  stale->add(draft, manifest_name, "{}");
  const auto successor = open_folder(folder_, {.job = "second", .timeout_seconds = 0});
  EXPECT_THROW(stale->publish(draft, step_name(1)), Error);
  EXPECT_FALSE(stale->has(step_name(1)));
}

TEST_P(SharedStorage, AFolderThatWasDeletedIsMadeAgain) {
  on(1, [&](Rank& rank) {
    Store store = rank.open();
    const Rewind rewind = Rewind::to(0, own_run, "", rank.storage.group());
    store.follow_rewind(rewind, {own_run}, /*sets_aside=*/true);
    remove(folder_);
    rank.save(store, 1);
    EXPECT_EQ(store.follow_rewind(rewind, {own_run}, /*sets_aside=*/true), 0);
    EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1)));
  });
}

TEST_P(SharedStorage, OfJobsThatStartAtOnceOneGetsTheLease) {
  std::atomic<int> holders = 0;
  parallel::run_in_process(6, [&](parallel::Communicator& world) {
    std::unique_ptr<Folder> folder;
    barrier(world);
    try {
      folder = open_folder(folder_, {.job = random_id(), .timeout_seconds = 600});
      ++holders;
    } catch (const Error& error) {
      EXPECT_TRUE(std::string(error.what()).starts_with("another job")) << error.what();
    }
    barrier(world);
  });
  EXPECT_EQ(holders, 1);
  EXPECT_NO_THROW(open_folder(folder_, {.job = "next", .timeout_seconds = 1e9}));
}

TEST_P(SharedStorage, TheOtherSideOfANetworkPartitionIsWaitedForAndNotRefused) {
  std::unique_ptr<Folder> half = open_folder(folder_, {.job = "family-1"});
  std::string notice;
  const auto finish = [&](const std::string& why) {
    notice = why;
    if (why.find("out of reach") != std::string::npos) {
      half.reset();
    }
  };
  open_folder(folder_, {.job = "family-2", .timeout_seconds = 1e9, .notify = finish, .lineage = "family"});
  EXPECT_TRUE(notice.find("out of reach") != std::string::npos) << notice;
}

}  // namespace
}  // namespace braid::checkpoints

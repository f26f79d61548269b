#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "checkpoints/cluster.h"
#include "checkpoints/format/shard_writer.h"
#include "checkpoints/format/shards.h"
#include "checkpoints/storage/disk_lease.h"
#include "parallel/comm/agreement.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

class Stores : public testing::Test {
 protected:
  void on(const std::string& nodes, const std::function<void(Rank&)>& body) const {
    on_nodes(scratch_ / "", nodes, model_->spec(), body);
  }

  void save_on(const std::string& nodes, const std::vector<int64_t>& steps, int replicas = 2) const {
    on(nodes, [&](Rank& rank) {
      Store store = rank.open(replicas);
      for (const int64_t step : steps) {
        rank.save(store, step);
      }
    });
  }

  fs::path shard(const std::string& node, int64_t step, int rank) const {
    return scratch_ / node / step_name(step) / shard_name(rank);
  }

  Scratch scratch_;
  std::unique_ptr<Model> model_ = models::build_model(awkward_model("gpt2"), Precision::fp32);
};

TEST_F(Stores, EachElementIsWrittenOnceAndByAllRanksAlikeEvenWithoutZero) {
  on("aaa", [](Rank& rank) {
    rank.layout = parallel::Layout(rank.layout.spec(), {.data = 3, .stage_blocks = {7}});
    Store store = rank.open();
    rank.save(store, 1);
    const CheckpointInfo found = rank.inspect_step(1);
    const int64_t third = rank.layout.spec().parameter_count() / 3;
    int64_t elements = 0;
    for (const auto& piece : found.manifest.shards[rank.number].pieces) {
      elements += piece.area.size();
    }
    EXPECT_LE(std::abs(elements - third), third / 10);
    EXPECT_TRUE(rank.loads_exactly(found));
  });
}

TEST_F(Stores, AnyOneNodeMayBeLostWhateverTheirSizes) {
  save_on("aaabcc", {1});
  for (const std::string survivors : {"ab", "cbb", "dcca", "bxyaz"}) {
    on(survivors, [&](Rank& rank) { EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1))) << survivors; });
  }
  on("abc", [](Rank& rank) {
    for (const std::vector<int>& sites : rank.inspect_step(1).holders) {
      EXPECT_EQ(sites.size(), 2);
    }
  });
}

TEST_F(Stores, ThreeReplicasOutlastTwoNodes) {
  save_on("abcd", {1}, 3);
  on("ad", [](Rank& rank) { EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1))); });
  on("b", [](Rank& rank) { EXPECT_FALSE(rank.inspect_step(1).is_intact()); });
}

TEST_F(Stores, ShardsOfManyChunksArriveIntactAndLoadUnderOtherPlans) {
  models::ModelConfig config = awkward_model("gpt2");
  config.layers = 1;
  config.mlp = 30'011;
  model_ = models::build_model(config, Precision::fp32);
  save_on("abc", {1});
  on("cdaa", [](Rank& rank) {
    for (const parallel::Plan& plan : {parallel::Plan{.data = 2, .tensor = 2, .zero = 3, .stage_blocks = {3}},
                                       parallel::Plan{.pipeline = 3, .stage_blocks = {1, 1, 1}}}) {
      rank.layout = parallel::Layout(rank.layout.spec(), plan);
      EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1)));
    }
  });
}

TEST_F(Stores, LoadInAnotherPrecision) {
  save_on("a", {1});
  model_ = models::build_model(awkward_model("gpt2"), Precision::fp64);
  on("ab", [](Rank& rank) { EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1))); });
}

TEST_F(Stores, RepairRestoresReplicasAndManifestsSoThatAnotherNodeMayBeLost) {
  save_on("abc", {1});
  on("bcd", [](Rank& rank) { EXPECT_EQ(rank.open().repair(rank.inspect_step(1)), 2); });
  EXPECT_TRUE(fs::exists(scratch_ / "d/step-00000001/manifest.json"));
  for (const std::string survivors : {"bc", "bd", "cd"}) {
    on(survivors, [](Rank& rank) { EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1))); });
  }
}

TEST_F(Stores, DamagedCopiesAreTakenFromTheirReplicasAndSetAside) {
  save_on("ab", {1});
  flip_a_bit(shard("a", 1, 0));
  fs::resize_file(shard("b", 1, 1), 1000);
  fs::remove(scratch_ / "a/step-00000001/manifest.json");
  on("ab", [](Rank& rank) {
    EXPECT_TRUE(rank.loads_exactly(inspect(rank.storage, step_name(1), VerifyLevel::one_copy).front()));
    const CheckpointInfo found = rank.inspect_step(1);
    EXPECT_EQ(found.faults.size(), 3);
    EXPECT_TRUE(rank.loads_exactly(found));
    rank.open().repair(found);
    EXPECT_EQ(rank.inspect_step(1).copies(), 2);
    EXPECT_TRUE(rank.inspect_step(1).faults.empty());
    EXPECT_EQ(rank.storage.names(aside_prefix).size(), 2);
  });
}

TEST_F(Stores, ADamagedCopyIsNeverSpread) {
  save_on("a", {1});
  flip_a_bit(shard("a", 1, 0));
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"wrong checksum"}, [&] {
    on("ab", [](Rank& rank) {
      rank.open().repair(inspect(rank.storage, step_name(1), VerifyLevel::sizes).front());
    });
  }));
  EXPECT_FALSE(fs::exists(scratch_ / "b/step-00000001"));
}

TEST_F(Stores, ShardsOfTwoSavesNeverMix) {
  save_on("ab", {1}, 1);
  save_on("cd", {1}, 1);
  on("ad", [](Rank& rank) { EXPECT_FALSE(rank.newest().found); });
  on("adb", [](Rank& rank) {
    const CheckpointInfo found = rank.inspect_step(1);
    EXPECT_EQ(found.rival_sites, std::set{1});
    rank.open().repair(found);
    EXPECT_EQ(inspect(rank.storage, step_name(1), VerifyLevel::every_copy).size(), 1);
  });
}

TEST_F(Stores, PruningKeepsTheNewestTheMarkedAndAnyThatAreNotKnownToBeComplete) {
  on("ab", [](Rank& rank) {
    Store store = rank.open();
    for (const int64_t step : {1, 2, 3, 4, 5, 6}) {
      rank.save(store, step, step == 2);
    }
    store.prune(5, {.count = 2, .every = 3});
    EXPECT_EQ(rank.storage.steps(), (std::vector<int64_t>{2, 3, 4, 5, 6}));
    store.prune(6, {.count = 2, .spared_steps = {3}, .last_good_step = 4});
    EXPECT_EQ(rank.storage.steps(), (std::vector<int64_t>{2, 3, 4, 5, 6}));
    store.prune(5, {2});
    EXPECT_EQ(rank.storage.steps(), (std::vector<int64_t>{2, 4, 5, 6}));
  });
}

TEST_F(Stores, ACommitThatAnyNodeHadFinishedCountsAndNoOtherDoes) {
  save_on("abc", {1, 2});
  for (const auto& [node, step] : {std::pair("b", 1), {"c", 1}, {"a", 2}, {"b", 2}, {"c", 2}}) {
    fs::rename(scratch_ / node / step_name(step), scratch_ / node / ready_name(step_name(step)));
  }
  on("abc", [](Rank& rank) {
    EXPECT_TRUE(rank.loads_exactly(rank.inspect_step(1))) << "to one who only reads";
    const Store store = rank.open();
    EXPECT_EQ(rank.storage.steps(), std::vector<int64_t>{1});
    EXPECT_TRUE(rank.storage.names(ready_prefix).empty());
    EXPECT_EQ(rank.inspect_step(1).copies(), 2);
  });
}

TEST_F(Stores, AStateThatIsNotFiniteIsNeverSaved) {
  on("ab", [](Rank& rank) {
    Store store = rank.open();
    parallel::TrainState state = state_at(1, rank.layout, rank.number);
    if (rank.number == 1) {
      state.slots[1][3][5] = NAN;
    }
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"non-finite", "momentum/layer.1"}, [&] {
      store.save(manifest_of(state), rank.layout, owned_buffers(state, rank.layout, rank.number), false);
    }));
    EXPECT_TRUE(rank.storage.steps().empty());
  });
}

TEST_F(Stores, StorageThatIsCalledSharedMustBe) {
  EXPECT_TRUE(
      fails_with(ExitStatus::bad_input, {"rank 1", "not the folder that rank 0 sees", "node-local"}, [&] {
        on("ab", [](Rank& rank) {
          Store(StorageView::shared(rank.storage.path(), rank.storage.group()), 1, {"job"});
        });
      }));
}

TEST_F(Stores, NodesThatAreCalledSeparateMustBe) {
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"already writes", R"(checkpoint.storage = "shared")"}, [&] {
    on("aa", [](Rank& rank) {
      Store(StorageView::on_nodes(rank.storage.path(), {"x", "y"}, rank.storage.group()), 2, {"job"});
    });
  }));
}

TEST_F(Stores, AShardInMemoryReadsAsItsFileFromAnyOffset) {
  on("a", [&](Rank& rank) {
    const parallel::TrainState state = state_at(1, rank.layout, 0);
    const ShardImage image(manifest_of(state), rank.layout, 0, owned_buffers(state, rank.layout, 0));
    EXPECT_EQ(image.write(scratch_ / "shard").checksum, image.write(std::nullopt).checksum);
    const std::string file = read_bytes(scratch_ / "shard");
    for (int trial = 0; trial < 200; ++trial) {
      const auto start = static_cast<int64_t>(RandomKey(trial).below(std::ssize(file)));
      std::string part(RandomKey(trial).with(1).below(std::ssize(file) - start + 1), '?');
      image.read(start, std::as_writable_bytes(std::span(part)));
      ASSERT_TRUE(part == file.substr(start, part.size())) << start;
    }
  });
}

TEST(Lease, OneLeftByAnotherMachineIsTakenOverOnceItHasExpired) {
  const Scratch scratch;
  fs::create_directories(scratch / ".writer-7/work-1/draft-2");
  scratch.write(".writer-7/pulse", "job\nanother machine\nprocess 1 on far");
  std::string notice;
  const DiskLease lease(scratch / "", {"next", 2.5, [&](const std::string& why) { notice = why; }});
  EXPECT_TRUE(notice.find("process 1 on far") != std::string::npos) << notice;
  EXPECT_EQ(names_in(scratch / ""), std::vector<std::string>{".writer-8"});
}

TEST(Lease, AGenerationFollowsItsPredecessorAtOnceThoughThatOneLives) {
  const Scratch scratch;
  const DiskLease first(scratch / "", {.job = "family-1"});
  const DiskLease second(scratch / "",
                         {.job = "family-2", .timeout_seconds = 1e9, .predecessors = {"family-1"}});
  EXPECT_EQ(names_in(scratch / ""), std::vector<std::string>{".writer-2"});
}

TEST(Snapshot, IsNotErasedByATouchThatComesLate) {
  const ShardBuffers runs{at::arange(100, at::kDouble)};
  const Snapshot snapshot(runs);
  const ShardBuffers& copy = snapshot.take(runs);
  snapshot.touch();
  EXPECT_TRUE(copy.front().equal(runs.front()));
}

TEST(Snapshot, IsACopyAcrossSlabsInBuffersThatAreReused) {
  const ShardBuffers runs{at::arange(5, at::kDouble), at::arange(9'000'001, at::kDouble).slice(0, 3),
                          at::arange(77, at::kDouble)};
  const Snapshot snapshot(runs);
  const void* memory = snapshot.take(runs).back().data_ptr();
  runs[1].neg_();
  const at::Tensor expected = at::cat(runs);
  const ShardBuffers& copy = snapshot.take(runs);
  runs[1].zero_();
  EXPECT_EQ(copy.size(), 2);
  EXPECT_EQ(copy.back().data_ptr(), memory);
  EXPECT_TRUE(at::cat(copy).equal(expected));
}

TEST(ShardWriter, WritesPiecesOfAnySizeAcrossItsBlocks) {
  const Scratch scratch;
  std::string text(9 * mebibyte + 77, ' ');
  for (size_t at = 0; at < text.size(); at += 61) {
    text[at] = static_cast<char>(RandomKey(1).word(at));
  }
  const auto writer = create_shard(scratch / "shard", std::ssize(text));
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view piece = rest.substr(0, 1 + RandomKey(rest.size()).below(5 * mebibyte));
    writer->write(std::as_bytes(std::span(piece)));
    rest.remove_prefix(piece.size());
  }
  EXPECT_EQ(writer->finish(), checksum_of(text));
  EXPECT_TRUE(read_bytes(scratch / "shard") == text);
}

}  // namespace
}  // namespace braid::checkpoints

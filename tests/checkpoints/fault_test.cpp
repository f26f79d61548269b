// A fault at each file operation of a job that resumes step 1, saves step 2 and prunes.
#include "checkpoints/cluster.h"
#include "checkpoints/faulty_disk.h"
#include "long_run.h"
#include "support/random.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;
using faulty_disk::Image;
using faulty_disk::Node;

struct Nodes {
  const char* name;
  std::string first_nodes;  // Those that saved step 1. A new one must be given replicas.
  std::string nodes;
};

class Faults : public testing::TestWithParam<Nodes> {
 protected:
  // With one tensor of each field, there is one write of each kind.
  Faults() {
    spec_.parameters = {{.name = "w", .shape = {3, 100}, .initializer = {0, 1}}};
    spec_.buckets = {{"all", {0}}};
    spec_.blocks = {{.buckets = {0}}};
  }

  // Three nodes make much the same operations, so a stride still reaches each kind.
  static int stride() { return is_long_run() || GetParam().nodes.size() < 3 ? 1 : 7; }

  // Returns whether step 2 was reported as durable.
  bool run_job(const fs::path& root, const faulty_disk::Hook& before) {
    on_nodes(root, GetParam().first_nodes, spec_, [](Rank& rank) {
      Store store = rank.open();
      rank.save(store, 1);
    });
    durable_ = 1;
    has_replicas_ = false;
    faulty_disk::watch(root, before);
    on_nodes(root, GetParam().nodes, spec_, [&](Rank& rank) {
      std::optional<Store> store;
      const auto survives = [&](const std::function<void()>& work) {
        try {
          work();
        } catch (const AgreedError& error) {
          if (rank.number == 0) {
            errors_.emplace_back(error.what());
          }
        }
      };
      survives([&] { store.emplace(rank.open()); });
      if (!store) {
        return;
      }
      survives([&] {
        if (const CheckpointInfo found = rank.inspect_step(1); found.is_intact()) {
          store->repair(found);
        }
        has_replicas_ = true;
      });
      survives([&] {
        rank.save(*store, 2);
        durable_ = 2;
        store->prune(2, {1});
      });
    });
    last_image_ = faulty_disk::stop_watching();
    return durable_ == 2;
  }

  void expect_resumable(const fs::path& root, const std::string& nodes, int64_t durable,
                        const std::string& context) const {
    on_nodes(root, nodes, spec_, [&](Rank& rank) {
      Store store = rank.open();
      const Search search = rank.newest();
      const CheckpointInfo found = search.found.value_or(CheckpointInfo());
      EXPECT_GE(found.manifest.progress.step, durable) << context << search.skipped;
      EXPECT_TRUE(rank.loads_exactly(found)) << context;
      // A half-made checkpoint is never seen, and a half-deleted one never looks damaged.
      EXPECT_EQ(search.skipped, "") << context;
      for (const int64_t step : rank.storage.steps()) {
        const CheckpointInfo each = rank.inspect_step(step);
        EXPECT_TRUE(each.faults.empty() && (each.is_intact() || rank.storage.site_count() > 1)) << context;
      }
    });
  }

  ModelSpec spec_;
  std::atomic<int64_t> durable_ = 0;
  std::atomic<bool> has_replicas_ = false;
  std::vector<std::string> errors_;
  Image last_image_;
};

TEST_P(Faults, APowerCutBeforeAnyOperationLosesNothingThatWasReported) {
  struct Cut {
    std::string next_operation;
    Image image;
    int64_t durable;
    bool has_replicas;
  };
  const Scratch scratch;
  std::vector<Cut> cuts;
  std::set<std::string> kinds;
  ASSERT_TRUE(run_job(scratch / "live", [&](const std::string& next) {
    const std::string kind = next.substr(0, next.find(' '));
    kinds.insert(kind);
    if (kind != "open" && kind != "look") {
      cuts.push_back({next, faulty_disk::image(), durable_, has_replicas_});
    }
    return 0;
  }));
  cuts.push_back({"the end", last_image_, 2, true});
  EXPECT_EQ(kinds,
            (std::set<std::string>{"create", "fsync", "look", "mkdir", "open", "rename", "unlink", "write"}));

  const std::vector<std::string> losses{"nothing", "all that was not synced", "the data that was not synced",
                                        "some"};
  for (int index = 0; index < std::ssize(cuts) && !HasFailure(); index += stride()) {
    const Cut& cut = cuts[index];
    for (int loss = 0; loss < std::ssize(losses); ++loss) {
      const RandomKey key = RandomKey(index).with(loss);
      cut.image.restore(scratch / "cut", [&](int64_t inode, const Node& node) {
        return loss == 0 || (loss == 2 && node.is_folder) || (loss == 3 && key.with(inode).below(2) == 0);
      });
      std::string nodes = GetParam().nodes;
      if (cut.has_replicas) {
        nodes.erase((index + loss) % nodes.size(), 1);
      }
      expect_resumable(scratch / "cut", nodes, cut.durable,
                       fmt::format("on {}, losing {} before {}", nodes, losses[loss], cut.next_operation));
      fs::remove_all(scratch / "cut");
    }
  }
  std::printf("%zu operations\n", cuts.size() - 1);
}

TEST_P(Faults, AnErrorInAnyOperationIsNamedAndLeavesAnIntactCheckpoint) {
  int failed_saves = 0;
  for (int failing_index = 0; !HasFailure(); failing_index += stride()) {
    const Scratch scratch;
    std::string operation;
    int count = 0;
    errors_.clear();
    const bool saved = run_job(scratch / "live", [&](const std::string& next) {
      if (next.starts_with("look") || count++ != failing_index) {
        return 0;
      }
      operation = next;
      return EIO;
    });
    if (operation.empty()) {
      break;
    }
    failed_saves += saved ? 0 : 1;
    // Among several nodes, the one with the error is excluded.
    EXPECT_TRUE(saved || GetParam().nodes == "aa") << operation << ": " << testing::PrintToString(errors_);
    for (const std::string& error : errors_) {
      EXPECT_TRUE(error.find("Input/output error") != std::string::npos) << operation << ": " << error;
    }
    // An error that went unnoticed would show once the power is cut.
    last_image_.restore(scratch / "cut", [](int64_t /*inode*/, const Node& /*node*/) { return false; });
    for (const char* folder : {"live", "cut"}) {
      expect_resumable(scratch / folder, GetParam().nodes, durable_, "after failing " + operation);
    }
  }
  EXPECT_TRUE(GetParam().nodes != "aa" || failed_saves > 20) << failed_saves;
}

TEST_P(Faults, ACheckpointThatCannotBeReadOrLookedAtIsNeitherSkippedNorPruned) {
  const Scratch scratch;
  on_nodes(scratch / "", GetParam().nodes, spec_, [&](Rank& rank) {
    Store store = rank.open();
    for (const int64_t step : {1, 2}) {
      rank.save(store, step, /*keeps_permanently=*/step == 1);
    }
  });
  faulty_disk::watch(scratch / "", [](const std::string& operation) {
    return operation.ends_with("/keep") ||
                   (operation.starts_with("open") && operation.ends_with("2/" + shard_name(1)))
               ? EIO
               : 0;
  });
  on_nodes(scratch / "", GetParam().nodes, spec_, [&](Rank& rank) {
    EXPECT_TRUE(
        fails_with(ExitStatus::failed, {"Input/output error", "not skipped"}, [&] { rank.newest(); }));
    rank.open().prune(2, {1});
    EXPECT_EQ(rank.storage.steps().size(), 2);
  });
  faulty_disk::stop_watching();
}

INSTANTIATE_TEST_SUITE_P(, Faults,
                         testing::Values(Nodes{"Shared", "aa", "aa"}, Nodes{"NodeLocal", "abx", "abc"}),
                         [](const auto& setup) { return setup.param.name; });

}  // namespace
}  // namespace braid::checkpoints

#include "checkpoints/folder.h"

#include "helpers.h"
#include "models/families.h"
#include "parallel/comm/in_process.h"
#include "parallel/model.h"
#include "support/files.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

class Checkpoints : public testing::Test {
 protected:
  TrainState state_at(int64_t step) const {
    TrainState state = initial_state(layout_, 0, 1, step);
    state.progress = {step, step - 1, {step * 10}, 99};
    return state;
  }

  void save(const TrainState& state) {
    Manifest manifest;
    manifest.fields = {"weights", "momentum"};
    folder_.save(manifest, state, layout_);
  }

  TrainState load(const Layout& layout) {
    return folder_.load(folder_.newest().value_or(Manifest()), layout);
  }

  testing::AssertionResult is_refused(std::initializer_list<std::string> words) {
    return fails_with(ExitStatus::bad_input, words, [&] { load(layout_); });
  }

  void edit_manifest(int64_t step, const std::string& from, const std::string& to) const {
    const fs::path path = folder_.path_of(step) / "manifest.json";
    std::string text = read_text(path);
    std::ofstream(path) << text.replace(text.find(from), from.size(), to);
  }

  fs::path shard_of(int64_t step) const { return folder_.path_of(step) / "shard-00000.safetensors"; }

  Scratch scratch_;
  std::unique_ptr<Communicator> world_ = solitary_group();
  std::unique_ptr<Model> model_ = build_model(awkward_model("gpt2"), Precision::fp32);
  Layout layout_{model_->spec(), {.stage_blocks = {7}}};
  CheckpointFolder folder_{scratch_ / "checkpoints", 2, *world_};
};

TEST_F(Checkpoints, TheNewestIsLoadedAndOnlySoManyAreKept) {
  EXPECT_FALSE(folder_.newest());
  for (const int step : {8, 9, 10}) save(state_at(step));
  folder_.prune();
  TrainState loaded = load(layout_);
  EXPECT_EQ(loaded.progress, state_at(10).progress);
  EXPECT_TRUE(loaded.weights()[2].equal(state_at(10).weights()[2]));
  EXPECT_FALSE(fs::exists(folder_.path_of(8)));
  EXPECT_TRUE(fs::exists(folder_.path_of(9)));
}

TEST_F(Checkpoints, OpenInAnotherPrecision) {
  save(state_at(1));
  const auto wide = build_model(awkward_model("gpt2"), Precision::fp64);
  EXPECT_TRUE(load(Layout(wide->spec(), layout_.plan()))
                  .weights()[2]
                  .equal(state_at(1).weights()[2].to(at::kDouble)));
}

TEST_F(Checkpoints, AnUnfinishedSaveIsIgnoredAndThenCleared) {
  save(state_at(1));
  const fs::path partial = scratch_ / "checkpoints/.partial-0123";
  fs::copy(folder_.path_of(1), partial);
  EXPECT_EQ(load(layout_).progress.step, 1);
  save(state_at(2));
  EXPECT_FALSE(fs::exists(partial));
}

TEST_F(Checkpoints, AStateThatIsNotFiniteIsNeverSaved) {
  save(state_at(1));
  TrainState broken = state_at(2);
  broken.weights()[3][5] = INFINITY;
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"non-finite", "layer.1"}, [&] { save(broken); }));
  EXPECT_EQ(load(layout_).progress.step, 1);
}

TEST_F(Checkpoints, ATruncatedShardIsNamed) {
  save(state_at(1));
  fs::resize_file(shard_of(1), fs::file_size(shard_of(1)) - 1);
  EXPECT_TRUE(is_refused({"shard-00000.safetensors", "cut short", "move"}));
}

TEST_F(Checkpoints, ShardsOfTwoSavesNeverMix) {
  save(state_at(1));
  save(state_at(2));
  fs::copy_file(shard_of(1), shard_of(2), fs::copy_options::overwrite_existing);
  EXPECT_TRUE(is_refused({"another checkpoint"}));
}

TEST_F(Checkpoints, AMissingManifestIsAnErrorNotAFreshStart) {
  save(state_at(1));
  fs::remove(folder_.path_of(1) / "manifest.json");
  EXPECT_TRUE(is_refused({"manifest.json"}));
}

TEST_F(Checkpoints, AMissingPieceIsAnErrorNotZeros) {
  save(state_at(1));
  edit_manifest(1, R"("parameter":"layer.2.mlp.up.bias")", R"("parameter":"other")");
  EXPECT_TRUE(is_refused({"layer.2.mlp.up.bias"}));
}

TEST_F(Checkpoints, ANewerFormatIsRefusedByName) {
  save(state_at(1));
  edit_manifest(1, R"("format":1)", R"("format":2)");
  EXPECT_TRUE(is_refused({"format 2", "newer"}));
}

TEST_F(Checkpoints, NoShardNameLeadsOutOfTheFolder) {
  save(state_at(1));
  edit_manifest(1, "shard-00000", "../shard-00000");
  EXPECT_TRUE(is_refused({"out of the folder"}));
}

}  // namespace
}  // namespace braid

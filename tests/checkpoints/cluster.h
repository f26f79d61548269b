// An in-process cluster of ranks and nodes for the tests of checkpoint storage.
#pragma once

#include "checkpoints/storage/load.h"
#include "checkpoints/storage/search.h"
#include "checkpoints/storage/store.h"
#include "helpers.h"
#include "models/families.h"
#include "parallel/comm/in_process.h"
#include "parallel/nn/model.h"
#include "support/machine.h"

namespace braid::checkpoints {

inline constexpr const char* own_run = "0123456789abcdef";

/// A state whose every element depends on the step, its field and its place in the whole model.
inline parallel::TrainState state_at(int64_t step, const parallel::Layout& layout, int rank) {
  parallel::TrainState state = parallel::initial_state(layout, rank, 0, step);
  state.slots.push_back(parallel::initial_state(layout, rank, 0, step + 1000).weights());
  state.progress = {.step = step,
                    .updates = step - 1,
                    .cursors = {step * 10, 7},
                    .seed = 99,
                    .loss_scale = parallel::LossScale{512, 3}};
  return state;
}

inline Manifest manifest_of(const parallel::TrainState& state) {
  return {.progress = state.progress,
          .sources = {{"books", 100, "a"}, {"code", 50, "b"}},
          .fields = {"weights", "momentum"}};
}

/// One rank of a job on some nodes. Each letter of `nodes` is a rank, and names its node and that node's
/// folder.
struct Rank {
  Rank(const std::filesystem::path& root, const std::string& nodes, const ModelSpec& spec,
       parallel::Communicator& world)
      : number(world.rank()),
        layout(spec, {.data = world.size(), .zero = 1, .stage_blocks = {spec.block_count()}}),
        all_runs(StorageView::on_nodes(root / nodes.substr(number, 1), names_of(nodes), world)),
        storage(all_runs.of_run({own_run})) {}

  static std::vector<std::string> names_of(const std::string& nodes) {
    std::vector<std::string> names;
    for (const char letter : nodes) {
      names.emplace_back(1, letter);
    }
    return names;
  }

  Store open(int replicas = 2, const Run& run = {own_run}) const {
    Store store(all_runs, replicas, {.job = random_id(), .timeout_seconds = 0});
    store.open_run(run);
    return store;
  }

  void save(Store& store, int64_t step, bool keeps_permanently = false) const {
    const parallel::TrainState state = state_at(step, layout, number);
    store.save(manifest_of(state), layout, owned_buffers(state, layout, number), keeps_permanently);
  }

  Search newest() const { return newest_intact({&storage}, std::nullopt, VerifyLevel::every_copy); }
  CheckpointInfo inspect_step(int64_t step) const {
    return inspect(storage, step_name(step), VerifyLevel::every_copy).front();
  }

  /// Whether a checkpoint gives what `state_at` does, bit for bit.
  bool loads_exactly(const CheckpointInfo& found) const {
    if (!found.is_intact()) {
      return false;
    }
    parallel::TrainState state = parallel::unwritten_state(layout, number, 1);
    load_slots(state.slots, layout, found, storage);
    const parallel::TrainState expected = state_at(found.manifest.progress.step, layout, number);
    const auto same = [](const at::Tensor& a, const at::Tensor& b) { return !a.defined() || a.equal(b); };
    return found.manifest.progress == expected.progress &&
           std::ranges::equal(state.slots[0], expected.slots[0], same) &&
           std::ranges::equal(state.slots[1], expected.slots[1], same);
  }

  int number;
  parallel::Layout layout;
  StorageView all_runs;
  StorageView storage;
};

inline void on_nodes(const std::filesystem::path& root, const std::string& nodes, const ModelSpec& spec,
                     const std::function<void(Rank&)>& body) {
  parallel::run_in_process(static_cast<int>(nodes.size()), [&](parallel::Communicator& world) {
    Rank rank(root, nodes, spec, world);
    body(rank);
  });
}

inline void flip_a_bit(const std::filesystem::path& path, int64_t from_end = 5) {
  std::string text = read_bytes(path);
  text[text.size() - from_end] ^= 1;
  std::ofstream(path, std::ios::binary) << text;
}

}  // namespace braid::checkpoints

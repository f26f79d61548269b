#include "planner/memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "support/units.h"

namespace braid {
namespace {

// Follows the first rank of a stage, which has the most samples and the largest shards.
class MemoryWalk {
 public:
  MemoryWalk(const Layout& layout, const Workload& workload, int stage)
      : spec_(layout.spec()),
        zero_(layout.plan().effective_zero()),
        shape_{layout.plan().largest_micro_batch(workload.batch), {0, layout.plan().tensor}},
        working_(element_bytes(spec_.precision)),
        master_(element_bytes(master_of(spec_.precision))),
        now_{.process = workload.process_bytes} {
    // The replica's samples for this step, and for the next, which are read ahead.
    now_.buffers = 2 * ceil_div(workload.batch, layout.plan().data) * spec_.sample_bytes;
    for (int index = 0; index < spec_.bucket_count(); ++index) {
      const BucketLayout bucket = layout.bucket(layout.plan().rank_at({.stage = stage}), index);
      sizes_.push_back(bucket.size);
      const int64_t held = bucket.held.size();
      now_.weights += held * master_;
      // Working weights of the master's own type are the same memory as the master.
      if (zero_ < 3) now_.weights += (working_ == master_ ? bucket.size - held : bucket.size) * working_;
      now_.gradients += (zero_ < 2 ? bucket.size : held) * master_;
      now_.optimizer += held * master_ * workload.moments;
    }
  }

  MemoryUse peak_of(const StageProgram& program) && {
    for (const Action& action : program.actions) {
      if (runs_block(action.op)) {
        run_block(action);
      } else {
        manage(action);
      }
    }
    peak_.buffers += allocator_slack(peak_.tensors());
    return peak_;
  }

 private:
  void run_block(const Action& action) {
    const BlockDescription block = spec_.describe(action.block, shape_);
    if (action.op == Op::recompute) now_.activations -= block.input_bytes;
    if (action.op != Op::backward) now_.activations += block.saved_bytes;
    MemoryUse during = now_;
    during.activations += block.scratch_bytes;
    if (during.total() > peak_.total()) peak_ = during;
    if (action.op == Op::forward_lightly) now_.activations += block.input_bytes - block.saved_bytes;
    if (action.op == Op::backward) now_.activations -= block.saved_bytes;
  }

  void manage(const Action& action) {
    if (zero_ == 3 && action.op == Op::gather) now_.weights += sizes_[action.bucket] * working_;
    if (action.op == Op::release) now_.weights -= sizes_[action.bucket] * working_;
    if (zero_ >= 2 && action.op == Op::open_gradient) now_.gradients += sizes_[action.bucket] * master_;
    if (action.op == Op::close_gradient) now_.gradients -= sizes_[action.bucket] * master_;
    if (starts_transfer(action.op)) {
      int64_t bytes = 0;
      for (const Hop& hop : action.hops) bytes += spec_.live_bytes(hop.cut) * shape_.samples;
      flying_.emplace_back(action.transfer, bytes);
      now_.buffers += bytes;
    }
    // Transfers end in order, so awaiting one also frees the buffers of all before it.
    while (action.op == Op::await && std::ranges::count(flying_, action.transfer, &Flying::first) > 0) {
      now_.buffers -= flying_.front().second;
      flying_.pop_front();
    }
  }

  using Flying = std::pair<int, int64_t>;  // A transfer, and the bytes that it holds.

  const ModelSpec& spec_;
  int zero_;
  BlockShape shape_;
  int64_t working_;
  int64_t master_;
  std::vector<int64_t> sizes_;
  std::deque<Flying> flying_;
  MemoryUse now_;
  MemoryUse peak_;
};

}  // namespace

int64_t allocator_slack(int64_t tensor_bytes) { return 16 * mebibyte + tensor_bytes / 50; }

std::string to_string(const MemoryUse& use) {
  return fmt::format("weights {}, gradients {}, optimizer {}, activations {}, buffers {}, process {}",
                     format_bytes(use.weights), format_bytes(use.gradients), format_bytes(use.optimizer),
                     format_bytes(use.activations), format_bytes(use.buffers), format_bytes(use.process));
}

MemoryUse step_memory(const Layout& layout, const Workload& workload) {
  const Program program =
      compile(layout, layout.plan().micro_batches_to_peak(workload.batch), Purpose::train);
  MemoryUse largest;
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) {
    const MemoryUse use = MemoryWalk(layout, workload, stage).peak_of(program.stages[stage]);
    if (use.total() > largest.total()) largest = use;
  }
  return largest;
}

int64_t state_bytes(const Layout& layout, const Workload& workload) {
  return layout.most_held_elements() * (1 + workload.moments) *
         element_bytes(master_of(layout.spec().precision));
}

int64_t switch_memory(const Layout& from, const Layout& to, const Workload& workload) {
  if (same_layout(from.plan(), to.plan())) return 0;
  const int fields = 1 + workload.moments;
  const int buckets = from.spec().bucket_count();
  int64_t peak = 0;
  for (int rank = 0; rank < from.plan().ranks(); ++rank) {
    int64_t elements = fields * from.held_elements(rank);
    for (int bucket = 0; bucket < buckets; ++bucket) {
      const int64_t before = from.bucket(rank, bucket).held.size();
      const int64_t after = to.bucket(rank, bucket).held.size();
      // One field at a time exists in both layouts, with packed copies of what leaves and what arrives.
      for (int field = 0; field < fields; ++field, elements += after - before) {
        peak = std::max(peak, elements + after + (before + after));
      }
    }
  }
  const int64_t bytes = peak * element_bytes(master_of(from.spec().precision));
  return workload.process_bytes + bytes + allocator_slack(bytes);
}

}  // namespace braid

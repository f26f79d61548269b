#include <algorithm>
#include <map>
#include <set>

#include "parallel/verifier.h"
#include "support/error.h"

namespace braid {
namespace {

// Runs one stage's actions on symbols instead of tensors.
class Dataflow {
 public:
  Dataflow(const Layout& layout, const Program& program, int stage)
      : layout_(layout),
        spec_(layout.spec()),
        zero_(layout.plan().effective_zero()),
        stage_(stage),
        blocks_(layout.plan().blocks_of(stage)),
        training_(program.purpose == Purpose::train),
        batches_(program.micro_batches),
        buckets_(spec_.buckets.size()) {
    for (MicroBatch& batch : batches_) batch.values.cut = stage == 0 ? 0 : nowhere;
    for (Bucket& bucket : buckets_) bucket.has_weights = zero_ == 0;
    for (const Action& action : program.stages.at(stage).actions) {
      current_ = &action;
      run(action);
    }
    current_ = nullptr;
    check_finished();
  }

 private:
  static constexpr int64_t nowhere = -1;

  // The cut that a micro-batch's values, or their gradients, have reached on this stage.
  struct Position {
    int64_t cut = nowhere;
    bool arriving = false;
    bool left = false;
  };

  struct MicroBatch {
    Position values;
    Position gradients;
    std::set<int> recomputable;
    std::set<int> saved;
  };

  enum class Gradient { closed, open, reducing, reduced };

  struct Bucket {
    bool has_weights = false;
    bool gathering = false;
    Gradient gradient = Gradient::closed;
    bool tied = false;
  };

  void require(bool condition, const char* fault) const {
    if (condition) return;
    const std::string where = current_ != nullptr ? to_string(*current_, spec_) : "the end";
    throw failure("invalid program: on stage {}, at {}, {}", stage_, where, fault);
  }

  Position& position_of(const Hop& hop) {
    MicroBatch& batch = batches_.at(hop.micro_batch);
    return hop.gradient ? batch.gradients : batch.values;
  }

  bool is_summed(const Bucket& bucket) const {
    return bucket.gradient == (zero_ >= 2                ? Gradient::closed
                               : layout_.plan().data > 1 ? Gradient::reduced
                                                         : Gradient::open);
  }

  void run(const Action& action) {
    if (starts_transfer(action.op)) {
      require(flying_.emplace(action.transfer, &action).second, "the transfer is under way");
    }
    if (runs_block(action.op)) {
      run_block(action);
    } else if (action.op == Op::exchange) {
      for (const Hop& hop : action.hops) start_hop(hop);
    } else if (action.op == Op::await) {
      const auto started = flying_.extract(action.transfer);
      require(!started.empty(), "the transfer has not been started");
      finish_transfer(*started.mapped());
    } else {
      manage(action.op, buckets_.at(action.bucket));
    }
  }

  void run_block(const Action& action) {
    require(blocks_.contains(action.block), "the block is on another stage");
    for (const int index : spec_.blocks[action.block].buckets) {
      const Bucket& bucket = buckets_[index];
      require(bucket.has_weights, "the weights have not been gathered");
      require(action.op != Op::backward || (bucket.gradient == Gradient::open && !bucket.tied),
              "the gradient is not open");
    }
    MicroBatch& batch = batches_.at(action.micro_batch);
    if (action.op == Op::recompute) {
      require(batch.recomputable.erase(action.block) == 1, "the inputs were not kept");
      batch.saved.insert(action.block);
    } else if (action.op == Op::backward) {
      require(batch.saved.erase(action.block) == 1, "forward has saved nothing");
      require(batch.gradients.cut == action.block + 1 && !batch.gradients.arriving,
              "the gradients have not arrived");
      batch.gradients.cut = action.block;
    } else {
      require(batch.values.cut == action.block && !batch.values.arriving, "the inputs have not arrived");
      (action.op == Op::forward ? batch.saved : batch.recomputable).insert(action.block);
      if (++batch.values.cut == spec_.block_count()) batch.gradients.cut = batch.values.cut;
    }
  }

  void start_hop(const Hop& hop) {
    Position& position = position_of(hop);
    require(hop.cut == (hop.outgoing == hop.gradient ? blocks_.begin : blocks_.end),
            "the cut is not at this stage's edge");
    if (hop.outgoing) {
      require(position.cut == hop.cut && !position.left, "there is nothing to send");
      position.left = true;
    } else {
      require(position.cut == nowhere, "the micro-batch is here already");
      position = {.cut = hop.cut, .arriving = true};
    }
  }

  void manage(Op op, Bucket& bucket) const {
    if (op == Op::gather) {
      require(!bucket.has_weights && !bucket.gathering, "the weights are gathered already");
      bucket.gathering = true;
    } else if (op == Op::release) {
      require(zero_ == 3 && bucket.has_weights, "there are no weights to release");
      bucket.has_weights = false;
    } else if (op == Op::open_gradient) {
      require(bucket.gradient == Gradient::closed, "the gradient is open already");
      bucket.gradient = Gradient::open;
    } else if (op == Op::reduce) {
      require(bucket.gradient == Gradient::open, "the gradient is not open");
      bucket.gradient = Gradient::reducing;
    } else if (op == Op::close_gradient) {
      require(zero_ >= 2 && bucket.gradient == Gradient::reduced, "the gradient has not been reduced");
      bucket.gradient = Gradient::closed;
    } else {
      require(is_summed(bucket) && !bucket.tied, "the gradient is not ready to be tied");
      bucket.tied = true;
    }
  }

  void finish_transfer(const Action& started) {
    if (started.op == Op::gather) {
      buckets_[started.bucket].gathering = false;
      buckets_[started.bucket].has_weights = true;
    }
    if (started.op == Op::reduce) buckets_[started.bucket].gradient = Gradient::reduced;
    for (const Hop& hop : started.hops) {
      if (!hop.outgoing) position_of(hop).arriving = false;
    }
  }

  void check_finished() const {
    require(flying_.empty(), "a transfer is never awaited");
    for (const MicroBatch& batch : batches_) {
      require(batch.values.cut == blocks_.end && batch.values.left == (blocks_.end < spec_.block_count()),
              "a micro-batch has not gone all the way forward");
      require(!training_ || (batch.gradients.cut == blocks_.begin && batch.gradients.left == (stage_ > 0)),
              "a micro-batch has not gone all the way backward");
    }
    for (int index = 0; index < spec_.bucket_count(); ++index) {
      const std::vector<int>& stages = layout_.stages_of(index);
      if (!std::ranges::binary_search(stages, stage_)) continue;
      require(zero_ < 3 || !buckets_[index].has_weights, "weights are never released");
      require(!training_ || is_summed(buckets_[index]), "a gradient is not summed over replicas");
      require(!training_ || buckets_[index].tied == (stages.size() > 1),
              "a tied gradient is not summed over stages");
    }
  }

  const Layout& layout_;
  const ModelSpec& spec_;
  int zero_;
  int stage_;
  Range blocks_;
  bool training_;
  std::vector<MicroBatch> batches_;
  std::vector<Bucket> buckets_;
  std::map<int, const Action*> flying_;
  const Action* current_ = nullptr;
};

}  // namespace

void verify_dataflow(const Layout& layout, const Program& program, int stage) {
  [[maybe_unused]] const Dataflow checked(layout, program, stage);
}

void verify_program(const Layout& layout, const Program& program, int64_t samples) {
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) verify_dataflow(layout, program, stage);
  verify_transfers(layout, program, samples);
}

}  // namespace braid

#include <algorithm>
#include <map>
#include <set>

#include "parallel/plan/verifier.h"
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
        training_(program.purpose == Purpose::train),
        batches_(program.micro_batches),
        buckets_(spec_.buckets.size()) {
    const std::vector<Range> all = layout.plan().chunks();
    for (size_t chunk = stage; chunk < all.size(); chunk += layout.plan().pipeline) {
      chunks_.push_back(all[chunk]);
    }
    for (MicroBatch& batch : batches_) {
      batch.values.cut = stage == 0 ? 0 : nowhere;
    }
    for (Bucket& bucket : buckets_) {
      bucket.has_weights = zero_ == 0;
    }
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
    int rounds = 0;  // How often they have left it.
  };

  struct MicroBatch {
    Position values;
    Position gradients;
    std::set<int> recomputable;
    std::set<int> saved;
    std::set<int> deferred;
  };

  enum class Gradient { closed, open, reducing, reduced };
  enum class CopyReduction { not_started, under_way, done };

  struct Bucket {
    bool has_weights = false;
    bool gathering = false;
    Gradient gradient = Gradient::closed;
    CopyReduction copy_reduction = CopyReduction::not_started;
    bool tied = false;
  };

  void require(bool condition, const char* fault) const {
    if (condition) {
      return;
    }
    const std::string where = current_ != nullptr ? to_string(*current_, spec_) : "the end";
    throw failure("invalid program: on stage {}, at {}, {}", stage_, where, fault);
  }

  Position& position_of(const PipelineTransfer& p2p) {
    MicroBatch& batch = batches_.at(p2p.micro_batch);
    return p2p.gradient ? batch.gradients : batch.values;
  }

  bool is_summed(const Bucket& bucket) const {
    return is_reduced(bucket) &&
           (layout_.plan().replicate_degree() == 1 || bucket.copy_reduction == CopyReduction::done);
  }

  bool is_reduced(const Bucket& bucket) const {
    return bucket.gradient == (zero_ >= 2                ? Gradient::closed
                               : layout_.plan().data > 1 ? Gradient::reduced
                                                         : Gradient::open);
  }

  void run(const Action& action) {
    if (starts_transfer(action.op)) {
      require(in_flight_.emplace(action.transfer, &action).second, "the transfer is under way");
    }
    if (adds_gradient(action.op)) {
      for (const int index : spec_.blocks.at(action.block).buckets) {
        const Bucket& bucket = buckets_[index];
        require(bucket.gradient == Gradient::open && bucket.copy_reduction == CopyReduction::not_started &&
                    !bucket.tied,
                "the gradient is not open");
      }
    }
    if (runs_block(action.op)) {
      run_block(action);
    } else if (action.op == Op::weight_gradient) {
      require(batches_.at(action.micro_batch).deferred.erase(action.block) == 1, "nothing was postponed");
    } else if (action.op == Op::exchange) {
      for (const PipelineTransfer& p2p : action.hops) {
        start_p2p(p2p);
      }
    } else if (action.op == Op::await) {
      const auto started = in_flight_.extract(action.transfer);
      require(!started.empty(), "the transfer has not been started");
      finish_transfer(*started.mapped());
    } else {
      manage(action.op, buckets_.at(action.bucket));
    }
  }

  void run_block(const Action& action) {
    require(std::ranges::any_of(chunks_, [&](Range chunk) { return chunk.contains(action.block); }),
            "the block is on another stage");
    for (const int index : spec_.blocks[action.block].buckets) {
      require(buckets_[index].has_weights, "the weights have not been gathered");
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
      if (action.postpones) {
        batch.deferred.insert(action.block);
      }
    } else {
      require(batch.values.cut == action.block && !batch.values.arriving, "the inputs have not arrived");
      (action.op == Op::forward ? batch.saved : batch.recomputable).insert(action.block);
      if (++batch.values.cut == spec_.block_count()) {
        batch.gradients.cut = batch.values.cut;
      }
    }
  }

  void start_p2p(const PipelineTransfer& p2p) {
    Position& position = position_of(p2p);
    require(position.rounds < std::ssize(chunks_), "the micro-batch has left for good");
    const Range chunk = chunks_[p2p.gradient ? chunks_.size() - 1 - position.rounds : position.rounds];
    require(p2p.cut == (p2p.outgoing == p2p.gradient ? chunk.begin : chunk.end),
            "the cut is not at this stage's edge");
    if (p2p.outgoing) {
      require(position.cut == p2p.cut && !position.arriving, "there is nothing to send");
      position = {.rounds = position.rounds + 1};
    } else {
      require(position.cut == nowhere, "the micro-batch is here already");
      position = {.cut = p2p.cut, .arriving = true, .rounds = position.rounds};
    }
  }

  // Whether they have left each chunk, or else ended in the last one at the model's own `end`.
  bool has_finished(const Position& position, bool ends_here, int64_t end) const {
    return position.rounds + (ends_here ? 1 : 0) == std::ssize(chunks_) &&
           position.cut == (ends_here ? end : nowhere);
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
    } else if (op == Op::reduce_across_replicas) {
      require(is_reduced(bucket) && bucket.copy_reduction == CopyReduction::not_started,
              "the gradient is not ready to be merged");
      bucket.copy_reduction = CopyReduction::under_way;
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
    if (started.op == Op::reduce) {
      buckets_[started.bucket].gradient = Gradient::reduced;
    }
    if (started.op == Op::reduce_across_replicas) {
      buckets_[started.bucket].copy_reduction = CopyReduction::done;
    }
    for (const PipelineTransfer& p2p : started.hops) {
      if (!p2p.outgoing) {
        position_of(p2p).arriving = false;
      }
    }
  }

  void check_finished() const {
    require(in_flight_.empty(), "a transfer is never awaited");
    for (const MicroBatch& batch : batches_) {
      require(has_finished(batch.values, stage_ + 1 == layout_.plan().pipeline, spec_.block_count()),
              "a micro-batch has not gone all the way forward");
      require(!training_ || has_finished(batch.gradients, stage_ == 0, 0),
              "a micro-batch has not gone all the way backward");
      require(batch.deferred.empty(), "a postponed gradient is never worked out");
    }
    for (int index = 0; index < spec_.bucket_count(); ++index) {
      const std::vector<int>& stages = layout_.stages_of(index);
      if (!std::ranges::binary_search(stages, stage_)) {
        continue;
      }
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
  std::vector<Range> chunks_;
  bool training_;
  std::vector<MicroBatch> batches_;
  std::vector<Bucket> buckets_;
  std::map<int, const Action*> in_flight_;
  const Action* current_ = nullptr;
};

}  // namespace

void verify_dataflow(const Layout& layout, const Program& program, int stage) {
  [[maybe_unused]] const Dataflow checked(layout, program, stage);
}

void verify_program(const Layout& layout, const Program& program, int64_t samples) {
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) {
    verify_dataflow(layout, program, stage);
  }
  verify_transfers(layout, program, samples);
}

}  // namespace braid

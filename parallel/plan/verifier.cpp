#include "parallel/plan/verifier.h"

#include <algorithm>
#include <map>
#include <set>

#include "support/error.h"

namespace braid::parallel {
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
        first_backward_(training_ ? spec_.first_trained_block() : spec_.block_count()),
        batches_(program.micro_batches),
        buckets_(spec_.buckets.size()) {
    const std::vector<Range> all = layout.plan().chunks();
    for (size_t chunk = stage; chunk < all.size(); chunk += layout.plan().pipeline) {
      chunks_.push_back(all[chunk]);
    }
    for (MicroBatch& batch : batches_) {
      batch.values.cut = stage == 0 ? 0 : nowhere;
    }
    for (int index = 0; index < spec_.bucket_count(); ++index) {
      Bucket& bucket = buckets_[index];
      bucket.is_frozen = spec_.buckets[index].is_frozen;
      bucket.has_weights = zero_ == 0 || (bucket.is_frozen && zero_ < 3);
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
    bool is_frozen = false;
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
    return bucket.gradient == (zero_ >= 2                      ? Gradient::closed
                               : layout_.plan().replicas() > 1 ? Gradient::reduced
                                                               : Gradient::open);
  }

  void run(const Action& action) {
    if (starts_transfer(action.op)) {
      require(in_flight_.emplace(action.transfer, &action).second, "the transfer is under way");
    }
    if (adds_gradient(action.op)) {
      for (const int index : spec_.blocks.at(action.block).buckets) {
        const Bucket& bucket = buckets_[index];
        const bool is_open = bucket.gradient == Gradient::open &&
                             bucket.copy_reduction == CopyReduction::not_started && !bucket.tied;
        require(is_open || bucket.is_frozen, "the gradient is not open");
      }
    }
    if (runs_block(action.op)) {
      run_block(action);
    } else if (action.op == Op::weight_gradient) {
      require(batches_.at(action.micro_batch).deferred.erase(action.block) == 1,
              "no weight gradient was deferred");
    } else if (action.op == Op::exchange) {
      for (const PipelineTransfer& p2p : action.p2p_transfers) {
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
      if (action.defers_weight_gradients) {
        batch.deferred.insert(action.block);
      }
    } else {
      require(batch.values.cut == action.block && !batch.values.arriving, "the inputs have not arrived");
      if (action.op == Op::forward || action.keeps_inputs) {
        require(action.block >= first_backward_, "the block has no backward pass to keep anything for");
        std::set<int>& kept = action.op == Op::forward ? batch.saved : batch.recomputable;
        kept.insert(action.block);
      }
      if (++batch.values.cut == spec_.block_count()) {
        batch.gradients.cut = batch.values.cut;
      }
    }
  }

  void start_p2p(const PipelineTransfer& p2p) {
    Position& position = position_of(p2p);
    require(position.rounds < std::ssize(chunks_), "the micro-batch has already left the last chunk");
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

  // Whether they have left each chunk, or else ended in the last one at the model's end.
  bool has_finished_forward(const Position& values) const {
    const bool ends_here = stage_ + 1 == layout_.plan().pipeline;
    return values.rounds + (ends_here ? 1 : 0) == std::ssize(chunks_) &&
           values.cut == (ends_here ? spec_.block_count() : nowhere);
  }

  // Whether they have left each chunk after the first trained block, and ended at that one.
  bool has_finished_backward(const Position& gradients) const {
    const auto is_later = [&](Range chunk) { return chunk.begin > first_backward_; };
    const auto ends_in = [&](Range chunk) { return chunk.contains(first_backward_); };
    return gradients.rounds == std::ranges::count_if(chunks_, is_later) &&
           gradients.cut == (std::ranges::any_of(chunks_, ends_in) ? first_backward_ : nowhere);
  }

  void manage(Op op, Bucket& bucket) const {
    require(!bucket.is_frozen || op == Op::gather || op == Op::release, "a frozen bucket has no gradient");
    if (op == Op::gather) {
      require(!bucket.has_weights && !bucket.gathering, "the weights are gathered already");
      bucket.gathering = true;
    } else if (op == Op::release) {
      require(zero_ == 3 && bucket.has_weights, "there are no weights to release");
      bucket.has_weights = false;
    } else if (op == Op::allocate_gradient) {
      require(bucket.gradient == Gradient::closed, "the gradient is open already");
      bucket.gradient = Gradient::open;
    } else if (op == Op::reduce) {
      require(bucket.gradient == Gradient::open, "the gradient is not open");
      bucket.gradient = Gradient::reducing;
    } else if (op == Op::accumulate_gradient) {
      require(zero_ >= 2 && bucket.gradient == Gradient::reduced, "the gradient has not been reduced");
      bucket.gradient = Gradient::closed;
    } else if (op == Op::reduce_across_replicas) {
      require(is_reduced(bucket) && bucket.copy_reduction == CopyReduction::not_started,
              "the gradient is not ready to be reduced across shard groups");
      bucket.copy_reduction = CopyReduction::under_way;
    } else {
      require(is_summed(bucket) && !bucket.tied, "the gradient is not ready to be reduced across stages");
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
    for (const PipelineTransfer& p2p : started.p2p_transfers) {
      if (!p2p.outgoing) {
        position_of(p2p).arriving = false;
      }
    }
  }

  void check_finished() const {
    require(in_flight_.empty(), "a transfer is never awaited");
    for (const MicroBatch& batch : batches_) {
      require(has_finished_forward(batch.values), "a micro-batch has not gone all the way forward");
      require(!training_ || has_finished_backward(batch.gradients),
              "a micro-batch has not gone all the way backward");
      require(batch.deferred.empty(), "a deferred weight gradient is never computed");
    }
    for (int index = 0; index < spec_.bucket_count(); ++index) {
      const std::vector<int>& stages = layout_.stages_of(index);
      if (!std::ranges::binary_search(stages, stage_)) {
        continue;
      }
      require(zero_ < 3 || !buckets_[index].has_weights, "weights are never released");
      if (!training_ || buckets_[index].is_frozen) {
        continue;
      }
      require(is_summed(buckets_[index]), "a gradient is not summed over replicas");
      require(buckets_[index].tied == (stages.size() > 1), "a tied gradient is not summed over stages");
    }
  }

  const Layout& layout_;
  const ModelSpec& spec_;
  int zero_;
  int stage_;
  std::vector<Range> chunks_;
  bool training_;
  int first_backward_;  // Blocks before this one have no backward pass.
  std::vector<MicroBatch> batches_;
  std::vector<Bucket> buckets_;
  std::map<int, const Action*> in_flight_;
  const Action* current_ = nullptr;
};

}  // namespace

void verify_program(const Layout& layout, const Program& program, int64_t samples) {
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) {
    [[maybe_unused]] const Dataflow checked(layout, program, stage);
  }
  verify_transfers(layout, program, samples);
}

}  // namespace braid::parallel

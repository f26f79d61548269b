#include "parallel/plan/verifier.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "parallel/plan/stage_transfers.h"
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

// What the two ends of a message must agree on: cut, micro-batch, direction, and the range of the value. For
// a tied gradient, the first is its bucket, and the second is -1.
using Content = std::tuple<int, int, bool, Range>;

struct Message {
  bool outgoing;
  int peer;
  Content content;
};

struct Transfer {
  const Action* action;
  const std::vector<int>* group;  // Null for an exchange.
  Collective collective;
  std::deque<Message> messages;

  // Nothing on the wire says what a buffer holds, but summing two different ones is as wrong as a hang.
  auto subject() const { return std::tuple(action->op, action->block, action->micro_batch, action->bucket); }
};

// Expands a program to all ranks, and drains their queues of transfers. A rank awaits only transfers that it
// has started, and those end in order. So waiting never holds back a transfer that could otherwise move, and
// the order of each rank's queue alone decides whether it hangs.
class Network {
 public:
  Network(const Layout& layout, const Program& program, int64_t samples)
      : layout_(layout),
        plan_(layout.plan()),
        mesh_(layout.mesh()),
        ranks_(plan_.working_ranks()),
        queues_(ranks_.back() + 1) {
    for (const int rank : ranks_) {
      const MeshCoordinate place = mesh_.place_of(rank);
      const std::vector<Range> batches = plan_.micro_batches(place.replica, samples, program.micro_batches);
      for (const Action& action : program.stages.at(place.stage).actions) {
        enqueue(place, action, batches);
      }
    }
  }

  void drain() {
    for (bool moved = true; moved;) {
      moved = false;
      for (const int rank : ranks_) {
        while (!queues_[rank].empty() &&
               (queues_[rank].front().group ? complete_collective(rank) : deliver_message(rank))) {
          moved = true;
        }
      }
    }
    for (const int rank : ranks_) {
      if (!queues_[rank].empty()) {
        throw failure("invalid program: deadlock: {} waits for ever", front_of(rank));
      }
    }
  }

 private:
  void enqueue(MeshCoordinate place, const Action& action, const std::vector<Range>& batches) {
    if (runs_block(action.op)) {
      enqueue_block(place, action, batches.at(action.micro_batch).size());
    } else if (action.op == Op::exchange) {
      enqueue_exchange(place, action, batches);
    } else if (action.op == Op::reduce_tied_gradients) {
      enqueue_tied_reduction(place, action);
    } else if (starts_transfer(action.op)) {
      enqueue_collective(place, action, mesh_.group(bucket_axis(action.op), place),
                         bucket_collective(layout_, place.stage, action));
    }
  }

  void enqueue_collective(MeshCoordinate place, const Action& action, const std::vector<int>& group,
                          Collective collective) {
    if (group.size() > 1) {
      queues_[mesh_.rank_at(place)].push_back(
          {.action = &action, .group = &*groups_.insert(group).first, .collective = collective});
    }
  }

  void enqueue_block(MeshCoordinate place, const Action& action, int64_t samples) {
    const Share tensor = mesh_.share(Axis::tensor, place);
    if (samples == 0 || tensor.parts == 1) {
      return;
    }
    const std::vector<int> group = mesh_.group(Axis::tensor, place);
    if (const auto arrived = incomplete_.extract({mesh_.rank_at(place), action.micro_batch})) {
      enqueue_collective(place, action, group, {CollectiveKind::all_gather, arrived.mapped()});
    }
    for (const Collective& collective :
         collectives_of(action, {samples, tensor, plan_.activation_memory(place.stage)})) {
      enqueue_collective(place, action, group, collective);
    }
  }

  void enqueue_exchange(MeshCoordinate place, const Action& action, const std::vector<Range>& batches) {
    const int rank = mesh_.rank_at(place);
    Transfer transfer{.action = &action, .group = nullptr};
    for (const PipelineTransfer& p2p : action.p2p_transfers) {
      const int64_t samples = batches.at(p2p.micro_batch).size();
      if (samples == 0) {
        continue;
      }
      incomplete_.erase({rank, p2p.micro_batch});
      for (const ValueSpec& value : layout_.spec().live_values(p2p.cut)) {
        const bool by_position = crosses_by_position(layout_.spec(), plan_, p2p.cut, value);
        const int64_t length =
            by_position ? value.sample_shape.front() : samples * element_count(value.sample_shape);
        for (const auto& [peer, range] :
             p2p_overlaps(length, mesh_.share(Axis::tensor, place), plan_.tensor_of(p2p.peer_stage))) {
          transfer.messages.push_back({p2p.outgoing,
                                       mesh_.rank_at({p2p.peer_stage, place.replica, peer}),
                                       {p2p.cut, p2p.micro_batch, p2p.gradient, range}});
        }
        if (!p2p.outgoing && !by_position) {
          incomplete_[{rank, p2p.micro_batch}] += length * element_bytes(layout_.spec().precision);
        }
      }
    }
    queues_[rank].push_back(std::move(transfer));
  }

  void enqueue_tied_reduction(MeshCoordinate place, const Action& action) {
    const std::vector<MeshCoordinate> members = tied_group(layout_, action.bucket, place);
    if (has_one_tensor_degree(layout_, action.bucket)) {
      std::vector<int> group(members.size());
      std::ranges::transform(members, group.begin(),
                             [&](MeshCoordinate each) { return mesh_.rank_at(each); });
      enqueue_collective(place, action, group, bucket_collective(layout_, place.stage, action));
      return;
    }
    Transfer transfer{.action = &action, .group = nullptr};
    std::map<int, int64_t> received;  // By stage.
    for (const MeshCoordinate& peer : members) {
      if (peer.stage == place.stage) {
        continue;
      }
      received.try_emplace(peer.stage);
      for (const bool outgoing : {true, false}) {
        for (const PieceOverlap& overlap :
             tied_overlaps(layout_, action.bucket, outgoing ? place : peer, outgoing ? peer : place)) {
          transfer.messages.push_back(
              {outgoing, mesh_.rank_at(peer), {action.bucket, -1, true, {0, overlap.area.size()}}});
          received[peer.stage] += outgoing ? 0 : overlap.area.size();
        }
      }
    }
    int64_t held = 0;
    for (const Piece& piece : layout_.bucket(place, action.bucket).held_pieces) {
      held += piece.area.size();
    }
    if (std::ranges::any_of(received, [&](const auto& entry) { return entry.second != held; })) {
      throw failure("invalid program: rank {} is not sent each element of a tied gradient once",
                    mesh_.rank_at(place));
    }
    queues_[mesh_.rank_at(place)].push_back(std::move(transfer));
  }

  // A block's own, and the gather with which a pass leaves the blocks that divide positions.
  std::vector<Collective> collectives_of(const Action& action, BlockShape shape) const {
    const ModelSpec& spec = layout_.spec();
    const bool backward = action.op == Op::backward;
    const BlockDescription block = spec.describe(action.block, shape);
    std::vector<Collective> collectives = backward ? block.backward_collectives : block.forward_collectives;
    if (shape.activation_memory.sequence_parallel && spec.blocks[action.block].divides_positions &&
        action.op != Op::recompute && !spec.divides_across(action.block + (backward ? 0 : 1))) {
      collectives.push_back({CollectiveKind::all_gather, shape.samples * spec.live_bytes(action.block)});
    }
    return collectives;
  }

  // Ends the collective at the front of a rank's queue, if it is at the front of every member's.
  bool complete_collective(int rank) {
    const Transfer mine = queues_[rank].front();
    const auto is_there = [&](int member) {
      return !queues_[member].empty() && queues_[member].front().group == mine.group;
    };
    if (!std::ranges::all_of(*mine.group, is_there)) {
      return false;
    }
    for (const int member : *mine.group) {
      const Transfer& theirs = queues_[member].front();
      if (theirs.collective != mine.collective || theirs.subject() != mine.subject()) {
        throw mismatch(rank, member);
      }
    }
    for (const int member : *mine.group) {
      queues_[member].pop_front();
    }
    return true;
  }

  // Delivers each message whose other end is at the front of its peer's queue.
  bool deliver_message(int rank) {
    std::deque<Message>& messages = queues_[rank].front().messages;
    if (messages.empty()) {
      queues_[rank].pop_front();
      return true;
    }
    for (auto mine = messages.begin(); mine != messages.end(); ++mine) {
      if (queues_.at(mine->peer).empty()) {
        continue;
      }
      std::deque<Message>& others = queues_[mine->peer].front().messages;
      const auto theirs = std::ranges::find_if(
          others, [&](const Message& m) { return m.peer == rank && m.outgoing != mine->outgoing; });
      if (mine->peer == rank || theirs == others.end()) {
        continue;
      }
      if (theirs->content != mine->content) {
        throw mismatch(rank, mine->peer);
      }
      others.erase(theirs);
      messages.erase(mine);
      return true;
    }
    return false;
  }

  std::string front_of(int rank) const {
    return fmt::format("rank {}'s {}", rank, to_string(*queues_[rank].front().action, layout_.spec()));
  }

  Error mismatch(int a, int b) const {
    return failure("invalid program: mismatch: {} meets {}", front_of(a), front_of(b));
  }

  const Layout& layout_;
  const Plan& plan_;
  const Mesh& mesh_;
  std::vector<int> ranks_;
  std::map<std::pair<int, int>, int64_t> incomplete_;  // By rank and micro-batch: bytes yet to be gathered.
  std::set<std::vector<int>> groups_;                  // One address for each group.
  std::vector<std::deque<Transfer>> queues_;
};

}  // namespace

void verify_program(const Layout& layout, const Program& program, int64_t samples) {
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) {
    [[maybe_unused]] const Dataflow checked(layout, program, stage);
  }
  verify_transfers(layout, program, samples);
}

void verify_transfers(const Layout& layout, const Program& program, int64_t samples) {
  Network(layout, program, samples).drain();
}

}  // namespace braid::parallel

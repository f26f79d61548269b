// The half of the verifier that follows all ranks' transfers.
#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "parallel/plan/stage_transfers.h"
#include "parallel/plan/verifier.h"
#include "support/error.h"

namespace braid::parallel {
namespace {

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
      const std::vector<Range> batches =
          plan_.micro_batches(mesh_.share(Axis::data, place).index, samples, program.micro_batches);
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
  // A replica that shares experts runs a micro-batch of padding in place of an empty one.
  int64_t samples_to_run(Range batch) const { return batch.empty() && plan_.expert > 1 ? 1 : batch.size(); }

  void enqueue(MeshCoordinate place, const Action& action, const std::vector<Range>& batches) {
    if (runs_block(action.op)) {
      enqueue_block(place, action, samples_to_run(batches.at(action.micro_batch)));
    } else if (action.op == Op::exchange) {
      enqueue_exchange(place, action, batches);
    } else if (action.op == Op::reduce_tied_gradients) {
      enqueue_tied_reduction(place, action);
    } else if (starts_transfer(action.op)) {
      enqueue_collective(place, action, mesh_.group(bucket_axis(layout_, action), place),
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
    if (samples == 0 || !plan_.has_block_collectives(place.stage)) {
      return;
    }
    if (const auto arrived = incomplete_.extract({mesh_.rank_at(place), action.micro_batch})) {
      enqueue_collective(place, action, mesh_.group(Axis::tensor, place),
                         {CollectiveKind::all_gather, arrived.mapped()});
    }
    const BlockShape shape{.samples = samples,
                           .tensor = mesh_.share(Axis::tensor, place),
                           .activation_memory = plan_.activation_memory(place.stage),
                           .context = mesh_.share(Axis::context, place),
                           .expert = mesh_.share(Axis::expert, place)};
    for (Collective& collective : collectives_of(action, shape)) {
      // Each member of an all-to-all has its own sizes.
      if (collective.kind == CollectiveKind::all_to_all) {
        collective.bytes = 0;
      }
      enqueue_collective(place, action, mesh_.group(collective.axis, place), collective);
    }
  }

  void enqueue_exchange(MeshCoordinate place, const Action& action, const std::vector<Range>& batches) {
    const int rank = mesh_.rank_at(place);
    Transfer transfer{.action = &action, .group = nullptr};
    for (const PipelineTransfer& p2p : action.p2p_transfers) {
      const int64_t samples = samples_to_run(batches.at(p2p.micro_batch));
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

void verify_transfers(const Layout& layout, const Program& program, int64_t samples) {
  Network(layout, program, samples).drain();
}

}  // namespace braid::parallel

// A rank awaits only transfers that it has started, and those end in order. So waiting never holds back a
// transfer that could otherwise move, and the order of each rank's queue alone decides whether it hangs.
#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "parallel/plan/verifier.h"
#include "support/error.h"

namespace braid {
namespace {

// What the two ends of a message must agree on: cut, micro-batch, direction and size.
using Content = std::tuple<int, int, bool, int64_t>;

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

class Network {
 public:
  Network(const Layout& layout, const Program& program, int64_t samples)
      : layout_(layout), plan_(layout.plan()), ranks_(plan_.working_ranks()), queues_(ranks_.back() + 1) {
    for (const int rank : ranks_) {
      const MeshCoordinate place = plan_.place_of(rank);
      const std::vector<Range> batches = plan_.micro_batches(place.replica, samples, program.micro_batches);
      for (const Action& action : program.stages.at(place.stage).actions) {
        enqueue(rank, action, batches);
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
  void enqueue(int rank, const Action& action, const std::vector<Range>& batches) {
    const MeshCoordinate place = plan_.place_of(rank);
    const ModelSpec& spec = layout_.spec();
    const auto push = [&](const std::vector<int>& group, Collective collective) {
      if (group.size() > 1) {
        queues_[rank].push_back({&action, &*groups_.insert(group).first, collective, {}});
      }
    };
    if (runs_block(action.op)) {
      const int64_t samples = batches.at(action.micro_batch).size();
      if (samples == 0 || plan_.tensor == 1) {
        return;
      }
      if (const auto arrived = incomplete_.extract({rank, action.micro_batch})) {
        push(plan_.tensor_group(place), {CollectiveKind::all_gather, arrived.mapped()});
      }
      for (const Collective& collective :
           collectives_of(action, {samples, {place.tensor, plan_.tensor}, plan_.activation_memory()})) {
        push(plan_.tensor_group(place), collective);
      }
    } else if (action.op == Op::exchange) {
      Transfer transfer{&action, nullptr, {}, {}};
      for (const PipelineTransfer& p2p : action.hops) {
        const int64_t bytes = batches.at(p2p.micro_batch).size() * spec.live_bytes(p2p.cut);
        const int peer = plan_.rank_at({p2p.peer_stage, place.replica, place.tensor});
        if (bytes == 0) {
          continue;
        }
        transfer.messages.push_back({p2p.outgoing, peer, {p2p.cut, p2p.micro_batch, p2p.gradient, bytes}});
        const bool is_all_parts = plan_.activation_memory().sequence_parallel &&
                                  spec.divides_across(p2p.cut) && spec.live_values(p2p.cut).size() == 1;
        incomplete_.erase({rank, p2p.micro_batch});
        if (!p2p.outgoing && !is_all_parts) {
          incomplete_[{rank, p2p.micro_batch}] = bytes;
        }
      }
      queues_[rank].push_back(std::move(transfer));
    } else if (starts_transfer(action.op)) {
      push(bucket_group(layout_, action, place), bucket_collective(layout_, action));
    }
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
  std::vector<int> ranks_;
  std::map<std::pair<int, int>, int64_t> incomplete_;  // By rank and micro-batch: bytes yet to be gathered.
  std::set<std::vector<int>> groups_;                  // One address for each group.
  std::vector<std::deque<Transfer>> queues_;
};

}  // namespace

void verify_transfers(const Layout& layout, const Program& program, int64_t samples) {
  Network(layout, program, samples).drain();
}

}  // namespace braid

#include "parallel/reshard.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <ranges>

#include "kernels/kernels.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/strided_exchange.h"

namespace braid::parallel {
namespace {

using at::Tensor;

// One bucket's part in a reshard. In round k each rank sends to the rank k places after it, so that it
// never packs more than one peer's data at a time.
class BucketMove {
 public:
  BucketMove(const Layout& from, const Layout& to, int bucket, Communicator& world, at::Device device)
      : target_plan_(to.plan()),
        precision_(from.spec().state_precision(bucket)),
        stays_(same_layout(from.spec(), from.plan(), to.plan())),
        world_(world),
        device_(device),
        target_(to.bucket(world.rank(), bucket)) {
    const BucketLayout source = from.bucket(world.rank(), bucket);
    for (int shift = 0; shift < world.size() && !stays_; ++shift) {
      const int receiver = (world.rank() + shift) % world.size();
      const int sender = (world.rank() - shift + world.size()) % world.size();
      rounds_.push_back(
          {.receiver = receiver,
           .sender = sender,
           .outgoing = overlaps(source.owned_pieces, to.bucket(receiver, bucket).held_pieces),
           .incoming = overlaps(from.bucket(sender, bucket).owned_pieces, target_.held_pieces)});
    }
  }

  // All memory is allocated and agreed on before any transfer, so if it throws, `shard` is as it was.
  void operator()(Tensor& shard, size_t slot) const {
    const at::Device destination = device_of_slot(slot, target_plan_, device_);
    Tensor source;
    Tensor target;
    Tensor result;
    Tensor room;
    with_synced_allocations(world_, [&] {
      source = shard.defined() ? shard.to(stays_ ? destination : device_) : shard;
      target = stays_ ? source : unwritten_shard(target_, precision_, device_);
      const bool is_there = !target.defined() || target.device() == destination;
      result = is_there ? target : at::empty_like(target, target.options().device(destination));
      room = at::empty({most_packed_elements(source, target)},
                       at::device(device_).dtype(kernels::scalar_type(precision_)));
    });
    for (const Round& round : rounds_) {
      const std::vector<Message> sends = round.sends(source);
      const std::vector<Message> receives = round.receives(target);
      if (round.sender != world_.rank()) {
        StridedExchange(sends, receives, room).start(world_).wait();
        continue;
      }
      for (size_t index = 0; index < receives.size(); ++index) {
        receives[index].data.copy_(sends[index].data);
      }
    }
    shard = result.is_same(target) ? target : result.copy_(target);
  }

 private:
  struct Round {
    int receiver = 0;
    int sender = 0;
    std::vector<PieceOverlap> outgoing;
    std::vector<PieceOverlap> incoming;

    std::vector<Message> sends(const Tensor& source) const {
      return overlap_messages(receiver, source, outgoing, &PieceOverlap::source);
    }
    std::vector<Message> receives(const Tensor& target) const {
      return overlap_messages(sender, target, incoming, &PieceOverlap::target);
    }
  };

  int64_t most_packed_elements(const Tensor& source, const Tensor& target) const {
    int64_t most = 0;
    for (const Round& round : rounds_ | std::views::drop(1)) {
      most = std::max(most, StridedExchange::packed_elements(round.sends(source), round.receives(target)));
    }
    return most;
  }

  const Plan& target_plan_;
  Precision precision_;
  bool stays_;  // Only the device may change.
  Communicator& world_;
  at::Device device_;
  BucketLayout target_;
  std::vector<Round> rounds_;
};

struct MovedShard {
  int bucket = 0;
  size_t slot = 0;
};

// In reverse order, so that the ranks pass through the amounts of memory that have already fitted.
void move_back(std::vector<Shards>& slots, const std::vector<MovedShard>& moved, const Layout& from,
               const Layout& to, Communicator& world, at::Device device) {
  try {
    for (const auto& [bucket, slot] : moved | std::views::reverse) {
      BucketMove(to, from, bucket, world, device)(slots[slot][bucket], slot);
    }
  } catch (const RankOutOfMemory& error) {
    throw AgreedError(ExitStatus::failed,
                      fmt::format("{} while the state was moving back to the last plan, so another program "
                                  "may have taken memory; run the job again to resume it",
                                  error.what()));
  }
}

}  // namespace

std::vector<Message> overlap_messages(int peer, const Tensor& buffer, const std::vector<PieceOverlap>& shared,
                                      Piece PieceOverlap::* side) {
  std::vector<Message> views;
  views.reserve(shared.size());
  for (const PieceOverlap& overlap : shared) {
    views.push_back({peer, view_of(buffer, overlap.*side, overlap.area)});
  }
  return views;
}

void reshard(std::vector<Shards>& slots, const Layout& from, const Layout& to, Communicator& world,
             at::Device device) {
  const bool stays = same_layout(from.spec(), from.plan(), to.plan());
  if (stays && from.plan().offload == to.plan().offload) {
    return;
  }
  // NCCL keeps buffers for every peer that a group has exchanged with, until that group ends.
  std::unique_ptr<Communicator> temporary =
      stays || device.is_cpu() ? nullptr : first_ranks(world, world.size());
  Communicator& group = temporary ? *temporary : world;
  std::vector<MovedShard> moved;
  try {
    for (int bucket = 0; bucket < from.spec().bucket_count(); ++bucket) {
      const BucketMove move(from, to, bucket, group, device);
      for (size_t slot = 0; slot < slots.size() && has_slot(from.spec(), bucket, slot); ++slot) {
        move(slots[slot][bucket], slot);
        moved.push_back({bucket, slot});
      }
    }
  } catch (const RankOutOfMemory&) {
    move_back(slots, moved, from, to, group, device);
    temporary.reset();
    throw;
  }
}

}  // namespace braid::parallel

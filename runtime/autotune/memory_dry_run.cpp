#include "runtime/autotune/memory_dry_run.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <deque>
#include <numeric>

#include "planner/cost/memory.h"
#include "runtime/engine/executor.h"
#include "support/error.h"
#include "support/units.h"

namespace braid {
namespace {

using at::Tensor;

// Moves nothing, but holds each transfer's buffers for as long as a transport would.
class NullCommunicator final : public Communicator {
 public:
  // Shared by a rank's groups, as waiting for one transfer also ends all that started before it.
  struct Held {
    std::deque<std::vector<Message>> transfers;
    int64_t ended = 0;
  };

  NullCommunicator(Share member, Held& held) : member_(member), held_(held) {}

  int rank() const override { return member_.index; }
  int size() const override { return member_.parts; }
  Work all_reduce(const Tensor& data) override { return exchange({{0, data}}, {}); }
  Work reduce_scatter(const Tensor& data) override { return all_reduce(data); }
  Work all_gather(const Tensor& data) override { return all_reduce(data); }

  Work exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    std::ranges::copy(receives, std::back_inserter(held_.transfers.emplace_back(sends)));
    return Work([&held = held_, ticket = held_.ended + std::ssize(held_.transfers)] {
      for (; held.ended < ticket; ++held.ended) {
        held.transfers.pop_front();
      }
    });
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    const auto index = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
    return std::make_unique<NullCommunicator>(Share{index, static_cast<int>(ranks.size())}, held_);
  }

  std::unique_ptr<Communicator> on_channel(Channel /*channel*/) override {
    return std::make_unique<NullCommunicator>(*this);
  }

 private:
  Share member_;
  Held& held_;
};

// The plan for a batch of only its first few micro-batches, which are as large as any.
Plan shortened(Plan plan, int64_t batch) {
  std::vector<int64_t> shares(plan.data);
  for (int replica = 0; replica < plan.data; ++replica) {
    const int64_t share = plan.samples_of(replica, batch).size();
    shares[replica] =
        std::min(share, plan.largest_micro_batch(batch, share) * plan.micro_batches_to_peak(batch));
  }
  plan.replica_batches = shares;
  return plan;
}

void run_to_peak(const Model& model, const Plan& plan, int rank, int64_t batch, Shards& master) {
  const Layout layout(model.spec(), shortened(plan, batch));
  const int micro_batches = plan.micro_batches_to_peak(batch);
  const std::vector<int64_t>& shares = layout.plan().replica_batches;
  const int64_t samples = std::accumulate(shares.begin(), shares.end(), int64_t{0});
  const Range mine = layout.plan().samples_of(plan.place_of(rank).replica, samples);

  // A real step also holds its whole input and a few small tensors, so a plan needs this margin.
  constexpr int64_t small_tensor_bytes = 2 * mebibyte;
  const int64_t beyond =
      small_tensor_bytes + batches_in_memory * plan.largest_share(batch) * model.spec().sample_bytes;
  const Tensor margin = at::empty({beyond}, at::device(model.device().id()).dtype(at::kByte));

  NullCommunicator::Held held;
  NullCommunicator world({rank, plan.ranks()}, held);
  Buffers buffers(layout, rank, master);
  const Tensor loss = at::zeros({}, at::device(model.device().id()).dtype(at::kDouble));
  Executor(model, layout, buffers, PlanGroups(layout, world))
      .run(compile(layout, micro_batches, Purpose::train),
           {samples, 1, mine, model.blank_fields(mine.size(), at::kCPU)}, loss, {});
}

}  // namespace

bool memory_dry_run(const Model& model, const AutotuneConfig& config, const Layout& layout, int rank,
                    TrainState* state) {
  if (!layout.plan().uses(rank)) {
    return true;
  }
  bool fitted = true;
  try {
    TrainState blank = state != nullptr
                           ? TrainState()
                           : blank_state(layout, rank, config.optimizer_moments, model.device().id());
    run_to_peak(model, layout.plan(), rank, config.batch, (state != nullptr ? *state : blank).weights());
  } catch (const OutOfMemory&) {
    fitted = false;
  } catch (const c10::OutOfMemoryError&) {
    fitted = false;
  }
  if (state != nullptr) {
    detach_from_working_weights(state->weights());
  }
  model.device().trim_memory();
  return fitted;
}

}  // namespace braid

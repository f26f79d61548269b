#include "runtime/autotune/memory_dry_run.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <deque>

#include "parallel/comm/agreement.h"
#include "parallel/plan/balance.h"
#include "planner/cost/memory.h"
#include "runtime/engine/executor.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

using at::Tensor;

// Moves nothing, but holds each transfer's buffers for as long as a transport would.
class NullCommunicator final : public parallel::Communicator {
 public:
  // Shared by a rank's groups, as waiting for one transfer also ends all that started before it.
  struct Held {
    std::deque<std::vector<parallel::Message>> transfers;
    int64_t ended = 0;
  };

  NullCommunicator(Share member, Held& held) : member_(member), held_(held) {}

  int rank() const override { return member_.index; }
  int size() const override { return member_.parts; }
  parallel::Work all_reduce(const Tensor& data) override { return exchange({{0, data}}, {}); }
  parallel::Work reduce_scatter(const Tensor& data) override { return all_reduce(data); }
  parallel::Work all_gather(const Tensor& data) override { return all_reduce(data); }

  parallel::Work exchange(const std::vector<parallel::Message>& sends,
                          const std::vector<parallel::Message>& receives) override {
    std::ranges::copy(receives, std::back_inserter(held_.transfers.emplace_back(sends)));
    return parallel::Work([&held = held_, ticket = held_.ended + std::ssize(held_.transfers)] {
      for (; held.ended < ticket; ++held.ended) {
        held.transfers.pop_front();
      }
    });
  }

  std::unique_ptr<parallel::Communicator> subgroup(const std::vector<int>& ranks) override {
    const auto index = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
    return std::make_unique<NullCommunicator>(Share{index, static_cast<int>(ranks.size())}, held_);
  }

  std::unique_ptr<parallel::Communicator> on_channel(parallel::Channel /*channel*/) override {
    return std::make_unique<NullCommunicator>(*this);
  }

 private:
  Share member_;
  Held& held_;
};

// A step's first few micro-batches, each as large as any may be.
data::Batch largest_batch(const ModelSpec& spec, const parallel::Plan& plan, int rank, int64_t batch) {
  const parallel::Mesh mesh(plan);
  const Share context = mesh.share(parallel::Axis::context, mesh.place_of(rank));
  // Replicas that share experts may be sent the tokens of the one that has the most.
  const int replica =
      plan.expert > 1 ? plan.busiest_replica() : mesh.share(parallel::Axis::data, mesh.place_of(rank)).index;
  const int64_t largest = plan.largest_micro_batch(batch, plan.samples_of(replica, batch).size());
  const bool is_packed = spec.lengths && largest > 0;
  const std::vector<Range> planned = plan.micro_batches(replica, batch, plan.micro_batch_count(batch));
  data::Batch blank{.targets = 1};
  for (int index = 0; index < parallel::micro_batches_to_peak(spec, plan, batch); ++index) {
    blank.micro_batches.push_back(
        is_packed ? blank_micro_batch(spec, largest, spec.lengths->largest(largest), at::kCPU, context)
                  : blank_micro_batch(spec, largest > 0 ? planned[index].size() : 0, {}, at::kCPU, context));
  }
  return blank;
}

void run_to_peak(const Model& model, const parallel::Plan& plan, int rank, int64_t batch,
                 parallel::Shards& master) {
  const parallel::Layout layout(model.spec(), plan);
  const data::Batch blank = largest_batch(model.spec(), plan, rank, batch);

  // A real step also holds its whole input and a few small tensors, so a plan needs this margin.
  constexpr int64_t small_tensor_bytes = 2 * mebibyte;
  const int64_t beyond =
      small_tensor_bytes + planner::batches_in_memory * plan.largest_share(batch) * model.spec().sample_bytes;
  const Tensor margin = at::empty({beyond}, at::device(model.device().id()).dtype(at::kByte));

  NullCommunicator::Held held;
  NullCommunicator world({rank, plan.ranks()}, held);
  Buffers buffers(layout, rank, master);
  const Tensor loss = at::zeros({}, at::device(model.device().id()).dtype(at::kDouble));
  Executor(model, layout, buffers, PlanGroups(layout, world))
      .run(parallel::compile(layout, blank.micro_batch_count(), parallel::Purpose::train), blank, loss,
           {.has_blank_data = true});
}

}  // namespace

bool memory_dry_run(const Model& model, const AutotuneConfig& config, const parallel::Layout& layout,
                    int rank, parallel::TrainState* state) {
  if (!layout.plan().uses(rank)) {
    return true;
  }
  const bool has_run_out = parallel::runs_out_of_memory([&] {
    parallel::TrainState blank =
        state != nullptr ? parallel::TrainState()
                         : parallel::blank_state(layout, rank, config.optimizer_moments, model.device().id());
    run_to_peak(model, layout.plan(), rank, config.batch, (state != nullptr ? *state : blank).weights());
  });
  if (state != nullptr) {
    detach_from_working_weights(state->weights());
  }
  model.device().trim_memory();
  return !has_run_out;
}

}  // namespace braid::runtime

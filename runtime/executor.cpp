#include "runtime/executor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>

#include "support/vitals.h"

namespace braid {

Executor::Executor(const Model& model, const Layout& layout, Buffers& buffers, Communicator& world)
    : model_(model),
      plan_(layout.plan()),
      buffers_(buffers),
      world_(world),
      place_(plan_.place_of(world.rank())) {
  if (!plan_.uses(world.rank())) return;
  tensor_group_ = world.subgroup(plan_.tensor_group(place_));
  data_group_ = world.subgroup(plan_.data_group(place_));
  for (int bucket = 0; bucket < model.spec().bucket_count(); ++bucket) {
    if (layout.is_tied_on(place_.stage, bucket)) {
      tied_groups_[bucket] = world.subgroup(plan_.stage_group(place_, layout.stages_of(bucket)));
    }
  }
}

void Executor::run(const Program& program, const Batch& batch, const at::Tensor& loss,
                   const Options& options) {
  if (!plan_.uses(world_.rank())) return;
  const StageProgram& mine = program.stages[place_.stage];
  batch_ = &batch;
  training_ = program.purpose == Purpose::train;
  options_ = options;
  loss_ = loss;
  transfers_.assign(mine.transfers, {});
  for (const Range samples : plan_.micro_batches(place_.replica, batch.samples, program.micro_batches)) {
    micro_batches_.push_back({.samples = samples});
  }
  if (training_) buffers_.begin_step();

  for (const Action& action : mine.actions) {
    if (options.laps != nullptr) options.laps->start_next();
    perform(action);
    mark_progress();
  }

  micro_batches_.clear();
}

void Executor::perform(const Action& action) {
  const auto start = [&](Pending transfer) { transfers_[action.transfer] = std::move(transfer); };
  switch (action.op) {
    case Op::forward:
    case Op::forward_lightly:
    case Op::recompute:
    case Op::backward:
      return run_block(action, micro_batches_[action.micro_batch]);
    case Op::open_gradient:
      return buffers_.open_gradient(action.bucket);
    case Op::close_gradient:
      return buffers_.close_gradient(action.bucket);
    case Op::release:
      return buffers_.release_weights(action.bucket);
    case Op::gather:
      return start(data_group_->all_gather(buffers_.weights_to_gather(action.bucket)));
    case Op::reduce:
      return start(plan_.zero == 0 ? data_group_->all_reduce(buffers_.whole_gradient(action.bucket))
                                   : data_group_->reduce_scatter(buffers_.whole_gradient(action.bucket)));
    case Op::tie:
      return start(tied_groups_.at(action.bucket)->all_reduce(buffers_.gradients()[action.bucket]));
    case Op::exchange:
      return start(exchange(action.hops));
    case Op::await:
      return transfers_[action.transfer].wait();
  }
}

void Executor::run_block(const Action& action, MicroBatch& micro) {
  if (micro.samples.empty()) return;
  for (const at::Tensor& value : std::exchange(micro.incomplete, {})) tensor_group_->all_gather(value).wait();
  const Block& block = model_.block(action.block);
  if (action.op == Op::backward) {
    std::move(micro.graphs.extract(action.block).mapped()).backward(micro.gradients);
  } else if (action.op == Op::recompute) {
    Values inputs = std::move(micro.kept_inputs.extract(action.block).mapped());
    micro.graphs[action.block] = BlockGraph::record(block, inputs, context_for(micro));
  } else if (action.op == Op::forward) {
    micro.graphs[action.block] = BlockGraph::record(block, micro.values, context_for(micro));
  } else {
    if (training_) micro.kept_inputs[action.block] = micro.values;
    BlockGraph::run(block, micro.values, context_for(micro));
  }
  if (micro.values.contains(loss_value)) take_loss(micro);
  if (micro.graphs.empty() && micro.kept_inputs.empty() &&
      (training_ || action.block + 1 == plan_.blocks_of(place_.stage).end)) {
    micro.fields.clear();
  }
}

void Executor::take_loss(MicroBatch& micro) {
  const Values results = std::exchange(micro.values, {});
  const at::Tensor& loss = results.at(loss_value);
  // Every rank of a tensor group has worked out the same loss.
  if (place_.tensor == 0) loss_.add_(loss);
  if (place_.tensor == 0 && options_.hits.defined()) options_.hits.add_(results.at(hits_value));
  const double weight = options_.loss_scale / static_cast<double>(std::max<int64_t>(1, batch_->targets));
  if (training_) micro.gradients[loss_value] = at::full({}, weight, loss_.options()).to(loss.scalar_type());
}

Pending Executor::exchange(const std::vector<Hop>& hops) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const Hop& hop : hops) {
    MicroBatch& micro = micro_batches_[hop.micro_batch];
    if (micro.samples.empty()) continue;
    Values& values = hop.gradient ? micro.gradients : micro.values;
    const int peer = plan_.rank_at({hop.peer_stage, place_.replica, place_.tensor});
    for (const auto& [name, sample_shape] : model_.spec().live_values(hop.cut)) {
      const Shape shape = batched(micro.samples.size(), sample_shape);
      const int64_t size = element_count(shape);
      if (!hop.outgoing) {
        const auto type = loss_.options().dtype(scalar_type(model_.spec().precision));
        const at::Tensor padded = at::empty({round_up(size, plan_.tensor)}, type);
        values[name] = padded.narrow(0, 0, size).view(shape);
        if (plan_.tensor > 1) micro.incomplete.push_back(padded);
      }
      const Range mine = hop_part(size, {place_.tensor, plan_.tensor});
      if (mine.empty()) continue;
      const at::Tensor whole = values.at(name).contiguous().view(-1);
      (hop.outgoing ? sends : receives).push_back({peer, whole.slice(0, mine.begin, mine.end)});
    }
    if (hop.outgoing) values.clear();
  }
  return world_.exchange(sends, receives);
}

Context Executor::context_for(MicroBatch& micro) {
  if (micro.fields.empty()) {
    for (const auto& [name, field] : batch_->fields) {
      micro.fields[name] = model_.device().upload(
          field.narrow(0, micro.samples.begin - batch_->loaded.begin, micro.samples.size()));
    }
  }
  return {.kernels = &model_.kernels(),
          .parameters = &buffers_.parameters(),
          .fields = &micro.fields,
          .tensor = {place_.tensor, plan_.tensor},
          .tensor_group = plan_.tensor > 1 ? tensor_group_.get() : nullptr,
          .training = training_,
          .step_key = options_.key,
          .first_sample = micro.samples.begin};
}

}  // namespace braid

#include "runtime/engine/executor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>

#include "parallel/comm/strided_exchange.h"
#include "parallel/nn/sequence_parallel.h"
#include "parallel/plan/stage_transfers.h"
#include "runtime/engine/tied_gradients.h"
#include "support/heartbeat.h"

namespace braid::runtime {

Executor::Executor(const Model& model, const parallel::Layout& layout, Buffers& buffers, PlanGroups&& groups)
    : model_(model),
      layout_(layout),
      plan_(layout.plan()),
      buffers_(buffers),
      groups_(std::move(groups)),
      place_(groups_.place),
      tensor_(layout.mesh().share(parallel::Axis::tensor, place_)),
      chunks_(plan_.chunks()),
      first_trained_block_(layout.spec().first_trained_block()) {}

void Executor::run(const parallel::Program& program, const data::Batch& batch, const at::Tensor& loss,
                   const Options& options) {
  if (groups_.is_idle()) {
    return;
  }
  const parallel::StageProgram& mine = program.stages[place_.stage];
  batch_ = &batch;
  training_ = program.purpose == parallel::Purpose::train;
  options_ = options;
  loss_ = loss;
  transfers_.assign(mine.transfers, {});
  for (const MicroBatch& data : batch.micro_batches) {
    micro_batches_.push_back({.data = &data});
  }
  if (training_) {
    buffers_.begin_step();
  }

  for (const parallel::Action& action : mine.actions) {
    if (options.timer != nullptr) {
      options.timer->start_next();
    }
    if (parallel::starts_transfer(action.op)) {
      transfers_[action.transfer].start = &action;
    }
    // A replica that the expert degree leaves over has no part in the experts' buckets.
    if (action.bucket >= 0 && buffers_.layout_of(action.bucket).size == 0) {
      continue;
    }
    mark_action(parallel::to_string(
        action.op == parallel::Op::await ? *transfers_[action.transfer].start : action, model_.spec()));
    if (options.guard != nullptr) {
      options.guard->attempt(action, group_for(action), [&] { perform(action); });
    } else {
      perform(action);
    }
    mark_progress();
  }
  if (options.guard != nullptr && options.guard->has_withdrawn()) {
    micro_batches_.clear();
    return;
  }
  if (training_) {
    buffers_.end_step();
  }

  // A head may have left its loss to its backward pass.
  for (const InFlight& micro : std::exchange(micro_batches_, {})) {
    if (micro.loss.defined()) {
      loss_.add_(micro.loss);
    }
  }
}

// Null if the action involves no other rank.
parallel::Communicator* Executor::group_for(const parallel::Action& action) const {
  if (parallel::runs_block(action.op)) {
    const bool has_samples = !micro_batches_[action.micro_batch].data->places.empty();
    return has_samples ? &groups_.along(parallel::Axis::tensor) : nullptr;
  }
  if (action.op == parallel::Op::exchange) {
    return groups_.pipeline.get();
  }
  if (action.op == parallel::Op::reduce_tied_gradients) {
    return groups_.tied.at(action.bucket).get();
  }
  return parallel::starts_transfer(action.op) ? &groups_.along(parallel::bucket_axis(layout_, action))
                                              : nullptr;
}

parallel::Communicator& Executor::guarded(parallel::Communicator& group) const {
  return options_.guard != nullptr ? options_.guard->guarded(group) : group;
}

void Executor::perform(const parallel::Action& action) {
  switch (action.op) {
    case parallel::Op::forward:
    case parallel::Op::forward_no_save:
    case parallel::Op::recompute:
    case parallel::Op::backward:
      return run_block(action, micro_batches_[action.micro_batch]);
    case parallel::Op::weight_gradient:
      return run_deferred(action.block, micro_batches_[action.micro_batch]);
    case parallel::Op::allocate_gradient:
      return buffers_.allocate_gradient(action.bucket);
    case parallel::Op::accumulate_gradient:
      return buffers_.accumulate_gradient(action.bucket);
    case parallel::Op::release:
      return buffers_.release_weights(action.bucket);
    case parallel::Op::gather:
    case parallel::Op::reduce:
    case parallel::Op::reduce_across_replicas:
    case parallel::Op::reduce_tied_gradients:
    case parallel::Op::exchange:
      transfers_[action.transfer].pending = start_transfer(action, guarded(*group_for(action)));
      return;
    case parallel::Op::await:
      return transfers_[action.transfer].pending.wait();
  }
}

parallel::Work Executor::start_transfer(const parallel::Action& action, parallel::Communicator& group) {
  const int bucket = action.bucket;
  switch (action.op) {
    case parallel::Op::gather:
      return group.all_gather(buffers_.weights_to_gather(bucket));
    case parallel::Op::reduce:
      return plan_.zero == 0 ? group.all_reduce(buffers_.whole_gradient(bucket))
                             : group.reduce_scatter(buffers_.whole_gradient(bucket));
    case parallel::Op::reduce_across_replicas:
      return group.all_reduce(buffers_.held_gradient(bucket));
    case parallel::Op::reduce_tied_gradients:
      return reduce_tied_gradient(layout_, bucket, place_, buffers_.held_gradient(bucket), group);
    default:
      return exchange(action, group);
  }
}

void Executor::run_block(const parallel::Action& action, InFlight& micro) {
  if (micro.data->places.empty()) {
    return;
  }
  for (const at::Tensor& value : std::exchange(micro.incomplete, {})) {
    guarded(groups_.along(parallel::Axis::tensor)).all_gather(value).wait();
  }
  const Context context = context_for(action, micro);

  // The stream is in parts only between blocks that divide positions. Its gradient takes the same form.
  const bool backward = action.op == parallel::Op::backward;
  const auto is_edge = [&](bool after) {
    return context.divided_positions > 0 && action.op != parallel::Op::recompute &&
           !model_.spec().divides_across(action.block + (after != backward ? 1 : 0));
  };
  Values& moving = backward ? micro.gradients : micro.values;
  if (is_edge(/*after=*/false) && moving.contains(hidden_value)) {
    moving[hidden_value] = own_positions(moving[hidden_value], context.tensor);
  }
  run_pass(action, micro, context);
  if (is_edge(/*after=*/true)) {
    moving[hidden_value] = gather_positions(moving[hidden_value], context)();
  }

  if (micro.values.contains(loss_value)) {
    take_loss(micro);
  }
  if (backward && action.block == first_trained_block_) {
    micro.gradients.clear();
  }
  const bool ends_chunk = std::ranges::count(chunks_, action.block + 1, &Range::end) > 0;
  if (backward || ends_chunk) {
    micro.release_data_if_unused();
  }
}

void Executor::InFlight::release_data_if_unused() {
  if (graphs.empty() && kept_inputs.empty() && deferred.empty()) {
    on_device.reset();
  }
}

void Executor::run_deferred(int block, InFlight& micro) {
  for (auto& task : micro.deferred[block]) {
    std::exchange(task, nullptr)();
  }
  micro.deferred.erase(block);
  micro.release_data_if_unused();
}

void Executor::run_pass(const parallel::Action& action, InFlight& micro, const Context& context) {
  const Block& block = model_.block(action.block);
  if (action.op == parallel::Op::backward) {
    const auto pass = [&] {
      std::move(micro.graphs.extract(action.block).mapped()).backward(micro.gradients);
    };
    if (!action.defers_weight_gradients) {
      return pass();
    }
    micro.deferred[action.block] = deferred_.collect(pass);
  } else if (action.op == parallel::Op::recompute) {
    Values inputs = std::move(micro.kept_inputs.extract(action.block).mapped());
    micro.graphs[action.block] = BlockGraph::record(block, inputs, context);
  } else if (action.op == parallel::Op::forward) {
    micro.graphs[action.block] = BlockGraph::record(block, micro.values, context);
  } else {
    if (action.keeps_inputs) {
      micro.kept_inputs[action.block] = micro.values;
    }
    BlockGraph::run(block, micro.values, context);
  }
}

void Executor::take_loss(InFlight& micro) {
  const Values results = std::exchange(micro.values, {});
  const at::Tensor& loss = results.at(loss_value);
  // Every rank of a tensor group has worked out the same loss, and under DPO so has every context rank.
  const bool is_copy = place_.tensor > 0 || (model_.spec().dpo_beta &&
                                             layout_.mesh().share(parallel::Axis::context, place_).index > 0);
  if (!is_copy && !micro.data->is_padding) {
    micro.loss = loss;
    if (options_.on_results) {
      options_.on_results(*micro.data, results);
    }
  }
  const double weight =
      micro.data->is_padding
          ? 0
          : options_.loss_scale / static_cast<double>(std::max<int64_t>(1, batch_->targets));
  if (training_) {
    micro.gradients[loss_value] = at::full({}, weight, loss_.options()).to(loss.scalar_type());
  }
}

parallel::Work Executor::exchange(const parallel::Action& action, parallel::Communicator& group) {
  std::vector<parallel::Message> sends;
  std::vector<parallel::Message> receives;
  for (const parallel::PipelineTransfer& p2p : action.p2p_transfers) {
    InFlight& micro = micro_batches_[p2p.micro_batch];
    if (micro.data->places.empty()) {
      continue;
    }
    for (const ValueSpec& value : model_.spec().live_values(p2p.cut)) {
      const Shape shape = micro.data->shape_of(value);
      const int axis = parallel::crosses_by_position(model_.spec(), plan_, p2p.cut, value) ? 1 : 0;
      const int64_t length = axis == 1 ? shape[1] : element_count(shape);
      const int64_t first = parallel::p2p_part(length, tensor_).begin;
      const at::Tensor part = part_that_crosses(p2p, value, micro);
      for (const auto& [peer, range] :
           parallel::p2p_overlaps(length, tensor_, plan_.tensor_of(p2p.peer_stage))) {
        (p2p.outgoing ? sends : receives)
            .push_back({layout_.mesh().pipeline_index(p2p.peer_stage, peer),
                        part.narrow(axis, range.begin - first, range.size())});
      }
    }
    if (p2p.outgoing) {
      (p2p.gradient ? micro.gradients : micro.values).clear();
      micro.incomplete.clear();
    }
  }
  return parallel::StridedExchange(sends, receives).start(group);
}

// This rank's positions of a value, or its run of the elements. A value that is arriving is allocated first.
at::Tensor Executor::part_that_crosses(const parallel::PipelineTransfer& p2p, const ValueSpec& value,
                                       InFlight& micro) {
  Values& values = p2p.gradient ? micro.gradients : micro.values;
  const Shape shape = micro.data->shape_of(value);
  const auto type = loss_.options().dtype(kernels::scalar_type(model_.spec().precision));
  if (parallel::crosses_by_position(model_.spec(), plan_, p2p.cut, value)) {
    if (!p2p.outgoing) {
      values[value.name] = at::empty(part_of(shape, tensor_), type);
      values[value.name].slice(1, parallel::p2p_part(shape[1], tensor_).size()).zero_();
    }
    return values.at(value.name);
  }
  const int64_t size = element_count(shape);
  if (!p2p.outgoing) {
    const at::Tensor padded = at::empty({round_up(size, tensor_.parts)}, type);
    values[value.name] = padded.narrow(0, 0, size).view(shape);
    if (tensor_.parts > 1) {
      micro.incomplete.push_back(padded);
    }
  }
  const Range mine = parallel::p2p_part(size, tensor_);
  return values.at(value.name).contiguous().view(-1).slice(0, mine.begin, mine.end);
}

// Null if the rank is alone on that axis.
parallel::Communicator* Executor::block_group(parallel::Axis axis) const {
  return layout_.mesh().degree(axis, place_.stage) > 1 ? &guarded(groups_.along(axis)) : nullptr;
}

Context Executor::context_for(const parallel::Action& action, InFlight& micro) {
  const int block = action.block;
  if (!micro.on_device) {
    micro.on_device = micro.data->moved([&](const at::Tensor& data) { return model_.device().upload(data); });
  }
  const MicroBatch& data = *micro.on_device;
  const BlockSpec& spec = model_.spec().blocks[block];
  const bool divides = plan_.activation_memory(place_.stage).sequence_parallel && spec.divides_positions;
  const bool is_plain = dynamic_cast<const PlainBlock*>(&model_.block(block)) != nullptr;
  // A plain block may give a linear layer a weight as its input, and ZeRO-3 frees that after backward.
  const bool may_postpone = !is_plain || plan_.effective_zero() < 3;
  const bool counts_routing = place_.tensor == 0 && action.op != parallel::Op::recompute;
  const int64_t balance_terms = batch_->samples * std::ssize(model_.spec().expert_layers);
  return {.kernels = &model_.kernels(),
          .parameters = &buffers_.parameters(),
          .fields = &data.fields,
          .packing = data.packed(),
          .stream = spec.stream,
          .tensor = tensor_,
          .tensor_group = block_group(parallel::Axis::tensor),
          .context_part = layout_.mesh().share(parallel::Axis::context, place_),
          .context_group = block_group(parallel::Axis::context),
          .expert_part = layout_.mesh().share(parallel::Axis::expert, place_),
          .expert_group = block_group(parallel::Axis::expert),
          .training = training_,
          .step_key = options_.key,
          .first_sample = data.places.front(),
          .routing_totals = counts_routing ? options_.routing_totals : nullptr,
          .balance_gradient = options_.loss_scale / static_cast<double>(std::max<int64_t>(1, balance_terms)),
          .is_padding = data.is_padding,
          .has_blank_data = options_.has_blank_data,
          .uses_adapters = options_.uses_adapters,
          .divided_positions = divides ? data.shape_of(spec.outputs.front())[1] : 0,
          .selective_recompute = plan_.selective_recompute && !is_plain,
          .deferred = may_postpone ? &deferred_ : nullptr,
          .constants = &constants_};
}

}  // namespace braid::runtime

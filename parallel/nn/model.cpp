#include "parallel/nn/model.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <span>

#include "kernels/device.h"
#include "parallel/nn/cost_tracer.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/nn/parameter_groups.h"
#include "parallel/nn/parameters.h"
#include "parallel/nn/sequence_parallel.h"
#include "parallel/plan/length_profile.h"
#include "support/error.h"

namespace braid {
namespace {

// A pipeline sends values as rows of the model's type, so nothing else could cross a cut.
void check_output(const std::string& name, const at::Tensor& output, int64_t samples, Precision precision) {
  if (!output.defined()) {
    throw bad_input("its output \"{}\" is undefined", name);
  }
  if (name == loss_value || name == hits_value) {
    if (output.dim() != 0) {
      throw bad_input("\"{}\" must be one number, the sum over the samples", name);
    }
  } else if (output.dim() != 0 &&
             (output.size(0) != samples || output.scalar_type() != kernels::scalar_type(precision))) {
    throw bad_input("its output \"{}\" must have a row for each sample, and the type of its weights", name);
  }
}

constexpr std::array memory_costs = {&BlockDescription::input_bytes, &BlockDescription::saved_bytes,
                                     &BlockDescription::scratch_bytes, &BlockDescription::deferred_bytes};

// A block's costs at `samples`, on the line through those at one sample and at two.
BlockDescription extrapolate(BlockDescription one, const BlockDescription& two, int64_t samples) {
  const auto extend = [&]<class Number>(Number& first, Number second) {
    first += std::max<Number>(0, second - first) * static_cast<Number>(samples - 1);
  };
  using Costs = BlockDescription;
  for (const auto cost : {&Costs::flops, &Costs::attention_flops, &Costs::hiding_flops, &Costs::scores,
                          &Costs::weight_flops, &Costs::frozen_flops, &Costs::expert_flops}) {
    extend(one.*cost, two.*cost);
  }
  for (const auto cost : {&Costs::streamed_bytes, &Costs::input_bytes, &Costs::saved_bytes,
                          &Costs::scratch_bytes, &Costs::deferred_bytes, &Costs::recomputed_bytes}) {
    extend(one.*cost, two.*cost);
  }
  for (const auto list : {&Costs::forward_collectives, &Costs::backward_collectives}) {
    for (Collective& collective : one.*list) {
      collective.bytes *= samples;
    }
  }
  return one;
}

}  // namespace

ParameterRef Scope::parameter(const std::string& name, Shape shape, Initializer initializer,
                              std::optional<TensorSplit> split) const {
  return declare({.name = (*this / name).name(),
                  .shape = std::move(shape),
                  .initializer = initializer,
                  .split = std::move(split)});
}

ParameterRef Scope::declare(ParameterSpec parameter) const {
  if (std::ranges::any_of(parameter.shape, [](int64_t size) { return size < 1; })) {
    throw bad_input("the parameter {} has no elements", parameter.name);
  }
  parameter.bucket = spec_->bucket_count() - 1;
  spec_->parameters.push_back(std::move(parameter));
  return {spec_->buckets.back().parameters.emplace_back(static_cast<int>(spec_->parameters.size()) - 1)};
}

ParameterRef Scope::statistic(const std::string& name, Shape shape, float initial,
                              std::optional<TensorSplit> split) const {
  const ParameterRef declared = parameter(name, std::move(shape), {.mean = initial}, std::move(split));
  spec_->parameters.back().is_statistic = true;
  return declared;
}

int Scope::expert_layer(int64_t experts) const {
  spec_->expert_layers.push_back({.name = name_, .experts = experts});
  return static_cast<int>(spec_->expert_layers.size()) - 1;
}

Model::Model(Precision precision) : device_(&kernels::cpu_device()), kernels_(&device_->kernels(precision)) {
  spec_.precision = precision;
  spec_.describe = [this](int block, BlockShape shape) { return describe(block, shape); };
}

void Model::add_field(const std::string& name, const FieldSpec& field) {
  spec_.fields[name] = field;
  const int64_t real_bytes = element_bytes(field.is_wide ? master_of(spec_.precision) : Precision::fp32);
  spec_.sample_bytes += element_count(field.shape) * (field.is_real ? real_bytes : int64_t{sizeof(int64_t)});
}

void Model::keep_samples_in_groups_of(int64_t samples) {
  if (samples < 1) {
    throw bad_input("the model's groups have {} samples, but need at least 1", samples);
  }
  spec_.sample_group = samples;
  has_groups_ = true;
}

void Model::check_context_parallelism() const {
  const auto is_row = [&](const char* name) {
    return spec_.fields.contains(name) && spec_.fields.at(name).stream == Stream::input;
  };
  const bool has_plain_block = std::ranges::any_of(std::views::iota(0, spec_.block_count()),
                                                   [&](int block) { return is_plain(block); });
  if (spec_.fields.size() != 2 || !is_row("tokens") || !is_row("targets") || has_plain_block) {
    throw bad_input(
        "the model allows context parallelism, so it must have no PlainBlock, and only the fields \"tokens\" "
        "and \"targets\", both of Stream::input");
  }
}

void Model::check() const {
  if (!has_groups_ && std::ranges::any_of(spec_.parameters, &ParameterSpec::is_statistic)) {
    throw bad_input("the model has BatchNorm, so it must call keep_samples_in_groups_of");
  }
  if (spec_.context_heads > 0) {
    check_context_parallelism();
  }
  if (has_groups_ && !spec_.expert_layers.empty()) {
    throw bad_input("the model has both BatchNorm and a mixture of experts, which Braid cannot combine");
  }
  for (const BlockSpec& block : spec_.blocks) {
    if ((std::ranges::count(block.outputs, loss_value, &ValueSpec::name) > 0) !=
        (&block == &spec_.blocks.back())) {
      throw bad_input("the model's last block must give \"{}\", and no other may, but {} {}", loss_value,
                      block.name, &block == &spec_.blocks.back() ? "does not" : "does");
    }
  }
  for (const BlockSpec& block :
       std::span(spec_.blocks).first(spec_.blocks.size() - (spec_.blocks.empty() ? 0 : 1))) {
    if (const auto scalar = std::ranges::find_if(block.outputs, &ValueSpec::is_scalar);
        scalar != block.outputs.end()) {
      throw bad_input(
          "the output \"{}\" of the model's block {} must have a row for each sample, as only the last block "
          "may give single numbers",
          scalar->name, block.name);
    }
  }
  if (spec_.parameters.empty()) {
    throw bad_input("the model has no parameters");
  }
  std::set<int> used;
  for (const BlockSpec& block : spec_.blocks) {
    used.insert(block.buckets.begin(), block.buckets.end());
  }
  for (int bucket = 0; bucket < spec_.bucket_count(); ++bucket) {
    if (!used.contains(bucket)) {
      throw bad_input("no block of the model uses {}", spec_.buckets[bucket].name);
    }
  }
  std::set<std::string> names;
  for (const ParameterSpec& parameter : spec_.parameters) {
    if (!names.insert(parameter.name).second) {
      throw bad_input("the model has two parameters named {}", parameter.name);
    }
  }
}

void Model::add_adapters(const std::vector<ParameterRef>& weights, const AdapterOptions& options) {
  parallel::append_adapters(spec_, weights, options);
}

void Model::add_token_rows(ParameterRef table, Range ids) { parallel::append_token_rows(spec_, table, ids); }

void Model::freeze(const std::vector<int>& parameters) { parallel::freeze_parameters(spec_, parameters); }

void Model::place_on(const kernels::Device& device) {
  device_ = &device;
  describe_with(device.kernels(spec_.precision));
}

void Model::describe_with(const kernels::Kernels& kernels) {
  kernels_ = &kernels;
  descriptions_.clear();
}

void Model::pack_samples(const LengthProfile& lengths, std::optional<double> dpo_beta) {
  spec_.dpo_beta = dpo_beta;
  spec_.blocks.back().outputs = trace(spec_.block_count() - 1, {}, lengths.typical(1)).outputs;

  constexpr int64_t samples = 8;  // Enough that rounding their lengths does not matter.
  double flops = 0;
  double attention_flops = 0;
  std::map<std::string, BlockDescription> kinds;
  for (int block = 0; block < spec_.block_count(); ++block) {
    const auto [kind, is_new] = kinds.try_emplace(spec_.blocks[block].kind);
    if (is_new) {
      kind->second = trace(block, {samples}, lengths.typical(samples)).description;
    }
    flops += kind->second.flops;
    attention_flops += kind->second.attention_flops;
  }
  const auto priced = std::make_shared<LengthProfile>(lengths);
  priced->set_cost_shares(
      {.attention = attention_flops / flops, .head = kinds[spec_.blocks.back().kind].flops / flops});
  spec_.lengths = priced;
  // A token has two fields, a position, an origin, and as a target, a place and another origin.
  constexpr int64_t bytes_per_token = 6 * sizeof(int64_t);
  spec_.sample_bytes = bytes_per_token * lengths.longest().total();
  descriptions_.clear();
}

Scope Model::open_bucket(const std::string& name) {
  spec_.buckets.push_back({.name = name});
  return {spec_, name};
}

void Model::add_block(const std::string& name, const std::string& kind, std::unique_ptr<Block> block) {
  if (!spec_.buckets.empty() && spec_.buckets.back().parameters.empty()) {
    spec_.buckets.pop_back();
  }
  spec_.blocks.push_back({.name = name,
                          .kind = kind,
                          .inputs = block->inputs(),
                          .divides_positions = block->divides_positions(),
                          .stream = stream_});
  blocks_.push_back(std::move(block));
  parallel::separate_experts(spec_);
  TracedBlock traced = trace(spec_.block_count() - 1, {.samples = 2});
  spec_.blocks.back().outputs = std::move(traced.outputs);
  spec_.blocks.back().buckets = std::move(traced.buckets);
  add_linear_weights(traced.linear_weights);
  for (const auto& [field, limit] : traced.limits) {
    spec_.fields[field].allowed = intersect(spec_.fields[field].allowed, limit);
  }
  for (const std::string& layer : traced.used_once) {
    if (used_once_.insert(layer).second) {
      continue;
    }
    throw bad_input(
        "the model's block {} uses {} a second time, but dropout and BatchNorm need a layer for each use, "
        "as does a mixture of experts",
        name, layer);
  }
}

void Model::add_repeat(const std::string& name, int original, std::unique_ptr<Block> block,
                       const std::vector<ParameterRef>& parameters,
                       const std::vector<ParameterRef>& linear_weights) {
  std::set<int> buckets;
  for (const ParameterRef parameter : parameters) {
    buckets.insert(spec_.parameters[parameter.first].bucket);
  }
  BlockSpec repeated = spec_.blocks[original];
  repeated.name = name;
  repeated.buckets.assign(buckets.begin(), buckets.end());
  spec_.blocks.push_back(std::move(repeated));
  blocks_.push_back(std::move(block));
  add_linear_weights(linear_weights);
}

// A layer may be used several times.
void Model::add_linear_weights(const std::vector<ParameterRef>& weights) {
  for (const ParameterRef weight : weights) {
    if (std::ranges::count(linear_weights_, weight.first, &ParameterRef::first) == 0) {
      linear_weights_.push_back(weight);
    }
  }
}

bool Model::is_plain(int block) const {
  return dynamic_cast<const PlainBlock*>(blocks_[block].get()) != nullptr;
}

Model::TracedBlock Model::trace(int block, BlockShape shape, const std::optional<Lengths>& lengths) const {
  const auto refusal = [&](const char* cause) {
    return bad_input("the model's block {} does not run{}: {}", spec_.blocks[block].name,
                     shape.tensor.parts > 1 ? " on a tensor rank's part" : "", cause);
  };
  try {
    return run_traced(block, shape, lengths);
  } catch (const c10::Error& error) {
    throw refusal(error.what_without_backtrace());
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    throw refusal(error.what());
  }
}

Model::TracedBlock Model::run_traced(int block, BlockShape shape,
                                     const std::optional<Lengths>& lengths) const {
  const Parameters parameters(spec_, shape.tensor, shape.expert);
  const MicroBatch data =
      blank_micro_batch(spec_, shape.samples, lengths, is_plain(block) ? at::kCPU : at::kMeta, shape.context);
  CostTracer trace(kernels(), parameters, spec_.precision, shape.tensor, is_plain(block));
  const std::vector<ValueSpec> live = spec_.live_values(block);
  const bool divides = shape.activation_memory.sequence_parallel && spec_.blocks[block].divides_positions;
  Shape stream;  // Its full shape, under sequence parallelism.
  Values inputs;
  for (const std::string& name : spec_.blocks[block].inputs) {
    const auto value = std::ranges::find(live, name, &ValueSpec::name);
    if (value == live.end()) {
      throw bad_input("it reads \"{}\", which no earlier block produces", name);
    }
    const Shape full = data.shape_of(*value);
    const bool is_part = divides && name == hidden_value;
    if (is_part) {
      stream = full;
    }
    inputs[name] = trace.input(is_part ? part_of(full, shape.tensor) : full);
  }

  const Context context{
      .kernels = &kernels(),
      .parameters = &parameters,
      .fields = &data.fields,
      .packing = data.packed(),
      .stream = spec_.blocks[block].stream,
      .tensor = shape.tensor,
      .context_part = shape.context,
      .expert_part = shape.expert,
      .spare_replicas = shape.spare_replicas,
      .training = true,
      .trace = &trace,
      .divided_positions = divides ? stream[1] : 0,
      .selective_recompute = shape.activation_memory.selective_recompute && !is_plain(block)};
  const Values outputs = blocks_[block]->forward(inputs, context);
  TracedBlock traced;
  for (const auto& [name, output] : outputs) {
    check_output(name, output, data.packing ? 1 : shape.samples, spec_.precision);
    traced.outputs.push_back({name, output.sizes().slice(std::min<int64_t>(1, output.dim())).vec(),
                              name == memory_value ? Stream::input : context.stream, output.dim() == 0});
  }
  for (const ValueSpec& expected : spec_.blocks[block].outputs) {
    if (!divides && !data.packing && std::ranges::count(traced.outputs, expected) == 0) {
      throw bad_input("its output \"{}\" changes shape; what a block divides, it must join again",
                      expected.name);
    }
  }
  for (const auto& [name, field] : data.fields) {
    trace.exclude(field);
    for (const auto& [ids, allowed] : trace.limits()) {
      if (!ids.is_alias_of(field) || ids.numel() != field.numel()) {
        continue;
      }
      Range& limit = traced.limits.try_emplace(name, allowed).first->second;
      limit = intersect(limit, allowed);
    }
  }
  traced.used_once = trace.used_once();
  traced.linear_weights = trace.adaptable();
  traced.description = trace.finish(outputs);
  traced.buckets.assign(trace.buckets().begin(), trace.buckets().end());
  return traced;
}

BlockDescription Model::describe_packed(int block, BlockShape shape) const {
  BlockDescription typical = trace(block, shape, spec_.lengths->typical(shape.samples)).description;
  const BlockDescription largest = trace(block, shape, spec_.lengths->largest(shape.samples)).description;
  for (const auto memory : memory_costs) {
    typical.*memory = largest.*memory;
  }
  return typical;
}

BlockDescription Model::describe_by_extrapolation(int block, BlockShape shape) const {
  const auto of = [&](int64_t samples) {
    return describe(block, {.samples = samples,
                            .tensor = shape.tensor,
                            .expert = shape.expert,
                            .spare_replicas = shape.spare_replicas});
  };
  const BlockDescription two = of(2);
  BlockDescription costs = extrapolate(of(1), two, shape.samples);
  if (!spec_.lengths) {
    return costs;
  }
  // The room in a packed row does not grow in step with its samples, as it always holds the longest.
  const auto room = [&](int64_t samples) {
    return static_cast<double>(spec_.lengths->largest(samples).tokens().total());
  };
  const double growth = room(shape.samples) / room(2);
  for (const auto memory : memory_costs) {
    costs.*memory = std::llround(static_cast<double>(two.*memory) * growth);
  }
  return costs;
}

BlockDescription Model::describe(int block, BlockShape shape) const {
  if (is_plain(block)) {
    if (shape.samples > 2) {
      return describe_by_extrapolation(block, shape);
    }
    shape.activation_memory = {};  // None of the options applies, so one run on zeros serves them all.
  }
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = descriptions_.try_emplace(
      {spec_.blocks[block].kind,
       shape.samples,
       {shape.tensor.index, shape.tensor.parts, shape.context.index, shape.context.parts, shape.expert.index,
        shape.expert.parts, shape.spare_replicas},
       shape.activation_memory});
  if (is_new) {
    entry->second = spec_.lengths ? describe_packed(block, shape) : trace(block, shape).description;
  }
  return entry->second;
}

}  // namespace braid

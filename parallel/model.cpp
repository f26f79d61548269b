#include "parallel/model.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "parallel/trace.h"
#include "support/error.h"

namespace braid {

ParameterRef Scope::parameter(const std::string& name, Shape shape, Initializer initializer,
                              std::optional<TensorSplit> split) const {
  spec_->parameters.push_back(
      {(*this / name).name(), std::move(shape), initializer, std::move(split), spec_->bucket_count() - 1});
  return {static_cast<int>(spec_->buckets.back().parameters.end++)};
}

Model::Model(Precision precision, std::map<std::string, Shape> fields)
    : kernels_(&device_->kernels(precision)), fields_(std::move(fields)) {
  spec_.precision = precision;
  spec_.describe = [this](int block, BlockShape shape) { return describe(block, shape); };
  for (const auto& [name, shape] : fields_) {
    spec_.sample_bytes += element_count(shape) * static_cast<int64_t>(sizeof(int64_t));
  }
}

void Model::place_on(const Device& device) {
  device_ = &device;
  describe_with(device.kernels(spec_.precision));
}

void Model::describe_with(const Kernels& kernels) {
  kernels_ = &kernels;
  descriptions_.clear();
}

Values Model::blank_fields(int64_t samples, at::Device device) const {
  Values blank;
  for (const auto& [name, shape] : fields_) {
    blank[name] = at::zeros(batched(samples, shape), at::device(device).dtype(at::kLong));
  }
  return blank;
}

Scope Model::open_bucket(const std::string& name) {
  const int64_t next = std::ssize(spec_.parameters);
  spec_.buckets.push_back({name, {next, next}});
  return {spec_, name};
}

void Model::append(const std::string& name, const std::string& kind, std::unique_ptr<Block> block) {
  if (spec_.buckets.back().parameters.empty()) spec_.buckets.pop_back();
  spec_.blocks.push_back({.name = name, .kind = kind, .inputs = block->inputs()});
  blocks_.push_back(std::move(block));
  Traced traced = trace(spec_.block_count() - 1, {});
  spec_.blocks.back().outputs = std::move(traced.outputs);
  spec_.blocks.back().buckets = std::move(traced.buckets);
}

Model::Traced Model::trace(int block, BlockShape shape) const {
  const Parameters parameters(spec_, shape.tensor);
  Trace trace(kernels(), parameters, spec_.precision, shape.tensor);
  const Values fields = blank_fields(shape.samples, at::kMeta);
  const std::vector<ValueSpec> live = spec_.live_values(block);
  Values inputs;
  int64_t input_bytes = 0;
  for (const std::string& name : spec_.blocks[block].inputs) {
    const auto value = std::ranges::find(live, name, &ValueSpec::name);
    if (value == live.end()) {
      throw failure("block {} reads \"{}\", which no earlier block makes", spec_.blocks[block].name, name);
    }
    trace.save(inputs[name] = trace.activation(batched(shape.samples, value->sample_shape)));
    input_bytes += static_cast<int64_t>(inputs[name].nbytes());
  }

  const Context context{.kernels = &kernels(),
                        .parameters = &parameters,
                        .fields = &fields,
                        .tensor = shape.tensor,
                        .training = true,
                        .trace = &trace};
  Traced traced;
  for (const auto& [name, output] : blocks_[block]->forward(inputs, context)) {
    traced.outputs.push_back({name, output.sizes().slice(std::min<int64_t>(1, output.dim())).vec()});
  }
  traced.description = trace.description();
  traced.description.input_bytes = input_bytes;
  // A residual connection keeps a gradient of the inputs' size waiting while its branch runs.
  traced.description.scratch_bytes += 2 * input_bytes;
  traced.buckets.assign(trace.buckets().begin(), trace.buckets().end());
  return traced;
}

BlockDescription Model::describe(int block, BlockShape shape) const {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = descriptions_.try_emplace(
      {spec_.blocks[block].kind, shape.samples, shape.tensor.index, shape.tensor.parts});
  if (is_new) entry->second = trace(block, shape).description;
  return entry->second;
}

}  // namespace braid

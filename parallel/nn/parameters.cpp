#include "parallel/nn/parameters.h"

#include <algorithm>

#include "kernels/kernels.h"

namespace braid {
namespace {

bool is_matrix(const ParameterSpec& parameter) {
  return parameter.shape.size() == 2 || parameter.has_experts;
}

}  // namespace

Parameters::Parameters(const ModelSpec& spec, Share tensor, Share expert)
    : spec_(&spec),
      tensor_(tensor),
      expert_(expert),
      offsets_(spec.parameters.size()),
      buffers_(spec.buckets.size()),
      is_unwritten_(spec.parameters.size()) {
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    std::vector<Range>& runs = non_matrix_ranges_.emplace_back();
    int64_t start = 0;
    for (const parallel::Piece& piece : parallel::bucket_pieces(spec, bucket, tensor, expert)) {
      offsets_[piece.parameter] = piece.offset;
      if (!is_matrix(spec.parameters[piece.parameter])) {
        continue;
      }
      if (start < piece.offset) {
        runs.push_back({start, piece.offset});
      }
      start = piece.offset + piece.area.size();
    }
    runs.push_back({start, INT64_MAX});
  }
}

Shape Parameters::shape(ParameterRef parameter) const {
  Shape stacked = parallel::shard_shape(spec_->parameters[parameter.first], tensor_, expert_);
  for (int i = 1; i < parameter.count; ++i) {
    stacked[0] += parallel::shard_shape(spec_->parameters[parameter.first + i], tensor_)[0];
  }
  return stacked;
}

at::Tensor Parameters::gradient(ParameterRef parameter) const {
  if (!parameter) {
    return {};
  }
  if (!is_trained(parameter)) {
    return buffers_[bucket_of(parameter)].weights.new_zeros(
        shape(parameter), kernels::scalar_type(master_of(spec_->precision)));
  }
  for (int index = parameter.first; index < parameter.first + parameter.count; ++index) {
    zero_if_unwritten(index);
  }
  return view(parameter, &FlatBuffers::gradients);
}

Parameters::Writable Parameters::gradient_to_write(ParameterRef parameter) const {
  const auto first = is_unwritten_.begin() + parameter.first;
  if (std::count(first, first + parameter.count, true) < parameter.count) {
    return {gradient(parameter)};
  }
  std::fill_n(first, parameter.count, false);
  return {.gradient = gradient(parameter), .has_value = false};
}

void Parameters::clear_gradients(int bucket) {
  for (const Range run : non_matrix_ranges_[bucket]) {
    buffers_[bucket].gradients.slice(0, run.begin, run.end).zero_();
  }
  for (const int index : spec_->buckets[bucket].parameters) {
    is_unwritten_[index] = is_matrix(spec_->parameters[index]);
  }
}

void Parameters::finish_gradients(int bucket) const {
  for (const int index : spec_->buckets[bucket].parameters) {
    zero_if_unwritten(index);
  }
}

void Parameters::zero_if_unwritten(int parameter) const {
  if (is_unwritten_[parameter]) {
    view({parameter}, &FlatBuffers::gradients).zero_();
  }
  is_unwritten_[parameter] = false;
}

at::Tensor Parameters::view(ParameterRef parameter, at::Tensor FlatBuffers::* buffer) const {
  if (!parameter) {
    return {};
  }
  const Shape sizes = shape(parameter);
  return (buffers_[bucket_of(parameter)].*buffer)
      .narrow(0, offsets_[parameter.first], element_count(sizes))
      .view(sizes);
}

}  // namespace braid

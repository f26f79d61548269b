#include "parallel/parameters.h"

namespace braid {

Parameters::Parameters(const ModelSpec& spec, Share tensor)
    : spec_(&spec), tensor_(tensor), offsets_(spec.parameters.size()), buffers_(spec.buckets.size()) {
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    for (const Piece& piece : bucket_pieces(spec, bucket, tensor)) offsets_[piece.parameter] = piece.offset;
  }
}

Shape Parameters::shape(ParameterRef parameter) const {
  Shape stacked = shard_shape(spec_->parameters[parameter.first], tensor_);
  for (int i = 1; i < parameter.count; ++i) {
    stacked[0] += shard_shape(spec_->parameters[parameter.first + i], tensor_)[0];
  }
  return stacked;
}

at::Tensor Parameters::view(ParameterRef parameter, at::Tensor FlatBuffers::* buffer) const {
  if (!parameter) return {};
  const Shape sizes = shape(parameter);
  return (buffers_[bucket_of(parameter)].*buffer)
      .narrow(0, offsets_[parameter.first], element_count(sizes))
      .view(sizes);
}

}  // namespace braid

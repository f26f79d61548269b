// The weights and gradients that layers read and write, as views of flat buffers.
#pragma once

#include <ATen/core/Tensor.h>

#include "parallel/plan/layout.h"

namespace braid {

/// A bucket's flat buffers on one rank. Whoever runs the blocks provides them.
struct FlatBuffers {
  at::Tensor weights;
  at::Tensor gradients;
};

/// One rank's view of the parameters, as slices of their buckets' flat buffers.
class Parameters {
 public:
  Parameters(const ModelSpec& spec, Share tensor, Share expert = {});

  const ModelSpec& spec() const { return *spec_; }
  FlatBuffers& buffers(int bucket) { return buffers_[bucket]; }
  const FlatBuffers& buffers(int bucket) const { return buffers_[bucket]; }
  int bucket_of(ParameterRef parameter) const { return spec_->parameters[parameter.first].bucket; }
  Shape shape(ParameterRef parameter) const;
  /// False for a frozen parameter and for an empty reference. A layer may then skip its gradient.
  bool is_trained(ParameterRef parameter) const {
    return parameter && !spec_->parameters[parameter.first].is_frozen;
  }

  /// Views of the buffers as they are now, or undefined for an empty reference. Under ZeRO the buffers
  /// come and go, so a backward pass asks again instead of keeping a view.
  at::Tensor weight(ParameterRef parameter) const { return view(parameter, &FlatBuffers::weights); }
  /// That of a frozen parameter is new scratch memory at each call, which nothing reads.
  at::Tensor gradient(ParameterRef parameter) const;

  /// Makes a bucket's gradients count as zero. Those of matrices are not written yet, as a matmul will
  /// usually overwrite them, so call `finish_gradients` before reading the flat buffer.
  void clear_gradients(int bucket);
  void finish_gradients(int bucket) const;

  struct Writable {
    at::Tensor gradient;
    bool has_value = true;  ///< Otherwise the caller must replace all of it, instead of adding to it.
  };

  Writable gradient_to_write(ParameterRef parameter) const;

 private:
  at::Tensor view(ParameterRef parameter, at::Tensor FlatBuffers::* buffer) const;
  void zero_if_unwritten(int parameter) const;

  const ModelSpec* spec_;
  Share tensor_;
  Share expert_;
  std::vector<int64_t> offsets_;
  std::vector<FlatBuffers> buffers_;
  // By bucket. The last run has no end, to take in any padding.
  std::vector<std::vector<Range>> non_matrix_ranges_;
  mutable std::vector<bool> is_unwritten_;  // By parameter.
};

}  // namespace braid

#pragma once

#include <map>
#include <string>

#include "kernels/kernels.h"
#include "parallel/comm/communicator.h"
#include "parallel/parameters.h"

namespace braid {

/// Tensors by name. The first dimension of each counts samples.
using Values = std::map<std::string, at::Tensor>;

class Trace;

/// All that a block may know while it runs on one micro-batch. It is cheap to copy, and a copy stays valid
/// until that micro-batch's backward pass has ended.
struct Context {
  const Kernels* kernels = nullptr;
  const Parameters* parameters = nullptr;
  const Values* fields = nullptr;  ///< The micro-batch's data, such as "tokens". Any stage can read them.

  Share tensor;
  Communicator* tensor_group = nullptr;  ///< Without one, collectives are skipped, as when timing a block.

  bool training = false;
  RandomKey step_key;
  int64_t first_sample = 0;  ///< Where the micro-batch starts in the global batch.

  /// If set, layers note their costs here and return tensors without data, instead of computing.
  Trace* trace = nullptr;

  const at::Tensor& field(const std::string& name) const { return fields->at(name); }

  DropoutMask dropout(double rate, const std::string& site) const {
    return {.rate = training ? rate : 0, .key = step_key.with(site), .first_sample = first_sample};
  }

  /// Starts to sum `partial` over the tensor group.
  Pending sum_over_tensor_group(const at::Tensor& partial) const {
    return tensor_group != nullptr ? tensor_group->all_reduce(partial) : Pending();
  }
};

/// A step of a model, and the unit of pipeline cuts, recompute, ZeRO gathers and profiling. It holds no
/// tensors and never mentions a rank.
class Block {
 public:
  virtual ~Block() = default;

  /// The names of the values that it reads.
  virtual std::vector<std::string> inputs() const = 0;
  virtual Values forward(const Values& inputs, const Context& context) const = 0;
};

}  // namespace braid

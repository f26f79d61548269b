#include "parallel/nn/block.h"

#include "parallel/nn/layer_support.h"
#include "support/error.h"

namespace braid {

const at::Tensor& Context::field(const std::string& name) const {
  const auto found = fields->find(name);
  if (found == fields->end()) {
    throw bad_input("the model has no field \"{}\"; declare it first", name);
  }
  return found->second;
}

at::Tensor Context::weight(ParameterRef parameter) const {
  if (trace != nullptr) {
    return trace->weight(parameter);
  }
  if (!parameters->is_trained(parameter)) {
    return untracked(parameters->weight(parameter));
  }
  return with_backward({}, untracked(parameters->weight(parameter)),
                       [parameter, all = parameters](const at::Tensor& dy) {
                         all->gradient(parameter).add_(dy);
                         return std::vector<at::Tensor>();
                       });
}

const PackedRow* Context::packed_row() const { return packing != nullptr ? &(*packing)[stream] : nullptr; }

Context Context::in_stream(Stream other) const {
  Context copy = *this;
  copy.stream = other;
  copy.divided_positions = 0;
  return copy;
}

}  // namespace braid

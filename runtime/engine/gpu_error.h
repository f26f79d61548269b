#pragma once

#include "support/error.h"

namespace braid::runtime {

/// One node cannot give its ranks their GPUs. An elastic job may go on without it.
class GpuError : public AgreedError {
 public:
  GpuError(const Error& error, std::string node)
      : AgreedError(error.status(), error.what()), node_(std::move(node)) {}
  const std::string& node() const { return node_; }

 private:
  std::string node_;
};

}  // namespace braid::runtime

// The operators of LibTorch that a graph may call. The build takes them from python/braid/operators.txt.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace braid::models {

struct AtenName {
  std::string name;      ///< Such as "add".
  std::string overload;  ///< Empty for the default one.
};

/// The parts of an op such as "aten.add.Tensor". Nothing if it has another form, or is not on the list.
std::optional<AtenName> allowed_operator(std::string_view op);

}  // namespace braid::models

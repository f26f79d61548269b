// Finds a Python interpreter, and runs Braid's Python package in it. The engine does not link Python.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace braid::data::python {

/// What to try, in order: only `chosen`, if that is set. Otherwise python3 on the PATH, and then the one of
/// the environment that LibTorch comes from.
std::vector<std::string> interpreters_to_try(const std::optional<std::string>& chosen);

/// Starts `interpreter -m braid.data` with `socket`, and throws bad input if it cannot be run.
///
/// It gets a process group of its own, so that a signal to the rank's group leaves it serving until the rank
/// has saved. It sees no launcher's variables, and what it prints goes to the rank's standard error.
pid_t start_data_server(const std::string& interpreter, int socket);

}  // namespace braid::data::python

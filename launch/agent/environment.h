// The environment that the launcher gives to the workers of every node.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace braid::launch {

/// Set to "no", it saves a third of a second as UCX loads. Only transports that register memory need the
/// hooks.
inline constexpr const char* memory_hooks_variable = "UCX_MEM_EVENTS";

/// Set if early_start.cpp, and not the user, has set that variable.
inline constexpr const char* early_start_variable = "BRAID_EARLY_START";

/// Reads the `NAME=VALUE` lines of a .deepspeed_env. `source` is the file's name, for errors.
std::map<std::string, std::string> parse_variables(const std::string& text, const std::string& source);

/// In rising precedence: this process's `NCCL_*` and `UCX_*`, the .deepspeed_env of the home folder, that of
/// the working folder, and the `--env` requests.
std::map<std::string, std::string> chosen_variables(const std::vector<std::string>& requests);

}  // namespace braid::launch

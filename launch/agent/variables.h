// The environment that the launcher gives to the workers of every node.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace braid {

/// Reads the `NAME=VALUE` lines of a .deepspeed_env. `source` is the file's name, for errors.
std::map<std::string, std::string> parse_variables(const std::string& text, const std::string& source);

/// In rising precedence: this process's `NCCL_*` and `UCX_*`, the .deepspeed_env of the home folder, that of
/// the working folder, and the `--env` requests.
std::map<std::string, std::string> chosen_variables(const std::vector<std::string>& requests);

}  // namespace braid

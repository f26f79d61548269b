// Reads NCCL's settings from the environment and from its configuration files.
#pragma once

#include <optional>
#include <string>

namespace braid {

/// A setting as NCCL will find it: in the environment, or else in `NCCL_CONF_FILE` (by default ~/.nccl.conf),
/// or else in /etc/nccl.conf.
std::optional<std::string> nccl_setting(const std::string& name);

/// The same from the files alone, for a process that will have `conf_file` as its `NCCL_CONF_FILE`.
std::optional<std::string> nccl_file_setting(const std::string& name,
                                             const std::optional<std::string>& conf_file);

}  // namespace braid

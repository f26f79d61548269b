// Reads measured bandwidths for `braid plan --netbench`.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace braid::cli {

struct MeasuredNetwork {
  bool crosses_nodes = false;
  double bytes_per_second = 0;  ///< The best bus bandwidth, which is what the ring's slowest link carries.
  std::vector<std::string> warnings;  ///< Reasons not to trust that.
};

/// Reads what `braid netbench` or one of nccl-tests' programs has printed.
MeasuredNetwork read_netbench(const std::filesystem::path& file);

}  // namespace braid::cli

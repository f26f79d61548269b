// A cluster file, read and written. docs/planning-ahead.md explains each key.
#pragma once

#include <filesystem>

#include "config/toml/settings.h"
#include "planner/cost/cluster.h"

namespace braid::config {

planner::Cluster read_cluster(const std::filesystem::path& file, bool is_network_measured = false);
planner::Cluster cluster_from(const Settings& settings, const std::filesystem::path& file,
                              bool is_network_measured = false);

/// A file that reads back as this cluster.
std::string cluster_text(const planner::Cluster& cluster);

}  // namespace braid::config

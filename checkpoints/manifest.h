#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "parallel/state.h"

namespace braid {

inline constexpr int checkpoint_format = 1;

/// What a checkpoint holds, and where. It describes tensors by global coordinates, and knows no plan.
struct Manifest {
  struct StoredPiece {
    std::string parameter;
    Rectangle area;
  };

  struct Shard {
    std::string file;
    std::vector<StoredPiece> pieces;
  };

  std::string id;  ///< Random, and repeated in each shard, so that shards of two saves never mix.
  Progress progress;
  std::string precision;
  std::map<std::string, std::string> job;  ///< The settings that a resume must not change.
  std::vector<std::string> fields;         ///< The names of `TrainState::fields`.
  std::map<std::string, Shape> shapes;     ///< By parameter.
  std::vector<Shard> shards;
};

std::string to_json(const Manifest& manifest);

/// `path` is for messages. A damaged manifest, or one of a newer format, is bad input.
Manifest parse_manifest(const std::string& text, const std::filesystem::path& path);

}  // namespace braid

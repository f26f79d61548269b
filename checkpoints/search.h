// Picks the checkpoint to read.
#pragma once

#include "checkpoints/inspection.h"

namespace braid {

/// What a path that a user gave names: a folder of checkpoints, or one checkpoint in its folder. Each node is
/// a site, which is right for shared storage too, as long as nothing is written.
struct Location {
  /// Collective. It is bad input if no node has the folder.
  Location(const std::filesystem::path& path, const std::vector<std::string>& nodes, Communicator& group);

  /// That one checkpoint, or all of them, oldest first. Collective.
  std::vector<std::string> names() const;

  std::optional<std::string> name;
  Storage storage;
};

struct Search {
  std::optional<Found> found;
  const Storage* storage = nullptr;  ///< The one that has it.
  std::string passed_over;           ///< What is wrong with newer ones, on indented lines.
};

/// The newest whole checkpoint, or else the one called `name`, from the first of the storages that has it.
/// One that is of a newer format, or that the system would not read, is an error, and is never passed over.
/// Collective.
Search newest_whole(const std::vector<const Storage*>& storages, const std::optional<std::string>& name,
                    Scrutiny scrutiny);

/// The same for one location, where it is bad input if the newest is not whole.
Found require_whole(const Location& location);

}  // namespace braid

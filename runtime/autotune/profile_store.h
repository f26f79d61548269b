// Profiles on disk: in a run's output folder, and in the user's cache.
#pragma once

#include "config/schema/job.h"
#include "planner/json.h"

namespace braid::runtime {

/// Describes all of a model that its blocks' speed depends on, for `StoredProfile::subject`.
std::string profile_subject(const models::ModelConfig& model, Precision precision,
                            const LengthProfile* lengths = nullptr);

/// Gives each device the times of a measured one of the same model, and returns how many got them.
int adopt_device_times(planner::Profile& profile, const planner::Profile& measured);

/// One file of the cache: the one for this build of Braid, these devices on these nodes, and this shape of
/// block.
class CachedProfile {
 public:
  /// Without a folder there is no cache.
  CachedProfile(const std::optional<std::filesystem::path>& folder, const std::string& subject,
                const planner::Profile& hardware);

  /// The profile's text, which is empty if the file is missing or damaged.
  std::string read() const;
  /// Returns a note for the user if it could not be written.
  std::string write(const std::string& text) const;
  /// Removes the file, and writes no more.
  void forget();

 private:
  std::filesystem::path path_;
};

}  // namespace braid::runtime

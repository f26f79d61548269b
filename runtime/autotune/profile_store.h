// Profiles on disk: in a run's output folder, and in the user's cache.
#pragma once

#include "config/schema/job.h"
#include "parallel/comm/communicator.h"
#include "planner/json.h"

namespace braid::runtime {

/// In each output folder of a run.
inline constexpr const char* profile_file = "profile.json";

/// Describes all of a model that its blocks' speed depends on, for `StoredProfile::subject`.
std::string profile_subject(const models::ModelConfig& model, Precision precision,
                            const LengthProfile* lengths = nullptr);

/// Gives each device the times of a measured one of the same model, and returns how many got them.
int adopt_device_times(planner::Profile& profile, const planner::Profile& measured);

/// Whether two profiles have the same devices on nodes of the same sizes, in the same order.
bool are_laid_out_alike(const planner::Profile& a, const planner::Profile& b);

/// Gives a running job's profile the times and links of an `earlier` one, if that has measured all its
/// devices. A new node gets the links of the earlier first one, and zones are kept only if no node is new.
bool adopt_measurements(planner::Profile& profile, const planner::Profile& earlier);

/// Of the copies of `file` on the nodes of `hardware`, the one from the latest step that is intact and of
/// this subject. Collective.
std::optional<planner::StoredProfile> latest_profile_on_nodes(const std::filesystem::path& file,
                                                              const std::string& subject,
                                                              const planner::Profile& hardware,
                                                              parallel::Communicator& world);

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

 private:
  std::filesystem::path path_;
};

}  // namespace braid::runtime

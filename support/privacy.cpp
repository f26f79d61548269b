#include "support/privacy.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>

#include "support/files.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path), ignored);
}

gid_t group_of_new_files(fs::path folder) {
  struct stat status{};
  while (::stat(folder.c_str(), &status) != 0 && folder.has_relative_path()) {
    folder = folder.parent_path();
  }
  return (status.st_mode & S_ISGID) != 0 ? status.st_gid : ::getegid();
}

// `right` is S_IROTH or S_IXOTH.
mode_t withheld_by(const fs::path& path, mode_t right, gid_t new_group) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    return 0;
  }
  const bool admits_group = (status.st_mode & (right << 3U)) != 0;
  const bool admits_others = (status.st_mode & right) != 0;
  if (admits_group && admits_others) {
    return 0;
  }
  return admits_group && status.st_gid == new_group ? S_IRWXO : S_IRWXG | S_IRWXO;
}

}  // namespace

fs::perms withheld_permissions(const std::vector<fs::path>& sources, const fs::path& destination) {
  if (is_in_bucket(destination)) {
    return fs::perms::none;
  }
  if (std::ranges::any_of(sources, is_in_bucket)) {
    return fs::perms::group_all | fs::perms::others_all;
  }
  const fs::path target = resolved(destination);
  const gid_t new_group = group_of_new_files(target);
  const auto leads_to_target = [&](const fs::path& folder) {
    return std::ranges::mismatch(folder, target).in1 == folder.end();
  };
  mode_t withheld = 0;
  std::set<fs::path> seen;
  for (const fs::path& source : sources) {
    const fs::path file = resolved(source);
    withheld |= withheld_by(file, S_IROTH, new_group);
    for (fs::path folder = file.parent_path(); !leads_to_target(folder) && seen.insert(folder).second;
         folder = folder.parent_path()) {
      withheld |= withheld_by(folder, S_IXOTH, new_group);
    }
  }
  return static_cast<fs::perms>(withheld);
}

// The mask can be read only by setting it, and ranks may be threads.
void withhold_from_new_files(fs::perms permissions) {
  if (permissions == fs::perms::none) {
    return;
  }
  static std::mutex mask_mutex;
  const std::scoped_lock lock(mask_mutex);
  const auto mask = static_cast<mode_t>(permissions);
  ::umask(::umask(mask) | mask);
}

bool is_private_to_another_user(const fs::path& file) {
  struct stat folder{};
  return ::stat(file.parent_path().c_str(), &folder) == 0 && folder.st_uid != ::geteuid() &&
         ::access(file.c_str(), R_OK) != 0 && errno == EACCES;
}

}  // namespace braid

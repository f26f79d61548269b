// What is derived from a user's files must be no more readable than they are.
#pragma once

#include <filesystem>
#include <vector>

namespace braid {

/// The permissions that a new file in `destination` must lack, so that whoever can read it can also read all
/// of `sources`: none, the others', or the group's and the others'. A closed folder on the way to a source
/// counts, unless it is on the way to `destination` too. A source that does not exist is skipped. One in
/// a bucket counts as private, and a bucket has its own policy for what is written to it.
std::filesystem::perms withheld_permissions(const std::vector<std::filesystem::path>& sources,
                                            const std::filesystem::path& destination);

/// Adds them to the process's umask.
void withhold_from_new_files(std::filesystem::perms permissions);

/// Whether the file's folder belongs to another user, and permissions keep this process from reading it.
bool is_private_to_another_user(const std::filesystem::path& file);

}  // namespace braid

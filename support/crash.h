// Crash reports: explains to the user why a signal killed a rank.
#pragma once

#include <cstdint>
#include <string>

namespace braid {

/// To follow the rank's name: "was killed by signal 11 (Segmentation fault); that is …". It looks at the
/// state of this machine, which must be the rank's.
std::string explain_death(int signal);

/// The same for a rank that the kernel has killed for lack of memory (the OOM killer).
std::string explain_memory_kill();

/// A line to append to either message.
std::string last_seen(const std::string& host, const std::string& activity);

/// The number of OOM kills in this process's cgroup, or on the machine if the cgroup does not count them.
int64_t memory_kills();

/// For a rank that has no agent to report its crash. A crash then prints one such message, and ends the
/// process.
void explain_own_crashes(int rank);

}  // namespace braid

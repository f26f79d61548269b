// What to tell the user of a rank that a signal has killed.
#pragma once

#include <cstdint>
#include <string>

namespace braid {

/// To follow the rank's name: "was killed by signal 11 (Segmentation fault); that is …". It looks at the
/// state of this machine, which must be the rank's.
std::string explain_death(int signal);

/// The same for a rank that the kernel has killed for want of memory.
std::string explain_memory_kill();

/// A line to follow either.
std::string last_seen(const std::string& host, const std::string& activity);

/// How many processes the kernel has killed so, in this one's cgroup, or if that does not say, on the
/// machine.
int64_t memory_kills();

/// For a rank with no agent to speak for it. A crash then prints one such message, and ends the process.
void explain_own_crashes(int rank);

}  // namespace braid

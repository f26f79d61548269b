#include "checkpoints/storage/lease.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "support/error.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/stopwatch.h"

namespace braid::checkpoints {

void wait_for_lease(const std::filesystem::path& folder, const LeaseTerms& terms, const LeaseHolder& holder) {
  constexpr double quiet_seconds = 2;
  if (std::ranges::count(terms.predecessors, holder.job) > 0) {
    return;
  }
  const bool is_same_lineage = !terms.lineage.empty() && holder.job.starts_with(terms.lineage);
  std::optional<std::string> first = holder.heartbeat();
  bool has_notified = false;
  for (Stopwatch waited; first && waited.seconds() < terms.timeout_seconds;
       std::this_thread::sleep_for(std::chrono::duration<double>(holder.poll_seconds))) {
    if (holder.job == terms.job) {
      throw bad_input(
          R"(this job ({}) already writes to {}. No two nodes may see the same checkpoint.dir unless checkpoint.storage = "shared", )"
          "and checkpoint.shared_dir must be another folder",
          holder.description, folder.string());
    }
    const std::optional<std::string> now = holder.heartbeat();
    if (!now) {
      return;
    }
    mark_progress();
    if (now != first && is_same_lineage) {
      if (!std::exchange(has_notified, true)) {
        terms.notify(fmt::format("nodes of this job that are out of reach ({}) are using {}, so these wait",
                                 holder.description, folder.string()));
      }
      first = now;
      waited = {};
    } else if (now != first) {
      terms.on_refusal();
      throw bad_input("another job ({}) is using {}; stop it first, or give this job another folder",
                      holder.description, folder.string());
    }
    if (waited.seconds() > quiet_seconds && !std::exchange(has_notified, true)) {
      terms.notify(fmt::format("waiting up to {} s, to be sure that the last job in {} ({}) has gone",
                               terms.timeout_seconds, folder.string(), holder.description));
    }
  }
}

std::string describe_this_process() { return fmt::format("process {} on {}", ::getpid(), node_name()); }

}  // namespace braid::checkpoints

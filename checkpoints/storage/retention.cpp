#include "checkpoints/storage/retention.h"

#include <algorithm>

#include "checkpoints/storage/store.h"

namespace braid::checkpoints {

std::vector<int64_t> steps_to_prune(std::vector<int64_t> steps, int64_t newest,
                                    const RetentionPolicy& policy) {
  std::set<int64_t> spared = policy.spared_steps;
  const auto after_good = std::ranges::upper_bound(steps, policy.last_good_step.value_or(-1));
  if (after_good != steps.begin()) {
    spared.insert(*std::prev(after_good));
  }
  std::erase_if(steps, [&](int64_t step) { return step >= newest; });
  steps.resize(std::max<int64_t>(0, std::ssize(steps) - (policy.count - 1)));
  std::erase_if(steps, [&](int64_t step) {
    return spared.contains(step) || (policy.every > 0 && step % policy.every == 0);
  });
  return steps;
}

void Store::prune(int64_t newest, const RetentionPolicy& policy) {
  const std::vector<int64_t> steps = steps_to_prune(storage_.steps(), newest, policy);
  if (steps.empty()) {
    return;
  }

  // A keep mark on any site protects the checkpoint on all of them.
  std::vector<double> marks(steps.size());
  with_synced_errors(group_, [&] {
    for (size_t index = 0; storage_.is_leader() && index < steps.size(); ++index) {
      const auto entry = storage_.entry_of(step_name(steps[index]));
      marks[index] = entry && !is_absent(storage_.path() / entry->name / keep_mark) ? 1 : 0;
    }
  });
  marks = largest_of(group_, marks);
  wherever_possible([&](Folder& folder) {
    for (const StoredEntry& entry : storage_.entries()) {
      const auto step = std::ranges::lower_bound(steps, entry.step);
      const bool is_pruned = step != steps.end() && *step == entry.step && marks[step - steps.begin()] == 0;
      if (is_pruned && entry.has_known_owner()) {
        folder.discard(entry.name);
      }
    }
  });
}

}  // namespace braid::checkpoints

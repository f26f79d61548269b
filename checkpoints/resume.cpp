#include "checkpoints/resume.h"

#include <fmt/ranges.h>

#include <set>

#include "support/stopwatch.h"

namespace braid::checkpoints {
namespace {

std::string why_nothing_resumes(const CheckpointManager& manager, const Search& search,
                                const StartOptions& start, int64_t logged_step,
                                const std::filesystem::path& output_dir) {
  const std::vector<const StorageView*> storages = manager.storages();
  std::vector<std::string> folders;
  std::set<int64_t> steps;
  for (const StorageView* storage : storages) {
    folders.push_back(storage->path().string());
    for (const int64_t step : storage->steps()) {
      steps.insert(step);
    }
  }
  const std::string where = fmt::to_string(fmt::join(folders, " or "));
  if (start.step && !search.skipped.empty()) {
    return fmt::format("--resume-from is {}, but that checkpoint cannot be used:{}", *start.step,
                       search.skipped);
  }
  if (start.step) {
    return fmt::format("--resume-from is {}, but there is no such checkpoint in {}{}{}", *start.step, where,
                       steps.empty() ? "" : "; the steps kept are ", fmt::join(steps, ", "));
  }
  const char* remedy = search.may_be_elsewhere || storages.front()->site_count() > 1 ||
                               manager.config().storage == CheckpointStorage::node_local
                           ? "Bring back the nodes that have what is missing"
                           : "Put back what is missing";
  if (!search.skipped.empty()) {
    return fmt::format(
        "no checkpoint in {} can be used:{}\n  {}. To train from step 0, add --restart, which sets the rest "
        "aside.",
        where, search.skipped, remedy);
  }
  if (logged_step == 0) {
    return fmt::format("the job has saved, but there is no checkpoint in {}.\n  {}.", where, remedy);
  }
  return fmt::format(
      "the metrics in {} say that step {} was saved, but there is no checkpoint in {}.\n  {}, or correct "
      "checkpoint.dir. To train from step 0, add --restart, or set another output.dir.",
      output_dir.string(), logged_step, where, remedy);
}

}  // namespace

ResumePoint find_resume_point(CheckpointManager& manager, const StartOptions& start, int64_t logged_step,
                              const std::filesystem::path& output_dir) {
  const Stopwatch searching;
  const auto name = start.step ? std::optional(step_name(*start.step)) : std::nullopt;
  ResumePoint point{.search = newest_intact(manager.storages(), name, VerifyLevel::every_copy)};
  const Search& search = point.search;
  const int64_t found_step = search.found ? search.found->manifest.progress.step : 0;
  if (found_step < std::max(start.generation.saved_step, logged_step) && manager.open_deferred_bucket()) {
    point.search = newest_intact(manager.storages(), name, VerifyLevel::every_copy);
  }
  point.search_seconds = searching.seconds();
  if (!search.found) {
    if (start.step || logged_step > 0 || start.generation.saved_step > 0 || !search.skipped.empty()) {
      throw StateMissing(why_nothing_resumes(manager, search, start, logged_step, output_dir));
    }
    return point;
  }
  const int64_t step = search.found->manifest.progress.step;
  point.folder = search.found->folder_in(*search.storage);
  if (!search.skipped.empty()) {
    point.warning = fmt::format("falling back on {}, as the newest checkpoint cannot be used:{}",
                                point.folder.string(), search.skipped);
  } else if (!start.step && logged_step > step) {
    point.warning = fmt::format(
        "the metrics say that step {} was saved, but the newest checkpoint that is left is of step {}",
        logged_step, step);
  }
  return point;
}

}  // namespace braid::checkpoints

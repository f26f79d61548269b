#include "runtime/checkpointing/origin.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "checkpoints/load.h"
#include "parallel/comm/agreement.h"
#include "runtime/checkpointing/differences.h"
#include "runtime/optimizer.h"
#include "support/vitals.h"

namespace braid {
namespace {

std::string leaving_out(const std::vector<std::string>& tensors) {
  constexpr size_t most_named = 4;
  if (tensors.empty()) return "";
  return fmt::format(
      ", without {}{}, for which the model has no use",
      fmt::join(std::span(tensors).first(std::min(most_named, tensors.size())), ", "),
      tensors.size() > most_named ? fmt::format(" and {} more", tensors.size() - most_named) : "");
}

}  // namespace

Origin::Origin(const Job& job, Vault* vault, const std::vector<std::string>& nodes, Communicator& world,
               Reporter& reporter)
    : job_(job), vault_(vault), world_(world), reporter_(reporter), progress_{.seed = job.train.seed} {
  const Stopwatch searching;
  if (vault == nullptr && job.start.step) {
    throw AgreedError(ExitStatus::bad_input,
                      "--resume-from needs checkpoints, but the job has no [checkpoint] table");
  }
  if (vault != nullptr && !job.start.restarts) find_checkpoint(nodes);
  search_seconds_ = searching.seconds();
  if (search_.found || !job.initial_weights) return;
  try {
    weights_ = require_whole(donor_.emplace(*job.initial_weights, nodes, world));
  } catch (const AgreedError& error) {
    throw AgreedError(error.status(),
                      fmt::format("model.weights must name a checkpoint, but {}", error.what()));
  }
}

void Origin::find_checkpoint(const std::vector<std::string>& nodes) {
  const std::optional<int64_t> asked = job_.start.step;
  search_ = newest_whole(vault_->storages(), asked ? std::optional(step_name(*asked)) : std::nullopt,
                         Scrutiny::every_copy);
  const std::optional<int64_t> reported = last_step_in_metrics(nodes);
  if (!search_.found) {
    if (!asked && !reported && job_.start.generation.saved_step == 0 && search_.passed_over.empty()) return;
    throw StateMissing(nothing_to_resume(reported));
  }
  const int64_t step = search_.found->manifest.progress.step;
  if (!search_.passed_over.empty()) {
    warning_ = fmt::format("falling back on {}, as the newest checkpoint cannot be used:{}",
                           (search_.storage->path() / search_.found->name).string(), search_.passed_over);
  } else if (!asked && reported > step) {
    warning_ = fmt::format(
        "the metrics say that step {} was saved, but the newest checkpoint that is left is of step {}",
        reported.value_or(0), step);
  }
}

// Another node may have been the first in an earlier run, and have the metrics on its own disk.
std::optional<int64_t> Origin::last_step_in_metrics(const std::vector<std::string>& nodes) const {
  SavedStep mine;
  together(world_, [&] {
    if (std::ranges::find(nodes, nodes[world_.rank()]) - nodes.begin() == world_.rank()) {
      mine = last_saved_step(job_.output_dir);
    }
  });
  const auto step = static_cast<int64_t>(
      std::ranges::max(gather_numbers(world_, {mine.time, static_cast<double>(mine.step)}))[1]);
  return step > 0 ? std::optional(step) : std::nullopt;
}

std::string Origin::nothing_to_resume(std::optional<int64_t> reported) const {
  const std::vector<const Storage*> storages = vault_->storages();
  std::vector<std::string> folders;
  std::set<int64_t> steps;
  for (const Storage* storage : storages) {
    folders.push_back(storage->path().string());
    for (const int64_t step : storage->steps()) steps.insert(step);
  }
  const std::string where = fmt::to_string(fmt::join(folders, " or "));
  if (job_.start.step && !search_.passed_over.empty()) {
    return fmt::format("--resume-from is {}, but that checkpoint cannot be used:{}", *job_.start.step,
                       search_.passed_over);
  }
  if (job_.start.step) {
    return fmt::format("--resume-from is {}, but there is no such checkpoint in {}{}{}", *job_.start.step,
                       where, steps.empty() ? "" : "; the steps kept are ", fmt::join(steps, ", "));
  }
  const char* remedy = job_.checkpoint && job_.checkpoint->is_node_local
                           ? "Bring back the nodes that have what is missing"
                           : "Put back what is missing";
  if (!search_.passed_over.empty()) {
    return fmt::format(
        "no checkpoint in {} can be used:{}\n  {}. To train from step 0, add --restart, which sets the rest "
        "aside.",
        where, search_.passed_over, remedy);
  }
  if (!reported) {
    return fmt::format("the job has saved, but there is no checkpoint in {}.\n  {}.", where, remedy);
  }
  return fmt::format(
      "the metrics in {} say that step {} was saved, but there is no checkpoint in {}.\n  {}, or correct "
      "checkpoint.dir. To train from step 0, add --restart, or set another output.dir.",
      job_.output_dir.string(), reported.value_or(0), where, remedy);
}

const Progress& Origin::admit(const Manifest& now, const ModelSpec& spec) {
  progress_.cursors.assign(now.sources.size(), 0);
  if (search_.found) {
    progress_ = carry_over(search_.found->manifest, now, job_, search_.storage->path() / search_.found->name);
    differences_ = differences_between(search_.found->manifest, now);
  }
  if (donor_) require_same_model(weights_.manifest, now, donor_->storage.path() / weights_.name);
  if (!search_.found && !donor_ && job_.model_folder) {
    pretrained_fingerprint_ = pretrained_.emplace(*job_.model_folder, job_.model, spec).fingerprint();
  }
  return progress_;
}

TrainState Origin::state(const Layout& layout, at::Device device) {
  const Stopwatch loading;
  const int moments = moment_count(job_.optimizer);
  TrainState state = search_.found ? unwritten_state(layout, world_.rank(), moments, device)
                     : donor_ || pretrained_
                         ? blank_state(layout, world_.rank(), moments, device)
                         : initial_state(layout, world_.rank(), moments, progress_.seed, device);
  state.progress = progress_;
  if (donor_) {
    load_fields(std::span(state.fields).first(1), layout, weights_, donor_->storage);
    reporter_.note("starting from the weights of " + (donor_->storage.path() / weights_.name).string());
  }
  if (pretrained_) {
    together(world_, [&, &source = *pretrained_] { source.load(state.weights(), layout, world_.rank()); });
    reporter_.note(fmt::format("starting from the weights in {}{}", job_.model_folder.value_or("").string(),
                               leaving_out(pretrained_->unused())));
  }
  if (search_.found) load_fields(state.fields, layout, *search_.found, *search_.storage);
  const double seconds = search_seconds_ + loading.seconds();

  if (!warning_.empty()) reporter_.warn(warning_);
  if (vault_ != nullptr) vault_->go_back_to(search_, job_.start.restarts || job_.start.step);
  if (job_.start.restarts) reporter_.restart();
  if (search_.found) {
    reporter_.resume(progress_.step, search_.storage->path() / search_.found->name, seconds, differences_);
    mark_saved(progress_.step);
  }
  mark_begun();
  return state;
}

}  // namespace braid

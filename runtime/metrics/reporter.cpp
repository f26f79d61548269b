#include "runtime/metrics/reporter.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <set>

#include "models/families.h"
#include "planner/json.h"
#include "support/machine.h"
#include "support/signals.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {

// Not isatty: mpirun gives each rank a pseudo-terminal even when its own output goes to a log. Only the
// user's real terminal has a foreground process group for this process to ask about. An agent, which passes
// the output on, asks for its workers.
Reporter::Reporter(const std::filesystem::path& output_dir)
    : metrics_(std::in_place, output_dir, MetricsLog::Source::here),
      on_terminal_(::tcgetpgrp(STDOUT_FILENO) > 0 || environment_variable("BRAID_TERMINAL")) {}

Reporter::~Reporter() {
  if (progress_is_showing_) {
    print("\n");
  }
}

void Reporter::begin_run(const RunFilter& run, Communicator& world) {
  const std::scoped_lock lock(mutex_);
  run_ = run.run;
  if (!copies_dir_) {
    return;
  }
  copies_.emplace(*copies_dir_, run, metrics_ ? &*metrics_ : nullptr, world);
  if (!copies_->has_any()) {
    copies_.reset();
  }
}

void Reporter::update_copies() {
  if (!copies_) {
    return;
  }
  std::unique_lock lock(mutex_);
  const std::string lines = std::exchange(uncopied_, {});
  lock.unlock();
  copies_->add(lines);
}

void Reporter::record(const char* event, const Json& fields) {
  const std::scoped_lock lock(mutex_);
  if (!metrics_) {
    return;
  }
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  Json all{{"event", event}, {"time", time.count()}};
  all.update(fields);
  all["run"] = run_;
  const std::string line = all.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  if (copies_) {
    uncopied_ += line;
  }
  if (const auto reason = metrics_->add(line)) {
    warn(*reason + "\n  Training goes on, and the metrics are written once they can be.");
  }
}

void Reporter::complain(const std::string& line) {
  const std::scoped_lock lock(mutex_);
  if (!metrics_) {
    return;
  }
  if (std::exchange(progress_is_showing_, false)) {
    print("\n");
  }
  print_error(line + "\n");
}

void Reporter::note(const std::string& sentence) { say("Note: " + sentence + "."); }

void Reporter::warn(const std::string& message) { complain("Warning: " + message); }

void Reporter::last_words(const std::string& message) {
  if (!message.empty()) {
    complain("braid: " + message);
  }
}

void Reporter::say(const std::string& line) {
  const std::scoped_lock lock(mutex_);
  if (metrics_) {
    print((std::exchange(progress_is_showing_, false) ? "\n" : "") + line + "\n");
  }
}

void Reporter::start(const Job& job, const ModelSpec& spec, const Placement& placement,
                     const Resources& resources, int64_t steps) {
  world_ = static_cast<int>(resources.nodes.size());
  steps_ = steps;
  print_every_ = job.print_every;
  has_fixed_scale_ = job.train.loss_scale_window == 0;
  counts_tokens_ = family_named(job.model.family).task == Task::next_token;
  const bool on_gpus = placement.device->is_gpu();
  const std::set nodes(resources.nodes.begin(), resources.nodes.end());
  if (const Generation& generation = job.start.generation;
      generation.number > 1 || !generation.family.empty()) {
    record(
        "generation",
        {{"number", generation.number}, {"reason", generation.reason}, {"nodes", nodes}, {"world", world_}});
  }
  say(fmt::format("Training {} ({}) in {}: {} of {}, on {}{} with {} each", job.model.family,
                  counted(spec.parameter_count(), "parameter"), name_of(spec.precision),
                  counted(steps, "step"), counted(job.train.batch, "sample"), counted(world_, "rank"),
                  nodes.size() > 1 ? " across " + counted(std::ssize(nodes), "node") : "",
                  !on_gpus ? counted(resources.threads, "thread") : "1 " + placement.device->name()));
  if (!placement.why_no_gpu.empty()) {
    note("training on CPUs, as " + placement.why_no_gpu);
  }
  if (job.parallel.offload == true && !on_gpus) {
    note("on CPUs the optimizer is in host memory already, so offloading changes nothing");
  }
  if (resources.unbound_cores > 0 && !on_gpus) {
    note(fmt::format("the ranks are bound so as to leave {} idle. Under mpirun, --bind-to none uses them all",
                     counted(resources.unbound_cores, "core")));
  }
  if (const int64_t least = std::ranges::min(resources.memory_bytes); job.parallel.memory_limit > least) {
    note(
        fmt::format("parallel.memory_limit is more than a rank's share of its machine, so that share "
                    "of {} applies",
                    format_bytes(least)));
  }
}

void Reporter::remarks(const Job& job) {
  for (const std::string& warning : job.warnings) {
    warn(warning);
  }
  for (const std::string& sentence : job.notes) {
    note(sentence);
  }
}

void Reporter::restart() { record("restart", Json::object()); }

void Reporter::resume(const Resumed& resumed) {
  record("resume", {{"step", resumed.step},
                    {"world", world_},
                    {"seconds", resumed.seconds},
                    {"lost_steps", resumed.lost_steps},
                    {"branch", resumed.branch}});
  say(resumed.step > 0
          ? fmt::format("Resuming after step {} from {}", resumed.step, resumed.checkpoint.string())
          : "Starting again from step 0, as nothing had been saved");
  if (resumed.lost_steps > 0) {
    say(fmt::format("  {} lost, and will be trained again",
                    counted(resumed.lost_steps, "step") + (resumed.lost_steps == 1 ? " is" : " are")));
  }
  for (const std::string& difference : resumed.differences) {
    say("  " + difference);
  }
}

void Reporter::plan(int64_t step, const Decision& decision, Pause pause) {
  const Candidate& choice = decision.choice;
  predicted_seconds_ = choice.seconds();
  record("plan", {{"step", step},
                  {"plan", to_json(choice.plan)},
                  {"reason", decision.reason},
                  {"predicted_seconds", choice.seconds()},
                  {"predicted_peak_bytes", choice.memory.total()},
                  {"switch_seconds", pause.switch_seconds},
                  {"predicted_switch_bytes", decision.switch_bytes},
                  {"snapshot_bytes", decision.snapshot_fits ? decision.snapshot_bytes : 0},
                  {"planning_seconds", pause.planning_seconds}});
  if (!decision.shortlist.empty()) {
    say(fmt::format("The best plans, predicted from the profile:\n  {:>10}  {:>10}  plan", "step", "memory"));
  }
  for (const Candidate& candidate : decision.shortlist) {
    say(fmt::format("  {:>10}  {:>10}  {}", format_seconds(candidate.seconds()),
                    format_bytes(candidate.memory.total()), to_string(candidate.plan)));
  }
  say(fmt::format("Plan from step {}: {} ({})", step + 1, to_string(choice.plan), decision.reason));
  if (const int idle = world_ - choice.plan.ranks(); idle > 0 && !decision.constraints.rank_order) {
    note(
        fmt::format("this leaves {} idle, as no plan on more of them fits in memory", counted(idle, "rank")));
  }
  const bool lacks_room = decision.snapshot_bytes > 0 && !decision.snapshot_fits;
  if (std::exchange(saves_pause_, lacks_room) != lacks_room) {
    note(lacks_room ? fmt::format("saves will be in the foreground, and pause training, as there is no room "
                                  "for a snapshot of {} on each rank",
                                  format_bytes(decision.snapshot_bytes))
                    : "saves will be in the background, as this plan has room for a snapshot");
  }
  step_seconds_ = 0;
}

void Reporter::check(int64_t step, double seconds) {
  record("plan_check", {{"step", step}, {"predicted_seconds", predicted_seconds_}, {"seconds", seconds}});
  say(fmt::format("A step takes {}, where {} was predicted", format_seconds(seconds),
                  format_seconds(predicted_seconds_)));
}

void Reporter::profile(const ClusterProfiler& profiler) {
  if (!metrics_) {
    return;
  }
  try {
    const std::string remark = profiler.save(metrics_->path().parent_path() / "profile.json");
    if (!remark.empty()) {
      note(remark);
    }
  } catch (const Error& error) {
    warn(error.what());
  }
}

void Reporter::traces(const TracedStep& traced, bool is_asked_for) {
  if (!metrics_) {
    return;
  }
  const std::filesystem::path folder = metrics_->path().parent_path();
  try {
    write_traced_step(folder, traced);
  } catch (const Error& error) {
    warn(error.what());
  }
  if (!is_asked_for) {
    return;
  }
  write_text(folder / "trace-measured.json", trace_text(traced.measured));
  write_text(folder / "trace-predicted.json", trace_text(traced.predicted));
  say(fmt::format("Step {} is traced in trace-measured.json and trace-predicted.json, in {}", traced.step,
                  folder.string()));
}

void Reporter::attention(const std::vector<std::string>& back_ends) {
  if (!back_ends.empty()) {
    say(fmt::format("Attention runs on {}", fmt::join(back_ends, " and ")));
  }
}

void Reporter::step(const StepResult& result, const Plan& plan) {
  if (!metrics_) {
    return;
  }
  Json fields{{"step", result.step},           {"loss", result.loss},
              {"grad_norm", result.grad_norm}, {"lr", result.lr},
              {"seconds", result.seconds},     {"samples", result.samples},
              {"tokens", result.targets},      {"world", world_},
              {"plan", to_json(plan)},         {"peak_bytes", result.peak_bytes}};
  if (result.loss_scale) {
    fields.update({{"loss_scale", *result.loss_scale}, {"skipped", result.skipped}});
  }
  if (result.allocator_retries > 0) {
    fields["allocator_retries"] = result.allocator_retries;
  }
  record("step", fields);
  watch_allocator(result);
  if (result.skipped) {
    say(fmt::format("Step {} overflowed fp16 at a loss scale of {}, so it changes no weights{}", result.step,
                    result.loss_scale.value_or(1), has_fixed_scale_ ? "" : ", and the scale is halved"));
  }
  step_seconds_ = step_seconds_ == 0 ? result.seconds : 0.8 * step_seconds_ + 0.2 * result.seconds;
  // A terminal has one line rewritten; a log gets a line now and then.
  const bool is_asked_for = print_every_ > 0 && result.step % print_every_ == 0;
  const bool is_time =
      !since_progress_ ||
      (on_terminal_ ? since_progress_->seconds() > 0.1 : print_every_ == 0 && since_progress_->seconds() > 5);
  if (is_asked_for || is_time || result.step == steps_) {
    show_progress(result, is_asked_for);
  }
  if (result.breakdown) {
    show_breakdown(result.step, *result.breakdown);
  }
}

// A new plan's first step may well need one.
void Reporter::watch_allocator(const StepResult& result) {
  constexpr int steps_to_be_sure = 5;
  if (result.allocator_retries == 0 || ++steps_with_retries_ != steps_to_be_sure) {
    return;
  }
  warn(fmt::format(
      "in {} a GPU's allocator has had to empty its cache to find memory, which stalls the GPU.\n  Lower "
      "parallel.micro_batch, or raise parallel.recompute.",
      counted(steps_to_be_sure, "step")));
}

void Reporter::show_breakdown(int64_t step, const Breakdown& parts) {
  record("breakdown", {{"step", step},
                       {"forward_seconds", parts.forward},
                       {"backward_seconds", parts.backward},
                       {"waiting_seconds", parts.waiting},
                       {"update_seconds", parts.update}});
  say(fmt::format("Time in step {}: forward {}, backward {}, waiting {}, update {}", step,
                  format_seconds(parts.forward), format_seconds(parts.backward),
                  format_seconds(parts.waiting), format_seconds(parts.update)));
}

void Reporter::show_progress(const StepResult& result, bool is_kept) {
  const std::string line =
      fmt::format("step {}/{}  loss {:.4f}  {} {}/s  {} left", result.step, steps_, result.loss,
                  format_count(std::llround(
                      static_cast<double>(counts_tokens_ ? result.targets : result.samples) / step_seconds_)),
                  counts_tokens_ ? "tokens" : "samples",
                  format_clock(static_cast<double>(steps_ - result.step) * step_seconds_));
  const std::scoped_lock lock(mutex_);
  progress_is_showing_ = on_terminal_ && !is_kept;
  if (on_terminal_) {
    print_over_line(line);
  } else {
    print(line);
  }
  if (!progress_is_showing_) {
    print("\n");
  }
  since_progress_.emplace();
}

void Reporter::evaluation(int64_t step, const Evaluation& result) {
  Json fields{{"step", step}, {"loss", result.loss}};
  if (result.accuracy) {
    fields["accuracy"] = *result.accuracy;
  }
  record("eval", fields);
  say(fmt::format("Validation loss after step {}: {:.4f}{}", step, result.loss,
                  result.accuracy ? fmt::format(", accuracy {:.2f}%", 100 * *result.accuracy) : ""));
}

void Reporter::divergence(const StepResult& result, const LossTrend& trend,
                          std::optional<int64_t> kept_step) {
  Json fields{{"step", result.step}, {"loss", result.loss}, {"lowest_loss", trend.lowest}};
  if (kept_step) {
    fields["kept_step"] = *kept_step;
  }
  record("divergence", fields);
  warn(fmt::format(
      "the loss has diverged: it is {:.4g} at step {}, and was about {:.4g} until step {}.\n  {}",
      result.loss, result.step, trend.lowest, trend.last_good_step,
      kept_step ? fmt::format("Training goes on, and the checkpoint of step {0} is kept for good. To go back "
                              "to it, lower optimizer.lr and add --resume-from {0}.",
                              *kept_step)
                : "Training goes on. There is no checkpoint from before that; lower optimizer.lr, and add "
                  "--restart."));
}

void Reporter::checkpoint(const Saved& saved) {
  record("checkpoint", {{"step", saved.step},
                        {"pause_seconds", saved.pause_seconds},
                        {"bytes", saved.bytes},
                        {"seconds", saved.seconds},
                        {"shared_dir", saved.is_in_shared_dir},
                        {"branch", saved.branch}});
  say(fmt::format(
      "Saved step {} ({} in {}{}){}", saved.step, format_bytes(saved.bytes), format_seconds(saved.seconds),
      saved.pause_seconds < 0.99 * saved.seconds ? ", pausing for " + format_seconds(saved.pause_seconds)
                                                 : "",
      saved.is_in_shared_dir ? ", in the shared folder too" : ""));
}

void Reporter::failed_save(int64_t step, const std::string& cause) {
  record("checkpoint_failed", {{"step", step}, {"error", cause}});
}

void Reporter::stop(int64_t step, int signal, bool abandons_work) {
  record("stop", {{"step", step}, {"signal", stop_signal_name(signal)}, {"abandoned", abandons_work}});
  if (abandons_work) {
    note("the work in progress is abandoned, to stop within checkpoint.grace");
  }
}

void Reporter::finish(int64_t step) {
  if (!metrics_) {
    return;
  }
  try {
    metrics_->flush();
  } catch (const Error& error) {
    if (!copies_) {
      throw;
    }
    warn(fmt::format("{}\n  The other nodes have the metrics, in history.jsonl.", error.what()));
  }
  if (since_progress_) {
    say(fmt::format("Done in {}. Metrics are in {}", format_clock(since_start_.seconds()),
                    metrics_->path().string()));
  } else {
    say(fmt::format(
        "Nothing to do: step {} is already reached. To train on, raise train.steps or train.epochs.", step));
  }
}

}  // namespace braid

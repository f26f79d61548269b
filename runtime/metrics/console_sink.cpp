#include "runtime/metrics/console_sink.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <cmath>

#include "runtime/metrics/wording.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::runtime {

// Not isatty: mpirun gives each rank a pseudo-terminal even when its own output goes to a log. Only the
// user's real terminal has a foreground process group for this process to ask about. An agent, which passes
// the output on, asks for its workers.
ConsoleSink::ConsoleSink()
    : on_terminal_(::tcgetpgrp(STDOUT_FILENO) > 0 || environment_variable("BRAID_TERMINAL")) {}

void ConsoleSink::handle(const Event& event) {
  std::visit([this](const auto& each) { show(each); }, event);
}

void ConsoleSink::end_progress_line() {
  if (std::exchange(progress_is_showing_, false)) {
    print("\n");
  }
}

void ConsoleSink::print_line(const std::string& line) {
  end_progress_line();
  print(line + "\n");
}

void ConsoleSink::show(const Note& event) { print_line("Note: " + event.sentence + "."); }

void ConsoleSink::show(const Warning& event) {
  end_progress_line();
  print_error("Warning: " + event.message + "\n");
}

void ConsoleSink::show(const ExitMessage& event) {
  if (!event.message.empty()) {
    end_progress_line();
    print_error("braid: " + event.message + "\n");
  }
}

void ConsoleSink::show(const TrainingStarted& event) {
  run_ = event;
  const std::string trained = event.trained_parameters == event.parameters
                                  ? ""
                                  : fmt::format(", {} trained", format_count(event.trained_parameters));
  print_line(fmt::format("Training {} ({}{}) in {}: {} of {}, on {}{} with {} each", event.family,
                         counted(event.parameters, "parameter"), trained, name_of(event.precision),
                         counted(event.steps, "step"), counted(event.batch, "sample"),
                         counted(event.ranks, "rank"),
                         event.nodes > 1 ? " across " + counted(event.nodes, "node") : "",
                         event.gpu ? "1 " + *event.gpu : counted(event.threads, "thread")));
}

void ConsoleSink::show(const Resumed& event) {
  print_line(event.step > 0
                 ? fmt::format("Resuming after step {} from {}", event.step, event.checkpoint.string())
                 : "Starting again from step 0, as nothing had been saved");
  if (event.lost_steps > 0) {
    print_line(fmt::format("  {} {} lost, and will be trained again", counted(event.lost_steps, "step"),
                           event.lost_steps == 1 ? "is" : "are"));
  }
  for (const std::string& difference : event.differences) {
    print_line("  " + difference);
  }
}

void ConsoleSink::show(const PlanChosen& event) {
  const planner::Decision& decision = event.decision;
  const parallel::Plan& plan = decision.choice.plan;
  if (decision.cause == planner::DecisionCause::trial && !run_.prints_candidates) {
    if (decision.trial_number == 1) {
      print_line(fmt::format("From step {}, the plans that may be the fastest take turns", event.step + 1));
    }
    return;
  }
  if (run_.prints_candidates && !decision.shortlist.empty()) {
    print_line(fmt::format("  {:>10}  {:>6}  {:>10}  {:>8}  plan", "step", "+/-", "memory", "measured"));
    for (const planner::ShortlistEntry& entry : decision.shortlist) {
      print_line(fmt::format("  {:>10}  {:>5.1f}%  {:>10}  {:>8}  {}", format_seconds(entry.seconds),
                             100 * entry.deviation, format_bytes(entry.peak_bytes), entry.measured_steps,
                             to_string(entry.plan)));
    }
  }
  print_line(fmt::format("Plan from step {}: {} ({})", event.step + 1, to_string(plan), decision.reason));
  if (const int idle = run_.ranks - plan.ranks(); idle > 0 && !decision.constraints.rank_order) {
    show(Note{fmt::format("this leaves {} idle, as no plan on more of them fits in memory",
                          counted(idle, "rank"))});
  }
  const bool lacks_room = decision.snapshot_bytes > 0 && !decision.snapshot_fits;
  if (std::exchange(saves_pause_, lacks_room) != lacks_room) {
    show(Note{lacks_room
                  ? fmt::format("saves will be in the foreground, and pause training, as there is no room "
                                "for a snapshot of {} on each rank",
                                format_bytes(decision.snapshot_bytes))
                  : "saves will be in the background, as this plan has room for a snapshot"});
  }
  step_seconds_ = 0;
}

void ConsoleSink::show(const PlanChecked& event) {
  print_line(fmt::format("A step takes {}, where {} was predicted", format_seconds(event.seconds),
                         format_seconds(event.predicted_seconds)));
}

void ConsoleSink::show(const AttentionChosen& event) {
  if (!event.back_ends.empty()) {
    print_line(fmt::format("Attention runs on {}", fmt::join(event.back_ends, " and ")));
  }
}

void ConsoleSink::show(const StepFinished& event) {
  constexpr int steps_with_retries_to_warn = 5;  // A new plan's first step may well need one.
  const StepResult& result = event.result;
  if (result.allocator_retries > 0 && ++steps_with_retries_ == steps_with_retries_to_warn) {
    show(Warning{fmt::format(
        "in {} a GPU's allocator has had to empty its cache to find memory, which stalls the GPU.\n  Lower "
        "parallel.micro_batch, or raise parallel.recompute.",
        counted(steps_with_retries_to_warn, "step"))});
  }
  if (result.skipped) {
    print_line(fmt::format("Step {} overflowed fp16 at a loss scale of {}, so it changes no weights{}",
                           result.step, result.loss_scale.value_or(1),
                           run_.has_fixed_loss_scale ? "" : ", and the scale is halved"));
  }
  // Batches differ in length, so the rate needs the mean of the same steps' tokens.
  const double weight = step_seconds_ == 0 ? 1 : 0.2;
  step_seconds_ = std::lerp(step_seconds_, result.seconds, weight);
  step_tokens_ = std::lerp(step_tokens_, static_cast<double>(result.input_tokens), weight);
  StepFinished smoothed = event;
  smoothed.result.input_tokens = std::llround(step_tokens_);
  show_progress(smoothed);
}

// A terminal has one line rewritten; a log gets a line now and then.
void ConsoleSink::show_progress(const StepFinished& event) {
  constexpr int64_t most_columns = 120;
  constexpr double terminal_interval = 0.1;
  constexpr double log_interval = 5;
  const StepResult& result = event.result;
  const bool is_asked_for = run_.print_every > 0 && result.step % run_.print_every == 0;
  const bool is_time =
      !since_progress_ || (on_terminal_ ? since_progress_->seconds() > terminal_interval
                                        : run_.print_every == 0 && since_progress_->seconds() > log_interval);
  if (!is_asked_for && !is_time && result.step != run_.steps) {
    return;
  }
  // A line that wraps could not be rewritten.
  const int64_t columns = on_terminal_ ? std::min(most_columns, terminal_columns() - 1) : most_columns;
  const std::string line = progress_line(run_, event, step_seconds_, columns);
  if (on_terminal_) {
    print_over_line(line);
  } else {
    print(line);
  }
  progress_is_showing_ = on_terminal_ && !is_asked_for;
  if (!progress_is_showing_) {
    print("\n");
  }
  since_progress_.emplace();
}

void ConsoleSink::show(const StepBrokenDown& event) {
  const Breakdown& parts = event.seconds;
  print_line(fmt::format("Time in step {}: forward {}, backward {}, waiting {}, update {}", event.step,
                         format_seconds(parts.forward), format_seconds(parts.backward),
                         format_seconds(parts.waiting), format_seconds(parts.update)));
}

void ConsoleSink::show(const StepTraced& event) {
  print_line(fmt::format("Step {} is traced in trace-measured.json and trace-predicted.json, in {}",
                         event.step, event.folder.string()));
}

void ConsoleSink::show(const Evaluated& event) {
  const Evaluation& result = event.result;
  print_line(fmt::format("Validation loss {}: {}",
                         event.step == 0 ? "before training" : fmt::format("after step {}", event.step),
                         describe_score(result, result)));
  if (result.sources.size() == 1) {
    return;
  }
  for (const auto& [name, score] : result.sources) {
    print_line(fmt::format("  {}: {}", name.files, describe_score(score, result)));
  }
}

void ConsoleSink::show(const LossDiverged& event) {
  const std::string advice =
      event.kept_step ? fmt::format(
                            "The checkpoint of step {0} is kept for good. To go back "
                            "to it, lower optimizer.lr and add --resume-from {0}.",
                            *event.kept_step)
                      : "There is no checkpoint from before that; lower optimizer.lr, and add --restart.";
  show(
      Warning{fmt::format("the loss has diverged: it is {:.4g} at step {}, and was about {:.4g} until step "
                          "{}.\n  Training goes on. {}",
                          event.loss, event.step, event.trend.lowest, event.trend.last_good_step, advice)});
}

void ConsoleSink::show(const checkpoints::CheckpointSaved& event) {
  const bool is_in_background = event.pause_seconds < 0.99 * event.seconds;
  print_line(fmt::format("Saved step {} ({} in {}{}){}", event.step, format_bytes(event.bytes),
                         format_seconds(event.seconds),
                         is_in_background ? ", pausing for " + format_seconds(event.pause_seconds) : "",
                         event.is_in_shared_dir ? ", in the shared folder too" : ""));
}

void ConsoleSink::show(const checkpoints::CheckpointUploaded& event) {
  print_line(fmt::format("Uploaded step {} to {} ({} in {})", event.step, event.dir.string(),
                         format_bytes(event.bytes), format_seconds(event.seconds)));
}

void ConsoleSink::show(const checkpoints::Preempted& event) {
  if (event.abandons_work) {
    show(Note{"the work in progress is abandoned, to stop within checkpoint.grace"});
  }
}

void ConsoleSink::show(const TrainingFinished& event) {
  if (since_progress_) {
    print_line(fmt::format("Done in {}. Metrics are in {}", format_clock(since_start_.seconds()),
                           event.metrics.string()));
  } else {
    print_line(fmt::format(
        "Nothing to do: step {} is already reached. To train on, raise train.steps or train.epochs.",
        event.step));
  }
}

}  // namespace braid::runtime

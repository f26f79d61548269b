#include "runtime/reporter.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <set>

#include "planner/json.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

void record(std::optional<File>& metrics, const char* event, const Json& fields) {
  if (!metrics) return;
  Json line{
      {"event", event},
      {"time", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count()}};
  line.update(fields);
  metrics->write(line.dump() + "\n");
}

}  // namespace

// Not isatty: mpirun gives each rank a pseudo-terminal even when its own output goes to a log. Only the
// user's real terminal has a foreground process group for this process to ask about.
Reporter::Reporter(const std::filesystem::path& output_dir) : on_terminal_(::tcgetpgrp(STDOUT_FILENO) > 0) {
  make_folder(output_dir);
  metrics_.emplace(output_dir / "metrics.jsonl", File::Mode::append);
}

Reporter::~Reporter() {
  if (progress_is_showing_) std::puts("");
}

void Reporter::say(const std::string& line) {
  if (metrics_) print((std::exchange(progress_is_showing_, false) ? "\n" : "") + line + "\n");
}

void Reporter::start(const Job& job, const ModelSpec& spec, const Placement& placement,
                     const Resources& resources, int64_t steps) {
  world_ = static_cast<int>(resources.nodes.size());
  steps_ = steps;
  const bool on_gpus = placement.device->is_gpu();
  const std::set nodes(resources.nodes.begin(), resources.nodes.end());
  say(fmt::format("Training {} ({}) in {}: {} of {}, on {}{} with {} each", job.model.family,
                  counted(spec.parameter_count(), "parameter"), name_of(spec.precision),
                  counted(steps, "step"), counted(job.train.batch, "sample"), counted(world_, "rank"),
                  nodes.size() > 1 ? " across " + counted(std::ssize(nodes), "node") : "",
                  !on_gpus ? counted(resources.threads, "thread") : "1 " + placement.device->name()));
  if (!placement.why_no_gpu.empty()) say("Note: training on CPUs, as " + placement.why_no_gpu + ".");
  if (resources.unbound_cores > 0 && !on_gpus) {
    say(fmt::format(
        "Note: the ranks are bound so as to leave {} idle. Under mpirun, --bind-to none uses them all.",
        counted(resources.unbound_cores, "core")));
  }
  if (const int64_t least = std::ranges::min(resources.memory_bytes); job.parallel.memory_limit > least) {
    say(
        fmt::format("Note: parallel.memory_limit is more than a rank's share of its machine, so that share "
                    "of {} applies.",
                    format_bytes(least)));
  }
}

void Reporter::resume(int64_t step, const std::filesystem::path& checkpoint) {
  record(metrics_, "resume", {{"step", step}, {"world", world_}});
  say(fmt::format("Resuming after step {} from {}", step, checkpoint.string()));
}

void Reporter::plan(int64_t step, const Decision& decision, Pause pause) {
  const Candidate& choice = decision.choice;
  predicted_seconds_ = choice.seconds();
  record(metrics_, "plan",
         {{"step", step},
          {"plan", to_json(choice.plan)},
          {"reason", decision.reason},
          {"predicted_seconds", choice.seconds()},
          {"predicted_peak_bytes", choice.memory.total()},
          {"switch_seconds", pause.switch_seconds},
          {"predicted_switch_bytes", decision.switch_bytes},
          {"planning_seconds", pause.planning_seconds}});
  if (!decision.shortlist.empty()) {
    say(fmt::format("The best plans, predicted from the profile:\n  {:>10}  {:>10}  plan", "step", "memory"));
  }
  for (const Candidate& candidate : decision.shortlist) {
    say(fmt::format("  {:>10}  {:>10}  {}", format_seconds(candidate.seconds()),
                    format_bytes(candidate.memory.total()), to_string(candidate.plan)));
  }
  say(fmt::format("Plan from step {}: {} ({})", step + 1, to_string(choice.plan), decision.reason));
  if (const int idle = world_ - choice.plan.ranks(); idle > 0 && !decision.pins.rank_order) {
    say(fmt::format("Note: this leaves {} idle, as no plan on more of them fits in memory.",
                    counted(idle, "rank")));
  }
  step_seconds_ = 0;
}

void Reporter::check(int64_t step, double seconds) {
  record(metrics_, "plan_check",
         {{"step", step}, {"predicted_seconds", predicted_seconds_}, {"seconds", seconds}});
  say(fmt::format("A step takes {}, where {} was predicted", format_seconds(seconds),
                  format_seconds(predicted_seconds_)));
}

void Reporter::profile(const Navigator& navigator) {
  if (!metrics_) return;
  const std::string note = navigator.save(metrics_->path().parent_path() / "profile.json");
  if (!note.empty()) say("Note: " + note + ".");
}

void Reporter::traces(int64_t step, const std::vector<Timeline>& measured,
                      const std::vector<Timeline>& predicted) {
  if (!metrics_) return;
  const std::filesystem::path folder = metrics_->path().parent_path();
  write_text(folder / "trace-measured.json", trace_text(measured));
  write_text(folder / "trace-predicted.json", trace_text(predicted));
  say(fmt::format("Step {} is traced in trace-measured.json and trace-predicted.json, in {}", step,
                  folder.string()));
}

void Reporter::step(const StepResult& result, const Plan& plan) {
  if (!metrics_) return;
  Json fields{{"step", result.step},           {"loss", result.loss},
              {"grad_norm", result.grad_norm}, {"lr", result.lr},
              {"seconds", result.seconds},     {"samples", result.samples},
              {"tokens", result.targets},      {"world", world_},
              {"plan", to_json(plan)},         {"peak_bytes", result.peak_bytes}};
  if (result.loss_scale) fields.update({{"loss_scale", *result.loss_scale}, {"skipped", result.skipped}});
  record(metrics_, "step", fields);
  if (result.skipped) {
    say(fmt::format(
        "Step {} overflowed fp16 at a loss scale of {}, so it changes no weights, and the scale is halved",
        result.step, result.loss_scale.value_or(1)));
  }
  step_seconds_ = step_seconds_ == 0 ? result.seconds : 0.8 * step_seconds_ + 0.2 * result.seconds;
  // A terminal has one line rewritten; a log gets a line now and then.
  if (!since_progress_ || since_progress_->seconds() > (on_terminal_ ? 0.1 : 5) || result.step == steps_) {
    show_progress(result);
  }
}

void Reporter::show_progress(const StepResult& result) {
  const std::string line =
      fmt::format("step {}/{}  loss {:.4f}  {} tokens/s  {} left", result.step, steps_, result.loss,
                  format_count(std::llround(static_cast<double>(result.targets) / step_seconds_)),
                  format_clock(static_cast<double>(steps_ - result.step) * step_seconds_));
  print(on_terminal_ ? "\r" + line + "\033[K" : line + "\n");
  progress_is_showing_ = on_terminal_;
  since_progress_.emplace();
}

void Reporter::evaluation(int64_t step, double loss) {
  record(metrics_, "eval", {{"step", step}, {"loss", loss}});
  say(fmt::format("Validation loss after step {}: {:.4f}", step, loss));
}

void Reporter::checkpoint(int64_t step, double pause_seconds, int64_t bytes) {
  record(metrics_, "checkpoint", {{"step", step}, {"pause_seconds", pause_seconds}, {"bytes", bytes}});
  say(fmt::format("Saved step {} ({} in {})", step, format_bytes(bytes), format_seconds(pause_seconds)));
}

void Reporter::finish(int64_t step) {
  if (!metrics_) return;
  if (since_progress_) {
    say(fmt::format("Done in {}. Metrics are in {}", format_clock(since_start_.seconds()),
                    metrics_->path().string()));
  } else {
    say(fmt::format(
        "Nothing to do: step {} is already reached. To train on, raise train.steps or train.epochs.", step));
  }
}

}  // namespace braid

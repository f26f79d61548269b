#include "launch/agent/worker.h"

#include <fmt/chrono.h>
#include <sys/wait.h>

#include "launch/net/codec.h"
#include "support/crash.h"
#include "support/signals.h"
#include "support/text.h"

namespace braid::launch {
namespace {

constexpr size_t max_buffered_bytes = 1 << 20;
constexpr size_t max_quoted_bytes = 2000;

void append_within(std::string& text, std::string_view more, size_t limit) {
  text += more;
  if (text.size() > limit) {
    text.erase(0, text.size() - limit);
  }
}

}  // namespace

struct Worker::Pipes {
  PipeEnds channel = make_socket_pair();
  PipeEnds output = make_pipe();
  PipeEnds error = make_pipe();

  Process::Spec connect(Process::Spec spec) const {
    spec.streams = {spec.streams[0], output.writer.number(), error.writer.number()};
    spec.worker_channel = channel.writer.number();
    spec.variables[channel_variable] = std::to_string(channel.writer.number());
    return spec;
  }
};

Worker::Worker(const SharedContext& context, Process::Spec spec, const WorkerConfig& worker_config, int slot)
    : Worker(context, std::move(spec), Pipes(), slot) {
  connection_->on_message([this](const std::string& bytes) { on_message(bytes); });
  connection_->send(encode(ToWorker(worker_config)));
}

Worker::Worker(const SharedContext& context, Process::Spec spec, Pipes pipes, int slot)
    : context_(context),
      slot_(slot),
      process_(pipes.connect(std::move(spec))),
      watchdog_(process_.id(), context.loop.now()),
      connection_(Connection::adopt(context.loop, pipes.channel.reader.release())),
      standard_output_(context.loop, std::move(pipes.output.reader),
                       [this](std::string_view text) { take_output(text, false); }),
      standard_error_(context.loop, std::move(pipes.error.reader),
                      [this](std::string_view text) { take_output(text, true); }) {}

void Worker::assign_rank(const RankAssignment& rank_assignment) {
  rank_ = rank_assignment.rank;
  connection_->send(encode(ToWorker(rank_assignment)));
  watchdog_ = Watchdog(process_.id(), context_.loop.now());
  if (readiness_ && !readiness_->findings.log_folder.empty()) {
    log_path_ = std::filesystem::path(readiness_->findings.log_folder) /
                fmt::format("rank-{}.log", rank_assignment.rank);
  }
  if (rank_assignment.rank == 0 || log_path_.empty()) {
    context_.output.print_error(std::exchange(unseen_errors_, {}));
  }
  unlogged_.insert(0, fmt::format("--- {:%F %T} UTC, generation {}: {} of {}, process {}\n",
                                  fmt::gmtime(std::time(nullptr)), rank_assignment.generation.number, title(),
                                  counted(std::ssize(rank_assignment.addresses), "rank"), process_.id()));
}

void Worker::signal(int number) { connection_->send(encode(ToWorker(Signal{number}))); }

void Worker::on_message(const std::string& bytes) {
  dispatch<FromWorker>(
      bytes,
      [&](const Readiness& readiness) {
        readiness_ = readiness;
        context_.on_change();
      },
      [&](const Heartbeat& heartbeat) {
        watchdog_.on_heartbeat(heartbeat, context_.loop.now());
        if (heartbeat.has_begun) {
          open_log();
        }
      },
      [&](const Signal& signal) { context_.on_signal(signal.number); },
      [&](const WorkerOutcome& outcome) { reported_outcome_ = outcome; });
}

// If a command ends before it has a rank, as --help does, the first slot's output is shown.
void Worker::take_output(std::string_view text, bool is_error) {
  if (text.empty()) {
    return;
  }
  AgentOutput& output = context_.output;
  if (log_) {
    output.log(log_, text);
  } else {
    append_within(unlogged_, text, max_buffered_bytes);
  }
  if (!is_error) {
    if (rank_.value_or(slot_) == 0) {
      output.print(text);
    }
  } else if (rank_ == 0 || (rank_ && log_path_.empty())) {
    output.print_error(text);
  } else {
    append_within(unseen_errors_, text, max_quoted_bytes);
  }
}

void Worker::open_log() {
  if (log_ || log_path_.empty()) {
    return;
  }
  log_ = context_.output.log_file(log_path_, readiness_.value_or(Readiness()).findings.withheld);
  context_.output.log(log_, std::exchange(unlogged_, {}));
}

void Worker::check(const LaunchPolicy& policy) {
  if (outcome_) {
    return;
  }
  if (const auto status = process_.poll()) {
    connection_->read_now();
    standard_output_.drain();
    standard_error_.drain();
    return end(outcome_of(*status));
  }
  if (const auto problem = watchdog_.check(policy, context_.loop.now())) {
    kill();
    end({.kind = WorkerOutcome::Kind::failure,
         .status = 1,
         .message = title() + " " + *problem,
         .is_hang = true});
  }
}

std::optional<StallLocation> Worker::stall_location() const {
  const double now = context_.loop.now();
  if (!rank_ || watchdog_.seconds_without_progress(now) < 0.5) {
    return std::nullopt;
  }
  const Heartbeat& heartbeat = watchdog_.heartbeat();
  return StallLocation{.rank = *rank_,
                       .activity = heartbeat.activity,
                       .is_waiting = watchdog_.is_waiting(now),
                       .awaited = heartbeat.awaited};
}

void Worker::end(WorkerOutcome outcome) {
  const bool is_own_failure = outcome.kind == WorkerOutcome::Kind::failure && !outcome.is_agreed;
  if (is_own_failure) {
    open_log();
  }
  if (log_ && !outcome.message.empty()) {
    context_.output.log(log_, outcome.message + "\n");
  }
  if (is_own_failure && !unseen_errors_.empty()) {
    outcome.message += "\n  Its last output:";
    for (const std::string& line : split_at(unseen_errors_, "\n")) {
      outcome.message += line.empty() ? "" : "\n    " + line;
    }
  }
  if (is_own_failure && log_) {
    outcome.message += "\n  Its log is " + log_path_.string();
  }
  outcome_ = std::move(outcome);
}

WorkerOutcome Worker::outcome_of(int status) const {
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    const bool lacked_memory = signal == SIGKILL && watchdog_.has_memory_run_out();
    return {.kind = WorkerOutcome::Kind::failure,
            .status = 1,
            .message =
                fmt::format("{} {}{}", title(), lacked_memory ? explain_memory_kill() : explain_death(signal),
                            last_seen(display_name(context_.node), watchdog_.heartbeat().activity))};
  }
  const int code = WEXITSTATUS(status);
  if (code == 0) {
    return {};
  }
  if (reported_outcome_) {
    WorkerOutcome outcome = *reported_outcome_;
    if (rank_ && !outcome.is_agreed) {
      outcome.message = fmt::format("on {}: {}", title(), outcome.message);
    }
    return outcome;
  }
  if (code > static_cast<int>(status_after(0))) {
    return {.kind = WorkerOutcome::Kind::stopped, .status = code};
  }
  return {.kind = WorkerOutcome::Kind::failure,
          .status = 1,
          .message = fmt::format("{} exited with status {}", title(), code)};
}

std::string Worker::title() const {
  const std::string& node = context_.node;
  if (node.empty()) {
    return fmt::format("rank {}", rank_.value_or(slot_));
  }
  return rank_ ? fmt::format("rank {} on {}", *rank_, node) : fmt::format("a new worker on {}", node);
}

}  // namespace braid::launch

#include "launch/agent/worker.h"

#include <fmt/chrono.h>
#include <sys/wait.h>

#include "launch/net/codec.h"
#include "support/crash.h"
#include "support/signals.h"
#include "support/text.h"

namespace braid {
namespace {

constexpr size_t most_held_bytes = 1 << 20;
constexpr size_t most_quoted_bytes = 2000;

void append_within(std::string& text, std::string_view more, size_t limit) {
  text += more;
  if (text.size() > limit) {
    text.erase(0, text.size() - limit);
  }
}

}  // namespace

struct Worker::Plumbing {
  Ends channel = make_socket_pair();
  Ends output = make_pipe();
  Ends error = make_pipe();

  Process::CorpusRequirements connect(Process::CorpusRequirements recipe) const {
    recipe.streams = {recipe.streams[0], output.writer.number(), error.writer.number()};
    recipe.worker_channel = channel.writer.number();
    recipe.variables[channel_variable] = std::to_string(channel.writer.number());
    return recipe;
  }
};

Worker::Worker(const Surroundings& surroundings, Process::CorpusRequirements recipe,
               const WorkerConfig& worker_config, int slot)
    : Worker(surroundings, std::move(recipe), Plumbing(), slot) {
  link_->on_message([this](const std::string& bytes) { hear(bytes); });
  link_->send(encode(ToWorker(worker_config)));
}

Worker::Worker(const Surroundings& surroundings, Process::CorpusRequirements recipe, Plumbing plumbing,
               int slot)
    : surroundings_(surroundings),
      slot_(slot),
      process_(plumbing.connect(std::move(recipe))),
      watchdog_(process_.id(), surroundings.loop.now()),
      link_(Connection::adopt(surroundings.loop, plumbing.channel.reader.release())),
      standard_output_(surroundings.loop, std::move(plumbing.output.reader),
                       [this](std::string_view text) { take_output(text, false); }),
      standard_error_(surroundings.loop, std::move(plumbing.error.reader),
                      [this](std::string_view text) { take_output(text, true); }) {}

void Worker::seat(const RankAssignment& rank_assignment) {
  rank_ = rank_assignment.rank;
  link_->send(encode(ToWorker(rank_assignment)));
  watchdog_ = Watchdog(process_.id(), surroundings_.loop.now());
  if (readiness_ && !readiness_->findings.log_folder.empty()) {
    log_path_ = std::filesystem::path(readiness_->findings.log_folder) /
                fmt::format("rank-{}.log", rank_assignment.rank);
  }
  if (rank_assignment.rank == 0 || log_path_.empty()) {
    surroundings_.output.print_error(std::exchange(unseen_errors_, {}));
  }
  unlogged_.insert(0, fmt::format("--- {:%F %T} UTC, generation {}: {} of {}, process {}\n",
                                  fmt::gmtime(std::time(nullptr)), rank_assignment.generation.number, title(),
                                  counted(std::ssize(rank_assignment.addresses), "rank"), process_.id()));
}

void Worker::signal(int number) { link_->send(encode(ToWorker(Signal{number}))); }

void Worker::hear(const std::string& bytes) {
  dispatch<FromWorker>(
      bytes,
      [&](const Readiness& readiness) {
        readiness_ = readiness;
        surroundings_.take_news();
      },
      [&](const Heartbeat& pulse) {
        watchdog_.feel(pulse, surroundings_.loop.now());
        if (pulse.has_begun) {
          open_log();
        }
      },
      [&](const Signal& signal) { surroundings_.take_signal(signal.number); },
      [&](const Outcome& outcome) { last_words_ = outcome; });
}

// A command that never meets the others, such as --help, speaks through the first slot.
void Worker::take_output(std::string_view text, bool is_error) {
  if (text.empty()) {
    return;
  }
  Output& output = surroundings_.output;
  log_ ? output.log(log_, text) : append_within(unlogged_, text, most_held_bytes);
  if (!is_error) {
    if (rank_.value_or(slot_) == 0) {
      output.print(text);
    }
  } else if (rank_ == 0 || (rank_ && log_path_.empty())) {
    output.print_error(text);
  } else {
    append_within(unseen_errors_, text, most_quoted_bytes);
  }
}

void Worker::open_log() {
  if (log_ || log_path_.empty()) {
    return;
  }
  log_ = surroundings_.output.log_file(log_path_, readiness_.value_or(Readiness()).findings.withheld);
  surroundings_.output.log(log_, std::exchange(unlogged_, {}));
}

void Worker::check(const Rules& rules) {
  if (outcome_) {
    return;
  }
  if (const auto status = process_.poll()) {
    link_->catch_up();
    standard_output_.drain();
    standard_error_.drain();
    return end(outcome_of(*status));
  }
  if (const auto trouble = watchdog_.look(rules, surroundings_.loop.now())) {
    kill();
    end({.kind = Outcome::Kind::failure, .status = 1, .message = title() + " " + *trouble, .is_hang = true});
  }
}

std::optional<StallLocation> Worker::stall_location() const {
  const double now = surroundings_.loop.now();
  if (!rank_ || watchdog_.seconds_without_progress(now) < 0.5) {
    return std::nullopt;
  }
  const Heartbeat& vitals = watchdog_.vitals();
  return StallLocation{*rank_, vitals.activity, watchdog_.is_waiting(now), vitals.awaited};
}

void Worker::end(Outcome outcome) {
  const bool is_own_failure = outcome.kind == Outcome::Kind::failure && !outcome.is_agreed;
  if (is_own_failure) {
    open_log();
  }
  if (log_ && !outcome.message.empty()) {
    surroundings_.output.log(log_, outcome.message + "\n");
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

Outcome Worker::outcome_of(int status) const {
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    const bool lacked_memory = signal == SIGKILL && watchdog_.has_memory_run_out();
    return {Outcome::Kind::failure, 1,
            fmt::format("{} {}{}", title(), lacked_memory ? explain_memory_kill() : explain_death(signal),
                        last_seen(display_name(surroundings_.node), watchdog_.vitals().activity))};
  }
  const int code = WEXITSTATUS(status);
  if (code == 0) {
    return {};
  }
  if (last_words_) {
    Outcome outcome = *last_words_;
    if (rank_ && !outcome.is_agreed) {
      outcome.message = fmt::format("on {}: {}", title(), outcome.message);
    }
    return outcome;
  }
  if (code > static_cast<int>(status_after(0))) {
    return {Outcome::Kind::stopped, code};
  }
  return {Outcome::Kind::failure, 1, fmt::format("{} exited with status {}", title(), code)};
}

std::string Worker::title() const {
  const std::string& node = surroundings_.node;
  if (node.empty()) {
    return fmt::format("rank {}", rank_.value_or(slot_));
  }
  return rank_ ? fmt::format("rank {} on {}", *rank_, node) : fmt::format("a new worker on {}", node);
}

}  // namespace braid

#include "launch/worker/agent_client.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launch/net/codec.h"
#include "support/signals.h"

namespace braid::launch {
namespace {

int checked_channel(int descriptor) {
  struct stat status{};
  if (::fstat(descriptor, &status) != 0 || !S_ISSOCK(status.st_mode)) {
    throw bad_input("there is no launcher to talk to; {} is set only by `braid launch`", channel_variable);
  }
  return descriptor;
}

// The agent starts a worker with these signals blocked, so they are blocked in every thread.
int open_signals() {
  const sigset_t set = stop_signal_set();
  return ::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

}  // namespace

AgentClient::AgentClient(int descriptor)
    : connection_(Connection::adopt(loop_, checked_channel(descriptor))),
      signals_(open_signals()),
      heartbeats_(loop_.every(0.1, [this] { send(current_heartbeat()); })),
      signal_watch_(loop_.when_readable(signals_, [this] { forward_signals(); })) {
  ::prctl(PR_SET_NAME, "braid standby");
  connection_->on_message([this](const std::string& bytes) { on_message(bytes); });
  connection_->on_disconnect(
      [](const Disconnect& /*the agent has gone*/) { std::_Exit(static_cast<int>(ExitStatus::failed)); });
  thread_.emplace(loop_);
}

AgentClient::~AgentClient() {
  thread_.reset();
  ::close(signals_);
}

RankAssignment AgentClient::await_rank(const Readiness& readiness) {
  const WaitingForPeers waiting;
  loop_.post([this, readiness] { send(readiness); });
  RankAssignment rank_assignment = rank_assignment_.get_future().get();
  ::prctl(PR_SET_NAME, fmt::format("braid rank {}", rank_assignment.rank).c_str());
  return rank_assignment;
}

void AgentClient::report_outcome(const WorkerOutcome& outcome) {
  thread_.reset();
  WorkerOutcome brief = outcome;
  brief.message.resize(std::min<size_t>(brief.message.size(), 65536));  // It must fit in one write.
  send(current_heartbeat());
  send(brief);
}

void AgentClient::send(const FromWorker& message) { connection_->send(encode(message)); }

void AgentClient::on_message(const std::string& bytes) {
  dispatch<ToWorker>(
      bytes, [&](const WorkerConfig& worker_config) { worker_config_.set_value(worker_config); },
      [&](const RankAssignment& rank_assignment) { rank_assignment_.set_value(rank_assignment); },
      [](const Signal& signal) { request_stop(signal.number); });
}

void AgentClient::forward_signals() {
  for (signalfd_siginfo signal{}; ::read(signals_, &signal, sizeof(signal)) > 0;) {
    send(Signal{static_cast<int>(signal.ssi_signo)});
  }
}

}  // namespace braid::launch

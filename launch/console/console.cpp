#include "launch/console/console.h"

#include <algorithm>
#include <csignal>
#include <set>

#include "launch/agent/signal_watch.h"
#include "launch/net/codec.h"
#include "support/signals.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::launch {
namespace {

constexpr double max_retry_seconds = 30;
// A preempted spot instance lives for up to two minutes after its warning.
constexpr double leave_seconds = 150;
constexpr double shutdown_grace_seconds = 5;
// A machine that shuts down signals both the console and its own agent. Only that node should leave then, so
// the console waits this long before it treats SIGTERM as an order to stop the job.
constexpr double machine_shutdown_seconds = 0.3;

class Console {
 public:
  Console(AgentConfig base_config, const std::vector<Host>& hosts, RemoteShell remote_shell,
          std::optional<HostfileWatch> hostfile)
      : base_config_(std::move(base_config)),
        remote_shell_(std::move(remote_shell)),
        hostfile_(std::move(hostfile)) {
    set_hosts(hosts);
  }

  Shutdown run() {
    const Subscription signals = watch_signals(
        loop_, [this](int signal, bool is_second_ctrl_c) { on_signal(signal, is_second_ctrl_c); });
    const Subscription ticks = loop_.every(0.1, [this] { tick(); });
    const Subscription edits = loop_.every(0.5, [this] { follow_edits(); });
    tick();
    loop_.run();
    return shutdown_.value_or(Shutdown());
  }

 private:
  struct HostState {
    Host host;
    Node node;
    std::unique_ptr<RemoteAgent> remote_agent;
    bool is_listed = true;
    bool is_rejected = false;
    bool has_trained = false;
    bool is_leaving = false;
    bool has_reported = false;  // Its agent has reached the rendezvous.
    bool has_ever_reported = false;
    std::optional<Shutdown> shutdown;
    double due = 0;
    double pause = 0;
  };

  const LaunchPolicy& policy() const { return base_config_.history.policy; }
  bool holds_state(const HostState& state) const {
    return std::ranges::count(base_config_.history.state_holders, state.node.name) > 0;
  }
  int64_t count(bool (*test)(const HostState&)) const {
    return std::ranges::count_if(hosts_, [&](const auto& entry) { return test(entry.second); });
  }
  void send_to_all(const ConsoleCommand& command) {
    for (auto& [name, state] : hosts_) {
      if (state.remote_agent) {
        state.remote_agent->send(command);
      }
    }
  }

  // Suppresses repeats for `quiet_seconds`, as several nodes often send the same text.
  void say(const std::string& text, double quiet_seconds) {
    std::erase_if(muted_until_, [&](const auto& entry) { return entry.second < loop_.now(); });
    if (!text.empty() && muted_until_.emplace(text, loop_.now() + quiet_seconds).second) {
      output_.say(text);
    }
  }

  void set_hosts(const std::vector<Host>& hosts) {
    base_config_.hosts = nodes_of(hosts, base_config_.node.endpoint.port);
    for (auto& [name, state] : hosts_) {
      state.is_listed = std::ranges::count(hosts, name, &Host::name) > 0;
    }
    for (Node& node : base_config_.hosts) {
      HostState& state = hosts_[node.name];
      node.endpoint.host =
          state.node.name.empty() ? remote_shell_.address_of(node.name) : state.node.endpoint.host;
      state.host = hosts[node.node_rank];
      state.node = node;
    }
    send_to_all(base_config_.hosts);
  }

  // If every host has been replaced, the old ones stay until a new one can take their state.
  void remove_unlisted_hosts() {
    const JobHistory& history = base_config_.history;
    const bool has_successor = std::ranges::any_of(hosts_, [&](const auto& entry) {
      return entry.second.is_listed && entry.second.remote_agent &&
             (history.last.has_trained(entry.first) || std::ranges::count(history.spares, entry.first) > 0);
    });
    for (auto& [name, state] : hosts_) {
      if (state.is_listed || !state.remote_agent || state.is_leaving || !has_successor) {
        continue;
      }
      state.is_leaving = true;
      state.remote_agent->send(Leave());
    }
  }

  void follow_edits() {
    try {
      const auto hosts = hostfile_ ? hostfile_->poll() : std::nullopt;
      if (!hosts) {
        return;
      }
      say(fmt::format("the hostfile has changed, and now lists {}", counted(std::ssize(*hosts), "host")), 0);
      // A host that is listed again is retried immediately.
      for (auto& [name, state] : hosts_) {
        if (state.is_listed) {
          continue;
        }
        state.is_rejected = false;
        state.due = 0;
      }
      set_hosts(*hosts);
    } catch (const Error& error) {
      say(error.what(), 0);
    }
  }

  void on_signal(int signal, bool is_second_ctrl_c) {
    if (is_second_ctrl_c) {
      send_to_all(Signal{SIGKILL});
      die_of(signal);
    }
    if (signal == SIGTERM) {
      term_time_ = loop_.now();
    }
    if (signal == SIGINT || signal == SIGUSR1) {
      stop(signal);
    }
    tick();
  }

  void stop(int signal) {
    if (stop_signal_ == 0) {
      stop_signal_ = signal;
    }
    send_to_all(Signal{signal});
  }

  void on_event(HostState& state, const AgentEvent& event) {
    const auto handle_history = [&](const JobHistory& history) {
      state.has_reported = state.has_ever_reported = true;
      if (history.last.number < base_config_.history.last.number) {
        return;
      }
      base_config_.history = history;
      state.has_trained |= history.last.has_trained(state.node.name);
    };
    const auto handle_shutdown = [&](const Shutdown& shutdown) {
      state.shutdown = shutdown;
      // A disconnected agent stops immediately, while the others may take long to save a checkpoint.
      const bool may_be_early = stop_signal_ != 0 && state.has_reported &&
                                base_config_.history.last.number > 0 && !holds_state(state);
      if (shutdown.kind == Shutdown::Kind::job_ended && !may_be_early) {
        end(shutdown);
      }
    };
    std::visit(MessageVisitor{handle_history, handle_shutdown,
                              [&](const Leave& /*news*/) { state.is_leaving = true; },
                              [&](const Notice& notice) { say(notice.is_relayed ? "" : notice.text, 1); }},
               event);
  }

  // The signal also stops agents that have lost their connection to the others.
  void end(const Shutdown& shutdown) {
    if (shutdown_) {
      return;
    }
    shutdown_ = shutdown;
    end_time_ = loop_.now();
    send_to_all(Signal{SIGTERM});
  }

  void start_agent(HostState& state) {
    AgentConfig config = base_config_;
    for (const auto& [name, other] : hosts_) {
      if (!other.is_listed && other.remote_agent) {
        config.hosts.push_back(other.node);
      }
    }
    config.node = state.node;
    config.slots = state.host.slots;
    config.devices = state.host.devices;
    state.is_leaving = state.has_reported = false;
    state.shutdown.reset();
    state.remote_agent =
        std::make_unique<RemoteAgent>(loop_, output_, remote_shell_, config,
                                      [this, &state](const AgentEvent& event) { on_event(state, event); });
  }

  void on_agent_exit(HostState& state, std::string exit_reason) {
    // An agent can outlive its ssh, and then holds the port that its replacement needs.
    if (state.has_ever_reported && !state.has_reported && state.shutdown) {
      exit_reason = state.shutdown->message;
      state.shutdown.reset();
    }
    state.remote_agent.reset();
    state.pause =
        std::clamp(loop_.now() > state.due + max_retry_seconds ? 0 : 2 * state.pause, 1.0, max_retry_seconds);
    state.due = loop_.now() + state.pause;
    if (shutdown_) {
      return;
    }
    const Shutdown shutdown = state.shutdown.value_or(Shutdown{
        .kind = Shutdown::Kind::job_ended,
        .status = 1,
        .message =
            fmt::format("{} {}: {}", state.has_reported ? "lost touch with" : "cannot start an agent on",
                        state.node.name, exit_reason)});
    if (shutdown.kind == Shutdown::Kind::left && state.is_listed) {
      state.due = loop_.now() + leave_seconds;
    }
    state.is_rejected = shutdown.kind == Shutdown::Kind::refused && !state.has_trained;
    // A node that has left while the others keep training sends no message.
    if (!shutdown.message.empty() &&
        (state.shutdown || !last_shutdown_ || loop_.now() > last_shutdown_time_ + shutdown_grace_seconds)) {
      last_shutdown_ = shutdown;
      last_shutdown_time_ = loop_.now();
    }
    // A job of a fixed size, or one with bad input, should fail now and not after a long wait.
    const bool is_short =
        count([](const HostState& each) { return each.is_listed && !each.is_rejected; }) < policy().min_nodes;
    if (base_config_.history.last.number == 0 && (is_short || !policy().is_elastic())) {
      return end(shutdown);
    }
    if (!state.shutdown) {
      say(shutdown.message + "\n  It will be retried periodically.", policy().wait_seconds);
    }
    if (shutdown.kind == Shutdown::Kind::refused && base_config_.history.last.number > 0) {
      say(shutdown.message, policy().wait_seconds);
    }
    if (shutdown.kind == Shutdown::Kind::refused && base_config_.history.last.number == 0) {
      early_refusals_.insert(shutdown.message);
    }
  }

  void tick() {
    const double now = loop_.now();
    if (term_time_ && now > *term_time_ + machine_shutdown_seconds) {
      term_time_.reset();
      if (count([](const HostState& each) {
            return each.remote_agent && each.is_leaving && names_this_machine(each.node.name);
          }) == 0) {
        stop(SIGTERM);
      }
    }
    for (auto& [name, state] : hosts_) {
      if (const auto exit_reason = state.remote_agent ? state.remote_agent->check() : std::nullopt) {
        on_agent_exit(state, *exit_reason);
      }
    }
    const bool has_live_agent =
        count([](const HostState& each) { return each.remote_agent && each.has_reported; }) > 0;
    if (has_live_agent) {
      last_live_time_ = now;
    }
    if (!has_live_agent) {
      consider_giving_up(now);
    }
    // Bad input that every host rejects is reported once, as the job's error. A host that is down may never
    // answer, so these messages are held back only briefly.
    if (base_config_.history.last.number > 0 ||
        (!shutdown_ && now > last_shutdown_time_ + shutdown_grace_seconds)) {
      for (const std::string& message : std::exchange(early_refusals_, {})) {
        say(message, policy().wait_seconds);
      }
    }
    if (shutdown_) {
      // An agent that is still starting must receive the stop too, or it would continue alone.
      const bool is_any_open = count([](const HostState& each) { return each.remote_agent != nullptr; }) > 0;
      if (!is_any_open || now > end_time_ + shutdown_grace_seconds) {
        loop_.stop();
      }
      return;
    }
    remove_unlisted_hosts();
    for (auto& [name, state] : hosts_) {
      if (!state.remote_agent && state.is_listed && !state.is_rejected && stop_signal_ == 0 &&
          now >= state.due) {
        start_agent(state);
      }
    }
  }

  // Called while no agent is connected.
  void consider_giving_up(double now) {
    const Shutdown last = last_shutdown_.value_or(Shutdown{.status = 1, .message = "no host has answered"});
    if (stop_signal_ != 0) {
      const bool may_live_on = policy().is_elastic() && count([](const HostState& each) {
                                                          return each.has_trained && !each.shutdown;
                                                        }) > 0;
      const char* advice =
          "no agent is connected. If any is still training, SIGUSR1 to it saves and stops the job";
      return end({.kind = Shutdown::Kind::job_ended,
                  .status = static_cast<int>(status_after(stop_signal_)),
                  .message = may_live_on ? advice : ""});
    }
    if (last.kind == Shutdown::Kind::timeout || last.kind == Shutdown::Kind::left) {
      return end(last);
    }
    if (last.kind == Shutdown::Kind::refused && base_config_.history.last.number > 0) {
      return end(last);
    }
    if (base_config_.history.last.number > 0 && !base_config_.history.traits.can_resume) {
      return end(last);
    }
    if (now > last_live_time_ + WaitNotice::quiet_seconds && !last_shutdown_) {
      say(fmt::format("waiting for {} to start an agent on any of the hosts",
                      remote_shell_.uses_srun ? "srun" : "ssh"),
          policy().wait_seconds);
    }
    if (now > last_live_time_ + policy().wait_seconds) {
      end({.status = 1,
           .message = fmt::format("gave up after waiting for {} (--wait-timeout): {}",
                                  format_clock(policy().wait_seconds), last.message)});
    }
  }

  EventLoop loop_;
  AgentOutput output_;
  AgentConfig base_config_;
  RemoteShell remote_shell_;
  std::optional<HostfileWatch> hostfile_;
  std::map<std::string, HostState> hosts_;
  std::map<std::string, double> muted_until_;
  std::set<std::string> early_refusals_;  // Held back, so that an error on all nodes is reported once.
  std::optional<double> term_time_;
  int stop_signal_ = 0;
  double last_live_time_ = 0;
  std::optional<Shutdown> last_shutdown_;
  double last_shutdown_time_ = 0;
  std::optional<Shutdown> shutdown_;
  double end_time_ = 0;
};

}  // namespace

int run_console(const AgentConfig& base_config, const std::vector<Host>& hosts,
                const RemoteShell& remote_shell, std::optional<HostfileWatch> hostfile) {
  const Shutdown shutdown = Console(base_config, hosts, remote_shell, std::move(hostfile)).run();
  if (!shutdown.message.empty()) {
    throw Error(static_cast<ExitStatus>(shutdown.status), shutdown.message);
  }
  return shutdown.status;
}

}  // namespace braid::launch

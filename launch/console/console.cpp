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

namespace braid {
namespace {

constexpr double longest_pause_seconds = 30;
// A spot machine lives on for up to two minutes after its warning.
constexpr double leave_seconds = 150;
constexpr double parting_seconds = 5;
// A machine that shuts down signals the console and its own agent at once, and then only that node should go.
constexpr double shutdown_seconds = 0.3;

class Console {
 public:
  Console(Assignment pattern, const std::vector<Host>& hosts, RemoteShell remote_shell,
          std::optional<HostfileWatch> hostfile)
      : pattern_(std::move(pattern)), remote_shell_(std::move(remote_shell)), hostfile_(std::move(hostfile)) {
    set_hosts(hosts);
  }

  Ending run() {
    const Subscription signals =
        watch_signals(loop_, [this](int signal, bool is_insistent) { take_signal(signal, is_insistent); });
    const Subscription ticks = loop_.every(0.1, [this] { tick(); });
    const Subscription edits = loop_.every(0.5, [this] { follow_edits(); });
    tick();
    loop_.run();
    return ending_.value_or(Ending());
  }

 private:
  struct HostState {
    Host host;
    Node node;
    std::unique_ptr<RemoteAgent> remote_agent;
    bool is_listed = true;
    bool is_barred = false;
    bool has_served = false;
    bool is_leaving = false;
    bool has_reported = false;  // Its agent has got as far as the rendezvous.
    bool has_ever_reported = false;
    std::optional<Ending> ending;
    double due = 0;
    double pause = 0;
  };

  const Rules& rules() const { return pattern_.history.rules; }
  bool is_holder(const HostState& station) const {
    return std::ranges::count(pattern_.history.holders, station.node.name) > 0;
  }
  int64_t count(bool (*test)(const HostState&)) const {
    return std::ranges::count_if(stations_, [&](const auto& entry) { return test(entry.second); });
  }
  void instruct_all(const Instruction& instruction) {
    for (auto& [name, station] : stations_) {
      if (station.remote_agent) {
        station.remote_agent->instruct(instruction);
      }
    }
  }

  // Several nodes often say the same.
  void say(const std::string& text, double quiet_seconds) {
    std::erase_if(said_until_, [&](const auto& entry) { return entry.second < loop_.now(); });
    if (!text.empty() && said_until_.emplace(text, loop_.now() + quiet_seconds).second) {
      output_.say(text);
    }
  }

  void set_hosts(const std::vector<Host>& hosts) {
    pattern_.hosts = roster_of(hosts, pattern_.node.endpoint.port);
    for (auto& [name, station] : stations_) {
      station.is_listed = std::ranges::count(hosts, name, &Host::name) > 0;
    }
    for (Node& node : pattern_.hosts) {
      HostState& station = stations_[node.name];
      node.endpoint.host =
          station.node.name.empty() ? remote_shell_.address_of(node.name) : station.node.endpoint.host;
      station.host = hosts[node.seat];
      station.node = node;
    }
    instruct_all(pattern_.hosts);
  }

  // If every host has been replaced, the old ones stay until a new one can take their state.
  void send_off_unlisted() {
    const History& history = pattern_.history;
    const bool has_heir = std::ranges::any_of(stations_, [&](const auto& entry) {
      return entry.second.is_listed && entry.second.remote_agent &&
             (history.last.is_veteran(entry.first) || std::ranges::count(history.spares, entry.first) > 0);
    });
    for (auto& [name, station] : stations_) {
      if (station.is_listed || !station.remote_agent || station.is_leaving || !has_heir) {
        continue;
      }
      station.is_leaving = true;
      station.remote_agent->instruct(Leave());
    }
  }

  void follow_edits() {
    try {
      const auto hosts = hostfile_ ? hostfile_->poll() : std::nullopt;
      if (!hosts) {
        return;
      }
      say(fmt::format("the hostfile has changed, and now lists {}", counted(std::ssize(*hosts), "host")), 0);
      // One that is put back is tried at once.
      for (auto& [name, station] : stations_) {
        if (station.is_listed) {
          continue;
        }
        station.is_barred = false;
        station.due = 0;
      }
      set_hosts(*hosts);
    } catch (const Error& error) {
      say(error.what(), 0);
    }
  }

  void take_signal(int signal, bool is_insistent) {
    if (is_insistent) {
      instruct_all(Signal{SIGKILL});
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
    instruct_all(Signal{signal});
  }

  void hear(HostState& station, const Bulletin& bulletin) {
    const auto take_history = [&](const History& history) {
      station.has_reported = station.has_ever_reported = true;
      if (history.last.number < pattern_.history.last.number) {
        return;
      }
      pattern_.history = history;
      station.has_served |= history.last.is_veteran(station.node.name);
    };
    const auto take_ending = [&](const Ending& ending) {
      station.ending = ending;
      // An agent that is out of touch stops at once, while the rest may need long to save.
      const bool may_be_early = stop_signal_ != 0 && station.has_reported &&
                                pattern_.history.last.number > 0 && !is_holder(station);
      if (ending.kind == Ending::Kind::job && !may_be_early) {
        end(ending);
      }
    };
    std::visit(
        MessageVisitor{take_history, take_ending, [&](const Leave& /*news*/) { station.is_leaving = true; },
                       [&](const Notice& notice) { say(notice.is_relayed ? "" : notice.text, 1); }},
        bulletin);
  }

  // Agents that are out of touch with the rest are told too.
  void end(const Ending& ending) {
    if (ending_) {
      return;
    }
    ending_ = ending;
    end_time_ = loop_.now();
    instruct_all(Signal{SIGTERM});
  }

  void open(HostState& station) {
    Assignment assignment = pattern_;
    for (const auto& [name, other] : stations_) {
      if (!other.is_listed && other.remote_agent) {
        assignment.hosts.push_back(other.node);
      }
    }
    assignment.node = station.node;
    assignment.slots = station.host.slots;
    assignment.devices = station.host.devices;
    station.is_leaving = station.has_reported = false;
    station.ending.reset();
    station.remote_agent = std::make_unique<RemoteAgent>(
        loop_, output_, remote_shell_, assignment,
        [this, &station](const Bulletin& bulletin) { hear(station, bulletin); });
  }

  void close(HostState& station, std::string account) {
    // An agent outlives its ssh, and then has the port that its successor needs.
    if (station.has_ever_reported && !station.has_reported && station.ending) {
      account = station.ending->message;
      station.ending.reset();
    }
    station.remote_agent.reset();
    station.pause = std::clamp(loop_.now() > station.due + longest_pause_seconds ? 0 : 2 * station.pause, 1.0,
                               longest_pause_seconds);
    station.due = loop_.now() + station.pause;
    if (ending_) {
      return;
    }
    const Ending ending = station.ending.value_or(
        Ending{Ending::Kind::job, 1,
               fmt::format("{} {}: {}", station.has_reported ? "lost touch with" : "cannot start an agent on",
                           station.node.name, account)});
    if (ending.kind == Ending::Kind::left && station.is_listed) {
      station.due = loop_.now() + leave_seconds;
    }
    station.is_barred = ending.kind == Ending::Kind::refused && !station.has_served;
    // A node that has left the others at work has no message.
    if (!ending.message.empty() &&
        (station.ending || !last_ending_ || loop_.now() > last_ending_time_ + parting_seconds)) {
      last_ending_ = ending;
      last_ending_time_ = loop_.now();
    }
    // A job of a fixed size, or one with bad input, should fail now and not after a long wait.
    const bool is_short =
        count([](const HostState& each) { return each.is_listed && !each.is_barred; }) < rules().min_nodes;
    if (pattern_.history.last.number == 0 && (is_short || !rules().is_elastic())) {
      return end(ending);
    }
    if (!station.ending) {
      say(ending.message + "\n  It will be tried again now and then.", rules().wait_seconds);
    }
    if (ending.kind == Ending::Kind::refused && pattern_.history.last.number > 0) {
      say(ending.message, rules().wait_seconds);
    }
    if (ending.kind == Ending::Kind::refused && pattern_.history.last.number == 0) {
      early_refusals_.insert(ending.message);
    }
  }

  void tick() {
    const double now = loop_.now();
    if (term_time_ && now > *term_time_ + shutdown_seconds) {
      term_time_.reset();
      if (count([](const HostState& each) {
            return each.remote_agent && each.is_leaving && names_this_machine(each.node.name);
          }) == 0) {
        stop(SIGTERM);
      }
    }
    for (auto& [name, station] : stations_) {
      if (const auto account = station.remote_agent ? station.remote_agent->check() : std::nullopt) {
        close(station, *account);
      }
    }
    const bool is_manned =
        count([](const HostState& each) { return each.remote_agent && each.has_reported; }) > 0;
    if (is_manned) {
      manned_time_ = now;
    }
    if (!is_manned) {
      consider_giving_up(now);
    }
    // Bad input that every host refuses is told once, as the end. But a host that is down may never answer.
    if (pattern_.history.last.number > 0 || (!ending_ && now > last_ending_time_ + parting_seconds)) {
      for (const std::string& message : std::exchange(early_refusals_, {})) {
        say(message, rules().wait_seconds);
      }
    }
    if (ending_) {
      // An agent that is only starting must hear of the end too, or it would go on alone.
      const bool is_any_open = count([](const HostState& each) { return each.remote_agent != nullptr; }) > 0;
      if (!is_any_open || now > end_time_ + parting_seconds) {
        loop_.stop();
      }
      return;
    }
    send_off_unlisted();
    for (auto& [name, station] : stations_) {
      if (!station.remote_agent && station.is_listed && !station.is_barred && stop_signal_ == 0 &&
          now >= station.due) {
        open(station);
      }
    }
  }

  // With no agent left to say how the job stands.
  void consider_giving_up(double now) {
    const Ending last = last_ending_.value_or(Ending{.status = 1, .message = "no host has answered"});
    if (stop_signal_ != 0) {
      const bool may_live_on = rules().is_elastic() && count([](const HostState& each) {
                                                         return each.has_served && !each.ending;
                                                       }) > 0;
      const char* advice =
          "no agent is in touch. If any is still training, SIGUSR1 to it saves and stops the job";
      return end(
          {Ending::Kind::job, static_cast<int>(status_after(stop_signal_)), may_live_on ? advice : ""});
    }
    if (last.kind == Ending::Kind::timeout || last.kind == Ending::Kind::left) {
      return end(last);
    }
    if (last.kind == Ending::Kind::refused && pattern_.history.last.number > 0) {
      return end(last);
    }
    if (pattern_.history.last.number > 0 && !pattern_.history.traits.can_resume) {
      return end(last);
    }
    if (now > manned_time_ + WaitNotice::quiet_seconds && !last_ending_) {
      say(fmt::format("waiting for {} to start an agent on any of the hosts",
                      remote_shell_.uses_srun ? "srun" : "ssh"),
          rules().wait_seconds);
    }
    if (now > manned_time_ + rules().wait_seconds) {
      end({.status = 1,
           .message = fmt::format("gave up after waiting for {} (--wait-timeout): {}",
                                  format_clock(rules().wait_seconds), last.message)});
    }
  }

  Loop loop_;
  Output output_;
  Assignment pattern_;
  RemoteShell remote_shell_;
  std::optional<HostfileWatch> hostfile_;
  std::map<std::string, HostState> stations_;
  std::map<std::string, double> said_until_;
  std::set<std::string> early_refusals_;  // If all nodes make one mistake, it is told once, at the end.
  std::optional<double> term_time_;
  int stop_signal_ = 0;
  double manned_time_ = 0;
  std::optional<Ending> last_ending_;
  double last_ending_time_ = 0;
  std::optional<Ending> ending_;
  double end_time_ = 0;
};

}  // namespace

int run_console(const Assignment& pattern, const std::vector<Host>& hosts, const RemoteShell& remote_shell,
                std::optional<HostfileWatch> hostfile) {
  const Ending ending = Console(pattern, hosts, remote_shell, std::move(hostfile)).run();
  if (!ending.message.empty()) {
    throw Error(static_cast<ExitStatus>(ending.status), ending.message);
  }
  return ending.status;
}

}  // namespace braid

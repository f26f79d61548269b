#include "launch/agent/run_agent.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "launch/agent/agent.h"
#include "launch/agent/signal_watch.h"
#include "launch/net/codec.h"
#include "support/signals.h"

namespace braid::launch {
namespace {

// The handlers are installed before the agent exists. The loop delivers the signals once it runs.
Subscription route_signals(EventLoop& loop, std::optional<Agent>& agent) {
  ::prctl(PR_SET_NAME, "braid");
  return watch_signals(loop, [&agent](int signal, bool is_second_ctrl_c) {
    if (is_second_ctrl_c || (!agent && signal != SIGCHLD)) {
      die_of(signal);
    }
    if (agent) {
      agent->on_signal(signal);
    }
  });
}

void follow_edits(HostfileWatch& hostfile, const Node& own, Agent& agent, AgentOutput& output) {
  try {
    const auto hosts = hostfile.poll();
    if (!hosts) {
      return;
    }
    agent.set_hosts(nodes_of(*hosts, own.endpoint.port));
    if (std::ranges::count(*hosts, own.name, &Host::name) > 0) {
      return;
    }
    output.say(own.name + " is no longer in the hostfile, so it leaves");
    agent.leave();
  } catch (const Error& error) {
    output.say(error.what());
  }
}

}  // namespace

int run_agent(const AgentConfig& config, std::optional<HostfileWatch> hostfile) {
  Shutdown shutdown;
  bool can_resume = false;
  {
    EventLoop loop;
    AgentOutput output;
    std::optional<Agent> agent;
    const Subscription signals = route_signals(loop, agent);
    agent.emplace(loop, output, config, [&](const AgentEvent& event) {
      if (const auto* notice = std::get_if<Notice>(&event)) {
        output.say(notice->text);
      }
      if (const auto* history = std::get_if<JobHistory>(&event)) {
        can_resume = history->traits.can_resume;
      }
      if (!std::holds_alternative<Shutdown>(event)) {
        return;
      }
      shutdown = std::get<Shutdown>(event);
      loop.stop();
    });
    const Subscription edits = loop.every(0.5, [&] {
      if (hostfile && agent) {
        follow_edits(*hostfile, config.node, *agent, output);
      }
    });
    loop.run();
  }
  // A local job without checkpoints dies of the signal like any other program, which shell loops rely on.
  const int signal = shutdown.status - static_cast<int>(status_after(0));
  if (signal > 0 && config.is_local() && !can_resume) {
    die_of(signal);
  }
  if (!shutdown.message.empty()) {
    throw Error(static_cast<ExitStatus>(shutdown.status), shutdown.message);
  }
  return shutdown.status;
}

int run_agent_for_console() {
  // Workers must not read the console's commands.
  OwnedDescriptor commands(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3));
  ::dup2(OwnedDescriptor(::open("/dev/null", O_RDONLY | O_CLOEXEC)).number(), STDIN_FILENO);

  EventLoop loop;
  AgentOutput output;
  std::optional<Agent> agent;
  int status = static_cast<int>(ExitStatus::bad_input);
  const Subscription signals = route_signals(loop, agent);
  const auto emit = [&](const AgentEvent& event) {
    output.print_error(to_message_line(encode(event)));
    if (!std::holds_alternative<Shutdown>(event)) {
      return;
    }
    status = std::get<Shutdown>(event).status;
    loop.stop();
  };
  const auto begin = [&](const AgentConfig& config) {
    try {
      if (::chdir(config.directory.c_str()) != 0) {
        throw bad_input("cannot work in {}: {}", config.directory, system_reason());
      }
      agent.emplace(loop, output, config, emit);
    } catch (const Error& error) {
      emit(Shutdown{.kind = Shutdown::Kind::refused,
                    .status = static_cast<int>(error.status()),
                    .message = fmt::format("on {}: {}", config.node.name, error.what())});
    }
  };
  const auto handle_command = [&](const std::string& bytes) {
    dispatch<ConsoleCommand>(
        bytes, begin,
        [&](const Signal& signal) {
          if (signal.number == SIGKILL) {
            die_of(SIGINT);
          }
          if (agent) {
            agent->stop_job(signal.number);
          }
        },
        [&](const Leave& /*order*/) {
          if (agent) {
            agent->leave();
          }
        },
        [&](const NodeList& hosts) {
          if (agent) {
            agent->set_hosts(hosts);
          }
        });
  };
  MessageLineSplitter lines{handle_command, [](const std::string& /*text*/) {}};
  const PipeReader reader(loop, std::move(commands), [&](std::string_view piece) {
    lines.add(piece);
    if (!piece.empty()) {
      return;
    }
    // The console is gone. An elastic job survives that; any other job ends with its launcher.
    if (!agent) {
      return loop.stop();
    }
    if (!agent->history().policy.is_elastic()) {
      return agent->stop_job(SIGTERM);
    }
    // ssh may keep the streams open without reading them, which would keep the agent from exiting.
    const OwnedDescriptor nowhere(::open("/dev/null", O_WRONLY | O_CLOEXEC));
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      ::dup2(nowhere.number(), stream);
    }
  });
  loop.run();
  return status;
}

}  // namespace braid::launch

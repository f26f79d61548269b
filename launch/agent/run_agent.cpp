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

namespace braid {
namespace {

// The signals are caught before there is an agent to take them, and the loop holds them until there is.
Subscription route_signals(Loop& loop, std::optional<Agent>& agent) {
  ::prctl(PR_SET_NAME, "braid");
  return watch_signals(loop, [&agent](int signal, bool is_insistent) {
    if (is_insistent || (!agent && signal != SIGCHLD)) {
      die_of(signal);
    }
    if (agent) {
      agent->take_signal(signal);
    }
  });
}

void follow_edits(HostfileWatch& hostfile, const Node& own, Agent& agent, Output& output) {
  try {
    const auto hosts = hostfile.poll();
    if (!hosts) {
      return;
    }
    agent.set_hosts(roster_of(*hosts, own.endpoint.port));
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

int serve_user(const Assignment& assignment, std::optional<HostfileWatch> hostfile) {
  Ending ending;
  bool can_resume = false;
  {
    Loop loop;
    Output output;
    std::optional<Agent> agent;
    const Subscription signals = route_signals(loop, agent);
    agent.emplace(loop, output, assignment, [&](const Bulletin& bulletin) {
      if (const auto* notice = std::get_if<Notice>(&bulletin)) {
        output.say(notice->text);
      }
      if (const auto* history = std::get_if<History>(&bulletin)) {
        can_resume = history->traits.can_resume;
      }
      if (!std::holds_alternative<Ending>(bulletin)) {
        return;
      }
      ending = std::get<Ending>(bulletin);
      loop.stop();
    });
    const Subscription edits = loop.every(0.5, [&] {
      if (hostfile && agent) {
        follow_edits(*hostfile, assignment.node, *agent, output);
      }
    });
    loop.run();
  }
  // A local job that keeps no checkpoints ends as any program does, which a shell's loop relies on.
  const int signal = ending.status - static_cast<int>(status_after(0));
  if (signal > 0 && assignment.is_local() && !can_resume) {
    die_of(signal);
  }
  if (!ending.message.empty()) {
    throw Error(static_cast<ExitStatus>(ending.status), ending.message);
  }
  return ending.status;
}

int serve_console() {
  // Workers must not read the console's instructions.
  Descriptor instructions(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3));
  ::dup2(Descriptor(::open("/dev/null", O_RDONLY | O_CLOEXEC)).number(), STDIN_FILENO);

  Loop loop;
  Output output;
  std::optional<Agent> agent;
  int status = static_cast<int>(ExitStatus::bad_input);
  const Subscription signals = route_signals(loop, agent);
  const auto announce = [&](const Bulletin& bulletin) {
    output.print_error(as_marked_line(encode(bulletin)));
    if (!std::holds_alternative<Ending>(bulletin)) {
      return;
    }
    status = std::get<Ending>(bulletin).status;
    loop.stop();
  };
  const auto begin = [&](const Assignment& assignment) {
    try {
      if (::chdir(assignment.directory.c_str()) != 0) {
        throw bad_input("cannot work in {}: {}", assignment.directory, system_reason());
      }
      agent.emplace(loop, output, assignment, announce);
    } catch (const Error& error) {
      announce(Ending{Ending::Kind::refused, static_cast<int>(error.status()),
                      fmt::format("on {}: {}", assignment.node.name, error.what())});
    }
  };
  const auto follow = [&](const std::string& bytes) {
    dispatch<Instruction>(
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
        [&](const Roster& hosts) {
          if (agent) {
            agent->set_hosts(hosts);
          }
        });
  };
  LineSorter lines{follow, [](const std::string& /*text*/) {}};
  const Tap tap(loop, std::move(instructions), [&](std::string_view piece) {
    lines.add(piece);
    if (!piece.empty()) {
      return;
    }
    // An elastic job can lose any machine, the console's too. Any other job ends with its launcher.
    if (!agent) {
      return loop.stop();
    }
    if (!agent->history().rules.is_elastic()) {
      return agent->stop_job(SIGTERM);
    }
    // ssh may keep the streams open and never read them, and the agent could then not end.
    const Descriptor nowhere(::open("/dev/null", O_WRONLY | O_CLOEXEC));
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      ::dup2(nowhere.number(), stream);
    }
  });
  loop.run();
  return status;
}

}  // namespace braid

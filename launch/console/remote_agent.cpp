#include "launch/console/remote_agent.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/net/codec.h"
#include "launch/net/token.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/version.h"

namespace braid::launch {

std::vector<std::string> RemoteShell::agent_command(const std::string& host) const {
  const std::string wanted = protocol_version();
  if (uses_srun) {
    std::vector<std::string> command{"srun",      "--nodes=1", "--ntasks=1",      "--ntasks-per-node=1",
                                     "--overlap", "--whole",   "--cpu-bind=none", "--mpi=none",
                                     "--quiet"};
    if (components.contains(host)) {
      command.push_back(fmt::format("--het-group={}", components.at(host)));
    }
    command.insert(command.end(), {"--nodelist=" + host, own_program(), "agent", wanted});
    return command;
  }
  if (names_this_machine(host)) {
    return {own_program(), "agent", wanted};
  }
  // ssh uses the first value of each option, so the user's options come first.
  std::vector<std::string> command = ssh;
  command.insert(command.end(), {"-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o",
                                 "ServerAliveInterval=10", "-o", "RequestTTY=no", host,
                                 fmt::format("exec {} agent {}", quoted_for_shell(own_program()),
                                             quoted_for_shell(wanted))});
  return command;
}

std::string RemoteShell::address_of(const std::string& host) const {
  if (uses_srun || is_numeric_address(host) || names_this_machine(host)) {
    return host;
  }
  std::vector<std::string> command = ssh;
  command.insert(command.end(), {"-G", host});
  for (const std::string& line : split_at(output_of(command), "\n")) {
    const std::vector<std::string> words = split_at(line, " ");
    if (words.size() > 1 && words[0] == "hostname" && words[1] != lower_case(host)) {
      return words[1];
    }
  }
  return host;
}

struct RemoteAgent::Pipes {
  PipeEnds input = make_pipe();
  PipeEnds output = make_pipe();
  PipeEnds error = make_pipe();
};

RemoteAgent::RemoteAgent(EventLoop& loop, AgentOutput& output, const RemoteShell& remote_shell,
                         const AgentConfig& config, std::function<void(const AgentEvent&)> on_event)
    : RemoteAgent(loop, output, remote_shell.agent_command(config.node.name), Pipes()) {
  lines_.on_text = [this](const std::string& line) { on_text(line); };
  lines_.on_message = [this, on_event = std::move(on_event)](const std::string& bytes) {
    const auto event = decode<AgentEvent>(bytes);
    if (!event) {
      return;
    }
    has_answered_ = true;
    on_event(*event);
  };
  send(config);
}

RemoteAgent::RemoteAgent(EventLoop& loop, AgentOutput& output, const std::vector<std::string>& command,
                         Pipes pipes)
    : output_(output),
      program_(std::filesystem::path(command.front()).filename()),
      process_({.command = command,
                // srun would read these as flags, which are meant for the job's tasks and not for its agents.
                .variables = {{token_variable, std::nullopt},
                              {"SLURM_DISTRIBUTION", std::nullopt},
                              {"SLURM_HOSTFILE", std::nullopt},
                              {"SLURM_GPUS", std::nullopt},
                              {"SLURM_GPUS_PER_TASK", std::nullopt},
                              {"SLURM_NTASKS_PER_GPU", std::nullopt}},
                .streams = {pipes.input.reader.number(), pipes.output.writer.number(),
                            pipes.error.writer.number()}}),
      input_(std::move(pipes.input.writer)),
      standard_output_(loop, std::move(pipes.output.reader),
                       [this](std::string_view text) { output_.print(text); }),
      standard_error_(loop, std::move(pipes.error.reader),
                      [this](std::string_view text) { lines_.add(text); }) {
  ::fcntl(input_.number(), F_SETFL, O_NONBLOCK);
}

void RemoteAgent::send(const ConsoleCommand& command) {
  unsent_ += to_message_line(encode(command));
  flush();
}

void RemoteAgent::flush() {
  if (!unsent_.empty()) {
    unsent_.erase(0, std::max<ssize_t>(0, ::write(input_.number(), unsent_.data(), unsent_.size())));
  }
}

// Until the agent answers, the text comes from ssh or a shell, and matters only if the agent never starts.
void RemoteAgent::on_text(const std::string& line) {
  if (has_answered_) {
    return output_.print_error(escape_controls(line + "\n"));
  }
  const std::string words = split_at(line, "\r").front();
  if (!words.empty() && shell_output_.size() < 2000) {
    shell_output_ += (shell_output_.empty() ? "" : "\n  ") + words;
  }
}

std::optional<std::string> RemoteAgent::check() {
  flush();
  const auto status = process_.poll();
  if (!status) {
    return std::nullopt;
  }
  standard_output_.drain();
  standard_error_.drain();
  if (!has_answered_ && !shell_output_.empty()) {
    return shell_output_;
  }
  return WIFSIGNALED(*status) ? fmt::format("{} was killed by signal {}", program_, WTERMSIG(*status))
                              : fmt::format("{} exited with status {}", program_, WEXITSTATUS(*status));
}

}  // namespace braid::launch

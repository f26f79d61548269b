#include "launch/agent/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "support/files.h"
#include "support/machine.h"
#include "support/signals.h"
#include "support/text.h"

namespace braid::launch {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

std::vector<std::string> assignments_with(Variables variables) {
  variables.merge(current_variables());
  std::vector<std::string> assignments;
  for (const auto& [name, value] : variables) {
    if (value) {
      assignments.push_back(name + "=" + *value);
    }
  }
  return assignments;
}

// Runs between fork and exec, where nothing may be allocated.
void prepare_child(const Process::Spec& spec) {
  sigset_t blocked{};
  if (spec.worker_channel) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::fcntl(*spec.worker_channel, F_SETFD, 0);
    blocked = stop_signal_set();
  } else {
    ::setsid();
  }
  for (int stream = 0; stream < 3; ++stream) {
    ::dup2(spec.streams[stream], stream);
  }
  for (const int signal : stop_signals) {
    std::signal(signal, SIG_DFL);
  }
  ::sigprocmask(SIG_SETMASK, &blocked, nullptr);
}

}  // namespace

PipeEnds make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw failure("cannot make a pipe: {}", system_reason());
  }
  return {OwnedDescriptor(ends[0]), OwnedDescriptor(ends[1])};
}

PipeEnds make_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw failure("cannot make a socket: {}", system_reason());
  }
  return {OwnedDescriptor(ends[0]), OwnedDescriptor(ends[1])};
}

PipeReader::PipeReader(EventLoop& loop, OwnedDescriptor source, std::function<void(std::string_view)> on_data)
    : source_(std::move(source)),
      on_data_(std::move(on_data)),
      reading_(loop.when_readable(source_.number(), [this] { drain(); })) {
  ::fcntl(source_.number(), F_SETFL, O_NONBLOCK);
}

// Reads at most one buffer, so that a flood of output cannot starve the loop.
void PipeReader::drain() {
  if (!reading_) {
    return;
  }
  std::string piece(65536, '\0');
  const ssize_t count = ::read(source_.number(), piece.data(), piece.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
    return;
  }
  if (count <= 0) {
    reading_.reset();
  }
  on_data_(std::string_view(piece).substr(0, std::max<ssize_t>(0, count)));
}

Variables current_variables() {
  Variables variables;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view assignment = *each;
    const size_t equals = assignment.find('=');
    if (equals != std::string_view::npos) {
      variables.emplace(assignment.substr(0, equals), assignment.substr(equals + 1));
    }
  }
  return variables;
}

std::string own_program() {
  static const std::string path = std::filesystem::read_symlink("/proc/self/exe");
  return path;
}

bool is_runnable(const std::string& program) {
  if (program.find('/') != std::string::npos) {
    return ::access(program.c_str(), X_OK) == 0;
  }
  return std::ranges::any_of(split_at(environment_variable("PATH").value_or("/bin:/usr/bin"), ":"),
                             [&](const std::string& folder) {
                               return ::access((std::filesystem::path(folder) / program).c_str(), X_OK) == 0;
                             });
}

Process::Process(const Spec& spec) {
  std::vector<std::string> words = spec.command;
  std::vector<std::string> assignments = assignments_with(spec.variables);
  const std::vector<char*> argv = pointers_to(words);
  const std::vector<char*> envp = pointers_to(assignments);
  const char* program = words[0] == own_program() ? "/proc/self/exe" : argv[0];
  const std::string exec_error = fmt::format("cannot run {}\n", words[0]);
  const pid_t parent = ::getpid();
  // This process's signal handlers must not run in the child before it has reset them.
  const sigset_t stops = stop_signal_set();
  sigset_t before{};
  ::pthread_sigmask(SIG_BLOCK, &stops, &before);
  id_ = ::fork();
  if (id_ == 0) {
    prepare_child(spec);
    if (::getppid() == parent) {
      ::execvpe(program, argv.data(), envp.data());
    }
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, exec_error.data(), exec_error.size());
    ::_exit(127);
  }
  const std::string reason = system_reason();
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (id_ < 0) {
    throw failure("cannot start {}: {}", words[0], reason);
  }
}

Process::~Process() {
  kill();
  if (!status_) {
    ::waitpid(id_, nullptr, 0);
  }
}

std::optional<int> Process::poll() {
  if (int status = 0; !status_ && ::waitpid(id_, &status, WNOHANG) == id_) {
    status_ = status;
  }
  return status_;
}

void Process::kill() {
  if (!poll()) {
    ::kill(id_, SIGKILL);
  }
}

std::string output_of(const std::vector<std::string>& command) {
  const OwnedDescriptor nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  PipeEnds ends = make_pipe();
  const Process process(
      {.command = command, .streams = {nothing.number(), ends.writer.number(), ends.writer.number()}});
  ends.writer = OwnedDescriptor();
  std::string text;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = ::read(ends.reader.number(), piece.data(), piece.size())) > 0;) {
    text.append(piece.data(), count);
  }
  return text;
}

}  // namespace braid::launch

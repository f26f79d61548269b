// Child processes, and the pipes that connect to them.
#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/net/event_loop.h"
#include "support/descriptor.h"

namespace braid::launch {

struct PipeEnds {
  OwnedDescriptor reader;
  OwnedDescriptor writer;
};

PipeEnds make_pipe();
PipeEnds make_socket_pair();

/// Calls back with the data that arrives on a pipe, and with an empty piece at its end.
class PipeReader {
 public:
  PipeReader(EventLoop& loop, OwnedDescriptor source, std::function<void(std::string_view)> on_data);

  /// Reads what has arrived, without waiting for the loop.
  void drain();

 private:
  OwnedDescriptor source_;
  std::function<void(std::string_view)> on_data_;
  Subscription reading_;
};

/// An empty value unsets the variable.
using Variables = std::map<std::string, std::optional<std::string>>;

/// This process's environment.
Variables current_variables();

std::string own_program();

/// Whether there is such a program, by its path or on the PATH.
bool is_runnable(const std::string& program);

/// A child process, which is killed when this object is destroyed.
class Process {
 public:
  struct Spec {
    /// `own_program()` runs the current executable, even if its file has been replaced.
    std::vector<std::string> command;
    Variables variables;  ///< Overrides of this process's environment.
    std::array<int, 3> streams = {0, 1, 2};
    /// A worker inherits this descriptor, dies with this process, and starts with the stop signals blocked.
    /// Any other child gets its own session, so that Ctrl-C does not reach it.
    std::optional<int> worker_channel;
  };

  explicit Process(const Spec& spec);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  /// Its status as `waitpid` gives it, once it has ended.
  std::optional<int> poll();
  void kill();

 private:
  pid_t id_ = 0;
  std::optional<int> status_;
};

/// Waits for a command to close its standard output and error, and returns what it wrote to them.
std::string output_of(const std::vector<std::string>& command);

}  // namespace braid::launch

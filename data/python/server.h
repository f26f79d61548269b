// The Python process that constructs a rank's datasets, and forks their workers.
#pragma once

#include <sys/types.h>

#include <mutex>

#include "data/python/channel.h"

namespace braid::data::python {

/// It and its workers end when this object or this process does.
class Server {
 public:
  /// This process's server for `data.python`. It starts on first use and is then kept, so that opening the
  /// data again, as a standby worker does once it has a rank, neither imports nor constructs anything.
  /// Under `braid.fit`, it is a fork of the calling process. It is bad input if no interpreter has PyTorch.
  static Server& shared(const std::optional<std::string>& interpreter);

  /// `process` is this one's child, if the server is.
  Server(Channel channel, std::optional<pid_t> process) : channel_(std::move(channel)), process_(process) {}
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Waits for the reply, however long that takes. The wait counts as progress for the launcher's watchdog.
  JsonValue ask(const nlohmann::json& request, std::span<const int> descriptors = {});

 private:
  std::mutex mutex_;
  Channel channel_;
  std::optional<pid_t> process_;
};

}  // namespace braid::data::python

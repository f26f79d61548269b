#include "data/python/server.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "data/python/interpreter.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/text.h"
#include "support/version.h"

namespace braid::data::python {
namespace {

// The number of a socket that all ranks inherit from `braid.fit`.
constexpr const char* fit_socket_variable = "BRAID_FIT_SOCKET";

std::unique_ptr<Server> connect_to_fit(const std::string& number) {
  const auto inherited = static_cast<int>(parse_integer(number).value_or(-1));
  int type = 0;
  socklen_t size = sizeof(type);
  if (::getsockopt(inherited, SOL_SOCKET, SO_TYPE, &type, &size) != 0 || type != SOCK_SEQPACKET) {
    throw bad_input("{} is {:?}, which is no socket; only braid.fit sets it, so unset it",
                    fit_socket_variable, number);
  }
  ChannelEnds ends = make_channel();
  Channel(OwnedDescriptor(::fcntl(inherited, F_DUPFD_CLOEXEC, 0)))
      .send(nlohmann::json::object(), std::array{ends.other.number()});
  return std::make_unique<Server>(std::move(ends.own), std::nullopt);
}

std::unique_ptr<Server> start_in(const std::string& interpreter) {
  ChannelEnds ends = make_channel();
  auto server =
      std::make_unique<Server>(std::move(ends.own), start_data_server(interpreter, ends.other.number()));
  ends.other = OwnedDescriptor();
  const JsonValue reply = server->ask({{"version", version()}});
  if (const auto end = reported_end(reply)) {
    throw bad_input("`{} -m braid.data` {}", interpreter, *end);
  }
  if (reply.has("error")) {
    throw bad_input("{} {}", interpreter, reply["error"].string());
  }
  return server;
}

std::unique_ptr<Server> start_in_first_of(const std::vector<std::string>& interpreters) {
  std::vector<std::string> problems;
  for (const std::string& interpreter : interpreters) {
    try {
      return start_in(interpreter);
    } catch (const Error& error) {
      if (error.status() != ExitStatus::bad_input) {
        throw;
      }
      problems.emplace_back(error.what());
    }
  }
  throw bad_input(
      "a Python dataset needs a Python with PyTorch and NumPy, but {}. Set data.python to one that has them",
      fmt::join(problems, ", and "));
}

}  // namespace

Server& Server::shared(const std::optional<std::string>& interpreter) {
  static std::mutex starting;
  static std::map<std::optional<std::string>, std::unique_ptr<Server>> servers;
  const std::scoped_lock lock(starting);
  std::unique_ptr<Server>& server = servers[interpreter];
  if (!server) {
    const auto socket = environment_variable(fit_socket_variable);
    server = socket ? connect_to_fit(*socket) : start_in_first_of(interpreters_to_try(interpreter));
  }
  return *server;
}

Server::~Server() {
  ::shutdown(channel_.descriptor(), SHUT_RDWR);
  if (process_) {
    TEMP_FAILURE_RETRY(::waitpid(*process_, nullptr, 0));
  }
}

JsonValue Server::ask(const nlohmann::json& request, std::span<const int> descriptors) {
  const std::scoped_lock lock(mutex_);
  channel_.send(request, descriptors);
  while (!channel_.is_readable_within(/*milliseconds=*/100)) {
    mark_progress();
  }
  return channel_.receive();
}

}  // namespace braid::data::python

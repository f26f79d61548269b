#include "launch/net/connection.h"

#include <asio/connect.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <list>
#include <optional>

#include "support/error.h"

namespace braid {
namespace {

using asio::ip::tcp;

constexpr double proof_seconds = 5;
constexpr uint32_t longest_unproved_frame = 512;
constexpr uint32_t longest_frame = 1U << 28;
constexpr size_t most_unproved_links = 2048;

// Workers must not inherit a socket, or it would outlive its agent.
void close_on_exec(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

}  // namespace

struct Connection::State : std::enable_shared_from_this<State> {
  explicit State(Loop& its_loop) : loop(its_loop), socket(loop.context()), resolver(loop.context()) {}

  // Wraps a step of the work as a handler, which does nothing once the link has ended.
  auto later(auto step) {
    return [self = shared_from_this(), step = std::move(step)](const auto&... results) {
      if (!self->has_ended) {
        step(results...);
      }
    };
  }

  void demand_proof(const Credentials& credentials, bool dials) {
    seal.emplace(credentials, dials);
    has_dialled = dials;
    deadline = loop.every(0.25, [this, limit = loop.now() + proof_seconds] {
      if (loop.now() < limit) {
        return;
      }
      end({has_dialled ? Break::Kind::unreachable : Break::Kind::idle,
           fmt::format("it did not {} within {} s", has_dialled ? "answer" : "introduce itself",
                       proof_seconds)});
    });
  }

  void connect(const tcp::endpoint& target, const std::string& source) {
    std::error_code optional;
    const asio::ip::address from = asio::ip::make_address(source, optional);
    socket.open(target.protocol(), optional);
    close_on_exec(socket.native_handle());
    if (!source.empty() && from.is_loopback() == target.address().is_loopback()) {
      socket.bind({from, 0}, optional);
    }
    socket.async_connect(target, later([this](const std::error_code& error) {
                           if (error) {
                             return end({Break::Kind::unreachable, error.message()});
                           }
                           begin();
                         }));
  }

  void begin() {
    std::error_code optional;
    close_on_exec(socket.native_handle());
    socket.non_blocking(true, optional);
    socket.set_option(tcp::no_delay(true), optional);
    if (seal) {
      write_frame(seal->greeting());
    }
    keep_reading();
  }

  void keep_reading() {
    socket.async_wait(tcp::socket::wait_read, later([this](const std::error_code& /*the read will say*/) {
                        read();
                        if (!has_ended) {
                          keep_reading();
                        }
                      }));
  }

  void read() {
    std::array<char, 65536> chunk;  // NOLINT(*-member-init)
    for (std::error_code error; !has_ended;) {
      inbox.append(chunk.data(), socket.read_some(asio::buffer(chunk), error));
      if (error == asio::error::would_block) {
        return;
      }
      if (error) {
        return end({Break::Kind::closed, "its connection closed"});
      }
      last_heard = loop.now();
      take_frames();
    }
  }

  void take_frames() {
    for (uint32_t length = 0; !has_ended && inbox.size() >= sizeof(length);) {
      inbox.copy(reinterpret_cast<char*>(&length), sizeof(length));
      if (length > (is_proved ? longest_frame : longest_unproved_frame)) {
        return end({Break::Kind::garbage, "it does not speak Braid's protocol"});
      }
      if (inbox.size() < sizeof(length) + length) {
        return;
      }
      const std::string frame = inbox.substr(sizeof(length), length);
      inbox.erase(0, sizeof(length) + length);
      take(frame);
    }
  }

  // The one who dials signs first, so that a stranger who calls learns nothing that depends on the token.
  void take(const std::string& frame) {
    if (!seal) {
      return deliver(frame);
    }
    if (!seal->has_key()) {
      if (const auto refusal = seal->accept_greeting(frame)) {
        return end(*refusal);
      }
      if (has_dialled) {
        write_frame(seal->wrap(""));
      }
      return;
    }
    const std::optional<std::string> message = seal->unwrap(frame);
    if (!message) {
      const Break why = seal->wrong_token();
      write_frame("refused");
      return end(why);
    }
    if (is_proved) {
      return deliver(*message);
    }
    is_proved = true;
    deadline.reset();
    if (!has_dialled) {
      send("");
    }
    for (const std::string& waiting : std::exchange(unsent, {})) {
      send(waiting);
    }
    if (on_proof) {
      std::exchange(on_proof, {})();
    }
  }

  // The copy lets a callback replace itself.
  void deliver(const std::string& message) const {
    if (const auto callback = on_message; callback && !message.empty()) {
      callback(message);
    }
  }

  void send(const std::string& message) {
    if (!is_proved) {
      return unsent.push_back(message);
    }
    write_frame(seal ? seal->wrap(message) : message);
  }

  void write_frame(const std::string& frame) {
    const auto length = static_cast<uint32_t>(frame.size());
    const bool was_idle = outbox.empty();
    outbox.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(frame);
    if (was_idle) {
      flush();
    }
  }

  // A failure to write does not end the link, as the other end's last words may be waiting to be read.
  void flush() {
    std::error_code error;
    while (!outbox.empty() && !error) {
      outbox.erase(0, socket.write_some(asio::buffer(outbox), error));
    }
    if (error != asio::error::would_block) {
      return outbox.clear();
    }
    socket.async_wait(tcp::socket::wait_write,
                      later([this](const std::error_code& /*the write will say*/) { flush(); }));
  }

  void close() {
    std::error_code ignored;
    has_ended = true;
    deadline.reset();
    resolver.cancel();  // Lookups share one thread, so abandoned ones would hold up the rest.
    socket.close(ignored);
  }

  void end(const Break& why) {
    const auto keep_alive = shared_from_this();
    close();
    if (on_break) {
      std::exchange(on_break, {})(why);
    }
  }

  Loop& loop;
  tcp::socket socket;
  tcp::resolver resolver;
  std::optional<Seal> seal;
  Subscription deadline;
  bool has_dialled = false;
  bool is_proved = false;
  bool has_ended = false;
  double last_heard = loop.now();
  std::string inbox;
  std::string outbox;
  std::vector<std::string> unsent;
  std::function<void()> on_proof;
  std::function<void(const std::string&)> on_message;
  std::function<void(const Break&)> on_break;
};

std::unique_ptr<Connection> Connection::dial(Loop& loop, const Endpoint& target, const std::string& source,
                                             const Credentials& credentials) {
  const auto state = std::make_shared<State>(loop);
  state->demand_proof(credentials, /*dials=*/true);
  std::error_code is_a_name;
  const asio::ip::address address = asio::ip::make_address(target.host, is_a_name);
  if (!is_a_name) {
    state->connect({address, static_cast<uint16_t>(target.port)}, source);
    return std::make_unique<Connection>(state);
  }
  const auto connect = [self = state.get(), source](const std::error_code& error,
                                                    const tcp::resolver::results_type& found) {
    if (error || found.empty()) {
      return self->end({Break::Kind::unreachable, error.message()});
    }
    const auto first_v4 = std::find_if(found.begin(), found.end(),
                                       [](const auto& each) { return each.endpoint().address().is_v4(); });
    self->connect((first_v4 != found.end() ? first_v4 : found.begin())->endpoint(), source);
  };
  state->resolver.async_resolve(target.host, std::to_string(target.port), tcp::resolver::numeric_service,
                                state->later(connect));
  return std::make_unique<Connection>(state);
}

std::unique_ptr<Connection> Connection::adopt(Loop& loop, int descriptor) {
  const auto state = std::make_shared<State>(loop);
  state->socket.assign(tcp::v4(), descriptor);  // Only reads and writes follow, which any stream takes.
  state->is_proved = true;
  state->begin();
  return std::make_unique<Connection>(state);
}

Connection::Connection(std::shared_ptr<State> state) : state_(std::move(state)) {}

Connection::~Connection() { state_->close(); }

void Connection::on_message(std::function<void(const std::string&)> callback) {
  state_->on_message = std::move(callback);
}

void Connection::on_break(std::function<void(const Break&)> callback) {
  state_->on_break = std::move(callback);
}

void Connection::send(const std::string& message) { state_->send(message); }

void Connection::catch_up() { std::shared_ptr(state_)->read(); }

double Connection::silence() const { return state_->loop.now() - state_->last_heard; }

struct Listener::State : std::enable_shared_from_this<State> {
  State(Loop& its_loop, Callbacks its_callbacks)
      : loop(its_loop), acceptor(loop.context()), callbacks(std::move(its_callbacks)) {}

  void keep_accepting() {
    acceptor.async_wait(tcp::acceptor::wait_read, [weak = weak_from_this()](const std::error_code& /*none*/) {
      const auto self = weak.lock();
      if (!self) {
        return;
      }
      self->accept_all();
      self->keep_accepting();
    });
  }

  // When a coordinator dies, all nodes call on the next at once.
  void accept_all() {
    std::error_code error;
    for (size_t count = 0; !error && count < most_unproved_links; ++count) {
      tcp::socket socket = acceptor.accept(error);
      if (error == asio::error::would_block) {
        return;
      }
      if (!error) {
        examine(std::move(socket));
      }
      // A flood must use up neither the descriptors nor the room for honest callers.
      if (!unproved.empty() && (error || unproved.size() > most_unproved_links)) {
        unproved.pop_front();
      }
    }
  }

  void examine(tcp::socket socket) {
    std::error_code has_gone;
    const std::string address = socket.remote_endpoint(has_gone).address().to_string();
    const auto state = std::make_shared<Connection::State>(loop);
    state->socket = std::move(socket);
    state->demand_proof(callbacks.credentials(), /*dials=*/false);
    const auto place = unproved.insert(unproved.end(), std::make_unique<Connection>(state));
    state->on_break = [this, place, address](const Break& why) {
      unproved.erase(place);
      if (why.kind != Break::Kind::closed) {
        callbacks.turn_away(address, why);
      }
    };
    state->on_proof = [this, place] {
      std::unique_ptr<Connection> link = std::move(*place);
      unproved.erase(place);
      link->on_break({});
      callbacks.admit(std::move(link));
    };
    state->begin();
  }

  Loop& loop;
  tcp::acceptor acceptor;
  Callbacks callbacks;
  std::list<std::unique_ptr<Connection>> unproved;
};

Listener::Listener(Loop& loop, const Endpoint& place, Callbacks callbacks)
    : state_(std::make_shared<State>(loop, std::move(callbacks))) {
  try {
    state_->acceptor = tcp::acceptor(loop.context(),
                                     {asio::ip::make_address(place.host), static_cast<uint16_t>(place.port)});
  } catch (const std::system_error& error) {
    if (error.code() != asio::error::address_in_use) {
      throw bad_input("cannot listen on {}: {}", place.text(), error.code().message());
    }
    throw bad_input(
        "cannot listen on {}, as that port is in use. If an earlier launch of this job is still running, "
        "SIGUSR1 to any of its agents saves and stops it. Otherwise give all of this job's nodes another "
        "--master-port",
        place.text());
  }
  close_on_exec(state_->acceptor.native_handle());
  state_->acceptor.non_blocking(true);
  state_->keep_accepting();
}

Listener::~Listener() = default;

int Listener::port() const { return state_->acceptor.local_endpoint().port(); }

}  // namespace braid

#include "launch/net/connection.h"

#include <algorithm>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <list>
#include <optional>

#include "launch/net/tls.h"
#include "launch/net/token.h"
#include "support/error.h"
#include "support/text.h"
#include "support/version.h"

namespace braid::launch {
namespace {

using asio::ip::tcp;

constexpr double handshake_seconds = 5;
constexpr uint32_t max_greeting_bytes = 512;
constexpr size_t max_handshake_bytes = 8192;
constexpr uint32_t max_message_bytes = 1U << 28;
constexpr size_t max_unauthenticated_connections = 2048;

// Workers must not inherit a socket, or it would outlive its agent.
void close_on_exec(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

// A frame is a 32-bit length and that many bytes.
std::string make_frame(const std::string& payload) {
  const auto length = static_cast<uint32_t>(payload.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + payload;
}

// Every version must send four lines, with the same first three, so that other versions can report it.
std::string make_greeting(const Credentials& credentials) {
  return fmt::format("braid\n{}\n{}\ntls", protocol_version(), credentials.is_established);
}

Disconnect not_braid() {
  return {.kind = Disconnect::Kind::bad_protocol, .reason = "it does not speak Braid's protocol"};
}

}  // namespace

struct Connection::State : std::enable_shared_from_this<State> {
  explicit State(EventLoop& its_loop) : loop(its_loop), socket(loop.context()), resolver(loop.context()) {}

  // Wraps a step as a handler that keeps this state alive, and does nothing once the connection has ended.
  auto while_open(auto step) {
    return [self = shared_from_this(), step = std::move(step)](const auto&... results) {
      if (!self->has_ended) {
        step(results...);
      }
    };
  }

  void require_authentication(const Credentials& own_credentials, TlsSession::Role own_role) {
    credentials = own_credentials;
    role = own_role;
    deadline = loop.every(0.25, [this, limit = loop.now() + handshake_seconds] {
      if (loop.now() < limit) {
        return;
      }
      end({.kind = is_client() ? Disconnect::Kind::unreachable : Disconnect::Kind::idle,
           .reason = fmt::format("it did not {} within {} s", is_client() ? "answer" : "introduce itself",
                                 handshake_seconds)});
    });
  }

  bool is_client() const { return role == TlsSession::Role::client; }

  void connect(const tcp::endpoint& target, const std::string& source) {
    std::error_code ignored;
    const asio::ip::address from = asio::ip::make_address(source, ignored);
    socket.open(target.protocol(), ignored);
    close_on_exec(socket.native_handle());
    if (!source.empty() && from.is_loopback() == target.address().is_loopback()) {
      socket.bind({from, 0}, ignored);
    }
    socket.async_connect(target, while_open([this](const std::error_code& error) {
                           if (error) {
                             return end({.kind = Disconnect::Kind::unreachable, .reason = error.message()});
                           }
                           begin();
                         }));
  }

  void begin() {
    std::error_code ignored;
    close_on_exec(socket.native_handle());
    socket.non_blocking(true, ignored);
    socket.set_option(tcp::no_delay(true), ignored);
    if (!is_authenticated) {
      write(make_frame(make_greeting(credentials)));
    }
    keep_reading();
  }

  void keep_reading() {
    socket.async_wait(tcp::socket::wait_read,
                      while_open([this](const std::error_code& /*the read reports it*/) {
                        read();
                        if (!has_ended) {
                          keep_reading();
                        }
                      }));
  }

  void read() {
    std::array<char, 65536> chunk;  // NOLINT(*-member-init)
    for (std::error_code error; !has_ended;) {
      const std::string_view bytes(chunk.data(), socket.read_some(asio::buffer(chunk), error));
      if (error == asio::error::would_block) {
        return;
      }
      if (error) {
        return end({.kind = Disconnect::Kind::closed, .reason = "its connection closed"});
      }
      last_received = loop.now();
      if (tls) {
        receive_ciphertext(bytes);
        continue;
      }
      inbox += bytes;
      if (is_authenticated) {
        deliver_messages();
      } else {
        receive_greeting();
      }
    }
  }

  // Empty if the next frame is incomplete, or if it is too long, which ends the connection.
  std::optional<std::string> take_frame(uint32_t max_bytes) {
    uint32_t length = 0;
    if (has_ended || inbox.size() < sizeof(length)) {
      return std::nullopt;
    }
    inbox.copy(reinterpret_cast<char*>(&length), sizeof(length));
    if (length > max_bytes) {
      end(not_braid());
      return std::nullopt;
    }
    if (inbox.size() < sizeof(length) + length) {
      return std::nullopt;
    }
    std::string payload = inbox.substr(sizeof(length), length);
    inbox.erase(0, sizeof(length) + length);
    return payload;
  }

  void receive_greeting() {
    const std::optional<std::string> theirs = take_frame(max_greeting_bytes);
    if (!theirs) {
      return;
    }
    const std::vector<std::string> lines = split_at(*theirs, "\n");
    const auto is_printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
    if (lines.size() < 4 || lines[0] != "braid" || !std::ranges::all_of(lines[1], is_printable)) {
      return end(not_braid());
    }
    peer_is_established = lines[2] == "true";
    if (lines[1] != protocol_version()) {
      return end({.kind = Disconnect::Kind::wrong_version,
                  .reason = fmt::format("it runs Braid version {:.40}, and this node runs {}", lines[1],
                                        protocol_version()),
                  .peer_is_established = peer_is_established});
    }
    // The key covers the greetings, so the handshake fails if either was altered on its way.
    const std::string ours = make_greeting(credentials);
    const std::string key = hmac_sha256(credentials.token, is_client() ? ours + *theirs : *theirs + ours);
    tls = std::make_unique<TlsSession>(loop, role, key, [this](std::string_view bytes) { write(bytes); });
    receive_ciphertext(std::exchange(inbox, {}));
  }

  void receive_ciphertext(std::string_view bytes) {
    const std::optional<TlsSession::Failure> failure = tls->receive(bytes, inbox);
    if (!tls->is_authenticated()) {
      handshake_bytes += bytes.size();
      if (failure) {
        end({.kind = Disconnect::Kind::wrong_token,
             .reason = failure->is_wrong_key ? fmt::format("it has another token ({})", token_variable)
                                             : "its TLS handshake failed: " + failure->reason,
             .peer_is_established = peer_is_established});
      } else if (handshake_bytes > max_handshake_bytes) {
        end(not_braid());
      }
      return;
    }
    if (!is_authenticated) {
      finish_handshake();
    }
    deliver_messages();
    if (failure && !has_ended) {
      end({.kind = Disconnect::Kind::closed, .reason = "its TLS connection failed: " + failure->reason});
    }
  }

  void finish_handshake() {
    is_authenticated = true;
    deadline.reset();
    for (const std::string& message : std::exchange(queued_messages, {})) {
      send(message);
    }
    if (on_authenticated) {
      std::exchange(on_authenticated, {})();
    }
  }

  void deliver_messages() {
    while (const std::optional<std::string> message = take_frame(max_message_bytes)) {
      // The copy lets a callback replace itself.
      if (const auto callback = on_message; callback && !message->empty()) {
        callback(*message);
      }
    }
  }

  void send(const std::string& message) {
    if (!is_authenticated) {
      queued_messages.push_back(message);
    } else if (tls) {
      tls->send(make_frame(message));
    } else {
      write(make_frame(message));
    }
  }

  void write(std::string_view bytes) {
    const bool was_idle = outbox.empty();
    outbox += bytes;
    if (was_idle) {
      flush();
    }
  }

  // A failed write does not end the connection, as the peer's last messages may still be waiting to be read.
  void flush() {
    std::error_code error;
    while (!outbox.empty() && !error) {
      outbox.erase(0, socket.write_some(asio::buffer(outbox), error));
    }
    if (error != asio::error::would_block) {
      return outbox.clear();
    }
    socket.async_wait(tcp::socket::wait_write,
                      while_open([this](const std::error_code& /*the write reports it*/) { flush(); }));
  }

  void close() {
    std::error_code ignored;
    has_ended = true;
    deadline.reset();
    resolver.cancel();  // Lookups share one thread, so abandoned ones would hold up the rest.
    socket.close(ignored);
  }

  void end(const Disconnect& why) {
    const auto keep_alive = shared_from_this();
    close();
    if (on_disconnect) {
      std::exchange(on_disconnect, {})(why);
    }
  }

  EventLoop& loop;
  tcp::socket socket;
  tcp::resolver resolver;
  bool is_authenticated = false;  // True from the start for a socket pair.
  bool has_ended = false;
  double last_received = loop.now();
  std::string inbox;   // Plaintext.
  std::string outbox;  // As it goes on the wire.
  std::function<void(const std::string&)> on_message;
  std::function<void(const Disconnect&)> on_disconnect;

  // Only connections over a network use the rest.
  Credentials credentials;
  TlsSession::Role role = TlsSession::Role::client;
  std::unique_ptr<TlsSession> tls;  // Created when the peer's greeting has arrived.
  bool peer_is_established = false;
  size_t handshake_bytes = 0;
  Subscription deadline;
  std::vector<std::string> queued_messages;
  std::function<void()> on_authenticated;
};

std::unique_ptr<Connection> Connection::dial(EventLoop& loop, const Endpoint& target,
                                             const std::string& source, const Credentials& credentials) {
  const auto state = std::make_shared<State>(loop);
  state->require_authentication(credentials, TlsSession::Role::client);
  std::error_code not_numeric;
  const asio::ip::address address = asio::ip::make_address(target.host, not_numeric);
  if (!not_numeric) {
    state->connect({address, static_cast<uint16_t>(target.port)}, source);
    return std::make_unique<Connection>(state);
  }
  const auto connect = [self = state.get(), source](const std::error_code& error,
                                                    const tcp::resolver::results_type& found) {
    if (error || found.empty()) {
      return self->end({.kind = Disconnect::Kind::unreachable, .reason = error.message()});
    }
    const auto first_v4 = std::find_if(found.begin(), found.end(),
                                       [](const auto& each) { return each.endpoint().address().is_v4(); });
    self->connect((first_v4 != found.end() ? first_v4 : found.begin())->endpoint(), source);
  };
  state->resolver.async_resolve(target.host, std::to_string(target.port), tcp::resolver::numeric_service,
                                state->while_open(connect));
  return std::make_unique<Connection>(state);
}

std::unique_ptr<Connection> Connection::adopt(EventLoop& loop, int descriptor) {
  const auto state = std::make_shared<State>(loop);
  state->socket.assign(tcp::v4(), descriptor);  // The protocol does not matter for plain reads and writes.
  state->is_authenticated = true;
  state->begin();
  return std::make_unique<Connection>(state);
}

Connection::Connection(std::shared_ptr<State> state) : state_(std::move(state)) {}

Connection::~Connection() { state_->close(); }

void Connection::on_message(std::function<void(const std::string&)> callback) {
  state_->on_message = std::move(callback);
}

void Connection::on_disconnect(std::function<void(const Disconnect&)> callback) {
  state_->on_disconnect = std::move(callback);
}

void Connection::send(const std::string& message) { state_->send(message); }

void Connection::read_now() { std::shared_ptr(state_)->read(); }

double Connection::seconds_since_receive() const { return state_->loop.now() - state_->last_received; }

struct Listener::State : std::enable_shared_from_this<State> {
  State(EventLoop& its_loop, Callbacks its_callbacks)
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

  // When a coordinator dies, all nodes connect to the next one at once.
  void accept_all() {
    std::error_code error;
    for (size_t count = 0; !error && count < max_unauthenticated_connections; ++count) {
      tcp::socket socket = acceptor.accept(error);
      if (error == asio::error::would_block) {
        return;
      }
      if (!error) {
        authenticate(std::move(socket));
      }
      // Dropping the oldest keeps a flood from exhausting the descriptors or locking out real nodes.
      if (!unauthenticated.empty() && (error || unauthenticated.size() > max_unauthenticated_connections)) {
        unauthenticated.pop_front();
      }
    }
  }

  void authenticate(tcp::socket socket) {
    std::error_code ignored;
    const std::string address = socket.remote_endpoint(ignored).address().to_string();
    const auto state = std::make_shared<Connection::State>(loop);
    state->socket = std::move(socket);
    state->require_authentication(callbacks.credentials(), TlsSession::Role::server);
    const auto position = unauthenticated.insert(unauthenticated.end(), std::make_unique<Connection>(state));
    state->on_disconnect = [this, position, address](const Disconnect& why) {
      unauthenticated.erase(position);
      if (why.kind != Disconnect::Kind::closed) {
        callbacks.on_reject(address, why);
      }
    };
    state->on_authenticated = [this, position] {
      std::unique_ptr<Connection> connection = std::move(*position);
      unauthenticated.erase(position);
      connection->on_disconnect({});
      callbacks.on_accept(std::move(connection));
    };
    state->begin();
  }

  EventLoop& loop;
  tcp::acceptor acceptor;
  Callbacks callbacks;
  std::list<std::unique_ptr<Connection>> unauthenticated;
};

Listener::Listener(EventLoop& loop, const Endpoint& endpoint, Callbacks callbacks)
    : state_(std::make_shared<State>(loop, std::move(callbacks))) {
  try {
    state_->acceptor = tcp::acceptor(
        loop.context(), {asio::ip::make_address(endpoint.host), static_cast<uint16_t>(endpoint.port)});
  } catch (const std::system_error& error) {
    if (error.code() != asio::error::address_in_use) {
      throw bad_input("cannot listen on {}: {}", endpoint.text(), error.code().message());
    }
    throw bad_input(
        "cannot listen on {}, as that port is in use. If an earlier launch of this job is still running, "
        "SIGUSR1 to any of its agents saves and stops it. Otherwise give all of this job's nodes another "
        "--master-port",
        endpoint.text());
  }
  close_on_exec(state_->acceptor.native_handle());
  state_->acceptor.non_blocking(true);
  state_->keep_accepting();
}

Listener::~Listener() = default;

int Listener::port() const { return state_->acceptor.local_endpoint().port(); }

}  // namespace braid::launch

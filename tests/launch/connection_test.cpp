// Real connections on loopback. A proxy between the two ends records their traffic, and may alter it.
#include "launch/net/connection.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include "launch/agent/process.h"
#include "launch/net/tls.h"
#include "support/stopwatch.h"
#include "support/version.h"

namespace braid::launch {
namespace {

sockaddr_in loopback_address(int port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(static_cast<uint16_t>(port)),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

OwnedDescriptor connect_to_port(int port) {
  OwnedDescriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = loopback_address(port);
  EXPECT_EQ(::connect(socket.number(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  return socket;
}

void send_raw(int socket, std::string_view bytes) {
  ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::string greeting_frame(const std::string& version) {
  const std::string text = "braid\n" + version + "\ntrue\nanything";
  return std::string{static_cast<char>(text.size()), 0, 0, 0} + text;
}

// Forwards one connection to a port.
class RecordingProxy {
 public:
  RecordingProxy(EventLoop& loop, int target_port) : acceptor_(::socket(AF_INET, SOCK_STREAM, 0)) {
    socklen_t size = sizeof(address_);
    EXPECT_EQ(::bind(acceptor_.number(), reinterpret_cast<sockaddr*>(&address_), size), 0);
    ::listen(acceptor_.number(), 1);
    ::getsockname(acceptor_.number(), reinterpret_cast<sockaddr*>(&address_), &size);
    accepting_ = loop.when_readable(acceptor_.number(), [this, &loop, target_port] {
      accepting_.reset();
      OwnedDescriptor client(::accept(acceptor_.number(), nullptr, nullptr));
      OwnedDescriptor server = connect_to_port(target_port);
      const auto to_client = forward_to(client.number());
      const auto to_server = forward_to(server.number());
      from_client_.emplace(loop, std::move(client), to_server);
      from_server_.emplace(loop, std::move(server), to_client);
    });
  }

  int port() const { return ntohs(address_.sin_port); }

  std::string traffic;
  std::function<void(std::string&)> alter = [](std::string& /*bytes*/) {};

 private:
  std::function<void(std::string_view)> forward_to(int socket) {
    return [this, socket](std::string_view piece) {
      if (piece.empty()) {
        return;
      }
      std::string bytes(piece);
      traffic += bytes;
      alter(bytes);
      send_raw(socket, bytes);
    };
  }

  sockaddr_in address_ = loopback_address(0);
  OwnedDescriptor acceptor_;
  Subscription accepting_;
  std::optional<PipeReader> from_client_;
  std::optional<PipeReader> from_server_;
};

class Connections : public testing::Test {
 protected:
  using Messages = std::vector<std::string>;

  static constexpr const char* job_token = "the token of the job";

  void connect(int port, const std::string& token = job_token) {
    client_ = Connection::dial(loop_, {"127.0.0.1", port}, "", {.token = token});
    client_->on_message([this](const std::string& message) { client_received_.push_back(message); });
    client_->on_disconnect([this](const Disconnect& why) { client_end_ = why; });
  }

  void accept(std::unique_ptr<Connection> connection) {
    server_ = std::move(connection);
    server_->on_message([this](const std::string& message) { server_received_.push_back(message); });
    server_->on_disconnect([this](const Disconnect& why) { server_end_ = why; });
  }

  // The limit only turns a hang into a failure.
  bool run_until(const std::function<bool()>& condition) {
    const Stopwatch waited;
    const Subscription checks = loop_.every(0.001, [&] {
      if (condition() || waited.seconds() > 60) {
        loop_.stop();
      }
    });
    loop_.run();
    return condition();
  }

  std::string await_reason(const Disconnect& end) {
    run_until([&] { return !end.reason.empty(); });
    return end.reason;
  }

  std::string reason_to_reject(const std::string& bytes) {
    server_end_ = {};
    const OwnedDescriptor socket = connect_to_port(listener_.port());
    send_raw(socket.number(), bytes);
    return await_reason(server_end_);
  }

  EventLoop loop_;
  Listener listener_{
      loop_,
      {"127.0.0.1", 0},
      {.credentials = [] { return Credentials{.token = job_token, .is_established = true}; },
       .on_accept = [this](std::unique_ptr<Connection> connection) { accept(std::move(connection)); },
       .on_reject = [this](const std::string& /*address*/, const Disconnect& why) { server_end_ = why; }}};
  RecordingProxy proxy_{loop_, listener_.port()};
  std::unique_ptr<Connection> client_;
  std::unique_ptr<Connection> server_;
  Messages client_received_;
  Messages server_received_;
  Disconnect client_end_;
  Disconnect server_end_;
};

TEST_F(Connections, NeitherMessagesNorTheTokenAppearOnTheWire) {
  connect(proxy_.port());
  client_->send("a private question");
  ASSERT_TRUE(run_until([&] { return server_received_ == Messages{"a private question"}; }));
  server_->send("a private answer");
  ASSERT_TRUE(run_until([&] { return client_received_ == Messages{"a private answer"}; }));
  EXPECT_NE(proxy_.traffic.find(protocol_version()), std::string::npos);
  EXPECT_EQ(proxy_.traffic.find("private"), std::string::npos);
  EXPECT_EQ(proxy_.traffic.find(job_token), std::string::npos);
}

TEST_F(Connections, LargeMessagesArriveIntactAndHeartbeatsAreNotDelivered) {
  std::string large(20 << 20, '\0');
  for (size_t index = 0; index < large.size(); index += 1021) {
    large[index] = static_cast<char>(index);
  }
  connect(listener_.port());
  for (const std::string& message : Messages{large, "", "next"}) {
    client_->send(message);
  }
  ASSERT_TRUE(run_until([&] { return server_received_.size() == 2; }));
  EXPECT_TRUE((server_received_ == Messages{large, "next"}));
}

TEST_F(Connections, MessagesThatAreSentJustBeforeClosingArrive) {
  connect(listener_.port());
  ASSERT_TRUE(run_until([&] { return server_ != nullptr; }));
  server_->send("first");
  server_->send("last");
  server_.reset();
  EXPECT_EQ(await_reason(client_end_), "its connection closed");
  EXPECT_EQ(client_received_, (Messages{"first", "last"}));
}

TEST_F(Connections, BothEndsReportAWrongToken) {
  connect(listener_.port(), "another token");
  EXPECT_EQ(await_reason(client_end_), "it has another token (BRAID_JOB_TOKEN)");
  EXPECT_EQ(await_reason(server_end_), "it has another token (BRAID_JOB_TOKEN)");
  EXPECT_EQ(client_end_.kind, Disconnect::Kind::wrong_token);
  EXPECT_TRUE(client_end_.peer_is_established);
  EXPECT_FALSE(server_);
}

TEST_F(Connections, AnAlteredGreetingFailsTheHandshake) {
  proxy_.alter = [](std::string& bytes) {
    if (const size_t position = bytes.find("\ntrue\n"); position != std::string::npos) {
      bytes[position + 1] = 'T';
    }
  };
  connect(proxy_.port());
  await_reason(client_end_);
  EXPECT_EQ(client_end_.kind, Disconnect::Kind::wrong_token);
  EXPECT_FALSE(server_);
}

TEST_F(Connections, AnAlteredMessageEndsTheConnectionUndelivered) {
  connect(proxy_.port());
  ASSERT_TRUE(run_until([&] { return server_ != nullptr; }));
  proxy_.alter = [](std::string& bytes) { bytes.back() ^= 1; };
  client_->send("stop");
  EXPECT_TRUE(await_reason(server_end_).starts_with("its TLS connection failed")) << server_end_.reason;
  EXPECT_EQ(server_received_, Messages());
}

TEST_F(Connections, OtherVersionsOtherProgramsAndOversizedHandshakesAreRejected) {
  EXPECT_EQ(reason_to_reject(greeting_frame("0.1.0 (protocol 4)")),
            "it runs Braid version 0.1.0 (protocol 4), and this node runs " + protocol_version());
  EXPECT_EQ(reason_to_reject("GET / HTTP/1.1\r\n\r\n"), "it does not speak Braid's protocol");
  // The header of a 16 KiB handshake record, and most of its body.
  const std::string record = std::string("\x16\x03\x01\x40\x00", 5) + std::string(10000, '\x01');
  EXPECT_EQ(reason_to_reject(greeting_frame(protocol_version()) + record),
            "it does not speak Braid's protocol");
  EXPECT_FALSE(server_);
}

TEST(TlsSession, RefusesAServerThatPresentsACertificateInsteadOfTheKey) {
  const auto own = []<class T>(T* object, void (*release)(T*)) {
    return std::unique_ptr<T, void (*)(T*)>(object, release);
  };
  const auto private_key = own(::EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), &::EVP_PKEY_free);
  const auto certificate = own(::X509_new(), &::X509_free);
  ::X509_gmtime_adj(::X509_getm_notBefore(certificate.get()), 0);
  ::X509_gmtime_adj(::X509_getm_notAfter(certificate.get()), 3600);
  ::X509_set_pubkey(certificate.get(), private_key.get());
  ASSERT_GT(::X509_sign(certificate.get(), private_key.get(), ::EVP_sha256()), 0);
  const auto context = own(::SSL_CTX_new(::TLS_server_method()), &::SSL_CTX_free);
  const auto server = own(::SSL_new(context.get()), &::SSL_free);
  ASSERT_EQ(::SSL_use_cert_and_key(server.get(), certificate.get(), private_key.get(), nullptr, 1), 1);
  BIO* to_server = ::BIO_new(::BIO_s_mem());
  BIO* from_server = ::BIO_new(::BIO_s_mem());
  ::SSL_set_bio(server.get(), to_server, from_server);

  EventLoop loop;
  TlsSession client(loop, TlsSession::Role::client, std::string(32, 'k'), [&](std::string_view bytes) {
    ::BIO_write(to_server, bytes.data(), static_cast<int>(bytes.size()));
  });
  std::string plaintext;
  ASSERT_FALSE(client.receive("", plaintext));
  ::SSL_accept(server.get());
  char* reply = nullptr;
  const auto reply_size = static_cast<size_t>(BIO_get_mem_data(from_server, &reply));
  EXPECT_EQ(client.receive({reply, reply_size}, plaintext).value_or(TlsSession::Failure()).reason,
            "it presented a certificate instead of the key");
  EXPECT_FALSE(client.is_authenticated());
}

}  // namespace
}  // namespace braid::launch

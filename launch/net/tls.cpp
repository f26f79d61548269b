#include "launch/net/tls.h"

#include <array>
#include <asio/io_context.hpp>
#include <asio/ssl/context.hpp>
#include <asio/ssl/error.hpp>
#include <asio/ssl/stream.hpp>
#include <asio/write.hpp>

#include "support/error.h"

namespace braid::launch {
namespace {

constexpr const char* cipher_suite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> cipher_suite_id = {0x13, 0x01};
constexpr std::array<unsigned char, 5> psk_identity = {'b', 'r', 'a', 'i', 'd'};

// The slot in which an SSL object points to its key. Asio uses the default slot itself.
int key_slot() {
  static const int slot = SSL_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return slot;
}

// OpenSSL takes a pre-shared key in the form of a session, which it then owns. Returns 1 on success.
int supply_key(SSL* ssl, SSL_SESSION** result) {
  const auto& key = *static_cast<const std::string*>(::SSL_get_ex_data(ssl, key_slot()));
  const SSL_CIPHER* cipher = ::SSL_CIPHER_find(ssl, cipher_suite_id.data());
  std::unique_ptr<SSL_SESSION, void (*)(SSL_SESSION*)> session(::SSL_SESSION_new(), &::SSL_SESSION_free);
  if (!session || cipher == nullptr ||
      ::SSL_SESSION_set1_master_key(session.get(), reinterpret_cast<const unsigned char*>(key.data()),
                                    key.size()) != 1 ||
      ::SSL_SESSION_set_cipher(session.get(), cipher) != 1 ||
      ::SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) != 1) {
    return 0;
  }
  *result = session.release();
  return 1;
}

int supply_client_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity,
                      size_t* identity_size, SSL_SESSION** result) {
  *identity = psk_identity.data();
  *identity_size = psk_identity.size();
  return supply_key(ssl, result);
}

int supply_server_key(SSL* ssl, const unsigned char* /*identity*/, size_t /*identity_size*/,
                      SSL_SESSION** result) {
  return supply_key(ssl, result);
}

asio::ssl::context make_tls_context() {
  asio::ssl::context context(asio::ssl::context::tlsv13);
  SSL_CTX* handle = context.native_handle();
  if (::SSL_CTX_set_ciphersuites(handle, cipher_suite) != 1) {
    throw failure("OpenSSL lacks the cipher suite {}, which Braid's nodes use", cipher_suite);
  }
  // When a coordinator is lost, its successor has a handshake with every node. This curve is faster than
  // OpenSSL's defaults, and every version has it, in FIPS mode too.
  if (SSL_CTX_set1_groups_list(handle, "P-256") != 1) {
    throw failure("OpenSSL lacks the curve P-256, which Braid's nodes use");
  }
  // The system's openssl.cnf may have allowed the key to be used without an ephemeral exchange.
  ::SSL_CTX_clear_options(handle, SSL_OP_ALLOW_NO_DHE_KEX);
  ::SSL_CTX_set_num_tickets(handle, 0);
  SSL_CTX_set_session_cache_mode(handle, SSL_SESS_CACHE_OFF);
  ::SSL_CTX_set_psk_use_session_callback(handle, &supply_client_key);
  ::SSL_CTX_set_psk_find_session_callback(handle, &supply_server_key);
  return context;
}

asio::ssl::context& tls_context() {
  static asio::ssl::context context = make_tls_context();
  return context;
}

// The server finds that the client's proof of the key is wrong. Which alert it then sends depends on its
// version of OpenSSL.
bool indicates_wrong_key(const std::error_code& error) {
  const int reason = ERR_GET_REASON(static_cast<unsigned long>(error.value()));
  return error.category() == asio::error::get_ssl_category() &&
         (reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
          reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER);
}

}  // namespace

// The layer below TLS. Asio's synchronous operations never block on it: a write always succeeds, and a read
// with no input reports `would_block`, after which OpenSSL lets the operation be repeated. Unlike with the
// asynchronous operations, a message is therefore on its way by the time that `send` returns.
struct TlsTransport {
  using lowest_layer_type = TlsTransport;                 // NOLINT(*-naming)
  using executor_type = asio::io_context::executor_type;  // NOLINT(*-naming)

  executor_type executor;
  std::function<void(std::string_view)> transmit;
  asio::const_buffer input;

  TlsTransport& lowest_layer() { return *this; }
  executor_type get_executor() const { return executor; }

  size_t read_some(const asio::mutable_buffer& buffer, std::error_code& error) {
    const size_t count = asio::buffer_copy(buffer, input);
    input += count;
    error = count == 0 ? make_error_code(asio::error::would_block) : std::error_code();
    return count;
  }

  size_t write_some(const asio::const_buffer& buffer, std::error_code& error) const {
    transmit({static_cast<const char*>(buffer.data()), buffer.size()});
    error.clear();
    return buffer.size();
  }
};

struct TlsSession::State {
  State(TlsTransport transport, Role its_role, std::string its_key)
      : stream(std::move(transport), tls_context()), role(its_role), key(std::move(its_key)) {}

  asio::ssl::stream<TlsTransport> stream;
  Role role;
  std::string key;
  bool is_authenticated = false;
};

TlsSession::TlsSession(EventLoop& loop, Role role, std::string key,
                       std::function<void(std::string_view)> transmit)
    : state_(std::make_unique<State>(
          TlsTransport{.executor = loop.context().get_executor(), .transmit = std::move(transmit)}, role,
          std::move(key))) {
  if (::SSL_set_ex_data(state_->stream.native_handle(), key_slot(), &state_->key) != 1) {
    throw failure("OpenSSL cannot start a TLS session");
  }
}

TlsSession::~TlsSession() = default;

std::optional<TlsSession::Failure> TlsSession::receive(std::string_view ciphertext, std::string& plaintext) {
  auto& stream = state_->stream;
  stream.next_layer().input = asio::buffer(ciphertext);
  std::error_code error;
  if (!state_->is_authenticated) {
    const bool is_client = state_->role == Role::client;
    stream.handshake(is_client ? asio::ssl::stream_base::client : asio::ssl::stream_base::server, error);
    // TLS lets a server ignore the key and present a certificate, and OpenSSL would go along with that. It
    // reports a handshake that did use the key as a resumed session.
    if (!error && ::SSL_session_reused(stream.native_handle()) != 1) {
      return Failure{.reason = "it presented a certificate instead of the key"};
    }
    if (!error) {
      state_->is_authenticated = true;
      // Otherwise OpenSSL frees and allocates its buffers for every heartbeat.
      SSL_clear_mode(stream.native_handle(), SSL_MODE_RELEASE_BUFFERS);
    }
  }
  std::array<char, 16384> record;  // NOLINT(*-member-init)
  while (!error) {
    plaintext.append(record.data(), stream.read_some(asio::buffer(record), error));
  }
  if (error == asio::error::would_block) {
    return std::nullopt;
  }
  return Failure{.is_wrong_key = indicates_wrong_key(error), .reason = error.message()};
}

bool TlsSession::is_authenticated() const { return state_->is_authenticated; }

void TlsSession::send(std::string_view plaintext) {
  std::error_code ignored;  // Only a broken session fails, and `receive` reports that.
  asio::write(state_->stream, asio::buffer(plaintext), ignored);
}

}  // namespace braid::launch

#include "launch/rendezvous/backend.h"

#include "support/text.h"

namespace braid::launch {
namespace {

class EmbeddedBackend final : public RendezvousBackend {
 public:
  Election poll(const std::vector<Endpoint>& known) override { return {known}; }
};

}  // namespace

std::unique_ptr<RendezvousBackend> embedded_backend() { return std::make_unique<EmbeddedBackend>(); }

EtcdUrl parse_etcd_url(const std::string& url) {
  const auto refusal = [&] {
    // The error does not quote a URL that may hold a password.
    return bad_input("--rendezvous is {}, but it must be \"embedded\" or like etcd://host:2379/job-name",
                     url.find('@') == std::string::npos ? url : "a URL with a user's name");
  };
  EtcdUrl parsed{.uses_tls = url.starts_with("etcds://"), .job = "job"};
  if ((!parsed.uses_tls && !url.starts_with("etcd://")) || url.find('@') != std::string::npos) {
    throw refusal();
  }
  const std::string rest = url.substr(url.find("//") + 2);
  const size_t slash = rest.find('/');
  if (slash != std::string::npos && slash + 1 < rest.size()) {
    parsed.job = rest.substr(slash + 1);
  }
  for (const std::string& server : split_at(rest.substr(0, slash), ",")) {
    const size_t colon = server.ends_with(']') ? std::string::npos : server.rfind(':');
    const int64_t port =
        colon == std::string::npos ? 2379 : parse_integer(server.substr(colon + 1)).value_or(0);
    std::string host = server.substr(0, colon);
    std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
    if (host.empty() || port < 1 || port > 65535) {
      throw refusal();
    }
    parsed.servers.push_back({host, static_cast<int>(port)});
  }
  return parsed;
}

}  // namespace braid::launch

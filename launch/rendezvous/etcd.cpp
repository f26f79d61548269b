// The etcd rendezvous back end. One key, held under a lease, names the coordinator. It is accessed through
// the JSON gateway of etcd 3.4 and later.
#include <curl/curl.h>
#include <openssl/evp.h>

#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "launch/rendezvous/backend.h"
#include "support/machine.h"
#include "support/stopwatch.h"

namespace braid::launch {
namespace {

using Json = nlohmann::json;

constexpr int lease_seconds = 3;
constexpr long call_milliseconds = 2000;

std::string to_base64(const std::string& text) {
  std::string coded(4 * ((text.size() + 2) / 3), '\0');
  ::EVP_EncodeBlock(reinterpret_cast<unsigned char*>(coded.data()),
                    reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  return coded;
}

// Only for text, as the padding decodes to zero bytes, which are cut off.
std::string from_base64(const std::string& coded) {
  std::string text(coded.size(), '\0');
  ::EVP_DecodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                    reinterpret_cast<const unsigned char*>(coded.data()), static_cast<int>(coded.size()));
  return text.substr(0, text.find('\0'));
}

class EtcdClient {
 public:
  explicit EtcdClient(EtcdUrl url) : url_(std::move(url)), curl_(::curl_easy_init(), &::curl_easy_cleanup) {
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_PROXY, "");
    set(CURLOPT_TIMEOUT_MS, call_milliseconds);
    set(
        CURLOPT_WRITEFUNCTION, +[](char* bytes, size_t /*one*/, size_t count, std::string* body) {
          body->append(bytes, count);
          return count;
        });
    for (const auto& [option, variable] : {std::pair{CURLOPT_CAINFO, "ETCDCTL_CACERT"},
                                           {CURLOPT_SSLCERT, "ETCDCTL_CERT"},
                                           {CURLOPT_SSLKEY, "ETCDCTL_KEY"}}) {
      if (const auto file = environment_variable(variable)) {
        set(option, file->c_str());
      }
    }
  }

  // After a failure, the next call tries the next server.
  Json call(const char* method, const Json& request) {
    const std::string server = url_.servers[server_ % url_.servers.size()].text();
    std::string body;
    set(CURLOPT_URL, fmt::format("{}://{}/v3/{}", url_.uses_tls ? "https" : "http", server, method).c_str());
    set(CURLOPT_COPYPOSTFIELDS, request.dump().c_str());
    set(CURLOPT_WRITEDATA, &body);
    const CURLcode result = ::curl_easy_perform(curl_.get());
    Json reply = Json::parse(body, nullptr, /*allow_exceptions=*/false);
    if (result == CURLE_OK && reply.is_object() && (reply.contains("header") || reply.contains("result"))) {
      return reply;
    }
    ++server_;
    throw failure("cannot use etcd at {}: {}", server,
                  result != CURLE_OK  ? ::curl_easy_strerror(result)
                  : reply.is_object() ? reply.value("message", "it gave an error")
                                      : "what answers there is not etcd 3.4 or later");
  }

 private:
  void set(CURLoption option, auto value) { ::curl_easy_setopt(curl_.get(), option, value); }

  EtcdUrl url_;
  std::unique_ptr<CURL, void (*)(CURL*)> curl_;
  size_t server_ = 0;
};

class EtcdBackend final : public RendezvousBackend {
 public:
  EtcdBackend(const EtcdUrl& url, const Node& own)
      : client_(url),
        key_(to_base64(fmt::format("/braid/{}/coordinator", url.job))),
        own_value_(
            to_base64(Json{{"host", own.endpoint.host}, {"port", own.endpoint.port}, {"id", own.id}}.dump())),
        thread_([this](const std::stop_token& stop) { work(stop); }) {}

  Election poll(const std::vector<Endpoint>& /*known*/) override {
    const std::scoped_lock lock(mutex_);
    is_seeking_ = true;
    wake_.notify_one();
    return election_;
  }

  void stand_by() override {
    const std::scoped_lock lock(mutex_);
    is_seeking_ = false;
  }

  void on_coordinator_lost(const Endpoint& coordinator) override {
    const std::scoped_lock lock(mutex_);
    gone_ = coordinator;
  }

 private:
  // Followers do not contact etcd. A coordinator keeps its role while etcd is unreachable, so an outage stops
  // no job.
  void work(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::unique_lock lock(mutex_);
      const bool is_seeking =
          wake_.wait(lock, stop, [this] { return is_seeking_ || !lease_.empty(); }) && is_seeking_;
      const Endpoint gone = std::exchange(gone_, {});
      Election election = election_;
      lock.unlock();
      try {
        election = is_seeking ? campaign(gone) : resign();
      } catch (const std::exception& error) {
        if (!election.holds_lease) {
          election.blocker = error.what();
        }
      }
      lock.lock();
      election_ = election;
      wake_.wait_for(lock, stop, std::chrono::milliseconds(election.holds_lease ? 500 : 100),
                     [] { return false; });
    }
    try {
      resign();
    } catch (const std::exception&) {  // NOLINT(*-empty-catch): the lease will run out.
    }
  }

  Election campaign(const Endpoint& gone) {
    if (!lease_.empty() && !client_.call("lease/keepalive", {{"ID", lease_}}).at("result").contains("TTL")) {
      lease_.clear();
    }
    const Json held = client_.call("kv/range", {{"key", key_}}).value("kvs", Json::array());
    if (!held.empty() && held[0].at("value") == own_value_) {
      return {.holds_lease = true};
    }
    Json condition = {{"key", key_}, {"target", "CREATE"}, {"create_revision", "0"}};
    if (!held.empty()) {
      const Json holder = Json::parse(from_base64(held[0].at("value")));
      const Endpoint there{holder.at("host"), holder.at("port")};
      // Replace only the exact entry that this node followed, as a new agent may now have the same address.
      if (there != gone || held[0].at("value") != followed_value_) {
        followed_value_ = held[0].at("value");
        return {.candidates = {there},
                .blocker = fmt::format("etcd names the coordinator at {}, which has not admitted this node",
                                       there.text())};
      }
      condition = {{"key", key_}, {"target", "VALUE"}, {"value", followed_value_}};
    }
    if (lease_.empty()) {
      lease_ = client_.call("lease/grant", {{"TTL", lease_seconds}}).at("ID");
    }
    const Json put = {{"request_put", {{"key", key_}, {"value", own_value_}, {"lease", lease_}}}};
    const Json reply =
        client_.call("kv/txn", {{"compare", Json::array({condition})}, {"success", Json::array({put})}});
    return reply.value("succeeded", false) ? Election{.holds_lease = true} : campaign({});
  }

  Election resign() {
    if (!lease_.empty()) {
      client_.call("lease/revoke", {{"ID", std::exchange(lease_, {})}});
    }
    return {.blocker = "etcd has not answered yet"};
  }

  EtcdClient client_;
  std::string key_;
  std::string own_value_;
  std::string followed_value_;
  std::string lease_;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  bool is_seeking_ = false;
  Endpoint gone_;
  Election election_{.blocker = "etcd has not answered yet"};
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<RendezvousBackend> etcd_backend(const std::string& url, const Node& own) {
  return std::make_unique<EtcdBackend>(parse_etcd_url(url), own);
}

}  // namespace braid::launch

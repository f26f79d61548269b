#include "checkpoints/storage/bucket_lease.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>

#include "checkpoints/format/limits.h"
#include "checkpoints/storage/entries.h"
#include "support/first_error.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/object_transfer.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr double bucket_renewal_seconds = 2;
constexpr size_t max_retired_names = 16;
constexpr int64_t max_lease_bytes = 64 * kibibyte;

// Equal for processes that see each other under the same ids.
std::string process_table() {
  struct stat space{};
  return ::stat("/proc/self/ns/pid", &space) == 0 ? fmt::format("{} {}", machine_id(), space.st_ino)
                                                  : random_id();
}

}  // namespace

struct BucketLease::Record {
  // One that is damaged has no holder that can be recognized, and so expires.
  static Record parse(const std::string& content, std::string version) {
    const JsonValue fields = JsonValue::parse_or_null(content);
    const auto text = [&](const char* key) { return fields[key].is_string() ? fields[key].string() : ""; };
    Record record{.version = std::move(version),
                  .id = text("id"),
                  .job = text("job"),
                  .description = text("description"),
                  .change = {text("upload_key"), text("upload_id"), text("discarded")},
                  .draft = step_of_entry(text("draft")) ? text("draft") : ""};
    if (!step_of_entry(record.change.discarded)) {
      record.change.discarded.clear();
    }
    for (const JsonValue& name :
         fields["retired"].is_list() ? fields["retired"].items() : std::vector<JsonValue>()) {
      record.retired.push_back(name.is_string() ? name.string() : "");
    }
    const auto process =
        static_cast<pid_t>(fields["process"].is_integer() ? fields["process"].raw().get<int>() : 0);
    record.has_gone =
        text("state") == "released" || (text("process_table") == process_table() && process > 0 &&
                                        ::kill(process, 0) != 0 && errno == ESRCH);
    return record;
  }

  std::string version;
  std::string id;
  std::string job;
  std::string description;
  Change change;
  std::string draft;
  std::vector<std::string> retired;
  bool has_gone = false;
};

BucketLease::BucketLease(fs::path folder, LeaseTerms terms)
    : folder_(std::move(folder)), terms_(std::move(terms)), id_(random_id()) {
  // An earlier attempt of this job's may have failed after taking the lease.
  terms_.predecessors.push_back(terms_.job);
  claim();
  settle();
  renewer_ = std::make_unique<Ticker>(bucket_renewal_seconds, [this, is_first = true](bool is_last) mutable {
    ignore_progress_of_this_thread();
    const CancellableRequests scope(stop_renewing_.get_token());
    if (!std::exchange(is_first, false) && !is_last) {
      FirstError().attempt([&] { renew(std::nullopt); });
    }
    return !is_lost_;
  });
}

// A release only saves the next job some waiting, so an outage must not hold up the exit.
BucketLease::~BucketLease() {
  stop_renewing_.request_stop();
  renewer_.reset();
  is_released_ = true;
  std::stop_source deadline;
  const CancellableRequests scope(deadline.get_token());
  const std::future<void> release = start_requests([&] { renew(std::nullopt); });
  release.wait_for(std::chrono::seconds(1));
  deadline.request_stop();
}

void BucketLease::claim() {
  require_conditional_writes(folder_ / ".probe");
  // Without that permission, the first pruning could never be settled.
  object_store().remove(folder_ / ".probe-of-deletion");
  while (true) {
    const std::optional<Record> holder = read();
    std::optional<Record> latest = holder;
    const auto heartbeat = [&] {
      latest = read();
      return latest && !latest->has_gone ? std::optional(latest->version) : std::nullopt;
    };
    if (holder && !holder->has_gone) {
      wait_for_lease(folder_, terms_,
                     {.job = holder->job,
                      .description = holder->description,
                      .heartbeat = heartbeat,
                      .poll_seconds = 0.25});
    }
    change_ = latest ? latest->change : Change();
    draft_ = latest ? latest->draft : "";
    retired_ = latest ? latest->retired : std::vector<std::string>();
    if (!change_.discarded.empty()) {
      retired_.insert(retired_.begin(), change_.discarded);
    }
    retired_.resize(std::min(retired_.size(), max_retired_names));
    if (try_to_write(latest ? latest->version : no_object)) {
      return;
    }
  }
}

std::optional<BucketLease::Record> BucketLease::read() const {
  while (const std::optional<ObjectInfo> object = object_store().stat(folder_ / lease_object)) {
    try {
      return Record::parse(bytes_at(ObjectReader(folder_ / lease_object, *object), 0, max_lease_bytes),
                           object->version);
    } catch (const BucketError&) {
      throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has just been renewed.
    }
  }
  return std::nullopt;
}

bool BucketLease::try_to_write(const Precondition& precondition) {
  const nlohmann::json record{{"id", id_},
                              {"job", terms_.job},
                              {"description", describe_this_process()},
                              {"process_table", process_table()},
                              {"process", ::getpid()},
                              {"renewals", ++renewals_},
                              {"state", is_released_ ? "released" : "held"},
                              {"upload_key", change_.upload_key},
                              {"upload_id", change_.upload_id},
                              {"discarded", change_.discarded},
                              {"draft", draft_},
                              {"retired", retired_}};
  const auto version =
      object_store().put(folder_ / lease_object,
                         record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), precondition);
  version_ = version.value_or(version_);
  return version.has_value();
}

std::unique_lock<std::timed_mutex> BucketLease::lock_unless_cancelled() {
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(100))) {
    if (CancellableRequests::token().stop_requested()) {
      throw failure("a change to {} was cancelled", folder_.string());
    }
  }
  return lock;
}

// A renewal that seemed to fail may have been made, and a user may have deleted the folder.
void BucketLease::renew(const std::optional<Change>& change) {
  const std::unique_lock lock = lock_unless_cancelled();
  if (change) {
    change_ = *change;
  }
  for (Precondition precondition = version_; !is_lost_ && !try_to_write(precondition);) {
    const std::optional<Record> holder = read();
    is_lost_ = holder && holder->id != id_;
    precondition = holder ? holder->version : no_object;
  }
  if (is_lost_) {
    throw failure("another job has taken over {}", folder_.string());
  }
}

// The change must be in the stored lease.
void BucketLease::settle() {
  ObjectStore& store = object_store();
  if (!change_.upload_id.empty()) {
    store.abort({.url = folder_ / change_.upload_key, .id = change_.upload_id});
  } else if (!change_.discarded.empty()) {
    const fs::path doomed = folder_ / change_.discarded;
    store.remove(doomed / manifest_name);
    const std::vector<ObjectInfo> objects = store.list(doomed, {.is_recursive = true});
    for_each_in_parallel(objects.size(), [&](size_t index) { store.remove(doomed / objects[index].name); });
  } else {
    return;
  }
  renew(Change());
}

void BucketLease::confirm() {
  renew(std::nullopt);
  settle();
}

void BucketLease::write(const std::string& key, std::string_view content, const Precondition& precondition) {
  confirm();
  ObjectStore& store = object_store();
  const Upload upload = store.begin_upload(folder_ / key);
  const std::string part = store.put_part(upload, 1, content);
  renew(Change{.upload_key = key, .upload_id = upload.id});
  if (!store.complete(upload, {part}, precondition)) {
    confirm();
    throw failure("cannot write {}: another writer has written it, or has aborted the upload",
                  upload.url.string());
  }
  const std::scoped_lock lock(mutex_);
  change_ = {};
  if (key == fs::path(draft_) / manifest_name) {
    draft_.clear();
  }
}

void BucketLease::discard(const std::string& name) {
  confirm();
  renew(Change{.discarded = name});
  settle();
}

void BucketLease::set_draft(const std::string& name) {
  const std::unique_lock lock = lock_unless_cancelled();
  draft_ = name;
}

bool BucketLease::is_retired(const std::string& name) const { return std::ranges::count(retired_, name) > 0; }

void require_conditional_writes(const fs::path& probe) {
  ObjectStore& store = object_store();
  constexpr std::string_view content = "Braid tests conditional writes on this object.\n";
  store.put(probe, content, std::nullopt);
  bool is_written = store.put(probe, content, no_object) ||
                    store.put(probe, content, "\"0123456789abcdef0123456789abcdef\"");
  const Upload upload = store.begin_upload(probe);
  FirstError error;
  error.attempt([&] {
    is_written = is_written || store.complete(upload, {store.put_part(upload, 1, content)}, no_object);
  });
  store.abort(upload);
  error.rethrow();
  if (is_written) {
    throw lacks_conditional_writes(probe.parent_path());
  }
}

}  // namespace braid::checkpoints

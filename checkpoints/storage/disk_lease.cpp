#include "checkpoints/storage/disk_lease.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "support/error.h"
#include "support/first_error.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view writer_prefix = ".writer-";
constexpr std::string_view claim_prefix = ".claim-";
constexpr std::string_view workspace_prefix = "work-";
constexpr const char* heartbeat_file_name = "pulse";
constexpr double renewal_seconds = 0.25;

std::string writer_name(int64_t number) { return fmt::format("{}{}", writer_prefix, number); }

int64_t writer_number(const std::string& name) {
  const auto number =
      name.starts_with(writer_prefix) ? parse_integer(name.substr(writer_prefix.size())) : std::nullopt;
  return number < INT64_MAX && name == writer_name(number.value_or(0)) ? number.value_or(0) : 0;
}

struct LeaseHeartbeat {
  std::pair<int64_t, int64_t> time;
  bool is_locked = false;
};

// The file is opened anew each time, which makes NFS ask the server.
std::optional<LeaseHeartbeat> read_heartbeat(const fs::path& path) {
  try {
    const File file(path, File::Mode::read);
    struct stat status{};
    if (::fstat(file.descriptor(), &status) != 0) {
      throw failure("cannot read {}: {}", path.string(), system_reason());
    }
    struct flock lock{.l_type = F_WRLCK};
    ::fcntl(file.descriptor(), F_OFD_GETLK, &lock);
    return LeaseHeartbeat{{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, lock.l_type != F_UNLCK};
  } catch (const Error&) {
    if (!is_absent(path)) {
      throw;
    }
    return std::nullopt;
  }
}

}  // namespace

// The newest writer of a folder, whether or not it still runs. Its number is 0 if there has been none.
struct DiskLease::Writer {
  explicit Writer(const fs::path& folder) {
    for (const std::string& name : names_in(folder)) {
      number = std::max(number, writer_number(name));
    }
    path = folder / writer_name(number);
    FirstError().attempt([&] { signature = read_bytes(path / heartbeat_file_name); });
    if (const std::vector<std::string> lines = split_at(signature, "\n"); lines.size() == 3) {
      job = lines[0];
      machine = lines[1];
      description = lines[2];
    }
  }

  std::optional<fs::path> workspace() const {
    for (const std::string& name : names_in(path)) {
      if (name.starts_with(workspace_prefix)) {
        return path / name;
      }
    }
    return std::nullopt;
  }

  // The rename ends its rights here at once. Other NFS clients find out once the folder is deleted.
  void evict() const {
    const fs::path evicted = path / "evicted";
    FirstError error;
    if (const auto theirs = workspace()) {
      error.attempt([&] { rename_entry(*theirs, evicted); });
    }
    remove_tree(evicted);
    if (workspace()) {
      error.rethrow();
    }
  }

  int64_t number = 0;
  fs::path path;
  std::string signature;
  std::string job;
  std::string machine;
  std::string description = "an unknown process";
};

DiskLease::DiskLease(fs::path folder, LeaseTerms terms)
    : folder_(std::move(folder)), terms_(std::move(terms)) {
  claim();
  renewer_ = std::make_unique<Ticker>(renewal_seconds, [this](bool is_last) {
    if (!is_last) {
      FirstError().attempt([&] { renew(); });
    }
    return true;
  });
}

// The writer's folder stays, so that a holder that was presumed dead can still see that it has a successor.
DiskLease::~DiskLease() {
  renewer_.reset();
  remove_tree(folder_ / workspace_);
}

fs::path DiskLease::workspace() {
  const std::scoped_lock lock(mutex_);
  if (!has_workspace()) {
    claim();
  }
  return workspace_;
}

void DiskLease::claim() {
  make_folder(folder_);
  while (true) {
    const Writer newest(folder_);
    if (heartbeat_file_ && is_another(newest)) {
      is_lost_ = true;
      throw failure("another job ({}) has taken over {}", newest.description, folder_.string());
    }
    wait_until_gone(newest);
    if (Writer(folder_).number != newest.number) {
      continue;
    }
    // First, as what it left unfinished may have filled the disk.
    newest.evict();
    if (try_to_succeed(newest)) {
      break;
    }
  }
  for (const std::string& name : names_in(folder_)) {
    const int64_t number = writer_number(name);
    if (name.starts_with(claim_prefix) || (number > 0 && number < number_)) {
      remove_tree(folder_ / name);
    }
  }
}

// Of several jobs that try at once, one rename succeeds.
bool DiskLease::try_to_succeed(const Writer& predecessor) {
  const std::string id = random_id();
  const fs::path draft = folder_ / fmt::format("{}{}", claim_prefix, id);
  const std::string name = writer_name(predecessor.number + 1);
  const fs::path workspace = fs::path(name) / fmt::format("{}{}", workspace_prefix, id);
  std::unique_ptr<File> heartbeat;
  FirstError error;
  error.attempt([&] {
    make_new_folder(draft);
    make_new_folder(draft / workspace.filename());
    File text(draft / heartbeat_file_name, File::Mode::create);
    heartbeat = std::make_unique<File>(text.path(), File::Mode::read);
    // Neither the lock nor the text is needed for safety, so a full disk does not keep the job from starting.
    struct flock lock{.l_type = F_RDLCK};
    const bool is_locked = ::fcntl(heartbeat->descriptor(), F_OFD_SETLK, &lock) == 0;
    FirstError().attempt([&] {
      text.write(
          fmt::format("{}\n{}\n{}", terms_.job, is_locked ? machine_id() : "", describe_this_process()));
      text.sync();
    });
    rename_entry(draft, folder_ / name);
  });
  remove_tree(draft);

  // NFS may report as failed a rename that it has done, so the outcome is looked at.
  const Writer newest(folder_);
  if (newest.workspace() != folder_ / workspace) {
    remove_tree(folder_ / workspace);
    if (newest.number == predecessor.number) {
      error.rethrow();
    }
    return false;
  }
  number_ = newest.number;
  signature_ = newest.signature;
  workspace_ = workspace;
  heartbeat_file_ = std::move(heartbeat);
  return true;
}

void DiskLease::wait_until_gone(const Writer& holder) const {
  const auto heartbeat = [&]() -> std::optional<std::string> {
    const auto now = holder.workspace() ? read_heartbeat(holder.path / heartbeat_file_name) : std::nullopt;
    // One kernel's own locks can be trusted, and a process loses its lock when it dies.
    if (!now || (holder.machine == machine_id() && !now->is_locked)) {
      return std::nullopt;
    }
    return fmt::format("{} {}", now->time.first, now->time.second);
  };
  wait_for_lease(
      folder_, terms_,
      {.job = holder.job, .description = holder.description, .heartbeat = heartbeat, .poll_seconds = 0.02});
}

bool DiskLease::is_another(const Writer& writer) const {
  std::error_code ignored;
  return fs::exists(writer.path / heartbeat_file_name, ignored) &&
         (writer.number != number_ || writer.signature != signature_);
}

// Touching it reaches an NFS server, where merely looking might not.
bool DiskLease::has_workspace() const {
  return ::utimensat(AT_FDCWD, (folder_ / workspace_).c_str(), nullptr, 0) == 0 ||
         (errno != ENOENT && errno != ENOTDIR && errno != ESTALE);
}

void DiskLease::renew() {
  const std::scoped_lock lock(mutex_);
  ::futimens(heartbeat_file_->descriptor(), nullptr);
  if (!has_workspace() && is_another(Writer(folder_))) {
    is_lost_ = true;
  }
}

}  // namespace braid::checkpoints

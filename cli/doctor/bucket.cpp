#include "cli/doctor/bucket.h"

#include "checkpoints/storage/bucket_lease.h"
#include "support/checksum.h"
#include "support/first_error.h"
#include "support/machine.h"
#include "support/object_transfer.h"
#include "support/random.h"
#include "support/stopwatch.h"

namespace braid::cli {
namespace {

// As many parts as are in flight at once.
constexpr int64_t timed_object_bytes = static_cast<int64_t>(parts_in_flight) * part_bytes;

Diagnosis time_transfers(const std::filesystem::path& url) {
  constexpr double slow_bytes_per_second = 20e6;
  std::vector<uint64_t> words(timed_object_bytes / sizeof(uint64_t));
  for (size_t index = 0; index < words.size(); ++index) {
    words[index] = RandomKey(1).word(index);
  }
  Checksum sent;
  sent.add(std::as_bytes(std::span(words)));

  const Stopwatch uploading;
  ObjectWriter writer(url, timed_object_bytes);
  writer.write(std::as_bytes(std::span(words)));
  writer.finish();
  const double upload = timed_object_bytes / uploading.seconds();
  const Stopwatch asking;
  const ObjectReader reader(url);
  const double latency = asking.seconds();
  const Stopwatch downloading;
  Checksum received;
  read_in_order(reader, [&](std::span<const std::byte> bytes) { received.add(bytes); });
  const double download = timed_object_bytes / downloading.seconds();
  if (received.text() != sent.text()) {
    throw failure("{} came back with other content than was uploaded", url.string());
  }

  Diagnosis found{"bucket speed",
                  fmt::format("one rank uploads {:.0f} MB/s and downloads {:.0f} MB/s; a request takes {}",
                              upload / 1e6, download / 1e6, format_seconds(latency))};
  if (std::min(upload, download) < slow_bytes_per_second) {
    found.level = Diagnosis::Level::warning;
    found.remedy =
        "Use a bucket in the nodes' own region. Name it in checkpoint.shared_dir, so that saves do not wait "
        "for it";
  }
  return found;
}

}  // namespace

std::vector<Diagnosis> check_bucket(const std::filesystem::path& folder) {
  const std::filesystem::path scratch = absolute_path(folder) / (".doctor-" + random_id());
  std::vector<Diagnosis> found;
  try {
    ObjectStore& store = object_store();
    names_in(scratch);
    FirstError error;
    error.attempt([&] {
      checkpoints::require_conditional_writes(scratch / "probe");
      store.uploads_in(scratch);
      found = {{"bucket",
                absolute_path(folder).string() + " can be listed, read and written, with conditional writes"},
               time_transfers(scratch / "timed")};
    });
    for (const std::string& name : names_in(scratch)) {
      store.remove(scratch / name);
    }
    error.rethrow();
  } catch (const Error& error) {
    return {{.subject = "bucket",
             .found = error.what(),
             .level = Diagnosis::Level::problem,
             .remedy = "Jobs cannot save there until that is fixed"}};
  }
  return found;
}

}  // namespace braid::cli

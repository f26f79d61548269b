#include "runtime/metrics/bucket_history.h"

#include <algorithm>

#include "support/machine.h"
#include "support/object_transfer.h"
#include "support/text.h"

namespace braid::runtime {
namespace {

constexpr size_t full_history_object_bytes = mebibyte;
// Lines this much older than the bucket's last are saved again, as the nodes' clocks may differ.
constexpr double clock_skew_seconds = 60;

std::filesystem::path history_in(const std::filesystem::path& folder) {
  return absolute_path(folder) / "history";
}

std::string object_name_of(const ObjectInfo& object) { return std::filesystem::path(object.name).filename(); }

std::string read_history_object(const std::filesystem::path& url) {
  constexpr int most_attempts = 5;
  for (int attempt = 1;; ++attempt) {
    try {
      return read_bytes(url);
    } catch (const Error& error) {
      // A running job may have just replaced it.
      if (attempt == most_attempts || dynamic_cast<const BucketError*>(&error) != nullptr) {
        throw;
      }
    }
  }
}

}  // namespace

std::string read_bucket_history(const std::filesystem::path& folder, const std::optional<std::string>& run) {
  const std::filesystem::path history = history_in(folder);
  std::vector<ObjectInfo> objects =
      object_store().list(history, {.prefix = run.value_or(""), .is_recursive = true});
  if (objects.empty()) {
    return "";
  }
  const std::filesystem::path newest = std::ranges::max(objects, {}, object_name_of).name;
  std::erase_if(objects, [&](const ObjectInfo& object) {
    return std::filesystem::path(object.name).parent_path() != newest.parent_path();
  });
  std::vector<std::string> texts(objects.size());
  for_each_in_parallel(objects.size(), [&](size_t index) {
    texts[index] = read_history_object(history / objects[index].name);
  });
  return merge_lines(texts);
}

int64_t last_step_in_bucket_history(const std::filesystem::path& folder, std::string_view kind) {
  int64_t step = 0;
  for (const std::string& line : split_at(read_bucket_history(folder, std::nullopt), "\n")) {
    if (const LoggedEvent event(line); event.kind == kind) {
      step = event.step;
    }
  }
  return step;
}

BucketHistory::BucketHistory(const std::filesystem::path& folder, std::filesystem::path output_dir,
                             RunFilter run)
    : folder_(history_in(folder) / run.run), output_dir_(std::move(output_dir)), run_(std::move(run)) {}

void BucketHistory::add(std::string_view lines) {
  const std::scoped_lock lock(adding_);
  added_ += lines;
}

std::string BucketHistory::missed_lines() const {
  const std::vector<std::string> names = names_in(folder_);
  const double saved_until =
      names.empty() ? 0 : time_of_last_line(read_history_object(folder_ / names.back()));
  return read_metrics_since(output_dir_, run_, saved_until - clock_skew_seconds);
}

void BucketHistory::save() {
  const std::scoped_lock lock(saving_);
  const std::string missed = has_caught_up_ ? "" : missed_lines();
  {
    const std::scoped_lock no_adding(adding_);
    lines_ += std::exchange(added_, {});
  }
  if (!std::exchange(has_caught_up_, true)) {
    lines_ = merge_lines({missed, lines_});
  }
  while (saved_bytes_ < lines_.size()) {
    if (object_.empty()) {
      const auto now = std::chrono::system_clock::now().time_since_epoch();
      object_ = fmt::format("{:020}-{}.jsonl", std::chrono::nanoseconds(now).count(), random_id());
    }
    const size_t end = std::min(lines_.size() - 1, lines_.find('\n', full_history_object_bytes)) + 1;
    object_store().put(folder_ / object_, std::string_view(lines_).substr(0, end), std::nullopt);
    saved_bytes_ = end;
    if (end > full_history_object_bytes) {
      lines_.erase(0, std::exchange(saved_bytes_, 0));
      object_.clear();
    }
  }
}

}  // namespace braid::runtime

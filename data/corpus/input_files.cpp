#include "data/corpus/input_files.h"

#include "support/heartbeat.h"

namespace braid::data {

InputFiles::InputFiles(Paths paths) : paths_(std::move(paths)) {
  for (const std::filesystem::path& path : paths_) {
    const auto stamp = stamp_of(path);
    if (!stamp) {
      throw bad_input("cannot read {}: {}", path.string(), system_reason());
    }
    stamps_.push_back(*stamp);
    mark_progress();
  }
  for (const FileStamp& stamp : stamps_) {
    stamp.wait_for_next_tick();
  }
}

int64_t InputFiles::bytes() const {
  int64_t total = 0;
  for (const FileStamp& stamp : stamps_) {
    total += stamp.bytes;
  }
  return total;
}

int64_t InputFiles::last_modified() const {
  std::chrono::nanoseconds latest{};
  for (const FileStamp& stamp : stamps_) {
    latest = std::max(latest, stamp.modified);
  }
  return std::chrono::duration_cast<std::chrono::seconds>(latest).count();
}

std::string InputFiles::description() const {
  std::string text;
  for (size_t index = 0; index < paths_.size(); ++index) {
    std::error_code ignored;
    const std::string path = std::filesystem::canonical(paths_[index], ignored);
    const FileStamp& stamp = stamps_[index];
    text += fmt::format("{} {} {} {} {}\n", path.size(), path, stamp.bytes, stamp.modified.count(),
                        stamp.changed.count());
  }
  return text;
}

void InputFiles::refuse_if_changed(const char* activity) const {
  for (size_t index = 0; index < paths_.size(); ++index) {
    if (stamp_of(paths_[index]) == stamps_[index]) {
      continue;
    }
    throw bad_input("{} changed while it was being {}; start again once nothing is writing to it",
                    paths_[index].string(), activity);
  }
}

}  // namespace braid::data

#include "data/corpus/checksums.h"

#include <fmt/ranges.h>

#include <mutex>

#include "data/corpus/file_lock.h"
#include "data/corpus/paths.h"
#include "data/corpus/progress.h"
#include "data/corpus/thread_pool.h"
#include "support/checksum.h"
#include "support/first_error.h"
#include "support/privacy.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::data {
namespace {

// Checkpoints hold the result, so this size must stay as it is.
constexpr int64_t checksum_part_bytes = 16 * mebibyte;
constexpr int64_t min_cached_bytes = 64 * mebibyte;

std::string checksum_of_part(const File& file, int64_t start) {
  constexpr int64_t buffer_bytes = 256 * kibibyte;
  const int64_t end = std::min(start + checksum_part_bytes, file.size());
  Checksum checksum;
  for (int64_t offset = start; offset < end; offset += buffer_bytes) {
    const std::string bytes = bytes_at(file, offset, buffer_bytes);
    checksum.add(std::as_bytes(std::span(bytes)));
  }
  return checksum.text();
}

// It is the checksum of its parts' checksums, so that all cores can share the work.
std::string checksum_of_file(const std::filesystem::path& path, ProgressBar& progress) {
  const File file(path, File::Mode::read);
  const int64_t size = file.size();
  int64_t start = 0;
  std::string parts;
  map_in_order(
      [&] {
        return start < size ? std::optional(std::exchange(start, start + checksum_part_bytes)) : std::nullopt;
      },
      [&](int64_t offset) { return std::pair(checksum_of_part(file, offset), size - offset); },
      [&](const std::pair<std::string, int64_t>& part) {
        parts += part.first;
        progress.advance(std::min(checksum_part_bytes, part.second));
      });
  return checksum_of(parts);
}

std::vector<std::string> compute_checksums(const InputFiles& files, const CorpusRequirements& recipe) {
  ProgressBar progress("Checksumming " + name_of(files.paths()), files.bytes(), recipe.shows_progress);
  std::vector<std::string> checksums;
  for (const std::filesystem::path& path : files.paths()) {
    checksums.push_back(checksum_of_file(path, progress));
  }
  files.refuse_if_changed("read");
  progress.finish();
  return checksums;
}

// The file has a line for each, and then a checksum of those lines. Empty if it is missing or damaged.
std::vector<std::string> stored_checksums(const std::filesystem::path& path) {
  std::string text;
  FirstError().attempt([&] { text = read_bytes(path); });
  std::vector<std::string> lines = split_at(text, "\n");
  const std::string seal = lines.back();
  lines.pop_back();
  return seal == checksum_of(fmt::to_string(fmt::join(lines, "\n"))) ? lines : std::vector<std::string>();
}

class ChangeGuard {
 public:
  explicit ChangeGuard(MappedInput file) : file_(std::move(file)) {}

  // The first check avoids a read beyond the end of a file that was cut short, which would be a crash.
  template <class Read>
  void around(const Read& read) const {
    check();
    read();
    while (check()) {
      read();
    }
  }

 private:
  // Returns whether the file has been written to, though it has its old content.
  bool check() const {
    const std::scoped_lock lock(mutex_);
    const std::optional<FileStamp> now = stamp_of(file_.path);
    if (!now || now->inode != file_.stamp.inode || now == file_.stamp) {
      return false;
    }
    now->wait_for_next_tick();
    ProgressBar unseen("", now->bytes, /*is_shown=*/false);
    if (now->bytes != file_.stamp.bytes || checksum_of_file(file_.path, unseen) != file_.checksum) {
      throw bad_input(
          "{} has changed since the run began, and no step has used the new content. "
          "Restore the file and run the job again, or add --allow-change data to go on with it",
          file_.path.string());
    }
    file_.stamp = *now;
    return true;
  }

  mutable std::mutex mutex_;
  mutable MappedInput file_;
};

class GuardedTokens final : public TokenSource {
 public:
  GuardedTokens(std::shared_ptr<const TokenSource> source, MappedInput file)
      : source_(std::move(source)), guard_(std::move(file)) {}

  int64_t size() const override { return source_->size(); }
  void read(int64_t start, std::span<int64_t> tokens) const override {
    guard_.around([&] { source_->read(start, tokens); });
  }
  std::vector<int64_t> document_starts(int64_t begin, int64_t end) const override {
    std::vector<int64_t> starts;
    guard_.around([&] { starts = source_->document_starts(begin, end); });
    return starts;
  }

 private:
  std::shared_ptr<const TokenSource> source_;
  ChangeGuard guard_;
};

class GuardedImages final : public Images {
 public:
  GuardedImages(std::shared_ptr<const Images> source, MappedInput file)
      : source_(std::move(source)), guard_(std::move(file)) {}

  int64_t size() const override { return source_->size(); }
  int64_t classes() const override { return source_->classes(); }
  int64_t read(int64_t index, std::span<uint8_t, bytes> pixels) const override {
    int64_t label = 0;
    guard_.around([&] { label = source_->read(index, pixels); });
    return label;
  }

 private:
  std::shared_ptr<const Images> source_;
  ChangeGuard guard_;
};

}  // namespace

std::vector<std::string> file_checksums(const InputFiles& files, const CorpusRequirements& recipe) {
  if (files.bytes() < min_cached_bytes || recipe.cache.empty()) {
    return compute_checksums(files, recipe);
  }
  const std::string key = checksum_of("checksums\n" + files.description());
  const std::filesystem::path path = recipe.cache / (key + ".checksums");
  const std::filesystem::path partial = recipe.cache / (key + ".partial");
  std::unique_ptr<FileLock> claim;
  if (stored_checksums(path).empty()) {
    FirstError().attempt([&] {
      claim = FileLock::await(partial, withheld_permissions(files.paths(), recipe.cache),
                              recipe.shows_progress ? "checksum " + name_of(files.paths()) : "");
    });
  }
  if (auto stored = stored_checksums(path); stored.size() == files.paths().size()) {
    return stored;
  }
  std::vector<std::string> checksums = compute_checksums(files, recipe);
  if (!claim) {
    return checksums;
  }
  FirstError().attempt([&] {
    const std::string lines = fmt::to_string(fmt::join(checksums, "\n"));
    File(partial, File::Mode::create).write(lines + "\n" + checksum_of(lines));
    rename_entry(partial, path);
  });
  return checksums;
}

std::shared_ptr<const TokenSource> guarded(std::shared_ptr<const TokenSource> source, MappedInput file) {
  return std::make_shared<GuardedTokens>(std::move(source), std::move(file));
}

std::shared_ptr<const Images> guarded(std::shared_ptr<const Images> source, MappedInput file) {
  return std::make_shared<GuardedImages>(std::move(source), std::move(file));
}

}  // namespace braid::data

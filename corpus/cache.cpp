#include "corpus/cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <thread>

#include "corpus/claim.h"
#include "corpus/paths.h"
#include "corpus/progress.h"
#include "support/vitals.h"

namespace braid {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// What tells one state of a file from another.
struct Stamp {
  std::string path;
  int64_t bytes = 0;
  std::chrono::nanoseconds modified{};
  std::chrono::nanoseconds changed{};

  bool operator==(const Stamp&) const = default;
};

std::chrono::nanoseconds since_epoch(const timespec& time) {
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

std::optional<Stamp> stamp_of(const fs::path& path) {
  std::error_code error;
  const fs::path canonical = fs::canonical(path, error);
  struct stat status{};
  if (error || ::stat(canonical.c_str(), &status) != 0) return std::nullopt;
  mark_progress();
  return Stamp{canonical, status.st_size, since_epoch(status.st_mtim), since_epoch(status.st_ctim)};
}

class Inputs {
 public:
  explicit Inputs(const Paths& files) : files_(files) {
    for (const fs::path& file : files) {
      const auto stamp = stamp_of(file);
      if (!stamp) throw bad_input("cannot read {}: {}", file.string(), system_reason());
      stamps_.push_back(*stamp);
    }
  }

  const std::vector<Stamp>& stamps() const { return stamps_; }

  int64_t bytes() const {
    int64_t total = 0;
    for (const Stamp& stamp : stamps_) total += stamp.bytes;
    return total;
  }

  /// Files' times move in ticks, so a write in the same tick as the last one would not show.
  void wait_for_next_tick() const {
    constexpr auto longest_tick = 10ms;
    timespec now{};
    ::clock_gettime(CLOCK_REALTIME_COARSE, &now);
    if (std::ranges::max(stamps_, {}, &Stamp::changed).changed >= since_epoch(now)) {
      std::this_thread::sleep_for(longest_tick);
    }
  }

  void refuse_if_changed() const {
    for (size_t index = 0; index < files_.size(); ++index) {
      if (stamp_of(files_[index]) == stamps_[index]) continue;
      throw bad_input("{} changed while it was being tokenized; start again once nothing is writing to it",
                      files_[index].string());
    }
  }

 private:
  Paths files_;
  std::vector<Stamp> stamps_;
};

std::string key_of(const Inputs& inputs, const Preparation& preparation, const Recipe& recipe) {
  std::string text = fmt::format("{} {}\n", entry_version, recipe.tokenizer->fingerprint());
  for (const std::string& option : preparation.options) text += fmt::format("{} {}\n", option.size(), option);
  for (const Stamp& stamp : inputs.stamps()) {
    text += fmt::format("{} {} {} {} {}\n", stamp.path.size(), stamp.path, stamp.bytes,
                        stamp.modified.count(), stamp.changed.count());
  }
  return checksum_of(text);
}

void check_ids(const Tally& tally, const Paths& files, const Recipe& recipe) {
  if (tally.largest_id < recipe.vocab) return;
  throw bad_input(
      "{}: token {} is outside the vocabulary, as model.vocab is {}; raise it to the tokenizer's {}, or use "
      "the model's own tokenizer",
      name_of(files), tally.largest_id, recipe.vocab, recipe.tokenizer->size());
}

// Those of processes that died. Ending a claim removes its file.
void remove_stale_temporaries(const fs::path& folder) {
  for (const std::string& name : names_in(folder)) {
    const size_t key_end = name.find_first_not_of("0123456789abcdef");
    if (key_end != Checksum::digits || name.substr(key_end) != ".partial") continue;
    try {
      Claim::attempt(folder / name);
    } catch (const Error&) {
      continue;  // It is another user's.
    }
  }
}

std::unique_ptr<Claim> wait_for_claim(const fs::path& partial, const Paths& files, const Recipe& recipe) try {
  make_folder(recipe.cache);
  remove_stale_temporaries(recipe.cache);
  const Stopwatch stopwatch;
  for (bool should_speak = recipe.shows_progress;; std::this_thread::sleep_for(10ms)) {
    if (auto claim = Claim::attempt(partial)) return claim;
    mark_progress();
    if (should_speak && stopwatch.seconds() > 1) {
      std::fputs(fmt::format("Waiting for another process to tokenize {}\n", name_of(files)).c_str(), stderr);
      should_speak = false;
    }
  }
} catch (const Error& error) {
  throw cache_error(error);
}

void write_entry(const fs::path& path, const std::string& key, const Inputs& inputs,
                 const Preparation& preparation, const Recipe& recipe) {
  ProgressBar progress("Tokenizing " + name_of(preparation.files), inputs.bytes(), recipe.shows_progress);
  EntryWriter writer(path, empty_batch(recipe).id_bytes);
  inputs.wait_for_next_tick();
  try {
    preparation.run([&](const TokenBatch& batch, int64_t input_bytes) {
      check_ids(batch.tally, preparation.files, recipe);
      writer.add(batch);
      progress.advance(input_bytes);
    });
  } catch (const Error&) {
    inputs.refuse_if_changed();  // Which would be the real cause.
    throw;
  }
  inputs.refuse_if_changed();
  writer.finish(key);
  progress.finish();
}

void publish(const fs::path& partial, const fs::path& path) try {
  rename_entry(partial, path);
  sync_folder(path.parent_path());
} catch (const Error& error) {
  throw cache_error(error);
}

Entry find_or_make(const Preparation& preparation, const Recipe& recipe, std::vector<std::string>& notes) {
  const Inputs inputs(preparation.files);
  const std::string key = key_of(inputs, preparation, recipe);
  const fs::path path = recipe.cache / (key + ".tokens");
  const fs::path partial = recipe.cache / (key + ".partial");
  const auto find = [&] { return is_absent(path) ? std::nullopt : open_entry(path, key, recipe.vocab); };

  if (auto entry = find()) return *entry;
  const auto claim = wait_for_claim(partial, preparation.files, recipe);
  if (auto entry = find()) return *entry;
  if (!is_absent(path)) {
    notes.push_back(
        fmt::format("{} was damaged, so {} was tokenized again", path.string(), name_of(preparation.files)));
  }
  write_entry(partial, key, inputs, preparation, recipe);
  publish(partial, path);
  if (auto entry = find()) return *entry;
  throw cache_error(failure("{} does not hold what was just written to it", path.string()));
}

}  // namespace

Entry cached(const Preparation& preparation, const Recipe& recipe, std::vector<std::string>& notes) {
  if (recipe.cache.empty()) throw cache_error(bad_input("there is no folder for the cache"));
  Entry entry = find_or_make(preparation, recipe, notes);
  check_ids(entry.tally, preparation.files, recipe);
  return entry;
}

TokenBatch empty_batch(const Recipe& recipe) {
  const int64_t largest = std::max<int64_t>(recipe.tokenizer->size() - 1, recipe.end_token.value_or(0));
  return {.id_bytes = largest <= UINT16_MAX ? 2 : 4};
}

Token end_token_of(const Recipe& recipe, std::string_view purpose) {
  if (recipe.end_token && (*recipe.end_token < 0 || *recipe.end_token >= recipe.vocab)) {
    throw bad_input(
        "data.end_token is {}, which is outside the vocabulary, as model.vocab is {}; choose another",
        *recipe.end_token, recipe.vocab);
  }
  if (const auto token = recipe.end_token ? recipe.end_token : recipe.tokenizer->specials().end) {
    return *token;
  }
  throw bad_input("the tokenizer has no end token, but one is needed {}; set data.end_token", purpose);
}

}  // namespace braid

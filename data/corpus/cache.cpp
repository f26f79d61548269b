#include "data/corpus/cache.h"

#include <unistd.h>

#include <algorithm>

#include "data/corpus/file_lock.h"
#include "data/corpus/input_files.h"
#include "data/corpus/paths.h"
#include "data/corpus/progress.h"
#include "support/privacy.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

std::string key_of(const InputFiles& inputs, const CacheRequest& request, const CorpusRequirements& recipe) {
  std::string text = fmt::format("{} {}\n", cache_file_version, recipe.tokenizer->fingerprint());
  for (const std::string& option : request.options) {
    text += fmt::format("{} {}\n", option.size(), option);
  }
  if (request.has_documents) {
    text += "documents\n";
  }
  return checksum_of(text + inputs.description());
}

void check_ids(const CorpusStats& tally, const Paths& files, const CorpusRequirements& recipe) {
  if (tally.largest_id < recipe.vocab) {
    return;
  }
  throw bad_input(
      "{}: token {} is outside the vocabulary, as model.vocab is {}; raise it to the tokenizer's {}, or use "
      "the model's own tokenizer",
      name_of(files), tally.largest_id, recipe.vocab, recipe.tokenizer->size());
}

// Another user's entry for the same files may be private to them.
std::string readable_key(const std::string& key, const fs::path& cache) {
  const bool belongs_to_another_user =
      ::access((cache / (key + ".tokens")).c_str(), R_OK) != 0 && errno == EACCES;
  return belongs_to_another_user ? checksum_of(fmt::format("{} {}", key, ::geteuid())) : key;
}

std::unique_ptr<FileLock> wait_for_claim(const fs::path& partial, fs::perms withheld, const Paths& files,
                                         const CorpusRequirements& recipe) try {
  return FileLock::await(partial, withheld, recipe.shows_progress ? "tokenize " + name_of(files) : "");
} catch (const Error& error) {
  throw cache_error(error);
}

void write_entry(const fs::path& path, const std::string& key, const InputFiles& inputs,
                 const CacheRequest& request, const CorpusRequirements& recipe) {
  ProgressBar progress("Tokenizing " + name_of(request.files), inputs.bytes(), recipe.shows_progress);
  CacheFileWriter writer(path, empty_batch(recipe).id_bytes);
  try {
    request.run([&](const TokenBatch& batch, int64_t input_bytes) {
      check_ids(batch.tally, request.files, recipe);
      writer.add(batch);
      progress.advance(input_bytes);
    });
  } catch (const Error&) {
    inputs.refuse_if_changed("tokenized");  // A changed file would be the real cause.
    throw;
  }
  inputs.refuse_if_changed("tokenized");
  writer.finish(key);
  progress.finish();
}

void publish(const fs::path& partial, const fs::path& path) try {
  rename_entry(partial, path);
  sync_folder(path.parent_path());
} catch (const Error& error) {
  throw cache_error(error);
}

CacheEntry find_or_build(const CacheRequest& request, const CorpusRequirements& recipe,
                         std::vector<std::string>& notes) {
  const InputFiles inputs(request.files);
  const std::string key = readable_key(key_of(inputs, request, recipe), recipe.cache);
  const fs::path path = recipe.cache / (key + ".tokens");
  const fs::path partial = recipe.cache / (key + ".partial");
  const auto find = [&] {
    return is_absent(path) ? std::nullopt : open_cache_file(path, key, recipe, request.has_documents);
  };

  // The entry may be there already, and its sources may have become private since.
  const fs::perms withheld = withheld_permissions(request.files, recipe.cache);
  std::error_code ignored;
  if (withheld != fs::perms::none) {
    fs::permissions(path, withheld, fs::perm_options::remove, ignored);
  }

  if (auto entry = find()) {
    return *entry;
  }
  const auto claim = wait_for_claim(partial, withheld, request.files, recipe);
  if (auto entry = find()) {
    return *entry;
  }
  if (!is_absent(path)) {
    notes.push_back(
        fmt::format("{} was damaged, so {} was tokenized again", path.string(), name_of(request.files)));
  }
  write_entry(partial, key, inputs, request, recipe);
  publish(partial, path);
  if (auto entry = find()) {
    return *entry;
  }
  throw cache_error(failure("{} does not hold what was just written to it", path.string()));
}

}  // namespace

CacheEntry tokenize_with_cache(const CacheRequest& request, const CorpusRequirements& recipe,
                               std::vector<std::string>& notes) {
  if (recipe.cache.empty()) {
    throw cache_error(bad_input("there is no folder for the cache"));
  }
  CacheEntry entry = find_or_build(request, recipe, notes);
  check_ids(entry.tally, request.files, recipe);
  return entry;
}

TokenBatch empty_batch(const CorpusRequirements& recipe) {
  const int64_t largest = std::max<int64_t>(recipe.tokenizer->size() - 1, recipe.end_token.value_or(0));
  return {.id_bytes = largest <= UINT16_MAX ? 2 : 4};
}

Token end_token_of(const CorpusRequirements& recipe, std::string_view purpose) {
  if (recipe.end_token && (*recipe.end_token < 0 || *recipe.end_token >= recipe.vocab)) {
    throw bad_input(
        "data.end_token is {}, which is outside the vocabulary, as model.vocab is {}; choose another",
        *recipe.end_token, recipe.vocab);
  }
  if (!recipe.end_token && !recipe.tokenizer) {
    throw bad_input("an end token is needed {}, but the job has no tokenizer; set data.end_token", purpose);
  }
  if (const auto token = recipe.end_token ? recipe.end_token : recipe.tokenizer->specials().end) {
    return *token;
  }
  throw bad_input("the tokenizer has no end token, but one is needed {}; set data.end_token", purpose);
}

}  // namespace braid::data

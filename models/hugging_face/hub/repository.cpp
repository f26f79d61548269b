#include "models/hugging_face/hub/repository.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <thread>

#include "data/corpus/file_lock.h"
#include "data/corpus/progress.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/first_error.h"
#include "support/machine.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::models {
namespace {

namespace fs = std::filesystem;

constexpr int max_attempts = 3;
constexpr size_t sha256_digits = 64;

fs::path hub_home() {
  if (const auto home = environment_variable("HF_HOME")) {
    return *home;
  }
  if (const auto ours = user_cache("models")) {
    return ours->parent_path().parent_path() / "huggingface";
  }
  throw bad_input("there is no home folder for Hugging Face's cache; set HF_HOME");
}

std::optional<std::string> hub_token() {
  std::string token = environment_variable("HF_TOKEN").value_or("");
  const fs::path file = environment_variable("HF_TOKEN_PATH").value_or(hub_home() / "token");
  if (token.empty() && !is_absent(file)) {
    token = read_text_file(file);
  }
  token = split_at(token, "\r\n").front();
  return token.empty() ? std::nullopt : std::optional(token);
}

std::string with_replaced(std::string_view text, char old, std::string_view replacement) {
  std::string result;
  for (const char letter : text) {
    result += letter == old ? replacement : std::string_view(&letter, 1);
  }
  return result;
}

bool is_hexadecimal(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string sha256_of(const fs::path& path) {
  const File file(path, File::Mode::read);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(::EVP_MD_CTX_new(), &::EVP_MD_CTX_free);
  ::EVP_DigestInit_ex(context.get(), ::EVP_sha256(), nullptr);
  for (int64_t offset = 0; offset < file.size(); offset += mebibyte) {
    const std::string bytes = bytes_at(file, offset, mebibyte);
    ::EVP_DigestUpdate(context.get(), bytes.data(), bytes.size());
  }
  std::array<unsigned char, sha256_digits / 2> digest{};
  ::EVP_DigestFinal_ex(context.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

// It only saves a later request, and a shared cache may be read-only.
void try_to_cache(const fs::path& path, const std::string& text) {
  FirstError().attempt([&] {
    make_folder(path.parent_path());
    write_text(path, text);
  });
}

// `work` may reset the count of failures when it has made progress.
template <class Work>
auto with_retries(const Work& work) {
  for (int failures = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(250 << failures))) {
    try {
      return work(failures);
    } catch (const http::Unreachable&) {
      if (++failures == max_attempts) {
        throw;
      }
    }
  }
}

}  // namespace

HubRepository::HubRepository(std::string name)
    : name_(std::move(name)),
      endpoint_(environment_variable("HF_ENDPOINT").value_or("https://huggingface.co")) {
  while (endpoint_.ends_with('/')) {
    endpoint_.pop_back();
  }
  const auto cache = environment_variable("HF_HUB_CACHE");
  folder_ = fs::absolute(cache ? fs::path(*cache) : hub_home() / "hub") /
            ("models--" + with_replaced(name_, '/', "--"));
}

bool HubRepository::is_offline() {
  const std::string value = lower_case(environment_variable("HF_HUB_OFFLINE").value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

bool HubRepository::is_commit(std::string_view revision) {
  return revision.size() == 40 && is_hexadecimal(revision);
}

http::Request HubRepository::request_for(const std::string& revision, const std::string& file) const {
  return {fmt::format("{}/{}/resolve/{}/{}", endpoint_, name_, with_replaced(revision, '/', "%2F"), file),
          hub_token()};
}

// A large file's redirect leads to another host, and itself describes the file.
std::optional<HubRepository::FileInfo> HubRepository::look_up(const std::string& revision,
                                                              const std::string& file) const {
  http::Request request = request_for(revision, file);
  const auto ask = [&](int /*failures*/) { return http::head(request); };
  http::Response response = with_retries(ask);
  std::string commit = response.header("x-repo-commit");
  for (int redirects = 0;
       redirects < 8 && response.status / 100 == 3 && response.header("location").starts_with('/');
       ++redirects) {
    request.url =
        endpoint_.substr(0, endpoint_.find('/', endpoint_.find("//") + 2)) + response.header("location");
    response = with_retries(ask);
    if (commit.empty()) {
      commit = response.header("x-repo-commit");
    }
  }
  const std::string code = response.header("x-error-code");
  if (response.status == 404 && code != "RepoNotFound") {
    return std::nullopt;
  }
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    throw bad_input(
        "the Hub has no such model, or will not give it (status {}). If it is gated or private, accept its "
        "terms, and set HF_TOKEN",
        response.status);
  }
  const auto either = [&](const char* first, const char* second) {
    return response.header(response.header(first).empty() ? second : first);
  };
  std::string etag = either("x-linked-etag", "etag");
  if (etag.starts_with("W/")) {
    etag.erase(0, 2);
  }
  std::erase(etag, '"');
  const std::optional<int64_t> bytes =
      parse_integer(either("x-linked-size", response.status == 200 ? "content-length" : ""));
  // Both become names in the cache.
  if (response.status >= 400 || !is_commit(commit) || etag.empty() || etag.size() > sha256_digits ||
      !is_hexadecimal(etag) || !bytes) {
    throw http::Unreachable(
        fmt::format("what answers at {} is not the Hub (status {})", endpoint_, response.status));
  }
  return FileInfo{commit, etag, *bytes};
}

std::string HubRepository::commit_of(const std::string& revision) const {
  if (const auto info = look_up(revision, "config.json")) {
    return info->commit;
  }
  throw bad_input("the Hub has no such model with a config.json{}",
                  revision == "main" ? "" : " at that revision");
}

std::optional<std::string> HubRepository::cached_commit_of(const std::string& revision) const {
  const fs::path reference = folder_ / "refs" / revision;
  const std::string commit =
      is_commit(revision) || is_absent(reference) ? revision : trimmed(read_bytes(reference));
  return is_commit(commit) && !is_absent(snapshot(commit) / "config.json") ? std::optional(commit)
                                                                           : std::nullopt;
}

void HubRepository::record(const std::string& revision, const std::string& commit) const {
  if (cached_commit_of(revision) != commit) {
    try_to_cache(folder_ / "refs" / revision, commit);
  }
}

bool HubRepository::fetch(const std::string& commit, const std::string& file) const {
  const fs::path link = snapshot(commit) / file;
  const fs::path missing = folder_ / ".no_exist" / commit / file;
  if (!is_absent(link)) {
    return true;
  }
  if (!is_absent(missing) || is_offline()) {
    return false;
  }
  const std::optional<FileInfo> info = look_up(commit, file);
  if (!info) {
    try_to_cache(missing, "");
    return false;
  }
  const fs::path blob = folder_ / "blobs" / info->etag;
  const fs::path lock = folder_.parent_path() / ".locks" / folder_.filename() / (info->etag + ".lock");
  const auto claim = data::FileLock::await(lock, {}, fmt::format("download {} of {}", file, name_));
  if (is_absent(blob)) {
    download(file, *info, blob);
  }
  make_folder(link.parent_path());
  std::error_code error;
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (is_absent(link)) {
    throw failure("cannot make the link {}: {}", link.string(), error.message());
  }
  return true;
}

void HubRepository::download(const std::string& file, const FileInfo& info, const fs::path& blob) const {
  make_folder(blob.parent_path());
  File partial(blob.string() + ".incomplete", File::Mode::append);
  data::ProgressBar progress(fmt::format("Downloading {} of {}", file, name_), info.bytes - partial.size(),
                             /*is_shown=*/true);
  with_retries([&](int& failures) {
    if (partial.size() >= info.bytes) {
      return;
    }
    const http::Response response =
        http::get(request_for(info.commit, file), partial.size(), [&](std::string_view bytes) {
          if (partial.size() + std::ssize(bytes) > info.bytes) {
            throw failure("{} of {} is longer than the Hub says", file, name_);
          }
          partial.write(bytes);
          progress.advance(std::ssize(bytes));
          if (!bytes.empty()) {
            failures = 0;
          }
        });
    if (partial.size() == info.bytes) {
      return;
    }
    throw http::Unreachable(
        fmt::format("{} ended at byte {} (status {})", file, format_count(partial.size()), response.status));
  });
  // A large file's etag is its SHA-256.
  if (partial.size() != info.bytes ||
      (info.etag.size() == sha256_digits && sha256_of(partial.path()) != info.etag)) {
    remove_tree(partial.path());
    throw failure("{} of {} came with the wrong checksum; run the command again", file, name_);
  }
  partial.sync();
  rename_entry(partial.path(), blob);
  progress.finish();
}

}  // namespace braid::models

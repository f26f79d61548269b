#include "data/corpus/cache_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <ctime>

#include "data/corpus/documents.h"
#include "data/corpus/token_file.h"
#include "support/units.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

using Digest = std::array<char, Checksum::digits>;

constexpr int64_t end_bytes = sizeof(int64_t);
constexpr int64_t copy_bytes = 256 * kibibyte;
constexpr const char* rebuild_advice = "delete the file, and it will be made again";

Digest digest_from(const std::string& text) {
  Digest digest{};
  text.copy(digest.data(), digest.size());
  return digest;
}

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

struct Footer {
  int64_t id_bytes = 0;
  int64_t data_bytes = 0;
  int64_t examples = 0;
  int64_t modified_seconds = 0;  ///< The file is given this time, so that any later write shows.
  int64_t tally_bytes = 0;
  Digest body_digest{};
  Digest seal{};

  Digest seal_for(const std::string& key) const {
    return digest_from(checksum_of(key + std::string(bytes_of(*this).substr(0, offsetof(Footer, seal)))));
  }
  int64_t body_bytes() const { return data_bytes + examples * end_bytes + tally_bytes; }
};

// An example is stored as its length, its ids, and its loss mask with one bit for each id. A
// classifier's label follows.
using Length = int32_t;
using Label = int32_t;

int64_t mark_bytes(int64_t length) { return (length + 7) / 8; }

class StoredExamples final : public Examples {
 public:
  StoredExamples(const fs::path& path, const Footer& footer, const CorpusRequirements& recipe)
      : path_(path),
        file_(path),
        footer_(footer),
        vocab_(recipe.vocab),
        classes_(recipe.classes),
        label_bytes_(recipe.objective == Objective::classification ? sizeof(Label) : 0) {
    if (std::ssize(file_.bytes()) < footer.body_bytes()) {
      throw damaged(0);
    }
  }

  int64_t size() const override { return footer_.examples; }

  MaskedTokens read(int64_t index) const override {
    const auto [length, ids_at, marks_at] = place_of(index);
    if (value_at<Length>(ids_at - int64_t{sizeof(Length)}) != length) {
      throw damaged(index);
    }

    MaskedTokens example{std::vector<Token>(length), std::vector<uint8_t>(length)};
    for (int64_t place = 0; place < length; ++place) {
      const int64_t at = ids_at + place * footer_.id_bytes;
      example.tokens[place] = footer_.id_bytes == 2 ? value_at<uint16_t>(at) : value_at<Token>(at);
      example.loss_mask[place] = value_at<uint8_t>(marks_at + place / 8) >> (place % 8) & 1;
      if (example.tokens[place] < 0 || example.tokens[place] >= vocab_) {
        throw damaged(index);
      }
    }
    file_.drop_pages();
    return example;
  }

  int64_t length(int64_t index) const override { return place_of(index).length; }

  int64_t target_count(int64_t index) const override {
    const Place place = place_of(index);
    int64_t count = -(value_at<uint8_t>(place.marks_at) & 1);
    for (int64_t byte = 0; byte < mark_bytes(place.length); ++byte) {
      count += std::popcount(value_at<uint8_t>(place.marks_at + byte));
    }
    file_.drop_pages();
    return count;
  }

  int64_t label(int64_t index) const override {
    if (label_bytes_ == 0) {
      throw failure("the examples of {} have no labels", path_);
    }
    const Place place = place_of(index);
    const auto label = value_at<Label>(place.marks_at + mark_bytes(place.length));
    file_.drop_pages();
    if (label < 0 || label >= classes_) {
      throw damaged(index);
    }
    return label;
  }

 private:
  struct Place {
    int64_t length = 0;
    int64_t ids_at = 0;
    int64_t marks_at = 0;
  };

  // The length follows from the example's bytes, so finding it touches only the table of ends.
  Place place_of(int64_t index) const {
    if (index < 0 || index >= size()) {
      throw failure("{} has no example {}", path_, index);
    }
    const int64_t begin = index == 0 ? 0 : end_of(index - 1);
    if (begin < 0 || end_of(index) > footer_.data_bytes || end_of(index) <= begin) {
      throw damaged(index);
    }
    const int64_t end = end_of(index) - label_bytes_;
    const int64_t ids_at = begin + int64_t{sizeof(Length)};
    const int64_t length = (end - ids_at) * 8 / (footer_.id_bytes * 8 + 1);
    const int64_t marks_at = ids_at + length * footer_.id_bytes;
    if (length <= 0 || marks_at + mark_bytes(length) != end) {
      throw damaged(index);
    }
    return {.length = length, .ids_at = ids_at, .marks_at = marks_at};
  }

  template <class Value>
  Value value_at(int64_t offset) const {
    Value value = 0;
    std::memcpy(&value, &file_.bytes()[offset], sizeof(value));
    return value;
  }

  int64_t end_of(int64_t index) const { return value_at<int64_t>(footer_.data_bytes + index * end_bytes); }

  Error damaged(int64_t index) const {
    return bad_input("{} is damaged at example {}; {}", path_, index, rebuild_advice);
  }

  std::string path_;
  MappedFile file_;
  Footer footer_;
  int64_t vocab_;
  int64_t classes_;
  int64_t label_bytes_;
};

DocumentIndex stored_documents(const fs::path& path, const Footer& footer) {
  const auto file = std::make_shared<MappedFile>(path);
  std::string complaint =
      fmt::format("{} is damaged in its list of documents; {}", path.string(), rebuild_advice);
  if (std::ssize(file->bytes()) < footer.body_bytes()) {
    throw bad_input("{}", complaint);
  }
  const auto position = [file, footer](int64_t entry) {
    int64_t end = 0;
    std::memcpy(&end, &file->bytes()[footer.data_bytes + entry * end_bytes], sizeof(end));
    file->drop_pages();
    return end / footer.id_bytes;
  };
  return {.size = footer.examples, .position = position, .complaint = std::move(complaint)};
}

bool is_untouched(const File& file, const Footer& footer) {
  struct stat status{};
  return ::fstat(file.descriptor(), &status) == 0 && status.st_mtim.tv_sec == footer.modified_seconds &&
         status.st_mtim.tv_nsec == 0;
}

Digest digest_of(const File& file, int64_t bytes) {
  Checksum checksum;
  for (int64_t offset = 0; offset < bytes; offset += copy_bytes) {
    const std::string piece = bytes_at(file, offset, std::min(copy_bytes, bytes - offset));
    checksum.add(std::as_bytes(std::span(piece)));
  }
  return digest_from(checksum.text());
}

std::optional<Footer> verified_footer(const File& file, const std::string& key) {
  Footer footer;
  const int64_t body_bytes = file.size() - int64_t{sizeof(footer)};
  if (body_bytes < 0) {
    return std::nullopt;
  }
  file.read(body_bytes, std::as_writable_bytes(std::span(&footer, 1)));
  if (footer.seal != footer.seal_for(key) || footer.body_bytes() != body_bytes) {
    return std::nullopt;
  }
  if (body_bytes > gibibyte && is_untouched(file, footer)) {
    return footer;
  }
  if (digest_of(file, body_bytes) != footer.body_digest) {
    return std::nullopt;
  }
  return footer;
}

}  // namespace

void TokenBatch::add_tokens(std::span<const Token> tokens) {
  size_t at = bytes.size();
  bytes.resize(at + tokens.size() * id_bytes);
  for (const Token token : tokens) {
    tally.largest_id = std::max<int64_t>(tally.largest_id, token);
    for (int64_t byte = 0; byte < id_bytes; ++byte) {
      bytes[at++] = static_cast<char>(token >> (8 * byte));
    }
  }
}

void TokenBatch::add_example(const MaskedTokens& example) {
  const auto length = static_cast<Length>(example.tokens.size());
  bytes += bytes_of(length);
  add_tokens(example.tokens);
  std::vector<uint8_t> marks(mark_bytes(length));
  for (Length place = 0; place < length; ++place) {
    if (example.loss_mask[place] != 0) {
      marks[place / 8] |= 1U << (place % 8);
    }
  }
  bytes.append(marks.begin(), marks.end());
  ends.push_back(std::ssize(bytes));
}

void TokenBatch::add_labelled_example(const std::vector<Token>& tokens, Label label) {
  add_example({tokens, std::vector<uint8_t>(tokens.size())});
  bytes += bytes_of(label);
  ends.back() = std::ssize(bytes);
}

CacheFileWriter::CacheFileWriter(const fs::path& path, int64_t id_bytes) try
    : file_(path, File::Mode::create),
      ends_out_(path.string() + "-ends", File::Mode::create),
      ends_in_(ends_out_.path(), File::Mode::read),
      id_bytes_(id_bytes) {
  ::unlink(ends_out_.path().c_str());
} catch (const Error& error) {
  throw cache_error(error);
}

void CacheFileWriter::add(const TokenBatch& batch) try {
  std::vector<int64_t> ends = batch.ends;
  for (int64_t& end : ends) {
    end += written_;
  }
  ends_out_.write(std::as_bytes(std::span(ends)));
  append(batch.bytes);
  examples_ += std::ssize(ends);
  tally_.add(batch.tally);
} catch (const Error& error) {
  throw cache_error(error);
}

void CacheFileWriter::finish(const std::string& key) try {
  const std::string tally = serialized(tally_);
  Footer footer{.id_bytes = id_bytes_,
                .data_bytes = written_,
                .examples = examples_,
                .modified_seconds = std::time(nullptr) - 1,
                .tally_bytes = std::ssize(tally)};
  for (int64_t offset = 0; offset < examples_ * end_bytes; offset += copy_bytes) {
    append(bytes_at(ends_in_, offset, copy_bytes));
  }
  append(tally);
  footer.body_digest = digest_from(checksum_.text());
  footer.seal = footer.seal_for(key);
  file_.write(bytes_of(footer));
  file_.sync();
  // If this fails, the entry is merely checked in full each time.
  const std::array<timespec, 2> times = {{{0, UTIME_OMIT}, {footer.modified_seconds, 0}}};
  ::futimens(file_.descriptor(), times.data());
} catch (const Error& error) {
  throw cache_error(error);
}

void CacheFileWriter::append(std::string_view bytes) {
  constexpr int64_t sync_bytes = 64 * mebibyte;
  file_.write(bytes);
  checksum_.add(std::as_bytes(std::span(bytes)));
  if (written_ % sync_bytes + std::ssize(bytes) >= sync_bytes) {
    file_.start_sync();
  }
  written_ += std::ssize(bytes);
}

std::optional<CacheEntry> open_cache_file(const fs::path& path, const std::string& key,
                                          const CorpusRequirements& recipe, bool has_documents) try {
  const File file(path, File::Mode::read);
  const auto footer = verified_footer(file, key);
  if (!footer) {
    return std::nullopt;
  }
  const CorpusStats tally =
      tally_from(bytes_at(file, footer->body_bytes() - footer->tally_bytes, footer->tally_bytes));
  if (footer->examples > 0 && !has_documents) {
    return CacheEntry{.examples = std::make_shared<StoredExamples>(path, *footer, recipe), .tally = tally};
  }
  const IdArray ids{id_type(footer->id_bytes == 2 ? "uint16" : "int32"), 0,
                    footer->data_bytes / footer->id_bytes};
  const auto tokens = map_ids(path, ids, recipe.vocab, rebuild_advice);
  return CacheEntry{
      .tokens = has_documents ? with_document_index(tokens, stored_documents(path, *footer)) : tokens,
      .tally = tally};
} catch (const Error& error) {
  throw cache_error(error);
}

Error cache_error(const Error& error) {
  return {error.status(),
          fmt::format("{}; set data.cache to a folder that can be written, with room for the tokenized data",
                      error.what())};
}

}  // namespace braid::data

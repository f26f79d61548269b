#include "data/readers/megatron.h"

#include <algorithm>
#include <cstring>

#include "data/corpus/documents.h"
#include "data/corpus/token_file.h"
#include "data/corpus/wrong_format.h"
#include "support/units.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

// An index has these fields, then an int32 length for each sequence, an int64 offset for each, and an int64
// for each document.
constexpr std::string_view index_magic("MMIDIDX\0\0", 9);
constexpr int64_t version_at = 9;
constexpr int64_t type_at = 17;
constexpr int64_t sequences_at = 18;
constexpr int64_t documents_at = 26;
constexpr int64_t lengths_at = 34;

template <class Number>
Number number_at(const File& file, int64_t offset) {
  Number number = 0;
  file.read(offset, std::as_writable_bytes(std::span(&number, 1)));
  return number;
}

Error damaged(const File& index, const std::string& finding) {
  return bad_input("{} is damaged or cut short: {}; copy or make it again", index.path().string(), finding);
}

void check_header(const File& index) {
  if (!index_magic.starts_with(bytes_at(index, 0, std::ssize(index_magic)))) {
    refuse_if_suspect(index, DataFormat::megatron);
    throw bad_input(
        "{} does not start with MMIDIDX, as a Megatron index does; make it with Megatron's "
        "preprocess_data.py, in the mmap form",
        index.path().string());
  }
  if (index.size() < lengths_at) {
    throw damaged(index, fmt::format("it ends at byte {}, within its header", index.size()));
  }
  if (const auto version = number_at<uint64_t>(index, version_at); version != 1) {
    throw damaged(index, fmt::format("its version, at byte {}, is {} and not 1", version_at, version));
  }
}

const IdType& type_in(const File& index) {
  // 6 and 7 are floating-point types.
  constexpr std::array<std::string_view, 11> names = {"", "uint8", "int8",   "int16",  "int32", "int64",
                                                      "", "",      "uint16", "uint32", "uint64"};
  const auto code = number_at<uint8_t>(index, type_at);
  if (code < names.size() && !names[code].empty()) {
    return id_type(names[code]);
  }
  throw bad_input("{} has the type code {} at byte {}, which is no integer's; make it again from token ids",
                  index.path().string(), code, type_at);
}

int64_t sequences_in(const File& index) {
  const auto sequences = number_at<uint64_t>(index, sequences_at);
  const auto documents = number_at<uint64_t>(index, documents_at);
  const auto remaining_bytes = static_cast<uint64_t>(index.size() - lengths_at);
  if (sequences > remaining_bytes / 12 || documents > (remaining_bytes - 12 * sequences) / 8) {
    throw damaged(index, fmt::format("it ends at byte {}, too soon for {} sequences and {} document entries",
                                     format_count(index.size()), sequences, documents));
  }
  if (sequences == 0) {
    throw bad_input("{} lists no sequences; make it again, or leave it out", index.path().string());
  }
  return static_cast<int64_t>(sequences);
}

// The tokens are read as one run, so the index matters only as a check. Its two ends serve for that: reading
// all of it would take each rank minutes on a large corpus.
int64_t bytes_listed(const File& index, const IdType& type) {
  constexpr int64_t checked_at_each_end = 64;
  constexpr int64_t max_bytes = int64_t{1} << 60;
  const int64_t sequences = sequences_in(index);
  const int64_t offsets_at = lengths_at + 4 * sequences;
  int64_t end = 0;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const bool skips = sequence == checked_at_each_end && sequences > 2 * checked_at_each_end;
    if (skips) {
      sequence = sequences - checked_at_each_end;
    }
    const auto length = number_at<int32_t>(index, lengths_at + 4 * sequence);
    const auto offset = number_at<int64_t>(index, offsets_at + 8 * sequence);
    const bool follows =
        skips ? offset >= end && offset < max_bytes && offset % type.bytes == 0 : offset == end;
    if (length < 0 || !follows) {
      throw damaged(index,
                    fmt::format("sequence {} has {} tokens from byte {} on, which does not follow from "
                                "those before it",
                                sequence, length, offset));
    }
    end = offset + length * type.bytes;
  }
  return end;
}

// A document's entry is the number of its first sequence. The last entry is the number of sequences.
DocumentIndex documents_in(const File& index, const IdArray& ids) {
  const int64_t sequences = sequences_in(index);
  const int64_t offsets_at = lengths_at + 4 * sequences;
  const int64_t entries_at = offsets_at + 8 * sequences;
  const auto entries = number_at<int64_t>(index, documents_at);
  const auto file = std::make_shared<MappedFile>(index.path());
  std::string complaint = damaged(index, "its documents are not in the order of its sequences").what();
  if (std::ssize(file->bytes()) < entries_at + 8 * entries) {
    throw damaged(index, "it changed while it was being opened");
  }
  const auto position = [=](int64_t entry) {
    const auto integer_at = [&](int64_t offset) {
      int64_t number = 0;
      std::memcpy(&number, &file->bytes()[offset], sizeof(number));
      file->drop_pages();
      return number;
    };
    const int64_t sequence = integer_at(entries_at + 8 * entry);
    if (sequence < 0 || sequence > sequences) {
      throw bad_input("{}", complaint);
    }
    return sequence == sequences ? ids.count : integer_at(offsets_at + 8 * sequence) / ids.type.bytes;
  };
  return {.size = entries, .position = position, .complaint = std::move(complaint)};
}

}  // namespace

std::shared_ptr<const TokenSource> open_megatron(const fs::path& prefix,
                                                 const std::optional<std::string>& dtype, int64_t vocab,
                                                 bool finds_documents) {
  const std::string index_path = prefix.string() + ".idx";
  const std::string data_path = prefix.string() + ".bin";
  if (is_absent(index_path)) {
    throw bad_input(
        R"({} does not exist, but Megatron's data is a .bin and an .idx; check the name, or set data.format = )"
        R"("tokens" for a file without an index)",
        index_path);
  }
  const File index(index_path, File::Mode::read);
  check_header(index);
  const IdType& type = type_in(index);
  if (dtype && *dtype != type.name) {
    throw bad_input("data.dtype is {}, but {} says {}; remove it", *dtype, index_path, type.name);
  }
  const int64_t bytes = bytes_listed(index, type);
  if (const File data(data_path, File::Mode::read); data.size() != bytes) {
    refuse_if_suspect(data, DataFormat::megatron);
    throw bad_input("{} holds {} bytes, but its index says {}; copy or make the two again", data_path,
                    format_count(data.size()), format_count(bytes));
  }
  const IdArray ids{type, 0, bytes / type.bytes};
  const auto tokens =
      map_ids(data_path, ids, vocab, "raise it to the size of the tokenizer that made the file");
  return finds_documents ? with_document_index(tokens, documents_in(index, ids)) : tokens;
}

}  // namespace braid::data

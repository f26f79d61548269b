#include "data/corpus/token_file.h"

#include <algorithm>
#include <cstring>

#include "data/corpus/wrong_format.h"
#include "support/units.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

template <class Id>
void widen(std::span<const std::byte> from, std::span<int64_t> to) {
  for (size_t index = 0; index < to.size(); ++index) {
    Id id = 0;
    std::memcpy(&id, from.data() + index * sizeof(Id), sizeof(Id));
    to[index] = static_cast<int64_t>(id);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
  }
}

template <class Id>
constexpr IdType id_type_named(std::string_view name) {
  return {name, sizeof(Id), &widen<Id>};
}

constexpr std::array id_types = {id_type_named<uint8_t>("uint8"),   id_type_named<int8_t>("int8"),
                                 id_type_named<uint16_t>("uint16"), id_type_named<int16_t>("int16"),
                                 id_type_named<uint32_t>("uint32"), id_type_named<int32_t>("int32"),
                                 id_type_named<uint64_t>("uint64"), id_type_named<int64_t>("int64")};

class MappedIds final : public TokenSource {
 public:
  MappedIds(const fs::path& path, const IdArray& array, int64_t vocab, std::string advice)
      : path_(path), file_(path), array_(array), vocab_(vocab), advice_(std::move(advice)) {
    if (std::ssize(file_.bytes()) < array.offset + array.count * array.type.bytes) {
      throw bad_input("{} changed while it was being opened; start again once it is complete", path_);
    }
  }

  int64_t size() const override { return array_.count; }

  void read(int64_t start, std::span<int64_t> tokens) const override {
    if (start < 0 || std::ssize(tokens) > size() - start) {
      throw failure("{} has {} tokens, but {} were asked for from {} on", path_, size(), tokens.size(),
                    start);
    }
    array_.type.widen(file_.bytes().subspan(array_.offset + start * array_.type.bytes), tokens);
    file_.drop_pages();
    const auto invalid = std::ranges::find_if(tokens, [&](int64_t id) { return id < 0 || id >= vocab_; });
    if (invalid == tokens.end()) {
      return;
    }
    throw bad_input("{}: token {} at position {} is outside the vocabulary, as model.vocab is {}; {}", path_,
                    *invalid, start + (invalid - tokens.begin()), vocab_, advice_);
  }

 private:
  std::string path_;
  MappedFile file_;
  IdArray array_;
  int64_t vocab_;
  std::string advice_;
};

// llm.c starts a file with 256 integers, of which these are the first.
struct Header {
  int32_t magic = 0;
  int32_t version = 0;
  int32_t count = 0;

  static constexpr int64_t bytes = 1024;

  bool has_magic() const { return magic == 20240520 || magic == 20240801; }

  std::optional<std::string> dtype() const {
    if (magic == 20240520 && version == 1) {
      return "uint16";
    }
    if (magic == 20240801 && version == 7) {
      return "uint32";
    }
    return std::nullopt;
  }
};

Header header_of(const File& file) {
  Header header;
  if (file.size() >= int64_t{sizeof(header)}) {
    file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  }
  return header;
}

Error unknown_version(const Header& header, const File& file) {
  const bool is_narrow =
      file.size() - Header::bytes == int64_t{2} * header.count ||
      (file.size() - Header::bytes != int64_t{4} * header.count && header.magic == 20240520);
  return bad_input(
      "{} has llm.c's header, but of version {}, which Braid does not know. Its tokens are most likely {}; "
      "if so, remove "
      "its first {} bytes, and set data.dtype",
      file.path().string(), header.version, is_narrow ? "uint16" : "uint32", Header::bytes);
}

IdArray ids_from(const File& file, int64_t offset, const IdType& type) {
  const int64_t bytes = file.size() - offset;
  if (bytes % type.bytes != 0) {
    throw bad_input(
        "{} holds {} bytes, which is not a whole number of {}-byte tokens; check data.dtype, and that the "
        "file is complete",
        file.path().string(), format_count(bytes), type.bytes);
  }
  return {type, offset, bytes / type.bytes};
}

IdArray ids_after(const Header& header, const std::string& stated, const File& file,
                  const std::optional<std::string>& dtype) {
  const std::string name = file.path();
  if (file.size() < Header::bytes) {
    throw bad_input("{} is cut short: it ends at byte {}, within llm.c's header; copy or make it again", name,
                    file.size());
  }
  if (dtype && dtype != stated) {
    throw bad_input("data.dtype is {}, but the header of {} says {}; remove it", *dtype, name, stated);
  }
  const IdArray array = ids_from(file, Header::bytes, id_type(stated));
  if (array.count != header.count) {
    throw bad_input("{} holds {} tokens, but its header says {}; copy or make it again", name,
                    format_count(array.count), format_count(header.count));
  }
  return array;
}

bool starts_with_valid_ids(const File& file, const IdType& type, int64_t vocab) {
  const std::string head = bytes_at(file, 0, 4096);
  std::vector<int64_t> ids(head.size() / type.bytes);
  type.widen(std::as_bytes(std::span(head)), ids);
  return file.size() % type.bytes == 0 &&
         std::ranges::all_of(ids, [&](int64_t id) { return id >= 0 && id < vocab; });
}

// Read as a narrower type, each id is followed by its upper part, which is zero or next to it.
bool has_wider_ids(const File& file, int64_t id_bytes) {
  constexpr size_t min_pairs = 16;
  const std::string head = bytes_at(file, 0, 64 * kibibyte);
  std::vector<int64_t> ids(head.size() / id_bytes);
  id_type(fmt::format("uint{}", 8 * id_bytes)).widen(std::as_bytes(std::span(head)), ids);
  std::array<int64_t, 2> largest{};
  for (size_t index = 0; index < ids.size(); ++index) {
    largest.at(index % 2) = std::max(largest.at(index % 2), ids[index]);
  }
  return ids.size() >= 2 * min_pairs && file.size() % (2 * id_bytes) == 0 &&
         largest[1] <= (id_bytes == 2 ? 3 : 0) && largest[0] > 8 * largest[1];
}

void refuse_if_wider(const File& file, const IdType& type) {
  int64_t bytes = type.bytes;
  while (bytes < 8 && has_wider_ids(file, bytes)) {
    bytes *= 2;
  }
  if (bytes == type.bytes) {
    return;
  }
  throw bad_input(
      R"(data.dtype is {}, but every second token of {} is then zero or nearly so; its type is most likely "{}")",
      type.name, file.path().string(), bytes == 8 ? "int64" : fmt::format("uint{}", 8 * bytes));
}

IdArray bare_ids(const File& file, const std::optional<std::string>& dtype, int64_t vocab) {
  refuse_if_wrong_format(file, DataFormat::tokens);
  const fs::path index = fs::path(file.path()).replace_extension(".idx");
  if (std::error_code ignored; index != file.path() && fs::exists(index, ignored)) {
    throw bad_input(R"({} has {} beside it, so it is in Megatron's format; set data.format = "megatron")",
                    file.path().string(), index.filename().string());
  }
  if (!dtype || !starts_with_valid_ids(file, id_type(*dtype), vocab)) {
    refuse_if_suspect(file, DataFormat::tokens);
  }
  if (!dtype || id_type(*dtype).bytes > 1) {
    refuse_if_text(file, DataFormat::tokens);
  }
  if (!dtype) {
    throw bad_input(R"({} has no header to say what its tokens are; set data.dtype, such as "uint16")",
                    file.path().string());
  }
  refuse_if_wider(file, id_type(*dtype));
  return ids_from(file, 0, id_type(*dtype));
}

constexpr const char* bytes_need_more = "bytes need a vocabulary of 256";

}  // namespace

const IdType& id_type(std::string_view name) {
  const auto* const type = std::ranges::find(id_types, name, &IdType::name);
  if (type != id_types.end()) {
    return *type;
  }
  throw bad_input(R"(data.dtype is "{}", which is no type of integer; use one such as "uint16" or "int32")",
                  name);
}

std::shared_ptr<const TokenSource> map_ids(const fs::path& path, const IdArray& array, int64_t vocab,
                                           std::string advice) {
  return std::make_shared<MappedIds>(path, array, vocab, std::move(advice));
}

std::shared_ptr<const TokenSource> open_bytes(const fs::path& path, int64_t vocab) {
  const File file(path, File::Mode::read);
  refuse_if_suspect(file, DataFormat::text);
  return map_ids(path, ids_from(file, 0, id_type("uint8")), vocab, bytes_need_more);
}

bool has_token_header(const File& file) { return header_of(file).has_magic(); }

std::shared_ptr<const TokenSource> open_token_file(const fs::path& path,
                                                   const std::optional<std::string>& dtype, int64_t vocab) {
  const File file(path, File::Mode::read);
  const Header header = header_of(file);
  const auto stated = header.dtype();
  if (!stated && header.has_magic()) {
    throw unknown_version(header, file);
  }
  const IdArray array = stated ? ids_after(header, *stated, file, dtype) : bare_ids(file, dtype, vocab);
  return map_ids(path, array, vocab,
                 array.type.bytes == 1 ? bytes_need_more : "raise it, or check data.dtype");
}

}  // namespace braid::data

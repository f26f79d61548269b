#include "data/corpus/detect_format.h"

#include <algorithm>
#include <map>

#include "data/corpus/paths.h"
#include "data/corpus/text_stream.h"
#include "data/corpus/token_file.h"
#include "support/text.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

bool has_megatron_index(const fs::path& path) {
  return !is_absent(path.string() + ".idx") ||
         (path.extension() == ".bin" && !is_absent(fs::path(path).replace_extension(".idx")));
}

DataFormat format_of(const fs::path& path, bool has_dtype) {
  if (has_megatron_index(path)) {
    return DataFormat::megatron;
  }
  if (const auto format = format_by_name(path)) {
    return *format;
  }
  if (const auto format = format_by_magic(File(path, File::Mode::read))) {
    return *format;
  }
  if (has_dtype) {
    return DataFormat::tokens;
  }
  std::string head = TextStream(path).read();
  std::erase_if(head, [](unsigned char byte) { return std::isspace(byte) != 0; });
  if (head.starts_with("{\"")) {
    return DataFormat::jsonl;
  }
  if (head.starts_with("[{\"")) {
    return DataFormat::json;
  }
  throw bad_input(
      R"(neither the name nor the first bytes of {} say what it holds; set data.format, such as to "text", )"
      R"("csv" or "tokens")",
      path.string());
}

}  // namespace

std::optional<DataFormat> format_by_magic(const File& file) {
  using namespace std::string_view_literals;
  const std::string head = bytes_at(file, 0, 16);
  if (head.starts_with("PAR1\x15")) {
    return DataFormat::parquet;
  }
  // A stream has only a continuation marker, and the length of its first message, which is a multiple of 8.
  const bool is_stream = head.starts_with("\xFF\xFF\xFF\xFF") && head.size() > 4 && head[4] % 8 == 0;
  if (head.starts_with("ARROW1\0\0"sv) || is_stream) {
    return DataFormat::arrow;
  }
  if (head.starts_with("MMIDIDX\0\0"sv)) {
    return DataFormat::megatron;
  }
  if (has_token_header(file)) {
    return DataFormat::tokens;
  }
  return std::nullopt;
}

std::optional<DataFormat> format_by_name(const fs::path& path) {
  static const std::map<std::string, DataFormat> formats = {
      {".txt", DataFormat::text},     {".md", DataFormat::text},         {".jsonl", DataFormat::jsonl},
      {".ndjson", DataFormat::jsonl}, {".json", DataFormat::json},       {".csv", DataFormat::csv},
      {".tsv", DataFormat::tsv},      {".parquet", DataFormat::parquet}, {".pq", DataFormat::parquet},
      {".arrow", DataFormat::arrow},  {".arrows", DataFormat::arrow},    {".feather", DataFormat::arrow}};
  const std::string extension = lower_case(path.extension());
  constexpr std::array packed = {".gz", ".zst", ".zstd", ".xz", ".bz2", ".zip"};
  if (std::ranges::count(packed, extension) > 0) {
    return format_by_name(path.stem());
  }
  const auto found = formats.find(extension);
  return found != formats.end() ? std::optional(found->second) : std::nullopt;
}

DataFormat detect_format(const Paths& paths, bool has_dtype) {
  if (!paths.empty() && has_megatron_index(paths.front())) {
    return DataFormat::megatron;
  }
  const Paths files = find_files(paths, DataFormat::jsonl);
  const DataFormat first = format_of(files.front(), has_dtype);
  for (const fs::path& file : files) {
    const DataFormat other = format_by_name(file).value_or(first);
    if (other == first || (has_records(other) && has_records(first))) {
      continue;
    }
    throw bad_input("{} is {}, but {} is {}; narrow the pattern, or make each a corpus of a [[data.mix]]",
                    files.front().string(), format_name(first), file.string(), format_name(other));
  }
  return first;
}

}  // namespace braid::data

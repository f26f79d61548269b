#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/util/compression.h>

#include "data/corpus/text_stream.h"
#include "data/readers/records/arrow_support.h"

namespace braid::data {

ChunkReader decompress(const std::filesystem::path& path, Compression compression) {
  const std::string name = path;
  const auto type = compression == Compression::gzip ? arrow::Compression::GZIP : arrow::Compression::ZSTD;
  const std::shared_ptr codec = value_of(arrow::util::Codec::Create(type), name);
  const auto file = value_of(arrow::io::ReadableFile::Open(name, arrow_pool()), name);
  const auto stream = value_of(arrow::io::CompressedInputStream::Make(codec.get(), file, arrow_pool()), name);
  // The stream only refers to the codec.
  return [name, codec, file, stream] {
    std::string bytes(256 * kibibyte, '\0');
    const arrow::Result<int64_t> count = stream->Read(std::ssize(bytes), bytes.data());
    const int64_t offset = value_of(file->Tell(), name);
    bytes.resize(value_of(count, fmt::format("{}: before byte {}", name, format_count(offset))));
    return Chunk{std::move(bytes), offset};
  };
}

}  // namespace braid::data

#include "data/corpus/text_stream.h"
#include "data/readers/records/reader.h"

namespace braid::data {
namespace {

Error needs_arrow(const std::filesystem::path& path, const char* kind) {
  return bad_input(
      "{} is {}, and this braid was built without Arrow; build it with Arrow and Parquet, or give it plain "
      "JSON Lines",
      path.string(), kind);
}

}  // namespace

ChunkReader decompress(const std::filesystem::path& path, Compression /*compression*/) {
  throw needs_arrow(path, "compressed");
}

std::unique_ptr<RecordReader> read_csv_records(const std::filesystem::path& path,
                                               const MainColumns& /*columns*/, char /*usual_separator*/) {
  throw needs_arrow(path, "CSV");
}

std::unique_ptr<RecordReader> read_parquet_records(const std::filesystem::path& path) {
  throw needs_arrow(path, "Parquet");
}

std::unique_ptr<RecordReader> read_arrow_records(const std::filesystem::path& path) {
  throw needs_arrow(path, "an Arrow file");
}

}  // namespace braid::data

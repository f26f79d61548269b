#include "data/readers/records/reader.h"

#include "data/corpus/detect_format.h"
#include "data/corpus/text_stream.h"
#include "data/corpus/wrong_format.h"

namespace braid::data {
namespace {

std::unique_ptr<RecordReader> reader_for(const std::filesystem::path& path, DataFormat usual,
                                         const MainColumns& columns) {
  const File file(path, File::Mode::read);
  std::optional<DataFormat> format = format_by_magic(file);
  if (!format || !has_records(*format)) {
    if (!compression_of(file)) {
      refuse_if_suspect(file, usual);
    }
    format = format_by_name(path);
  }
  switch (format && has_records(*format) ? *format : usual) {
    case DataFormat::parquet:
      return read_parquet_records(path);
    case DataFormat::arrow:
      return read_arrow_records(path);
    case DataFormat::csv:
      return read_csv_records(path, columns, usual == DataFormat::tsv ? '\t' : ',');
    case DataFormat::tsv:
      return read_csv_records(path, columns, '\t');
    default:
      return read_json_records(path);
  }
}

class MultiFileReader final : public RecordReader {
 public:
  MultiFileReader(Paths files, DataFormat format, MainColumns columns)
      : files_(std::move(files)), format_(format), columns_(std::move(columns)) {}

  std::optional<RecordBlock> next() override {
    while (true) {
      if (auto block = reader_ ? reader_->next() : std::nullopt) {
        return block;
      }
      if (opened_ == files_.size()) {
        return std::nullopt;
      }
      reader_ = reader_for(files_[opened_++], format_, columns_);
    }
  }

 private:
  Paths files_;
  DataFormat format_;
  MainColumns columns_;
  size_t opened_ = 0;
  std::unique_ptr<RecordReader> reader_;
};

}  // namespace

std::unique_ptr<RecordReader> read_records(Paths files, DataFormat format, MainColumns columns) {
  return std::make_unique<MultiFileReader>(std::move(files), format, std::move(columns));
}

}  // namespace braid::data

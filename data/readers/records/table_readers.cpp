// Parquet, and Arrow's files and streams.
#include <arrow/buffer.h>
#include <arrow/io/file.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/util/byte_size.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>

#include <algorithm>

#include "data/corpus/text_stream.h"
#include "data/readers/records/arrow_support.h"
#include "data/readers/records/arrow_values.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

using Batch = std::shared_ptr<arrow::RecordBatch>;

int64_t rows_in_block(int64_t rows, int64_t bytes) {
  constexpr int64_t max_rows = 1024;
  return std::clamp<int64_t>(block_bytes / (1 + std::max<int64_t>(0, bytes) / std::max<int64_t>(1, rows)), 1,
                             max_rows);
}

// Splits each batch of a file into blocks.
class TableReader : public RecordReader {
 public:
  explicit TableReader(fs::path path) : path_(std::move(path)) {
    if (compression_of(File(path_, File::Mode::read))) {
      throw bad_input("{} is compressed as a whole, but this format compresses its own columns; unpack it",
                      path_.string());
    }
  }

  std::optional<RecordBlock> next() final {
    while (!batch_ || taken_ == batch_->num_rows()) {
      batch_.reset();
      batch_ = next_batch();
      if (!batch_) {
        return std::nullopt;
      }
      require_ok(batch_->ValidateFull(), place());
      taken_ = 0;
      rows_at_once_ = rows_in_block(batch_->num_rows(), arrow::util::TotalBufferSize(*batch_));
    }
    const int64_t rows = std::min(rows_at_once_, batch_->num_rows() - taken_);
    const auto visit = [path = path_, batch = batch_, begin = taken_, rows,
                        rows_before = rows_](const RecordVisitor& visitor) {
      for (int64_t row = 0; row < rows; ++row) {
        try {
          if (!visitor(record_in(*batch, begin + row))) {
            return;
          }
        } catch (const Error& error) {
          throw Error(error.status(),
                      fmt::format("{}: row {}: {}", path.string(), rows_before + row + 1, error.what()));
        }
      }
    };
    taken_ += rows;
    rows_ += rows;
    return RecordBlock{visit, input_bytes(rows, batch_)};
  }

 protected:
  std::string place() const { return fmt::format("{}: from row {} on", path_.string(), rows_ + 1); }
  /// Null after the last.
  virtual Batch next_batch() = 0;
  /// About how much of the file that many rows of the batch take.
  virtual int64_t input_bytes(int64_t rows, const Batch& batch) = 0;

 private:
  fs::path path_;
  Batch batch_;
  int64_t taken_ = 0;
  int64_t rows_at_once_ = 1;
  int64_t rows_ = 0;
};

class ParquetReader final : public TableReader {
 public:
  explicit ParquetReader(const fs::path& path) : TableReader(path) {
    const std::string footer = path.string() + ": in its footer";
    // By default, all of a row group is read at once.
    parquet::ReaderProperties properties(arrow_pool());
    properties.enable_buffered_stream();
    properties.set_buffer_size(64 * kibibyte);
    properties.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties conversion;
    conversion.set_pre_buffer(false);
    conversion.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    require_ok(builder.OpenFile(path, /*memory_map=*/false, properties), footer);
    file_ = value_of(builder.memory_pool(arrow_pool())->properties(conversion)->Build(), footer);
    row_bytes_ = File(path, File::Mode::read).size() /
                 std::max<int64_t>(1, file_->parquet_reader()->metadata()->num_rows());
  }

 private:
  Batch next_batch() override try {
    while (true) {
      if (Batch batch = batches_ ? value_of(batches_->Next(), place()) : nullptr) {
        rows_left_ -= batch->num_rows();
        // What a dictionary's values expand to shows only once they are read.
        file_->set_batch_size(std::min(
            2 * batch->num_rows(), rows_in_block(batch->num_rows(), arrow::util::TotalBufferSize(*batch))));
        return batch;
      }
      if (rows_left_ != 0) {
        require_ok(arrow::Status::Invalid("a row group lacks rows"), place());
      }
      if (group_ == file_->num_row_groups()) {
        return nullptr;
      }
      const auto group = file_->parquet_reader()->metadata()->RowGroup(group_);
      rows_left_ = group->num_rows();
      file_->set_batch_size(1);
      batches_ = value_of(file_->GetRecordBatchReader({group_++}), place());
    }
  } catch (const parquet::ParquetException& error) {
    require_ok(arrow::Status::Invalid(error.what()), place());
    return nullptr;
  }

  int64_t input_bytes(int64_t rows, const Batch& /*batch*/) override { return rows * row_bytes_; }

  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  int group_ = 0;
  int64_t rows_left_ = 0;
  int64_t row_bytes_ = 0;
};

// Keeps the mapping for as long as any batch refers to it.
class MappedBuffer final : public arrow::Buffer {
 public:
  explicit MappedBuffer(std::shared_ptr<MappedFile> file)
      : Buffer(reinterpret_cast<const uint8_t*>(file->bytes().data()), std::ssize(file->bytes())),
        file_(std::move(file)) {}

 private:
  std::shared_ptr<MappedFile> file_;
};

// One batch may be the whole file, so it is mapped and not read.
class ArrowReader final : public TableReader {
 public:
  explicit ArrowReader(const fs::path& path)
      : TableReader(path),
        mapping_(std::make_shared<MappedFile>(path)),
        input_(std::make_shared<arrow::io::BufferReader>(std::make_shared<MappedBuffer>(mapping_))) {
    if (!content().starts_with("ARROW1")) {
      return;
    }
    file_ = value_of(arrow::ipc::RecordBatchFileReader::Open(input_, options_),
                     path.string() + ": in its footer");
  }

 private:
  std::string_view content() const {
    return {reinterpret_cast<const char*>(mapping_->bytes().data()), mapping_->bytes().size()};
  }

  Batch next_batch() override {
    if (file_) {
      return index_ < file_->num_record_batches() ? value_of(file_->ReadRecordBatch(index_++), place())
                                                  : nullptr;
    }
    // Streams may have been joined.
    while (stream_ || value_of(input_->Tell(), place()) < std::ssize(content())) {
      if (!stream_) {
        stream_ = value_of(arrow::ipc::RecordBatchStreamReader::Open(input_, options_), place());
      }
      if (Batch batch = value_of(stream_->Next(), place())) {
        return batch;
      }
      stream_.reset();
    }
    constexpr std::string_view end_marker("\xFF\xFF\xFF\xFF\0\0\0\0", 8);
    if (!content().ends_with(end_marker)) {
      require_ok(arrow::Status::Invalid("the stream has no end marker"), place());
    }
    return nullptr;
  }

  int64_t input_bytes(int64_t rows, const Batch& batch) override {
    mapping_->drop_pages();
    return arrow::util::TotalBufferSize(*batch) / batch->num_rows() * rows;
  }

  arrow::ipc::IpcReadOptions options_{.memory_pool = arrow_pool(), .use_threads = false};
  std::shared_ptr<MappedFile> mapping_;
  std::shared_ptr<arrow::io::BufferReader> input_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> file_;
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  int index_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> read_parquet_records(const fs::path& path) {
  return std::make_unique<ParquetReader>(path);
}

std::unique_ptr<RecordReader> read_arrow_records(const fs::path& path) {
  return std::make_unique<ArrowReader>(path);
}

}  // namespace braid::data

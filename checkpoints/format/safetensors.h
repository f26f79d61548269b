// The safetensors format: a 64-bit length, that many bytes of JSON, and then the tensors' data.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "parallel/plan/layout.h"
#include "support/files.h"

namespace braid::checkpoints {

struct TensorEntry {
  Precision type = Precision::fp32;
  Shape shape;
  int64_t offset = 0;  ///< In the file, as a reader finds it.
};

using Metadata = std::map<std::string, std::string>;

/// All of a file that comes before the data of `tensors`, which must follow in this order.
std::string safetensors_header(const std::vector<std::pair<std::string, TensorEntry>>& tensors,
                               const Metadata& metadata);

/// A tensor of any type.
struct RawTensor {
  std::string type;  ///< As the format names it: "F32", "I64", "BOOL".
  Shape shape;
  Range bytes;  ///< In the file.
};

/// As `safetensors_header`. Only the size of each tensor's `bytes` counts.
std::string raw_safetensors_header(const std::vector<std::pair<std::string, RawTensor>>& tensors,
                                   const Metadata& metadata);
RawTensor raw_tensor(const TensorEntry& entry);

/// The tensors of a file that is in memory. Each lies within it, and is of Booleans, of integers or of a
/// `Precision`. Anything else is bad input that starts with `subject`.
std::map<std::string, RawTensor> parse_safetensors(std::string_view content, const std::string& subject);

/// Reads parts of a file's tensors, and nothing more. A damaged file is bad input.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path) : SafetensorsReader(open_reader(path)) {}
  explicit SafetensorsReader(std::unique_ptr<Reader> file);

  const Metadata& metadata() const { return metadata_; }
  /// Each lies within the file. Tensors that are not of real numbers are left out, and only their types kept.
  const std::map<std::string, TensorEntry>& entries() const { return entries_; }
  const Metadata& other_types() const { return other_types_; }
  const std::filesystem::path& path() const { return file_->path(); }
  /// The entry of that name, which must have that shape.
  const TensorEntry& entry(const std::string& name, const Shape& shape) const;

  /// Copies an area of a matrix to `out`, where its rows start `row_stride` elements apart. Any thread may
  /// call it.
  void read(const TensorEntry& matrix, const parallel::Rectangle& area, std::byte* out,
            int64_t row_stride) const;
  /// As `Reader::will_read`.
  void will_read(const TensorEntry& matrix, const parallel::Rectangle& area) const;

 private:
  std::unique_ptr<Reader> file_;
  std::map<std::string, TensorEntry> entries_;
  Metadata other_types_;
  Metadata metadata_;
};

}  // namespace braid::checkpoints

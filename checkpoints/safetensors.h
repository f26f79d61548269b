// The safetensors format: a 64-bit length, that many bytes of JSON, and then the tensors' data.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "parallel/layout.h"
#include "support/files.h"

namespace braid {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;  ///< Contiguous, in fp64 or fp32.
};

/// Writes and syncs a file, straight from the tensors' own memory. Returns its size.
int64_t write_safetensors(const std::filesystem::path& path, const std::vector<NamedTensor>& tensors,
                          const std::map<std::string, std::string>& metadata);

/// Reads parts of a file's tensors, and nothing more. A damaged file is bad input.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  /// Copies `area` of the matrix `name`, which must have `shape`, into `out`, converting its type if need
  /// be. Each row of `out` is contiguous.
  void read(const std::string& name, const Shape& shape, const Rectangle& area, const at::Tensor& out) const;

 private:
  struct Entry {
    at::ScalarType type = at::kFloat;
    Shape shape;
    int64_t offset = 0;
  };

  File file_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace braid

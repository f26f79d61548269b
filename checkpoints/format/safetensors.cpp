#include "checkpoints/format/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "checkpoints/format/limits.h"
#include "support/error.h"

namespace braid::checkpoints {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t length_bytes = sizeof(int64_t);

struct StoredType {
  Precision precision;
  std::string_view name;
};

constexpr std::array<StoredType, 4> stored_types = {{{Precision::fp64, "F64"},
                                                     {Precision::fp32, "F32"},
                                                     {Precision::bf16, "BF16"},
                                                     {Precision::fp16, "F16"}}};

int64_t bytes_of(const TensorEntry& entry) { return element_count(entry.shape) * element_bytes(entry.type); }

}  // namespace

std::string safetensors_header(const std::vector<std::pair<std::string, TensorEntry>>& tensors,
                               const Metadata& metadata) {
  json header{{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const auto& [name, entry] : tensors) {
    header[name] = {{"dtype", std::ranges::find(stored_types, entry.type, &StoredType::precision)->name},
                    {"shape", entry.shape},
                    {"data_offsets", {offset, offset + bytes_of(entry)}}};
    offset += bytes_of(entry);
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), length_bytes);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + text;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path, File::Mode::read) {
  const std::string damaged = path.string() + " is damaged";
  int64_t length = 0;
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length < 0 || length > std::min(max_checkpoint_json_bytes, file_.size() - length_bytes)) {
    throw bad_input("{}: it does not start with the length of a header, which is at most {} bytes", damaged,
                    max_checkpoint_json_bytes);
  }
  std::string text(length, '\0');
  file_.read(length_bytes, std::as_writable_bytes(std::span(text)));
  const Range data{length_bytes + length, file_.size()};

  const JsonValue header = JsonValue::parse(text, checkpoint_json_options(damaged));
  header.each_member([&](const std::string& name, const JsonValue& fields) {
    if (name == "__metadata__") {
      metadata_ = read_string_map(fields);
      return;
    }
    const std::string type = fields["dtype"].string();
    const auto* known = std::ranges::find(stored_types, type, &StoredType::name);
    if (known == stored_types.end()) {
      other_types_[name] = type;
      return;
    }
    const Range bytes = read_range(fields["data_offsets"]);
    const TensorEntry found{
        .type = known->precision, .shape = read_shape(fields["shape"]), .offset = data.begin + bytes.begin};
    if (bytes.end > data.size() || bytes.size() != bytes_of(found)) {
      throw bad_input("{}: the data of {:?} is cut short or misplaced", damaged, name);
    }
    entries_[name] = found;
  });
}

const TensorEntry& SafetensorsReader::entry(const std::string& name, const Shape& shape) const {
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.shape != shape) {
    throw bad_input("{} is damaged: it has no tensor {:?} of shape {}", file_.path().string(), name, shape);
  }
  return found->second;
}

void SafetensorsReader::read(const TensorEntry& matrix, const parallel::Rectangle& area, std::byte* out,
                             int64_t row_stride) const {
  const int64_t width = matrix.shape.at(1);
  const int64_t element = element_bytes(matrix.type);
  const bool is_dense = area.columns.size() == width && row_stride == width;
  const int64_t rows_at_once = is_dense ? area.rows.size() : 1;
  for (int64_t row = 0; row < area.rows.size(); row += rows_at_once) {
    file_.read(matrix.offset + ((area.rows.begin + row) * width + area.columns.begin) * element,
               {out + row * row_stride * element,
                static_cast<size_t>(rows_at_once * area.columns.size() * element)});
  }
}

}  // namespace braid::checkpoints

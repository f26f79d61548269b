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

void check_header_length(int64_t length, int64_t file_bytes, const std::string& damaged) {
  if (length < 0 || length > std::min(max_checkpoint_json_bytes, file_bytes - length_bytes)) {
    throw bad_input("{}: it does not start with the length of a header, which is at most {} bytes", damaged,
                    max_checkpoint_json_bytes);
  }
}

// Where in the file a tensor of `size` bytes is.
Range locate_tensor(const std::string& name, const JsonValue& fields, int64_t size, Range data,
                    const std::string& damaged) {
  const Range bytes = read_range(fields["data_offsets"]);
  if (bytes.end > data.size() || bytes.size() != size) {
    throw bad_input("{}: the data of {:?} is cut short or misplaced", damaged, name);
  }
  return {data.begin + bytes.begin, data.begin + bytes.end};
}

int64_t raw_element_bytes(const JsonValue& type) {
  static const std::map<std::string, int64_t> sizes = {{"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"I16", 2},
                                                       {"I32", 4},  {"I64", 8}, {"BF16", 2}, {"F16", 2},
                                                       {"F32", 4},  {"F64", 8}};
  const auto found = sizes.find(type.string());
  if (found == sizes.end()) {
    throw type.error("it must be BOOL, U8, I8, I16, I32, I64, BF16, F16, F32 or F64");
  }
  return found->second;
}

}  // namespace

std::map<std::string, RawTensor> parse_safetensors(std::string_view content, const std::string& subject) {
  int64_t length = 0;
  content.copy(reinterpret_cast<char*>(&length), length_bytes);
  check_header_length(length, std::ssize(content), subject);
  const Range data{length_bytes + length, std::ssize(content)};
  std::map<std::string, RawTensor> tensors;
  const JsonValue header =
      JsonValue::parse(content.substr(length_bytes, length), checkpoint_json_options(subject));
  header.each_member([&](const std::string& name, const JsonValue& fields) {
    if (name == "__metadata__") {
      return;
    }
    const Shape shape = read_shape(fields["shape"]);
    const int64_t size = element_count(shape) * raw_element_bytes(fields["dtype"]);
    tensors[name] = {.type = fields["dtype"].string(),
                     .shape = shape,
                     .bytes = locate_tensor(name, fields, size, data, subject)};
  });
  return tensors;
}

std::string safetensors_header(const std::vector<std::pair<std::string, TensorEntry>>& tensors,
                               const Metadata& metadata) {
  std::vector<std::pair<std::string, RawTensor>> raw;
  raw.reserve(tensors.size());
  for (const auto& [name, entry] : tensors) {
    raw.emplace_back(name, raw_tensor(entry));
  }
  return raw_safetensors_header(raw, metadata);
}

RawTensor raw_tensor(const TensorEntry& entry) {
  return {.type = std::string(std::ranges::find(stored_types, entry.type, &StoredType::precision)->name),
          .shape = entry.shape,
          .bytes = {entry.offset, entry.offset + bytes_of(entry)}};
}

std::string raw_safetensors_header(const std::vector<std::pair<std::string, RawTensor>>& tensors,
                                   const Metadata& metadata) {
  json header{{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const auto& [name, entry] : tensors) {
    header[name] = {{"dtype", entry.type},
                    {"shape", entry.shape},
                    {"data_offsets", {offset, offset + entry.bytes.size()}}};
    offset += entry.bytes.size();
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), length_bytes);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + text;
}

SafetensorsReader::SafetensorsReader(std::unique_ptr<Reader> file) : file_(std::move(file)) {
  const std::string damaged = path().string() + " is damaged";
  int64_t length = 0;
  file_->read(0, std::as_writable_bytes(std::span(&length, 1)));
  check_header_length(length, file_->size(), damaged);
  std::string text(length, '\0');
  file_->will_read({length_bytes, length_bytes + length});
  file_->read(length_bytes, std::as_writable_bytes(std::span(text)));
  const Range data{length_bytes + length, file_->size()};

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
    TensorEntry found{.type = known->precision, .shape = read_shape(fields["shape"])};
    found.offset = locate_tensor(name, fields, bytes_of(found), data, damaged).begin;
    entries_[name] = found;
  });
}

const TensorEntry& SafetensorsReader::entry(const std::string& name, const Shape& shape) const {
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.shape != shape) {
    throw bad_input("{} is damaged: it has no tensor {:?} of shape {}", file_->path().string(), name, shape);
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
    file_->read(matrix.offset + ((area.rows.begin + row) * width + area.columns.begin) * element,
                {out + row * row_stride * element,
                 static_cast<size_t>(rows_at_once * area.columns.size() * element)});
  }
}

void SafetensorsReader::will_read(const TensorEntry& matrix, const parallel::Rectangle& area) const {
  const int64_t element = element_bytes(matrix.type);
  for (int64_t row = area.rows.begin; row < area.rows.end; ++row) {
    const int64_t start = matrix.offset + (row * matrix.shape.at(1) + area.columns.begin) * element;
    file_->will_read({start, start + area.columns.size() * element});
  }
}

}  // namespace braid::checkpoints

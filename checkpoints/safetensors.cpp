#include "checkpoints/safetensors.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "support/error.h"

namespace braid {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t largest_header = 100'000'000;

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

int64_t write_safetensors(const std::filesystem::path& path, const std::vector<NamedTensor>& tensors,
                          const std::map<std::string, std::string>& metadata) {
  nlohmann::json header{{"__metadata__", metadata}};
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.scalar_type() == at::kDouble ? "F64" : "F32"},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), 8);
  text.resize(length, ' ');

  File file(path, File::Mode::create);
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(text);
  for (const NamedTensor& entry : tensors) file.write(bytes_of(entry.tensor.cpu()));
  file.sync();
  return file.size();
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path, File::Mode::read) {
  const auto damaged = [&](const std::string& why) {
    return bad_input("{} is damaged: {}", path.string(), why);
  };
  int64_t length = 0;
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length < 2 || length > largest_header) {
    throw damaged("it does not start with the length of a safetensors header");
  }
  std::string text(length, '\0');
  file_.read(sizeof(length), std::as_writable_bytes(std::span(text)));
  const int64_t data_start = length + static_cast<int64_t>(sizeof(length));
  const int64_t data_bytes = file_.size() - data_start;

  try {
    const auto header = nlohmann::json::parse(text);
    for (const auto& [name, fields] : header.items()) {
      if (name == "__metadata__") {
        metadata_ = fields;
        continue;
      }
      const std::string type = fields.at("dtype");
      if (type != "F64" && type != "F32") {
        throw damaged(fmt::format("{} has type {}, not F32 or F64", name, type));
      }
      const Range bytes{fields.at("data_offsets").at(0), fields.at("data_offsets").at(1)};
      const Entry entry{type == "F64" ? at::kDouble : at::kFloat, fields.at("shape"),
                        data_start + std::min(bytes.begin, data_bytes)};
      auto needed = static_cast<double>(c10::elementSize(entry.type));  // A double cannot overflow here.
      for (const int64_t size : entry.shape) needed *= static_cast<double>(size);
      if (bytes.begin < 0 || bytes.end < bytes.begin || bytes.end > data_bytes ||
          static_cast<double>(bytes.size()) != needed) {
        throw damaged(fmt::format("the data of {} is cut short or misplaced", name));
      }
      entries_[name] = entry;
    }
  } catch (const nlohmann::json::exception& error) {
    throw damaged(error.what());
  }
}

void SafetensorsReader::read(const std::string& name, const Shape& shape, const Rectangle& area,
                             const at::Tensor& out) const {
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.shape != shape) {
    throw bad_input("{} is damaged: it has no tensor {} of shape {}", file_.path().string(), name, shape);
  }
  if (!out.is_cpu()) {
    const at::Tensor on_host = at::empty(out.sizes(), out.scalar_type());
    read(name, shape, area, on_host);
    out.copy_(on_host);
    return;
  }
  const Entry& entry = found->second;
  // Whole rows of the right type are read in one call; anything else goes a row at a time.
  const bool converts = entry.type != out.scalar_type();
  const bool dense = area.columns.size() == shape[1] && out.is_contiguous() && !converts;
  const int64_t rows_at_once = dense ? area.rows.size() : 1;
  for (int64_t row = 0; row < area.rows.size(); row += rows_at_once) {
    const at::Tensor target = out.narrow(0, row, rows_at_once);
    const at::Tensor landing = converts ? at::empty(target.sizes(), entry.type) : target;
    const int64_t element = (area.rows.begin + row) * shape[1] + area.columns.begin;
    file_.read(entry.offset + element * landing.element_size(), bytes_of(landing));
    if (converts) target.copy_(landing);
  }
}

}  // namespace braid

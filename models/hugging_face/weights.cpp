#include "models/hugging_face/weights.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include <set>

#include "data/corpus/downloads.h"
#include "kernels/kernels.h"
#include "models/families.h"
#include "models/hugging_face/config.h"
#include "models/imported/imported_model.h"
#include "models/new_tokens.h"
#include "support/checksum.h"
#include "support/heartbeat.h"

namespace braid::models {
namespace {

namespace fs = std::filesystem;

constexpr int64_t max_elements_per_read = 1 << 20;

std::set<std::string> weight_files(const fs::path& folder) {
  if (!is_absent(folder / single_weights_file)) {
    return {single_weights_file};
  }
  if (!is_absent(folder / weights_index_file)) {
    return files_in_index(folder / weights_index_file);
  }
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with("pytorch_model") || !name.ends_with(".bin")) {
      continue;
    }
    throw bad_input(
        "{} is a pickle, which can run code, and Braid reads only safetensors; load the model in "
        "transformers, and write it again with save_pretrained",
        (folder / name).string());
  }
  throw bad_input("{} has neither {} nor {}; download the weights", folder.string(), single_weights_file,
                  weights_index_file);
}

std::unique_ptr<checkpoints::SafetensorsReader> open_weights(const fs::path& original) {
  const fs::path path = data::local_file(original);
  try {
    return std::make_unique<checkpoints::SafetensorsReader>(path);
  } catch (const Error& error) {
    const bool is_pointer = !is_absent(path) && fs::is_regular_file(path) && fs::file_size(path) < 1024 &&
                            read_bytes(path).starts_with("version https://git-lfs");
    if (is_pointer) {
      throw bad_input("{} is only a Git LFS pointer; run `git lfs pull` there", path.string());
    }
    throw Error(error.status(), fmt::format("{}; download it again", error.what()));
  }
}

// The rows that a layout gives a parameter. Where that is one long row, they are those of its first
// dimension, so that it can be read in parts.
Shape matrix_shape(const ParameterSpec& parameter) {
  const int64_t laid_out = parallel::matrix_of(parameter).rows.size();
  const int64_t rows = laid_out > 1 || parameter.shape.empty() ? laid_out : parameter.shape[0];
  return {rows, element_count(parameter.shape) / rows};
}

// Some of its first row and of its last.
std::string sample_of(const checkpoints::SafetensorsReader& file, const checkpoints::TensorEntry& matrix) {
  const int64_t count = std::min<int64_t>(16, matrix.shape[1]);
  const int64_t bytes = count * element_bytes(matrix.type);
  std::string values(2 * bytes, '\0');
  auto* out = reinterpret_cast<std::byte*>(values.data());
  file.read(matrix, {{0, 1}, {0, count}}, out, count);
  file.read(matrix, {{matrix.shape[0] - 1, matrix.shape[0]}, {0, count}}, out + bytes, count);
  return values;
}

bool is_constant(const std::string& name) {
  return name.ends_with(".masked_bias") || name.ends_with(".attn.bias") ||
         name.ends_with(".attention.bias") || name.ends_with(".inv_freq");
}

at::Tensor rows_of(const checkpoints::SafetensorsReader& file, const checkpoints::TensorEntry& matrix,
                   Range rows) {
  const at::Tensor values = at::empty({rows.size(), matrix.shape[1]}, kernels::scalar_type(matrix.type));
  file.read(matrix, {rows, {0, matrix.shape[1]}}, static_cast<std::byte*>(values.data_ptr()),
            matrix.shape[1]);
  return values.to(at::kDouble);
}

bool are_equal(const checkpoints::SafetensorsReader& file, const checkpoints::TensorEntry& matrix,
               const checkpoints::SafetensorsReader& other_file, const checkpoints::TensorEntry& other) {
  if (matrix.shape != other.shape) {
    return false;
  }
  const int64_t rows_per_read = std::max<int64_t>(1, max_elements_per_read / matrix.shape[1]);
  for (int64_t row = 0; row < matrix.shape[0]; row += rows_per_read) {
    const Range rows{row, std::min(matrix.shape[0], row + rows_per_read)};
    if (!rows_of(file, matrix, rows).equal(rows_of(other_file, other, rows))) {
      return false;
    }
  }
  return true;
}

// Whether a table of the shape `stored` is what `needed` was before it grew to hold the new tokens.
bool has_grown(const Shape& stored, const Shape& needed, Range new_tokens) {
  return stored.size() == needed.size() && stored[0] > 0 && stored[0] < needed[0] &&
         needed[0] == new_tokens.end && std::equal(stored.begin() + 1, stored.end(), needed.begin() + 1);
}

}  // namespace

std::set<std::string> files_in_index(const fs::path& index) {
  std::set<std::string> names;
  const JsonValue document = parse_hugging_face_json(read_bytes(index), index);
  document["weight_map"].required().each_member(
      [&](const std::string& /*tensor*/, const JsonValue& file) { names.insert(file.string()); });
  for (const std::string& name : names) {
    if (fs::path(name).filename() == name && name != "..") {
      continue;
    }
    throw bad_input("{} names the file {:?}, but the weights must lie in its own folder", index.string(),
                    name);
  }
  return names;
}

HuggingFaceWeights::HuggingFaceWeights(const fs::path& folder, const ModelConfig& config,
                                       const ModelSpec& spec)
    : spec_(spec), locations_(spec.parameters.size()), new_tokens_(config.new_tokens.ids()) {
  std::map<std::string, const checkpoints::SafetensorsReader*> stored;
  checkpoints::Metadata other_types;
  for (const std::string& name : weight_files(folder)) {
    const checkpoints::SafetensorsReader& file = *files_.emplace_back(open_weights(folder / name));
    for (const auto& [tensor, entry] : file.entries()) {
      stored[tensor] = &file;
    }
    other_types.insert(file.other_types().begin(), file.other_types().end());
  }

  const bool is_tied = completed(config).tie_embeddings == true;
  const bool was_tied = !config.imported && ties_embeddings(folder);
  const TensorNames naming = tensor_names_of(config);
  std::set<std::string> known;
  const auto is_stored = [&](const std::string& name) { return stored.contains(name); };
  for (const HuggingFaceTensor& tensor : hugging_face_tensors(config, spec, is_stored)) {
    const std::vector<std::string> names = naming.spellings(tensor.name, was_tied);
    // These must all be equal.
    const std::vector<std::string> duplicates = naming.spellings(tensor.name, is_tied);
    known.insert(duplicates.begin(), duplicates.end());
    if (tensor.is_copy) {
      continue;
    }
    if (other_types.contains(tensor.name)) {
      throw bad_input(
          "{} has {} as {}, but Braid reads only F64, F32, BF16 and F16; take weights that are not quantized",
          folder.string(), tensor.name, other_types.at(tensor.name));
    }
    const auto name = std::ranges::find_if(names, is_stored);
    if (name == names.end()) {
      throw bad_input("{} has no tensor {}, which the model needs; check any keys beside model.from",
                      folder.string(), tensor.name);
    }
    const checkpoints::SafetensorsReader* file = stored.at(*name);
    const checkpoints::TensorEntry& matrix = file->entries().at(*name);
    const bool has_new_tokens =
        !new_tokens_.empty() && has_row_per_token(spec.parameters[tensor.parameters[0]]);
    if (matrix.shape != tensor.shape(spec) &&
        !(has_new_tokens && has_grown(matrix.shape, tensor.shape(spec), new_tokens_))) {
      throw bad_input("{} has {} in the shape {}, but the model needs {}; check any keys beside model.from",
                      file->path().string(), *name, matrix.shape, tensor.shape(spec));
    }
    for (const std::string& duplicate : duplicates) {
      if (duplicate == *name || matrix.shape.size() != 2 || !stored.contains(duplicate)) {
        continue;
      }
      if (are_equal(*file, matrix, *stored.at(duplicate), stored.at(duplicate)->entries().at(duplicate))) {
        continue;
      }
      const bool is_output = *name == naming.output_weight || duplicate == naming.output_weight;
      throw bad_input("{} has both {} and {}, which differ, but the model ties them{}", folder.string(),
                      *name, duplicate, is_output ? "; set model.tie_embeddings = false" : "");
    }
    locate(tensor, {.file = file,
                    .matrix = matrix,
                    .is_transposed = tensor.is_transposed,
                    .has_new_tokens = has_new_tokens});
  }
  for (const auto& [name, file] : stored) {
    const bool is_buffer = config.imported ? config.imported->constants.contains(name) ||
                                                 config.imported->graph.aliases.contains(name)
                                           : is_constant(name);
    if (!known.contains(name) && !is_buffer) {
      unused_.push_back(name);
    }
  }
}

// `next` starts as the whole tensor. Unless that is transposed, each parameter is a run of its elements.
void HuggingFaceWeights::locate(const HuggingFaceTensor& tensor, Location next) {
  for (const int parameter : tensor.parameters) {
    Shape shape = matrix_shape(spec_.parameters[parameter]);
    shape[0] /= tensor.matrix.value_or(Share()).parts;
    Location& location = locations_[parameter].emplace_back(next);
    if (next.is_transposed) {
      next.first_row += shape[0];
      continue;
    }
    if (next.has_new_tokens) {
      shape[0] = next.matrix.shape[0];
    }
    location.matrix.shape = shape;
    next.matrix.offset += element_count(shape) * element_bytes(next.matrix.type);
  }
}

int64_t HuggingFaceWeights::stored_rows(int parameter) const {
  const std::vector<Location>& runs = locations_[parameter];
  return runs.front().is_transposed ? spec_.parameters[parameter].shape[0]
                                    : runs.front().matrix.shape[0] * std::ssize(runs);
}

// `area` is in the parameter's own rows and columns.
at::Tensor HuggingFaceWeights::read_stored(int parameter, parallel::Rectangle area) const {
  const std::vector<Location>& runs = locations_[parameter];
  if (runs.size() == 1) {
    return read_at(runs.front(), area);
  }
  const int64_t length = runs.front().matrix.shape[0];
  std::vector<at::Tensor> parts;
  for (int64_t first = area.rows.begin / length * length; first < area.rows.end; first += length) {
    const Range rows = intersect(area.rows, {first, first + length});
    parts.push_back(read_at(runs[first / length], {{rows.begin - first, rows.end - first}, area.columns}));
  }
  return at::cat(parts);
}

at::Tensor HuggingFaceWeights::read_at(const Location& location, parallel::Rectangle area) {
  area.rows = {area.rows.begin + location.first_row, area.rows.end + location.first_row};
  if (location.is_transposed) {
    std::swap(area.rows, area.columns);
  }
  const at::Tensor values =
      at::empty({area.rows.size(), area.columns.size()}, kernels::scalar_type(location.matrix.type));
  location.file->read(location.matrix, area, static_cast<std::byte*>(values.data_ptr()), area.columns.size());
  mark_progress();
  return location.is_transposed ? values.t() : values;
}

at::Tensor HuggingFaceWeights::read(int parameter, parallel::Rectangle area) const {
  const Range rows = area.rows;
  const int64_t stored = stored_rows(parameter);
  if (!locations_[parameter].front().has_new_tokens || rows.end <= std::min(stored, new_tokens_.begin)) {
    return read_stored(parameter, area);
  }
  at::Tensor values =
      mean_row(parameter).slice(0, area.columns.begin, area.columns.end).repeat({rows.size(), 1});
  for (const Range old : {Range{0, new_tokens_.begin}, Range{new_tokens_.end, rows.end}}) {
    if (const Range kept = intersect(intersect(old, rows), {0, stored}); !kept.empty()) {
      values.narrow(0, kept.begin - rows.begin, kept.size())
          .copy_(read_stored(parameter, {kept, area.columns}));
    }
  }
  return values;
}

// Spare rows do not count. Rounding the mean to fp32 hides the order in which threads have summed.
const at::Tensor& HuggingFaceWeights::mean_row(int table) const {
  at::Tensor& mean = mean_rows_[table];
  if (mean.defined()) {
    return mean;
  }
  const int64_t count = std::min(stored_rows(table), new_tokens_.begin);
  const int64_t width = locations_[table].front().matrix.shape[1];
  const int64_t rows_per_read = std::max<int64_t>(1, max_elements_per_read / width);
  const at::Tensor sum = at::zeros({width}, at::kDouble);
  for (int64_t row = 0; row < count; row += rows_per_read) {
    const Range rows{row, std::min(count, row + rows_per_read)};
    sum.add_(read_stored(table, {rows, {0, width}}).to(at::kDouble).sum(0));
  }
  mean = sum.div(count).to(at::kFloat).to(at::kDouble);
  return mean;
}

std::string HuggingFaceWeights::fingerprint() const {
  std::string samples;
  for (const std::vector<Location>& runs : locations_) {
    for (const Location& location : runs) {
      samples += sample_of(*location.file, location.matrix);
    }
  }
  return checksum_of(samples);
}

std::string HuggingFaceWeights::checksum(int parameter) const {
  const int64_t width = matrix_shape(spec_.parameters[parameter])[1];
  const int64_t rows_per_read = std::max<int64_t>(1, max_elements_per_read / width);
  Checksum sum;
  const int64_t rows = stored_rows(parameter);
  for (int64_t row = 0; row < rows; row += rows_per_read) {
    const parallel::Rectangle area{{row, std::min(rows, row + rows_per_read)}, {0, width}};
    const at::Tensor values = read_stored(parameter, area).to(at::kFloat).contiguous();
    sum.add({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
  }
  return sum.text();
}

void HuggingFaceWeights::load(parallel::Shards& weights, const parallel::Layout& layout, int rank) const {
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    for (const parallel::Piece& piece : layout.bucket(rank, bucket).held_pieces) {
      const ParameterSpec& parameter = spec_.parameters[piece.parameter];
      if (parameter.is_adapter) {
        continue;
      }
      const int64_t width = matrix_shape(parameter)[1];
      const int64_t rows_per_read = std::max<int64_t>(1, max_elements_per_read / width);
      const auto [rows, columns] = piece.area;
      if (parallel::matrix_of(parameter).columns.size() == width) {
        for (int64_t row = rows.begin; row < rows.end; row += rows_per_read) {
          const parallel::Rectangle area{intersect(rows, {row, row + rows_per_read}), columns};
          parallel::view_of(weights[bucket], piece, area).copy_(read(piece.parameter, area));
        }
        continue;
      }
      // A layout views any other parameter as one long row, and a piece of that may start and end mid-row.
      for (int64_t row = columns.begin / width; row * width < columns.end; row += rows_per_read) {
        const Range run = intersect(columns, {row * width, (row + rows_per_read) * width});
        const at::Tensor values = read(piece.parameter, {{row, ceil_div(run.end, width)}, {0, width}});
        parallel::view_of(weights[bucket], piece, {rows, run})
            .copy_(values.flatten().narrow(0, run.begin - row * width, run.size()));
      }
    }
  }
}

}  // namespace braid::models

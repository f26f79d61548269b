#include "models/imported/imported_model.h"

#include "support/checksum.h"

namespace braid::models {
namespace {

std::string read_imported_file(const std::filesystem::path& path, int64_t max_bytes) {
  // Opening a pipe would wait for a writer.
  if (std::error_code ignored;
      std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored)) {
    throw bad_input("{} is not a regular file; export the model again", path.string());
  }
  const std::unique_ptr<Reader> file = open_reader(path);
  if (file->size() > max_bytes) {
    throw bad_input("{} has {} bytes, but may have at most {}; export a smaller model", path.string(),
                    file->size(), max_bytes);
  }
  return bytes_at(*file, 0, file->size());
}

}  // namespace

bool is_imported_folder(const std::filesystem::path& folder) { return is_present(folder / graph_file); }

std::shared_ptr<const ImportedModel> open_imported(const std::filesystem::path& folder) {
  std::string graph_text = read_imported_file(folder / graph_file, max_graph_bytes);
  return parse_imported(std::move(graph_text),
                        read_imported_file(folder / constants_file, max_constants_bytes), folder.string());
}

std::shared_ptr<const ImportedModel> parse_imported(std::string graph_text, std::string constants_bytes,
                                                    const std::string& origin) {
  auto model = std::make_shared<ImportedModel>();
  model->graph = parse_graph(graph_text, fmt::format("{}/{}", origin, graph_file));
  const std::string damaged = fmt::format("{}/{} is damaged", origin, constants_file);
  model->constants = checkpoints::parse_safetensors(constants_bytes, damaged);
  // Each constant is copied, so overlapping ones could take any amount of memory.
  int64_t room = std::ssize(constants_bytes);
  for (const auto& [name, tensor] : model->constants) {
    room -= tensor.bytes.size();
    if (room < 0) {
      throw bad_input("{}: the data of its tensors overlaps", damaged);
    }
  }
  model->checksum = checksum_of(checksum_of(graph_text) + checksum_of(constants_bytes));
  model->graph_text = std::move(graph_text);
  model->constants_bytes = std::move(constants_bytes);
  model->origin = origin;
  return model;
}

}  // namespace braid::models

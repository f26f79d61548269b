#include "models/hugging_face/peft.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "kernels/kernels.h"
#include "models/families.h"
#include "models/hugging_face/lora_targets.h"
#include "support/checksum.h"

namespace braid::models {
namespace {

constexpr const char* another_model_advice = "name an adapter that was trained on this model";

std::filesystem::path adapter_weights_in(const std::filesystem::path& folder) {
  if (!is_absent(folder / adapter_weights_file)) {
    return folder / adapter_weights_file;
  }
  if (!is_absent(folder / "adapter_model.bin")) {
    throw bad_input(
        "{} is a pickle, which can run code, and Braid reads only safetensors; load the adapter in PEFT, and "
        "write it again with save_pretrained",
        (folder / "adapter_model.bin").string());
  }
  throw bad_input("{} has no {}; download the adapter's weights", folder.string(), adapter_weights_file);
}

std::string checksum_of_adapter(const std::filesystem::path& folder) {
  constexpr int64_t bytes_per_read = 1 << 22;
  const File file(adapter_weights_in(folder), File::Mode::read);
  Checksum sum;
  for (int64_t offset = 0; offset < file.size(); offset += bytes_per_read) {
    const std::string bytes = bytes_at(file, offset, bytes_per_read);
    sum.add(std::as_bytes(std::span(bytes)));
  }
  return sum.text();
}

ModuleList modules_of_base(ModelConfig config) {
  config.lora.reset();
  config.freeze.clear();
  return {config, *build_model(config, Precision::fp32)};
}

// PEFT ignores the names in a list that match nothing, and many adapters list those of several families.
LoraTargets resolved_targets(const PeftConfig& config, const ModuleList& modules,
                             const std::string& subject) {
  std::vector<std::string> matched;
  std::vector<std::string> excluded;
  try {
    matched = modules.matching(config.lora.targets);
    excluded = modules.matching(config.excluded);
  } catch (const Error& error) {
    throw bad_input("{}: {}", subject, error.what());
  }
  std::erase_if(matched, [&](const std::string& module) {
    return std::ranges::count(excluded, module) > 0 || !is_in_chosen_layers(config, module);
  });
  if (matched.empty()) {
    throw bad_input("{} is {:.200}, which selects none of the model's layers; {}", subject,
                    std::visit([](const auto& value) { return fmt::to_string(value); }, config.lora.targets),
                    another_model_advice);
  }
  modules.adapted_weights(matched, subject);
  std::vector<std::string> names = modules.shortest_list(matched);
  std::ranges::sort(names);
  return names;
}

std::string peft_task(Task task) {
  if (task == Task::next_token) {
    return "CAUSAL_LM";
  }
  return task == Task::source_to_target ? "SEQ_2_SEQ_LM" : "";
}

}  // namespace

std::vector<HuggingFaceTensor> peft_tensors(const ModelConfig& config, const ModelSpec& spec) {
  const ModuleNames modules = tensor_names_of(config).modules;
  std::vector<HuggingFaceTensor> tensors;
  for (const AdapterSpec& adapter : spec.adapters) {
    const std::string& module = modules.contains(adapter.name) ? modules.at(adapter.name) : adapter.name;
    for (const auto& [letter, factor] : {std::pair('A', adapter.a), {'B', adapter.b}}) {
      std::vector<int> parameters(factor.count);
      std::iota(parameters.begin(), parameters.end(), factor.first);
      tensors.push_back({.name = fmt::format("base_model.model.{}.lora_{}.weight", module, letter),
                         .parameters = std::move(parameters)});
    }
  }
  return tensors;
}

// Servers that load adapters expect a list of targets.
PeftConfig peft_config_of(const ModelConfig& config) {
  PeftConfig peft{.lora = config.lora.value_or(LoraConfig()),
                  .task = peft_task(family_named(config.family).task),
                  .is_transposed = !tensor_names_of(config).transposed_prefix.empty()};
  const ModuleList modules = modules_of_base(config);
  peft.lora.targets = modules.shortest_list(modules.matching(peft.lora.targets));
  return peft;
}

AdapterSummary inspect_adapter(const std::filesystem::path& folder, const ModelConfig& model) {
  const std::filesystem::path file = folder / adapter_config_file;
  const PeftConfig config = parse_peft_config(read_bytes(file), file);
  LoraConfig lora = config.lora;
  lora.targets = resolved_targets(config, modules_of_base(model), file.string() + ": target_modules");
  ModelConfig adapted = model;
  adapted.lora = lora;
  const std::unique_ptr<Model> built = build_model(adapted, Precision::fp32);
  const PeftAdapter checked(folder, adapted, built->spec());
  return {.lora = lora, .base_model = config.base_model, .checksum = checksum_of_adapter(folder)};
}

bool select_the_same_layers(const ModelConfig& model, const LoraTargets& a, const LoraTargets& b) {
  const ModuleList modules = modules_of_base(model);
  return modules.matching(a) == modules.matching(b);
}

PeftAdapter::PeftAdapter(const std::filesystem::path& folder, const ModelConfig& config,
                         const ModelSpec& spec)
    : spec_(spec), file_(adapter_weights_in(folder)) {
  const std::string path = file_.path().string();
  if (!file_.other_types().empty()) {
    const auto& [name, type] = *file_.other_types().begin();
    throw bad_input(
        "{} has {} as {}, but Braid reads only F64, F32, BF16 and F16; save the adapter in one of them", path,
        name, type);
  }
  std::map<std::string, checkpoints::TensorEntry> unused = file_.entries();
  for (const HuggingFaceTensor& tensor : peft_tensors(config, spec)) {
    const auto stored = unused.extract(tensor.name);
    if (stored.empty()) {
      throw bad_input("{} has no tensor {}, which its config gives this model; {}", path, tensor.name,
                      another_model_advice);
    }
    if (stored.mapped().shape != tensor.shape(spec)) {
      throw bad_input("{} has {} in the shape {}, but the model needs {}; {}", path, tensor.name,
                      stored.mapped().shape, tensor.shape(spec), another_model_advice);
    }
    Range rows;
    for (const int parameter : tensor.parameters) {
      rows = {rows.end, rows.end + spec.parameters[parameter].shape[0]};
      locations_[parameter] = {.matrix = stored.mapped(), .rows = rows};
    }
  }
  if (!unused.empty()) {
    throw bad_input(
        "{} has the tensor {}{}, for which the model has no place; {}", path, unused.begin()->first,
        unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : "", another_model_advice);
  }
}

// A factor is small, so it is read whole, and viewed as the layout views it.
void PeftAdapter::load(parallel::Shards& weights, const parallel::Layout& layout, int rank) const {
  for (int bucket = 0; bucket < spec_.bucket_count(); ++bucket) {
    for (const parallel::Piece& piece : layout.bucket(rank, bucket).held_pieces) {
      const ParameterSpec& parameter = spec_.parameters[piece.parameter];
      if (!parameter.is_adapter) {
        continue;
      }
      const auto& [matrix, rows] = locations_.at(piece.parameter);
      const at::Tensor values = at::empty(parameter.shape, kernels::scalar_type(matrix.type));
      file_.read(matrix, {rows, {0, matrix.shape[1]}}, static_cast<std::byte*>(values.data_ptr()),
                 matrix.shape[1]);
      const parallel::Piece whole{.area = parallel::matrix_of(parameter)};
      parallel::view_of(weights[bucket], piece, piece.area)
          .copy_(parallel::view_of(values.flatten(), whole, piece.area));
    }
  }
}

}  // namespace braid::models

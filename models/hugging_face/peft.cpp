#include "models/hugging_face/peft.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "data/corpus/downloads.h"
#include "data/tokenizers/tokenizer.h"
#include "kernels/kernels.h"
#include "models/families.h"
#include "models/hugging_face/graph_modules.h"
#include "models/hugging_face/lora_targets.h"
#include "models/new_tokens.h"
#include "support/checksum.h"

namespace braid::models {
namespace {

constexpr const char* another_model_advice = "name an adapter that was trained on this model";

std::filesystem::path adapter_weights_in(const std::filesystem::path& folder) {
  if (!is_absent(folder / adapter_weights_file)) {
    return data::local_file(folder / adapter_weights_file);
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

ModuleList modules_of_base(const ModelConfig& config) {
  return {config, *build_model(base_of(config), Precision::fp32)};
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

std::string peft_tensor_name(const std::string& module, char factor) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module, factor);
}

std::string module_of_adapter(const AdapterSpec& adapter, const ModelConfig& config,
                              const TensorNames& naming) {
  if (config.imported) {
    return layer_of_tensor(config.imported->graph.parameters[adapter.weight.first].tensor);
  }
  return naming.modules.contains(adapter.name) ? naming.modules.at(adapter.name) : adapter.name;
}

std::string module_of_table(const std::string& table, const TensorNames& naming) {
  return table.starts_with("embedding.") ? naming.modules.at("embedding.tokens")
                                         : naming.output_weight.substr(0, naming.output_weight.rfind('.'));
}

constexpr std::string_view token_rows_suffix = ".token_adapter.trainable_tokens_delta";

// The adapter's tokenizer spells the tokens, unless the model has them already.
data::NewTokens tokens_of_adapter(const std::filesystem::path& folder, Range ids, const ModelConfig& model) {
  const data::NewTokens& own = model.new_tokens;
  if (ids.empty()) {
    return own;
  }
  const std::string subject = fmt::format("the adapter in {} has rows for the tokens {} to {}",
                                          folder.string(), ids.begin, ids.end - 1);
  if (!family_of(model).is_transformer()) {
    throw bad_input("{}, but only Braid's text models can add tokens; {}", subject, another_model_advice);
  }
  if (std::ranges::all_of(data::tokenizer_file_names,
                          [&](const char* name) { return is_absent(folder / name); })) {
    if (own.ids() != ids) {
      throw bad_input(
          "{}, but no tokenizer; save its tokenizer there, or list those tokens in model.add_tokens",
          subject);
    }
    return own;
  }
  const auto tokenizer = data::open_tokenizer(folder);
  if (ids.end != tokenizer->size()) {
    throw bad_input(
        "{}, but Braid trains only the rows of added tokens, and its tokenizer ends at {}; merge the adapter "
        "with PEFT's merge_and_unload, and name the result in model.from",
        subject, tokenizer->size() - 1);
  }
  data::NewTokens tokens{.first_id = ids.begin};
  for (int64_t id = ids.begin; id < ids.end; ++id) {
    tokens.texts.push_back(tokenizer->spelling(static_cast<data::Token>(id)));
  }
  if (!own.empty() && own != tokens) {
    throw bad_input("{}, which are {:.200}, but model.add_tokens gives others; remove it", subject,
                    fmt::to_string(tokens.texts));
  }
  return tokens;
}

// An adapter's names follow those of the class that it was trained on, which may have had no head, or a
// vision tower too.
std::map<std::string, checkpoints::TensorEntry> under_usual_names(
    std::map<std::string, checkpoints::TensorEntry> tensors, const ModelConfig& config,
    const ModelSpec& spec) {
  const TensorNames naming = tensor_names_of(config);
  for (const AdapterSpec& adapter : spec.adapters) {
    const std::string module = module_of_adapter(adapter, config, naming);
    for (const std::string& weight : naming.spellings(module + ".weight", /*tied=*/false)) {
      for (const char factor : {'A', 'B'}) {
        const std::string usual = peft_tensor_name(module, factor);
        const auto found = tensors.find(peft_tensor_name(weight.substr(0, weight.rfind('.')), factor));
        if (found != tensors.end() && !tensors.contains(usual)) {
          tensors[usual] = found->second;
          tensors.erase(found);
        }
      }
    }
  }
  return tensors;
}

std::string peft_task(Task task) {
  if (task == Task::next_token) {
    return "CAUSAL_LM";
  }
  return task == Task::source_to_target ? "SEQ_2_SEQ_LM" : "";
}

// PEFT ignores the names that match nothing, and adds its own for classification.
std::vector<std::string> resolved_saved_modules(const PeftConfig& config, const Graph& graph) {
  std::vector<std::string> names = config.lora.modules_to_save.value_or(std::vector<std::string>());
  if (config.task == peft_classification_task) {
    std::ranges::copy(peft_head_names(), std::back_inserter(names));
  }
  names = modules_named(graph, names);
  std::ranges::sort(names);
  return names;
}

// `layers` are those that have adapters.
void describe_imported(PeftConfig& peft, const ModelConfig& config, const std::vector<std::string>& layers) {
  constexpr const char* way_out = "export the merged weights, by leaving out --adapter";
  const Graph& graph = config.imported->graph;
  const std::map<std::string, ParameterRef> weights = adaptable_layers(graph);
  const std::set<std::string> without_module = layers_without_module(graph);
  for (const std::string& layer : layers) {
    if (without_module.contains(layer)) {
      throw bad_input("{} has an adapter, but no nn.Linear applies it, so PEFT would not; {}", layer,
                      way_out);
    }
    peft.is_transposed = peft.is_transposed || graph.parameters[weights.at(layer).first].is_transposed;
  }
  const std::vector<std::string>& saved = peft.lora.modules_to_save.emplace(saved_modules(config));
  for (const auto& [name, constant] : state_dict_constants(*config.imported)) {
    if (is_within(name, saved)) {
      throw bad_input("{} is in a module that trained in full, but an adapter holds only parameters; {}",
                      name, way_out);
    }
  }
  const auto is_saved = [&](const std::string& head) { return is_within(head, saved); };
  if (graph.task == Task::text_classes &&
      std::ranges::all_of(modules_named(graph, peft_head_names()), is_saved)) {
    peft.task = peft_classification_task;
  }
}

}  // namespace

std::vector<HuggingFaceTensor> peft_tensors(const ModelConfig& config, const ModelSpec& spec) {
  const TensorNames naming = tensor_names_of(config);
  std::vector<HuggingFaceTensor> tensors;
  for (const AdapterSpec& adapter : spec.adapters) {
    const std::string module = module_of_adapter(adapter, config, naming);
    for (const auto& [letter, factor] : {std::pair('A', adapter.a), {'B', adapter.b}}) {
      std::vector<int> parameters(factor.count);
      std::iota(parameters.begin(), parameters.end(), factor.first);
      tensors.push_back({.name = peft_tensor_name(module, letter), .parameters = std::move(parameters)});
    }
  }
  for (const TokenRowsSpec& token_rows : spec.token_rows) {
    const std::string module = module_of_table(spec.parameters[token_rows.table.first].name, naming);
    tensors.push_back({.name = fmt::format("base_model.model.{}{}", module, token_rows_suffix),
                       .parameters = {token_rows.rows.first}});
  }
  const std::vector<std::string> saved = saved_modules(config);
  for (HuggingFaceTensor& tensor :
       saved.empty() ? std::vector<HuggingFaceTensor>() : hugging_face_tensors(config, spec)) {
    if (is_within(tensor.name, saved)) {
      tensor.name.insert(0, "base_model.model.");
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

// Servers that load adapters expect a list of targets.
PeftConfig peft_config_of(const ModelConfig& config) {
  PeftConfig peft{.lora = config.lora.value_or(LoraConfig()),
                  .task = peft_task(task_of(config)),
                  .is_transposed = !tensor_names_of(config).transposed_prefix.empty()};
  const ModuleList modules = modules_of_base(config);
  const std::vector<std::string> layers = modules.matching(peft.lora.targets);
  // A list cannot select a module whose whole name is the end of another's.
  if (const LoraTargets list = modules.shortest_list(layers); modules.matching(list) == layers) {
    peft.lora.targets = list;
  }
  // PEFT takes the short name of a dense layer's projection to mean the experts' too.
  const auto is_in_mlp = [](const std::string& name) { return name.find(".mlp.") != std::string::npos; };
  if (!tensor_names_of(config).experts.empty() && std::ranges::any_of(layers, is_in_mlp)) {
    peft.lora.targets = layers;
  }
  if (config.imported) {
    describe_imported(peft, config, layers);
  }
  peft.trained_tokens = config.new_tokens.ids();
  if (!config.new_tokens.empty() && completed(config).tie_embeddings != true) {
    const TensorNames naming = tensor_names_of(config);
    peft.token_modules = {module_of_table("embedding.tokens", naming),
                          module_of_table("head.output", naming)};
  }
  return peft;
}

AdapterSummary inspect_adapter(const std::filesystem::path& folder, const ModelConfig& model) {
  const std::filesystem::path file = folder / adapter_config_file;
  const PeftConfig config = parse_peft_config(read_bytes(file), file, model.imported != nullptr);
  ModelConfig adapted = model;
  LoraConfig& lora = adapted.lora.emplace(config.lora);
  if (model.imported) {
    lora.modules_to_save = resolved_saved_modules(config, model.imported->graph);
  }
  lora.targets = resolved_targets(config, modules_of_base(adapted), file.string() + ": target_modules");
  add_tokens(adapted, tokens_of_adapter(folder, config.trained_tokens, model));
  const std::unique_ptr<Model> built = build_model(adapted, Precision::fp32);
  const PeftAdapter checked(folder, adapted, built->spec());
  const auto is_stored = [&](const TokenRowsSpec& token_rows) { return checked.has(token_rows.rows); };
  if (!config.trained_tokens.empty() && std::ranges::none_of(built->spec().token_rows, is_stored)) {
    throw bad_input("{} has trainable_token_indices, but {} lacks their rows; save the adapter again",
                    file.string(), adapter_weights_file);
  }
  return {.lora = lora,
          .new_tokens = adapted.new_tokens,
          .base_model = config.base_model,
          .checksum = checksum_of_adapter(folder)};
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
  std::map<std::string, checkpoints::TensorEntry> unused = under_usual_names(file_.entries(), config, spec);
  for (const HuggingFaceTensor& tensor : peft_tensors(config, spec)) {
    const auto stored = unused.extract(tensor.name);
    if (stored.empty() && tensor.name.ends_with(token_rows_suffix)) {
      continue;
    }
    if (stored.empty()) {
      throw bad_input("{} has no tensor {}, which its config gives this model; {}", path, tensor.name,
                      another_model_advice);
    }
    if (stored.mapped().shape != tensor.shape(spec)) {
      throw bad_input("{} has {} in the shape {}, but the model needs {}; {}", path, tensor.name,
                      stored.mapped().shape, tensor.shape(spec), another_model_advice);
    }
    Range elements;
    for (const int parameter : tensor.parameters) {
      elements = {elements.end, elements.end + element_count(spec.parameters[parameter].shape)};
      locations_[parameter] = {
          .tensor = stored.mapped(), .is_transposed = tensor.is_transposed, .elements = elements};
    }
  }
  if (!unused.empty()) {
    throw bad_input(
        "{} has the tensor {}{}, for which the model has no place; {}", path, unused.begin()->first,
        unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : "", another_model_advice);
  }
}

// An adapter's tensor is small, so it is read whole, and viewed as the layout views it.
void PeftAdapter::load(parallel::Shards& weights, const parallel::Layout& layout, int rank) const {
  for (int bucket = 0; bucket < spec_.bucket_count(); ++bucket) {
    for (const parallel::Piece& piece : layout.bucket(rank, bucket).held_pieces) {
      const ParameterSpec& parameter = spec_.parameters[piece.parameter];
      if (!has({piece.parameter})) {
        continue;
      }
      const auto& [tensor, is_transposed, elements] = locations_.at(piece.parameter);
      const at::Tensor stored = at::empty(tensor.shape, kernels::scalar_type(tensor.type));
      const int64_t count = stored.numel();
      file_.read({tensor.type, {1, count}, tensor.offset}, {{0, 1}, {0, count}},
                 static_cast<std::byte*>(stored.data_ptr()), count);
      const at::Tensor values =
          (is_transposed ? stored.t() : stored).flatten().narrow(0, elements.begin, elements.size());
      const parallel::Piece whole{.area = parallel::matrix_of(parameter)};
      parallel::view_of(weights[bucket], piece, piece.area)
          .copy_(parallel::view_of(values, whole, piece.area));
    }
  }
}

}  // namespace braid::models

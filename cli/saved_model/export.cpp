#include <ATen/ops/cat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "cli/saved_model/saved_model.h"
#include "cli/saved_model/staging_folder.h"
#include "kernels/kernels.h"
#include "models/families.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/graph_modules.h"
#include "models/hugging_face/peft.h"
#include "models/hugging_face/weights.h"
#include "parallel/comm/agreement.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

namespace fs = std::filesystem;

int64_t bytes_of(const models::HuggingFaceTensor& tensor, const ModelSpec& spec, Precision precision) {
  return element_count(tensor.shape(spec)) * element_bytes(precision);
}

std::vector<std::vector<models::HuggingFaceTensor>> split_by_size(
    const std::vector<models::HuggingFaceTensor>& tensors, const ModelSpec& spec, Precision precision,
    int64_t most_bytes) {
  std::vector<std::vector<models::HuggingFaceTensor>> shards;
  int64_t room = 0;
  for (const models::HuggingFaceTensor& tensor : tensors) {
    const int64_t bytes = bytes_of(tensor, spec, precision);
    if (bytes > room) {
      shards.emplace_back();
      room = most_bytes;
    }
    shards.back().push_back(tensor);
    room -= bytes;
  }
  return shards;
}

// transformers prefers this file's end tokens to those in config.json.
void write_generation_config(const SavedModel& saved, const std::shared_ptr<const data::Tokenizer>& tokenizer,
                             const std::vector<int64_t>& config_ends, const fs::path& folder) {
  const std::optional<std::string> source = saved.files().generation_config();
  if (!source) {
    return;
  }
  const std::vector<int64_t> own = models::end_tokens_in(*source);
  const std::vector<int64_t> ends = saved.stop_tokens(own.empty() ? config_ends : own, tokenizer);
  write_text(folder / "generation_config.json",
             ends == own ? *source : models::with_end_tokens(*source, ends));
}

// transformers also reads added tokens from the tokenizer's config, but other programs do not.
void list_added_tokens(FileSet& files) {
  if (!files.contains("tokenizer.json")) {
    return;
  }
  const nlohmann::json config = nlohmann::json::parse(files.at("tokenizer_config.json"));
  std::map<int64_t, nlohmann::json> by_id;
  for (const auto& [id, token] : config.at("added_tokens_decoder").items()) {
    by_id[std::stoll(id)] = token;
  }
  nlohmann::json tokenizer = nlohmann::json::parse(files.at("tokenizer.json"));
  nlohmann::json& listed = tokenizer["added_tokens"] = nlohmann::json::array();
  for (auto& [id, token] : by_id) {
    token["id"] = id;
    listed.push_back(token);
  }
  files["tokenizer.json"] = tokenizer.dump();
}

void write_tokenizer(const SavedModel& saved, const data::Tokenizer& tokenizer, const fs::path& folder) {
  FileSet files = tokenizer.files();
  if (const auto source = saved.chat_template(tokenizer)) {
    files["chat_template.jinja"] = *source;
  }
  if (!saved.config().new_tokens.empty()) {
    list_added_tokens(files);
  }
  for (const auto& [name, content] : files) {
    write_text(folder / name, content);
  }
}

void write_configs_and_tokenizer(const SavedModel& saved, Precision precision, const fs::path& folder) {
  const std::map<Precision, std::string> dtypes = {{Precision::fp64, "float64"},
                                                   {Precision::fp32, "float32"},
                                                   {Precision::bf16, "bfloat16"},
                                                   {Precision::fp16, "float16"}};
  models::ExportDetails details{.dtype = dtypes.at(precision), .source = saved.files().config()};
  const auto tokenizer = saved.tokenizer();
  if (tokenizer) {
    write_tokenizer(saved, *tokenizer, folder);
    details.begin_token = tokenizer->specials().begin;
  }
  const std::vector<int64_t> source_ends = models::end_tokens_in(details.source.value_or("{}"));
  // An encoder generates nothing, so its config is left without an end token.
  const Task task = models::task_of(saved.config());
  const bool generates = task == Task::next_token || task == Task::source_to_target;
  details.end_tokens = generates || !details.source ? saved.stop_tokens(source_ends, tokenizer) : source_ends;
  if (models::has_hugging_face_form(saved.config())) {
    write_text(folder / "config.json", models::hugging_face_config(saved.config(), details));
  }
  if (const auto& imported = saved.config().imported) {
    write_text(folder / models::graph_file, imported->graph_text);
    write_text(folder / models::constants_file, imported->constants_bytes);
    if (details.source) {
      write_text(folder / "config.json", models::imported_hugging_face_config(details));
    }
    if (const std::optional<std::string> preprocessor = saved.files().preprocessor_config()) {
      write_text(folder / models::preprocessor_config_file, *preprocessor);
    }
  }
  write_generation_config(saved, tokenizer, details.end_tokens, folder);
}

void write_tensor(File& file, const models::HuggingFaceTensor& tensor, const std::vector<at::Tensor>& parts,
                  Precision precision) {
  at::Tensor stacked = parts.size() == 1 ? parts[0] : at::cat(parts);
  if (const std::optional<Share>& matrix = tensor.matrix) {
    stacked = stacked.reshape({matrix->parts, -1})[matrix->index];
  }
  if (tensor.export_divisor != 1) {
    stacked = stacked.div(tensor.export_divisor);
  }
  const at::Tensor values =
      (tensor.is_transposed ? stacked.t() : stacked).to(kernels::scalar_type(precision)).contiguous();
  if (precision == Precision::fp16 && !values.isfinite().all().item<bool>()) {
    throw bad_input("{} has values that are too large for fp16; export in bf16 or fp32", tensor.name);
  }
  file.write({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
}

using RawTensors = std::vector<std::pair<std::string, checkpoints::RawTensor>>;

// The entries of an imported model's `state_dict` that are no parameters. They keep their types, so they lie
// around the weights, with wider types first, which aligns every tensor.
struct ExportedConstants {
  RawTensors before;
  RawTensors after;
};

ExportedConstants constants_to_export(const models::ModelConfig& config, Precision precision) {
  if (!config.imported) {
    return {};
  }
  const auto by_name = models::state_dict_constants(*config.imported);
  RawTensors all(by_name.begin(), by_name.end());
  const auto element_size = [](const auto& entry) {
    return entry.second.bytes.size() / std::max<int64_t>(1, element_count(entry.second.shape));
  };
  std::ranges::stable_sort(all, std::greater(), element_size);
  const auto narrow = std::ranges::upper_bound(all, element_bytes(precision), std::greater(), element_size);
  return {.before = {all.begin(), narrow}, .after = {narrow, all.end()}};
}

void write_constants(File& file, const RawTensors& constants, const models::ModelConfig& config) {
  for (const auto& [name, constant] : constants) {
    file.write(std::as_bytes(std::span(config.imported->constants_bytes))
                   .subspan(constant.bytes.begin, constant.bytes.size()));
  }
}

// `path` matters only on rank 0.
void write_shard(const SavedModel& saved, const std::vector<models::HuggingFaceTensor>& tensors,
                 const ExportedConstants& constants, Precision precision, const fs::path& path,
                 parallel::Communicator& world) {
  std::unique_ptr<File> file;
  on_first_rank(world, [&] {
    RawTensors entries = constants.before;
    for (const models::HuggingFaceTensor& tensor : tensors) {
      entries.emplace_back(tensor.name,
                           checkpoints::raw_tensor({precision, tensor.shape(saved.trained_spec())}));
    }
    entries.insert(entries.end(), constants.after.begin(), constants.after.end());
    file = std::make_unique<File>(path, File::Mode::create);
    file->write(checkpoints::raw_safetensors_header(entries, {{"format", "pt"}}));
    write_constants(*file, constants.before, saved.config());
  });
  // Each read parses the checkpoint's headers, which hold the tokenizer, so small tensors are read together.
  constexpr int64_t bytes_per_read = 32 * mebibyte;
  std::vector<int> read;
  std::vector<at::Tensor> values;
  for (const auto& group : split_by_size(tensors, saved.trained_spec(), precision, bytes_per_read)) {
    std::vector<int> parameters;
    for (const models::HuggingFaceTensor& tensor : group) {
      // The matrices of a stack of experts follow each other, and it is read once for them all.
      if (!tensor.matrix || parameters.empty() || parameters.back() != tensor.parameters.front()) {
        parameters.insert(parameters.end(), tensor.parameters.begin(), tensor.parameters.end());
      }
    }
    if (parameters != read) {
      values.clear();
      values = saved.read(read = parameters);
    }
    on_first_rank(world, [&] {
      for (const models::HuggingFaceTensor& tensor : group) {
        const auto first =
            values.begin() + (std::ranges::search(read, tensor.parameters).begin() - read.begin());
        write_tensor(*file, tensor, {first, first + std::ssize(tensor.parameters)}, precision);
      }
    });
  }
  on_first_rank(world, [&] {
    write_constants(*file, constants.after, saved.config());
    file->sync();
  });
}

void report_export(const std::string& what, int64_t bytes, Precision precision, const ExportOptions& options,
                   const parallel::Communicator& world) {
  print(fmt::format("Exported {} to {}{}: {} in {}\n", what, options.folder.string(),
                    world.size() > 1 ? " on " + node_name() : "", format_bytes(bytes), name_of(precision)));
}

std::string adapter_config_text(const SavedModel& saved) {
  models::PeftConfig config = models::peft_config_of(saved.trained_config());
  // PEFT's tasks need one of transformers' classes.
  if (saved.config().imported && !saved.files().config()) {
    config.task.clear();
  }
  if (const std::optional<fs::path>& moved = saved.given_base()) {
    config.base_model = absolute_path(*moved);
  } else if (const checkpoints::FrozenSource* base = saved.base_folder()) {
    const std::vector<std::string> name_and_commit = split_at(base->hub_name, "@");
    config.base_model = base->hub_name.empty() ? base->path : name_and_commit.front();
    config.revision = name_and_commit.back();
  }
  return models::peft_config_text(config);
}

void export_adapter(const SavedModel& saved, const ExportOptions& options, Precision precision,
                    parallel::Communicator& world) {
  std::unique_ptr<StagingFolder> staging;
  on_first_rank(world, [&] {
    if (!saved.trained_config().lora) {
      throw bad_input("--adapter is given, but the checkpoint's job had no [lora] table; leave the flag out");
    }
    staging = std::make_unique<StagingFolder>(options.folder);
    write_text(staging->path() / models::adapter_config_file, adapter_config_text(saved));
    if (const auto tokenizer = saved.tokenizer()) {
      write_tokenizer(saved, *tokenizer, staging->path());
    }
  });
  const std::vector<models::HuggingFaceTensor> tensors =
      models::peft_tensors(saved.trained_config(), saved.trained_spec());
  write_shard(saved, tensors, {}, precision,
              staging ? staging->path() / models::adapter_weights_file : fs::path(), world);
  on_first_rank(world, [&] {
    const auto bytes = static_cast<int64_t>(fs::file_size(staging->path() / models::adapter_weights_file));
    staging->finish();
    report_export(fmt::format("the adapter of step {}", saved.step()), bytes, precision, options, world);
    if (saved.base_folder() == nullptr && !saved.given_base()) {
      print(
          "Note: the job did not take its base model from a Hugging Face folder, so the adapter names "
          "none.\n");
    }
  });
}

void export_weights(const SavedModel& saved, const ExportOptions& options, Precision precision,
                    parallel::Communicator& world) {
  std::unique_ptr<StagingFolder> staging;
  on_first_rank(world, [&] {
    staging = std::make_unique<StagingFolder>(options.folder);
    write_configs_and_tokenizer(saved, precision, staging->path());
  });

  const auto shards = split_by_size(models::hugging_face_tensors(saved.config(), saved.model().spec()),
                                    saved.model().spec(), precision, options.shard_bytes);
  nlohmann::json files;
  int64_t bytes = 0;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name = shards.size() == 1
                                 ? models::single_weights_file
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    const ExportedConstants constants =
        shard == 0 ? constants_to_export(saved.config(), precision) : ExportedConstants();
    for (const RawTensors* some : {&constants.before, &constants.after}) {
      for (const auto& [tensor, constant] : *some) {
        files[tensor] = name;
        bytes += constant.bytes.size();
      }
    }
    write_shard(saved, shards[shard], constants, precision, staging ? staging->path() / name : fs::path(),
                world);
    for (const models::HuggingFaceTensor& tensor : shards[shard]) {
      files[tensor.name] = name;
      bytes += bytes_of(tensor, saved.model().spec(), precision);
    }
  }
  on_first_rank(world, [&] {
    const nlohmann::json index{{"metadata", {{"total_size", bytes}}}, {"weight_map", files}};
    if (shards.size() > 1) {
      write_text(staging->path() / models::weights_index_file, index.dump(2) + "\n");
    }
    staging->finish();
    report_export(fmt::format("step {}", saved.step()), bytes, precision, options, world);
    if (models::has_hugging_face_form(saved.config()) || saved.config().imported) {
      return;
    }
    print(fmt::format(
        "Note: transformers has no {}, so the tensors keep Braid's names, and there is no config.json.\n",
        saved.config().family));
  });
}

}  // namespace

void export_model(const ModelChoice& choice, const ExportOptions& options, parallel::Communicator& world) {
  const SavedModel saved(choice, world);
  saved.protect(options.folder);
  const Precision usual = saved.config().imported ? saved.trained_spec().precision : Precision::fp32;
  (options.is_adapter ? export_adapter : export_weights)(saved, options, options.precision.value_or(usual),
                                                         world);
}

}  // namespace braid::cli

#include "runtime/trained/saved_model.h"

#include <fmt/ranges.h>

#include "checkpoints/load.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "runtime/config/model_table.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/terminal.h"

namespace braid {
namespace {

// A job's output folder stands for the checkpoints in it.
std::filesystem::path checkpoints_in(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path / "checkpoints", ignored) ? path / "checkpoints" : path;
}

}  // namespace

SavedModel::SavedModel(const ModelChoice& choice, Communicator& world)
    : choice_(choice),
      location_(checkpoints_in(choice.checkpoints), choice.run, gather_text(world, node_name()), world) {
  location_.require_one_run();
  if (choice.step) {
    const std::vector<std::string> kept = location_.names();
    if (std::ranges::count(kept, step_name(*choice.step)) == 0) {
      throw AgreedError(
          ExitStatus::bad_input,
          fmt::format("--step is {}, but {} holds {}", *choice.step, choice.checkpoints.string(),
                      kept.empty() ? "no checkpoint" : fmt::format("only {}", fmt::join(kept, ", "))));
    }
    location_.name = step_name(*choice.step);
  }
  found_ = require_whole(location_);
  together(world, [&] {
    const std::filesystem::path path = found_.folder_in(location_.storage) / manifest_name;
    config_ = model_from_settings(found_.manifest.job, path);
    model_ = build_model(config_, found_.manifest.precision == "fp64" ? Precision::fp64 : Precision::fp32);
    std::map<std::string, Shape> shapes;
    for (const ParameterSpec& parameter : model_->spec().parameters) shapes[parameter.name] = parameter.shape;
    if (shapes != found_.manifest.shapes) {
      throw bad_input("the tensors in {} are not those of the model that it describes", path.string());
    }
  });
}

std::optional<std::string> SavedModel::setting(const std::string& key) const {
  const auto found = found_.manifest.job.find(key);
  return found != found_.manifest.job.end() ? std::optional(found->second) : std::nullopt;
}

std::shared_ptr<const Tokenizer> SavedModel::tokenizer() const {
  const auto is_another = [checksum = setting("data.tokenizer_checksum")](const Tokenizer& tokenizer) {
    return checksum && checksum != tokenizer.fingerprint();
  };
  if (choice_.tokenizer) {
    auto named = open_tokenizer(*choice_.tokenizer);
    if (is_another(*named)) {
      print_error(fmt::format("Warning: {} differs from the tokenizer that the job had\n",
                              choice_.tokenizer->string()));
    }
    return named;
  }
  const auto path = setting("data.tokenizer");
  if (!path) {
    const bool has_text = std::ranges::any_of(found_.manifest.job, [](const auto& entry) {
      const auto& [key, value] = entry;
      return key.starts_with("data.") && key.ends_with(".format") && (value == "text" || value == "jsonl");
    });
    return has_text ? byte_tokenizer() : nullptr;
  }
  if (is_absent(*path)) {
    throw bad_input("the job's tokenizer was {}, which is not there; name it with --tokenizer", *path);
  }
  auto tokenizer = open_tokenizer(*path);
  if (is_another(*tokenizer)) {
    throw bad_input("the job's tokenizer, {}, has changed since; name the right one with --tokenizer", *path);
  }
  return tokenizer;
}

// They are loaded as a model of their own, under a plan that leaves all other ranks idle.
std::vector<at::Tensor> SavedModel::read(const std::vector<int>& parameters) const {
  ModelSpec part{.precision = model_->spec().precision, .blocks = {{}}};
  for (const int parameter : parameters) {
    const int bucket = part.bucket_count();
    part.parameters.emplace_back(model_->spec().parameters[parameter]).bucket = bucket;
    part.buckets.push_back({"", {bucket, bucket + 1}});
    part.blocks[0].buckets.push_back(bucket);
  }
  const Layout layout(part, {.stage_blocks = {1}});
  const int rank = location_.storage.group().rank();
  TrainState state = unwritten_state(layout, rank, 0);
  load_fields(state.fields, layout, found_, location_.storage);
  std::vector<at::Tensor> tensors;
  for (const ParameterSpec& parameter : rank == 0 ? part.parameters : std::vector<ParameterSpec>()) {
    tensors.push_back(
        state.weights()[parameter.bucket].narrow(0, 0, element_count(parameter.shape)).view(parameter.shape));
  }
  return tensors;
}

}  // namespace braid

#include "cli/saved_model/model_folder.h"

#include <algorithm>

#include "data/chat/chat.h"
#include "data/tokenizers/input_checks.h"
#include "models/common/pretrained.h"
#include "models/families.h"
#include "models/hugging_face/config.h"
#include "models/hugging_face/model_files.h"
#include "models/hugging_face/peft.h"
#include "models/hugging_face/weights.h"
#include "parallel/comm/agreement.h"
#include "support/encoding.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

namespace fs = std::filesystem;

bool folder_has(const fs::path& folder, const char* name) { return is_present(folder / name); }

// A job's output folder may have a config.json of the user's, and a model's may have a trainer's checkpoints.
bool holds_pretrained_model(const fs::path& folder) {
  if (folder_has(folder, "checkpoints")) {
    return std::ranges::any_of(
        std::array{models::single_weights_file, models::weights_index_file, models::adapter_weights_file},
        [&](const char* name) { return folder_has(folder, name); });
  }
  return models::has_model_config(folder) || folder_has(folder, models::adapter_config_file);
}

void refuse_checkpoint_flags(const ModelChoice& choice) {
  const std::string name = choice.checkpoints.string();
  if (choice.run || choice.step) {
    throw bad_input("{} chooses among checkpoints, but {} is a Hugging Face folder; leave it out",
                    choice.run ? "--run" : "--step", name);
  }
  if (choice.chat_template && parse_integer(*choice.chat_template)) {
    throw bad_input(
        "--chat-template is {}, the number of a job's corpus, but {} is no checkpoint; name a file, or "
        "chatml",
        *choice.chat_template, name);
  }
  if (choice.base && !folder_has(choice.checkpoints, models::adapter_config_file)) {
    throw bad_input("--base is for an adapter or a checkpoint, but {} is a whole model; leave it out", name);
  }
}

}  // namespace

bool is_model_folder(const ModelChoice& choice, parallel::Communicator& world) {
  const fs::path& path = choice.checkpoints;
  const bool may_be_on_hub = models::is_hub_name(path.string()) && !choice.run && !choice.step;
  const std::string here = holds_pretrained_model(path)       ? "folder"
                           : may_be_on_hub && is_absent(path) ? "hub"
                                                              : "checkpoints";
  const std::vector<std::string> all = gather_text(world, here);
  return all.front() == "folder" || std::ranges::count(all, "hub") == std::ssize(all);
}

ModelFolder::ModelFolder(const ModelChoice& choice) : choice_(choice) {
  refuse_checkpoint_flags(choice);
  if (folder_has(choice.checkpoints, models::adapter_config_file)) {
    adapter_ = choice.checkpoints;
  }
  base_ = adapter_ ? find_base(*adapter_) : find(choice.checkpoints, choice.checkpoints);
  config_ = models::completed(
      models::read_pretrained(base_.folder, base_.name, adapter_ ? "give OUT to --base" : "sample from OUT"));
  if (adapter_) {
    config_.lora = models::inspect_adapter(*adapter_, config_).lora;
  }
}

// A local folder of that name takes precedence.
ModelFolder::Place ModelFolder::find(const std::string& name, const std::string& subject) {
  if (models::has_model_config(name)) {
    return {.name = name, .folder = name};
  }
  if (!is_absent(name) || !models::is_hub_name(name)) {
    throw bad_input("{} is not a Hugging Face folder with a config.json", subject);
  }
  try {
    const models::HubModel model = models::fetch_hub_model(name);
    if (!model.note.empty()) {
      print_error(model.note + "\n");
    }
    return {.name = name, .folder = model.folder, .hub_model = model};
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{} is not a folder, and {}", subject, error.what()));
  }
}

ModelFolder::Place ModelFolder::find_base(const fs::path& adapter) const {
  if (choice_.base) {
    return find(*choice_.base, "--base " + choice_.base->string());
  }
  if (models::has_model_config(adapter)) {
    return {.name = adapter, .folder = adapter};
  }
  const fs::path file = adapter / models::adapter_config_file;
  const models::PeftConfig peft = models::parse_peft_config(read_bytes(file), file, /*is_for_imported=*/true);
  if (peft.base_model.empty()) {
    throw bad_input("{} names no base model; name it with --base", file.string());
  }
  const bool is_pinned = !peft.revision.empty() && is_absent(peft.base_model);
  const std::string name = is_pinned ? peft.base_model + "@" + peft.revision : peft.base_model;
  try {
    return find(name, "the adapter's base model " + name);
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}; name its folder with --base", error.what()));
  }
}

std::vector<fs::path> ModelFolder::folders() const {
  return adapter_ ? std::vector{*adapter_, base_.folder} : std::vector{base_.folder};
}

std::shared_ptr<const data::Tokenizer> ModelFolder::tokenizer() const {
  if (choice_.tokenizer) {
    return data::open_tokenizer(*choice_.tokenizer);
  }
  for (const fs::path& folder : folders()) {
    if (std::ranges::any_of(data::tokenizer_file_names,
                            [&](const char* name) { return folder_has(folder, name); })) {
      return data::open_tokenizer(folder);
    }
  }
  throw bad_input("{} has no tokenizer to read and write text with; name one with --tokenizer",
                  base_.folder.string());
}

std::optional<std::string> ModelFolder::chat_template(const data::Tokenizer& tokenizer) const {
  if (const std::optional<std::string>& choice = choice_.chat_template) {
    return choice == "chatml" ? std::string(data::jinja_source(*choice)) : read_text_file(*choice);
  }
  return tokenizer.chat_template();
}

std::vector<int64_t> ModelFolder::stop_tokens(const data::Tokenizer& tokenizer) const {
  std::vector<int64_t> tokens;
  for (const fs::path& folder : folders()) {
    const models::ModelFiles configs = models::ModelFiles::configs_in(folder);
    for (const auto& config : configs.all()) {
      data::text::with_subject((folder / config.first).string(), [&] {
        std::ranges::copy(models::end_tokens_in(config.second), std::back_inserter(tokens));
      });
    }
  }
  if (const std::optional<data::Token> end = tokenizer.specials().end; end && tokens.empty()) {
    tokens.push_back(*end);
  }
  return tokens;
}

parallel::Shards ModelFolder::load(const ModelSpec& spec) const {
  if (base_.hub_model) {
    models::fetch_hub_weights(*base_.hub_model);
  }
  const models::HuggingFaceWeights pretrained(base_.folder, config_, spec);
  const parallel::Layout layout(spec, {.stage_blocks = {spec.block_count()}});
  parallel::TrainState state = parallel::unwritten_state(layout, 0, 0);
  pretrained.load(state.weights(), layout, 0);
  if (adapter_) {
    models::PeftAdapter(*adapter_, config_, spec).load(state.weights(), layout, 0);
  }
  return std::move(state.weights());
}

}  // namespace braid::cli

#include "cli/saved_model/saved_model.h"

#include <fmt/ranges.h>

#include "checkpoints/storage/load.h"
#include "data/chat/chat.h"
#include "models/families.h"
#include "models/hugging_face/graph_modules.h"
#include "parallel/comm/agreement.h"
#include "runtime/resume/saved_config.h"
#include "support/encoding.h"
#include "support/first_error.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

// A job's output folder stands for the checkpoints in it.
std::filesystem::path checkpoints_in(const std::filesystem::path& path) {
  return is_folder(path / "checkpoints") ? path / "checkpoints" : path;
}

// Null unless the parameter is a weight that has one.
const AdapterSpec* adapter_of(const ModelSpec& spec, int parameter) {
  const auto found = std::ranges::find_if(spec.adapters, [&](const AdapterSpec& adapter) {
    return Range{0, adapter.weight.count}.contains(parameter - adapter.weight.first);
  });
  return found != spec.adapters.end() ? &*found : nullptr;
}

int factor_b_of(const AdapterSpec& adapter, int weight) {
  return adapter.b.first + weight - adapter.weight.first;
}

}  // namespace

SavedModel::SavedModel(const ModelChoice& choice, parallel::Communicator& world)
    : choice_(choice),
      location_(checkpoints_in(choice.checkpoints), choice.run, gather_text(world, node_name()), world) {
  location_.require_one_run();
  if (choice.step) {
    const std::vector<std::string> kept = location_.names();
    if (std::ranges::count(kept, checkpoints::step_name(*choice.step)) == 0) {
      throw AgreedError(
          ExitStatus::bad_input,
          fmt::format("--step is {}, but {} holds {}", *choice.step, choice.checkpoints.string(),
                      kept.empty() ? "no checkpoint" : fmt::format("only {}", fmt::join(kept, ", "))));
    }
    location_.name = checkpoints::step_name(*choice.step);
  }
  found_ = checkpoints::require_intact(location_);
  files_ = models::ModelFiles(checkpoints::load_files(found_, location_.storage));
  with_synced_errors(world, [&] {
    // Carrying files is optional in format 1.
    if (const auto origin = setting("model.from"); origin && files_.all().empty()) {
      files_ = models::ModelFiles::configs_in(*origin);
    }
    const std::filesystem::path folder = found_.folder_in(location_.storage);
    const Precision precision = found_.manifest.precision == "fp64" ? Precision::fp64 : Precision::fp32;
    trained_config_ =
        runtime::saved_config(found_.manifest, files_, folder, {.folder = choice.base, .option = "--base"});
    trained_model_ = models::build_model(trained_config_, precision);
    config_ = models::base_of(trained_config_);
    model_ = models::build_model(config_, precision);
    std::map<std::string, Shape> shapes;
    for (const ParameterSpec& parameter : trained_spec().parameters) {
      shapes[parameter.name] = parameter.shape;
    }
    if (shapes != found_.manifest.shapes) {
      throw bad_input("the tensors in {} are not those of the model that it describes",
                      (folder / checkpoints::manifest_name).string());
    }
  });
  weights_ =
      std::make_unique<runtime::SavedWeights>(found_, location_.storage, trained_config_, trained_spec(),
                                              gather_text(world, node_name()), choice.base);
}

const checkpoints::FrozenSource* SavedModel::base_folder() const {
  const checkpoints::FrozenSource* source = nullptr;
  const std::vector<std::string> saved = models::saved_modules(trained_config_);
  for (int index = 0; index < std::ssize(model_->spec().parameters); ++index) {
    if (config_.imported && models::is_within(config_.imported->graph.parameters[index].tensor, saved)) {
      continue;
    }
    source = found_.manifest.frozen_source_of(model_->spec().parameters[index].name);
    if (source == nullptr || source->kind != checkpoints::FrozenSource::Kind::model_folder) {
      return nullptr;
    }
  }
  return source;
}

std::optional<std::string> SavedModel::setting(const std::string& key) const {
  const auto found = found_.manifest.job.find(key);
  return found != found_.manifest.job.end() ? std::optional(found->second) : std::nullopt;
}

bool SavedModel::has_format(const std::function<bool(data::DataFormat)>& test) const {
  return std::ranges::any_of(found_.manifest.job, [&](const auto& entry) {
    const auto* const name = std::ranges::find(data::data_format_names, entry.second);
    return entry.first.starts_with("data.") && entry.first.ends_with(".format") &&
           name != data::data_format_names.end() &&
           test(static_cast<data::DataFormat>(name - data::data_format_names.begin()));
  });
}

std::shared_ptr<const data::Tokenizer> SavedModel::own_tokenizer() const {
  if (auto stored = files_.tokenizer(choice_.checkpoints)) {
    return stored;
  }
  const auto path = setting("data.tokenizer");
  if (!path) {
    return has_format(data::has_text) ? data::byte_tokenizer() : nullptr;
  }
  if (is_absent(*path)) {
    throw bad_input("the job's tokenizer was {}, which is not there; name it with --tokenizer", *path);
  }
  auto tokenizer = data::open_tokenizer(*path);
  if (setting("data.tokenizer_checksum").value_or(tokenizer->fingerprint()) != tokenizer->fingerprint()) {
    throw bad_input("the job's tokenizer, {}, has changed since; name the right one with --tokenizer", *path);
  }
  return tokenizer;
}

std::shared_ptr<const data::Tokenizer> SavedModel::tokenizer() const {
  if (!choice_.tokenizer) {
    return own_tokenizer();
  }
  const std::string path = *choice_.tokenizer;
  auto named = data::open_tokenizer(path);
  std::shared_ptr<const data::Tokenizer> own;
  FirstError().attempt([&] { own = own_tokenizer(); });
  if (own == nullptr) {
    if (setting("data.tokenizer_checksum").value_or(named->fingerprint()) == named->fingerprint()) {
      return named;
    }
    print_error(fmt::format(
        "Warning: {} differs from the tokenizer that the job had, which the checkpoint lacks\n", path));
    return named;
  }
  // As files, since bytes are exported under other spellings.
  if (const auto difference =
          data::difference_between(*data::open_tokenizer(own->files(), choice_.checkpoints), *named)) {
    throw bad_input(
        "--tokenizer is {}, which is not the one that the model was trained with: {}; leave it out", path,
        *difference);
  }
  return named;
}

std::optional<std::string> SavedModel::chat_template(const data::Tokenizer& tokenizer) const {
  const std::map<int64_t, std::string> trained = files_.chat_templates();
  if (const std::optional<std::string>& choice = choice_.chat_template) {
    const std::optional<int64_t> number = parse_integer(*choice);
    if (!number) {
      return choice == "chatml" ? std::string(data::jinja_source(*choice)) : read_text_file(*choice);
    }
    if (trained.contains(*number)) {
      return trained.at(*number);
    }
    throw bad_input("--chat-template is {0}, but the checkpoint has no template of a corpus {0}; name a file",
                    *number);
  }
  if (trained.empty()) {
    const std::optional<std::string> named = setting("data.chat_template");
    return named && named != "tokenizer" ? std::optional<std::string>(data::jinja_source(*named))
                                         : tokenizer.chat_template();
  }
  const auto& [first, source] = *trained.begin();
  for (const auto& [number, other] : trained) {
    if (other == source) {
      continue;
    }
    throw bad_input(
        "corpora {0} and {1} of the job's mix have different chat templates; choose one with --chat-template "
        "{0} or {1}",
        first, number);
  }
  return source;
}

std::vector<int64_t> SavedModel::stop_tokens(std::vector<int64_t> configured,
                                             const std::shared_ptr<const data::Tokenizer>& tokenizer) const {
  const auto lacks = [&](int64_t token) { return std::ranges::count(configured, token) == 0; };
  if (const auto own = parse_integer(setting("data.end_token").value_or("")); own && lacks(*own)) {
    configured = {*own};
  }
  if (configured.empty() && tokenizer != nullptr && tokenizer->specials().end) {
    configured = {tokenizer->specials().end.value_or(0)};
  }
  std::set<data::Token> trained = files_.stop_tokens().value_or(std::set<data::Token>());
  // Without a record of them, any chats are taken to have had plain answers.
  if (!files_.stop_tokens() && tokenizer != nullptr && has_format(data::has_records)) {
    FirstError().attempt([&] {
      const auto source = chat_template(*tokenizer);
      if (source) {
        trained = data::ChatTemplate(*source, "", tokenizer, date()).usual_stop_tokens();
      }
    });
  }
  std::ranges::copy_if(trained, std::back_inserter(configured), lacks);
  return configured;
}

std::string SavedModel::date() const {
  const auto pinned = found_.manifest.data_files.find(pinned_date);
  return pinned != found_.manifest.data_files.end() && !pinned->second.empty() ? pinned->second.front()
                                                                               : data::todays_date();
}

std::vector<at::Tensor> SavedModel::read(const std::vector<int>& parameters) const {
  std::set<int> needed(parameters.begin(), parameters.end());
  for (const int parameter : parameters) {
    if (const AdapterSpec* adapter = adapter_of(trained_spec(), parameter)) {
      needed.insert({adapter->a.first, factor_b_of(*adapter, parameter)});
    }
  }
  const std::vector<int> indices(needed.begin(), needed.end());
  const std::vector<at::Tensor> stored = weights_->read(indices);
  if (location_.storage.group().rank() > 0) {
    return {};
  }
  const auto tensor_of = [&](int parameter) {
    return stored[std::ranges::lower_bound(indices, parameter) - indices.begin()];
  };
  std::vector<at::Tensor> tensors;
  for (const int parameter : parameters) {
    const at::Tensor& tensor = tensors.emplace_back(tensor_of(parameter));
    if (const AdapterSpec* adapter = adapter_of(trained_spec(), parameter)) {
      tensor.addmm_(tensor_of(factor_b_of(*adapter, parameter)), tensor_of(adapter->a.first), 1,
                    adapter->scale);
    }
  }
  return tensors;
}

}  // namespace braid::cli

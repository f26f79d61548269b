#include "models/hugging_face/hub/hub.h"

#include <algorithm>

#include "data/tokenizers/tokenizer.h"
#include "models/hugging_face/hub/repository.h"
#include "models/hugging_face/weights.h"
#include "support/text.h"

namespace braid::models {
namespace {

// Each can be a part of a URL, and of a path in the cache.
bool is_safe_path_component(std::string_view part) {
  constexpr size_t max_length = 128;
  const auto is_safe = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !part.empty() && part.size() <= max_length && part.front() != '.' &&
         std::ranges::all_of(part, is_safe);
}

// config.json comes last, so a snapshot that has it has the rest.
void fetch_small_files(const HubRepository& repository, const std::string& commit) {
  const auto fetch = [&](const char* file) { return repository.fetch(commit, file); };
  const auto* const tokenizer = std::ranges::find_if(data::tokenizer_file_names, fetch);
  if (tokenizer != data::tokenizer_file_names.end() && *tokenizer == std::string_view("vocab.json")) {
    fetch("merges.txt");
  }
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja", data::tool_template_name, "generation_config.json"}) {
    fetch(file);
  }
  if (!fetch("config.json")) {
    throw bad_input("the Hub has no such model with a config.json at that revision");
  }
}

}  // namespace

bool is_hub_name(std::string_view text) {
  const std::vector<std::string> halves = split_at(text, "@");
  const std::vector<std::string> names = split_at(halves.front(), "/");
  return halves.size() <= 2 && names.size() <= 2 && text.find_first_of(" \t") == std::string_view::npos &&
         std::ranges::all_of(split_at(text, "@/"), is_safe_path_component);
}

HubModel fetch_hub_model(std::string_view text) {
  const std::vector<std::string> halves = split_at(text, "@");
  const std::string revision = halves.size() > 1 ? halves.back() : "main";
  HubModel model{.name = halves.front()};
  const HubRepository repository(model.name);
  const std::optional<std::string> cached = repository.cached_commit_of(revision);
  if (HubRepository::is_offline()) {
    if (!cached) {
      throw bad_input("HF_HUB_OFFLINE is set, and the cache has no such model");
    }
    model.commit = *cached;
  } else {
    try {
      // Asking also shows that this user may read the model, so that a file which is not found does not
      // exist.
      model.commit = cached == revision ? revision : repository.commit_of(revision);
      fetch_small_files(repository, model.commit);
      repository.record(revision, model.commit);
    } catch (const http::Unreachable& error) {
      if (!cached) {
        throw bad_input("the Hub cannot be reached ({}), and the cache has no such model", error.what());
      }
      model.commit = *cached;
      model.note = fmt::format("the Hub cannot be reached ({}), so model.from is the cache's {}",
                               error.what(), model.pinned_name());
    }
  }
  model.folder = repository.snapshot(model.commit);
  return model;
}

void fetch_hub_weights(const HubModel& model) try {
  const HubRepository repository(model.name);
  const auto fetch = [&](const std::string& file) { return repository.fetch(model.commit, file); };
  if (is_absent(model.folder / weights_index_file) && fetch(single_weights_file)) {
    return;
  }
  const auto lacks = [&](const std::string& what) {
    if (HubRepository::is_offline()) {
      return bad_input("HF_HUB_OFFLINE is set, and the cache lacks {}", what);
    }
    return bad_input("it has no {}, and Braid reads only safetensors", what);
  };
  if (!fetch(weights_index_file)) {
    throw lacks(single_weights_file);
  }
  for (const std::string& file : files_in_index(model.folder / weights_index_file)) {
    if (!is_safe_path_component(file) || !fetch(file)) {
      throw lacks(file);
    }
  }
} catch (const Error& error) {
  throw Error(error.status(), fmt::format("cannot download the weights of {}: {}", model.name, error.what()));
}

}  // namespace braid::models

#include "checkpoints/storage/validation_loss.h"

#include "checkpoints/format/limits.h"
#include "checkpoints/storage/gather.h"
#include "checkpoints/storage/retention.h"
#include "support/encoding.h"
#include "support/object_store.h"

namespace braid::checkpoints {
namespace {

ValidationLoss parse_validation(const std::string& text) {
  const JsonValue document = JsonValue::parse(text, checkpoint_json_options());
  const double loss = document["loss"].number();
  return {loss, document["data"].string()};
}

std::map<int64_t, ValidationLoss> losses_in(const Annotations& annotations) {
  std::map<int64_t, ValidationLoss> losses;
  for (const auto& [step, files] : annotations) {
    if (files.contains(validation_name)) {
      losses[step] = parse_validation(files.at(validation_name));
    }
  }
  return losses;
}

}  // namespace

std::string to_json(const ValidationLoss& validation) {
  return nlohmann::json{{"loss", validation.loss}, {"data", validation.data}}.dump() + "\n";
}

std::optional<ValidationLoss> read_validation(const std::filesystem::path& folder) try {
  if (is_absent(folder / validation_name)) {
    return std::nullopt;
  }
  return parse_validation(read_text_file(folder / validation_name));
} catch (const BucketError&) {
  throw;
} catch (const Error&) {
  return std::nullopt;
}

Annotations annotations_in(const StorageView& storage) {
  Annotations mine;
  storage.read_on_leaders([&] {
    for (const StoredEntry& entry : storage.entries()) {
      const std::filesystem::path folder = storage.path() / entry.name;
      FileSet& files = mine[entry.step];
      if (const auto validation = read_validation(folder)) {
        files[validation_name] = to_json(*validation);
      }
      if (is_present(folder / keep_mark)) {
        files[keep_mark] = "";
      }
    }
  });
  Annotations all;
  for (const nlohmann::json& theirs : gather_values(storage.group(), mine)) {
    for (auto& [step, files] : theirs.get<Annotations>()) {
      all[step].merge(files);
    }
  }
  return all;
}

std::set<int64_t> best_steps_in(const Annotations& annotations) {
  std::map<std::string, std::pair<double, int64_t>> lowest;
  for (const auto& [step, validation] : losses_in(annotations)) {
    auto& best = lowest.try_emplace(validation.data, validation.loss, step).first->second;
    best = std::min(best, {validation.loss, step});
  }
  std::set<int64_t> steps;
  for (const auto& [data, best] : lowest) {
    steps.insert(best.second);
  }
  return steps;
}

std::map<int64_t, ValidationLoss> validation_losses(const StorageView& storage) {
  return losses_in(annotations_in(storage));
}

}  // namespace braid::checkpoints

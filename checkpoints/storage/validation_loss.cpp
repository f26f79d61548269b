#include "checkpoints/storage/validation_loss.h"

#include "checkpoints/format/limits.h"
#include "checkpoints/storage/gather.h"
#include "support/encoding.h"
#include "support/first_error.h"

namespace braid::checkpoints {

std::string to_json(const ValidationLoss& validation) {
  return nlohmann::json{{"loss", validation.loss}, {"data", validation.data}}.dump() + "\n";
}

std::optional<ValidationLoss> read_validation(const std::filesystem::path& folder) {
  std::optional<ValidationLoss> validation;
  if (is_absent(folder / validation_name)) {
    return validation;
  }
  FirstError().attempt([&] {
    const JsonValue document =
        JsonValue::parse(read_text_file(folder / validation_name), checkpoint_json_options());
    const double loss = document["loss"].number();
    validation = {loss, document["data"].string()};
  });
  return validation;
}

std::map<int64_t, ValidationLoss> validation_losses(const StorageView& storage) {
  nlohmann::json mine = nlohmann::json::array();
  storage.read_on_leaders([&] {
    for (const StoredEntry& entry : storage.entries()) {
      const auto validation = read_validation(storage.path() / entry.name);
      if (validation) {
        mine.push_back({entry.step, validation->loss, validation->data});
      }
    }
  });
  std::map<int64_t, ValidationLoss> losses;
  for (const nlohmann::json& theirs : gather_values(storage.group(), mine)) {
    for (const nlohmann::json& each : theirs) {
      losses[each[0]] = {each[1], each[2]};
    }
  }
  return losses;
}

}  // namespace braid::checkpoints

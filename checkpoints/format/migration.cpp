#include "checkpoints/format/migration.h"

#include <nlohmann/json.hpp>

#include "checkpoints/format/limits.h"

namespace braid::checkpoints {
namespace {

using nlohmann::json;

// The keys that format 1 gained over time.
json format_1_defaults() {
  return {{"run", ""},
          {"adopted", json::array()},
          {"branches", json::array()},
          {"base_weights", ""},
          {"data_files", json::object()},
          {"readers", 1},
          {"node_local", false},
          {"loss_scale", nullptr},
          {"loss_trend",
           {{"steps", 0},
            {"first", 0},
            {"mean", 0},
            {"noise", 0},
            {"lowest", 0},
            {"noise_at_lowest", 0},
            {"last_good_step", 0},
            {"high_steps", 0},
            {"steps_to_recover", 0}}}};
}

json with_omitted_keys(const JsonValue& stored) {
  json manifest = format_1_defaults();
  manifest.update(stored.raw());

  // Before the key existed, only the job's settings showed that shards could be on other nodes.
  if (stored["job"]["checkpoint.storage"].string_or("") == "node-local") {
    manifest["node_local"] = true;
  }
  const std::vector<JsonValue> sources = stored["sources"].items();
  for (size_t index = 0; index < sources.size(); ++index) {
    if (!sources[index].has("checksum")) {
      manifest["sources"][index]["checksum"] = "";
    }
  }
  return manifest;
}

}  // namespace

JsonValue upgrade_manifest(const JsonValue& stored) {
  const int64_t format = stored["format"].integer();
  if (format < 1) {
    throw stored["format"].error("there is no such format");
  }
  // Format 2 only adds the frozen parameters.
  json manifest = with_omitted_keys(stored);
  if (format == 1) {
    manifest["frozen"] = json::array();
  }
  return JsonValue::from(std::move(manifest), checkpoint_json_options());
}

}  // namespace braid::checkpoints

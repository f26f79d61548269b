#include "checkpoints/manifest.h"

#include <nlohmann/json.hpp>

#include "support/error.h"

namespace braid {

using nlohmann::json;

std::string to_json(const Manifest& manifest) {
  json shards = json::array();
  for (const Manifest::Shard& shard : manifest.shards) {
    json pieces = json::array();
    for (const auto& [parameter, area] : shard.pieces) {
      pieces.push_back({{"parameter", parameter},
                        {"rows", {area.rows.begin, area.rows.end}},
                        {"columns", {area.columns.begin, area.columns.end}}});
    }
    shards.push_back({{"file", shard.file}, {"pieces", pieces}});
  }
  json document{{"format", checkpoint_format},
                {"id", manifest.id},
                {"step", manifest.progress.step},
                {"updates", manifest.progress.updates},
                {"cursors", manifest.progress.cursors},
                {"seed", manifest.progress.seed},
                {"precision", manifest.precision},
                {"job", manifest.job},
                {"fields", manifest.fields},
                {"shapes", manifest.shapes},
                {"shards", shards}};
  if (const auto& scale = manifest.progress.loss_scale) {
    document["loss_scale"] = {{"value", scale->value}, {"clean_steps", scale->clean_steps}};
  }
  return document.dump() + "\n";
}

Manifest parse_manifest(const std::string& text, const std::filesystem::path& path) {
  const auto require = [&](bool condition, const char* why) {
    if (!condition) throw bad_input("{} is damaged: {}", path.string(), why);
  };
  const auto range_of = [&](const json& pair) {
    const Range range{pair.at(0), pair.at(1)};
    require(0 <= range.begin && range.begin < range.end, "a piece has an empty or negative range");
    return range;
  };
  try {
    const json document = json::parse(text);
    if (const int64_t format = document.at("format"); format != checkpoint_format) {
      throw bad_input("{} has checkpoint format {}, but this braid reads format {}; use a newer braid",
                      path.string(), format, checkpoint_format);
    }
    Manifest manifest{.id = document.at("id"),
                      .progress = {document.at("step"), document.at("updates"), document.at("cursors"),
                                   document.at("seed")},
                      .precision = document.at("precision"),
                      .job = document.at("job"),
                      .fields = document.at("fields"),
                      .shapes = document.at("shapes")};
    const Progress& progress = manifest.progress;
    require(progress.step >= 0 && progress.updates >= 0 && progress.cursors.size() == 1 &&
                progress.cursors[0] >= 0,
            "its step or its place in the data is out of range");
    if (const auto entry = document.find("loss_scale"); entry != document.end()) {
      const LossScale scale{entry->at("value"), entry->at("clean_steps")};
      require(scale.value >= 1 && scale.clean_steps >= 0, "its loss scale is out of range");
      manifest.progress.loss_scale = scale;
    }
    for (const json& entry : document.at("shards")) {
      Manifest::Shard& shard = manifest.shards.emplace_back();
      shard.file = entry.at("file");
      require(shard.file.find('/') == std::string::npos, "a shard's name leads out of the folder");
      for (const json& piece : entry.at("pieces")) {
        shard.pieces.push_back(
            {piece.at("parameter"), {range_of(piece.at("rows")), range_of(piece.at("columns"))}});
      }
    }
    return manifest;
  } catch (const json::exception& error) {
    throw bad_input("{} is damaged: {}", path.string(), error.what());
  }
}

}  // namespace braid

#include "checkpoints/format/manifest.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoints/format/limits.h"
#include "checkpoints/format/migration.h"
#include "support/checksum.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::checkpoints {
namespace {

using nlohmann::json;

constexpr std::string_view checksum_opening = R"({"checksum":")";
constexpr std::string_view checksum_closing = R"(",)";
constexpr size_t max_fields = 8;
constexpr size_t max_frozen_sources = 1024;
constexpr int64_t latest_time = 250'000'000'000;

constexpr std::array<std::pair<FrozenSource::Kind, std::string_view>, 4> frozen_source_names = {
    {{FrozenSource::Kind::shards, "shards"},
     {FrozenSource::Kind::seed, "seed"},
     {FrozenSource::Kind::model_folder, "model_folder"},
     {FrozenSource::Kind::checkpoint, "checkpoint"}}};

void require(bool condition, const std::string& why) {
  if (!condition) {
    throw bad_input("{}", why);
  }
}

bool has_right_checksum(std::string_view text) {
  constexpr size_t start = checksum_opening.size() + Checksum::digits + checksum_closing.size();
  return text.size() > start && text == with_checksum(fmt::format("{{{}", text.substr(start)));
}

bool is_shard_name(const std::string& name) {
  const std::vector<std::string> parts = split_at(name, "-.");
  const int64_t rank = parts.size() == 3 ? parse_integer(parts[1]).value_or(-1) : -1;
  return rank >= 0 && rank <= INT32_MAX && name == shard_name(static_cast<int>(rank));
}

// Rectangles fill a matrix exactly if their areas add up to its own, and if its corners are the only points
// that are a corner of an odd number of them.
class Tiling {
 public:
  void add(const parallel::Rectangle& area) {
    is_sane_ = is_sane_ && area.rows.end > 0 && area.columns.end <= max_tensor_elements / area.rows.end &&
               elements_ <= max_tensor_elements;
    if (!is_sane_) {
      return;
    }
    elements_ += area.size();
    for (const int64_t row : {area.rows.begin, area.rows.end}) {
      for (const int64_t column : {area.columns.begin, area.columns.end}) {
        if (!odd_corners_.emplace(row, column).second) {
          odd_corners_.erase({row, column});
        }
      }
    }
  }

  bool fills(int64_t elements) const {
    if (!is_sane_ || elements_ != elements || odd_corners_.size() != 4) {
      return false;
    }
    const auto [rows, columns] = *odd_corners_.rbegin();
    return rows * columns == elements &&
           odd_corners_ == Corners{{0, 0}, {0, columns}, {rows, 0}, {rows, columns}};
  }

 private:
  using Corners = std::set<std::pair<int64_t, int64_t>>;

  bool is_sane_ = true;
  int64_t elements_ = 0;
  Corners odd_corners_;
};

void check_pieces(const Manifest& manifest) {
  std::map<std::string, Tiling> tilings;
  std::set<std::string> files;
  for (const Manifest::Shard& shard : manifest.shards) {
    require(files.insert(shard.file).second, "it lists " + shard.file + " twice");
    for (const auto& [parameter, area] : shard.pieces) {
      require(!area.rows.empty() && !area.columns.empty(), "it has an empty piece");
      tilings[parameter].add(area);
    }
  }
  size_t stored = 0;
  for (const auto& [parameter, shape] : manifest.shapes) {
    if (manifest.stored_fields(parameter) == 0) {
      continue;
    }
    ++stored;
    require(tilings[parameter].fills(element_count(shape)),
            fmt::format("its pieces do not hold each element of {:?} exactly once", parameter));
  }
  require(!tilings.empty() && tilings.size() == stored, "its pieces and its shapes do not match");
}

void check_frozen(const Manifest& manifest) {
  require(manifest.frozen.size() <= max_frozen_sources, "it has too many sources of frozen weights");
  for (const FrozenSource& source : manifest.frozen) {
    for (const std::string& parameter : source.parameters) {
      require(manifest.shapes.contains(parameter) && manifest.frozen_source_of(parameter) == &source,
              fmt::format("its frozen parameter {:?} has no shape, or several sources", parameter));
    }
  }
}

int64_t read_count(const JsonValue& value) { return value.integer(0, int64_t{1} << 60); }

std::vector<std::string> read_strings(const JsonValue& list) {
  std::vector<std::string> strings;
  for (const JsonValue& item : list.required().items()) {
    strings.push_back(item.string());
  }
  return strings;
}

Manifest::Shard shard_from(const JsonValue& entry) {
  Manifest::Shard shard{.file = entry["file"].string(),
                        .bytes = entry["bytes"].integer(0, max_tensor_elements),
                        .checksum = entry["checksum"].string()};
  require(is_shard_name(shard.file),
          fmt::format("{:?} is not a shard's name, and might lead out of the folder", shard.file));
  for (const JsonValue& piece : entry["pieces"].required().items()) {
    shard.pieces.push_back({.parameter = piece["parameter"].string(),
                            .area = {read_range(piece["rows"]), read_range(piece["columns"])}});
  }
  return shard;
}

FrozenSource frozen_source_from(const JsonValue& entry) {
  const std::string name = entry["source"].string();
  const auto* const kind =
      std::ranges::find_if(frozen_source_names, [&](const auto& each) { return each.second == name; });
  require(kind != frozen_source_names.end(), fmt::format("{:?} is not a source of frozen weights", name));
  const std::vector<std::string> parameters = read_strings(entry["parameters"]);
  return {.kind = kind->first,
          .parameters = {parameters.begin(), parameters.end()},
          .seed = entry.has("seed") ? static_cast<uint64_t>(entry["seed"].integer(0, INT64_MAX)) : 0,
          .path = entry["path"].string_or(""),
          .hub_name = entry["hub_name"].string_or(""),
          .fingerprint = entry["fingerprint"].string_or("")};
}

json frozen_source_json(const FrozenSource& source) {
  const auto* const named =
      std::ranges::find(frozen_source_names, source.kind, [](const auto& each) { return each.first; });
  json entry{{"source", named->second}, {"parameters", source.parameters}};
  if (source.kind == FrozenSource::Kind::seed) {
    entry["seed"] = source.seed;
  }
  for (const auto& [key, text] :
       {std::pair("path", source.path), {"hub_name", source.hub_name}, {"fingerprint", source.fingerprint}}) {
    if (!text.empty()) {
      entry[key] = text;
    }
  }
  return entry;
}

parallel::Progress progress_from(const JsonValue& document) {
  parallel::Progress progress{.step = read_count(document["step"]),
                              .updates = read_count(document["updates"]),
                              .cursors = {},
                              .seed = static_cast<uint64_t>(document["seed"].integer(0, INT64_MAX))};
  for (const JsonValue& source : document["sources"].items()) {
    progress.cursors.push_back(read_count(source["cursor"]));
  }
  require(!progress.cursors.empty(), "it has no data source");
  if (const JsonValue scale = document["loss_scale"]) {
    const double value = scale["value"].number();
    require(value >= 1, "its loss scale is below 1");
    progress.loss_scale = parallel::LossScale{value, read_count(scale["clean_steps"])};
  }
  return progress;
}

Run run_from(const JsonValue& document) {
  const std::vector<std::string> adopted = read_strings(document["adopted"]);
  Run run{.id = document["run"].string(), .adopted = {adopted.begin(), adopted.end()}};
  require(run.id.empty() || is_run_id(run.id), "its run is not 16 hexadecimal digits");
  for (const JsonValue& branch : document["branches"].items()) {
    const std::string id = branch["id"].string();
    require(is_run_id(id) && !run.id.empty(), "a branch's id is not 16 hexadecimal digits, or it has no run");
    run.branches[read_count(branch["after_step"])] = id;
  }
  return run;
}

parallel::LossTrend trend_from(const JsonValue& trend) {
  return {.steps = read_count(trend["steps"]),
          .first = trend["first"].number(),
          .mean = trend["mean"].number(),
          .noise = trend["noise"].number(),
          .lowest = trend["lowest"].number(),
          .noise_at_lowest = trend["noise_at_lowest"].number(),
          .last_good_step = read_count(trend["last_good_step"]),
          .high_steps = read_count(trend["high_steps"]),
          .steps_to_recover = read_count(trend["steps_to_recover"])};
}

json trend_json(const parallel::LossTrend& trend) {
  return {{"steps", trend.steps},
          {"first", trend.first},
          {"mean", trend.mean},
          {"noise", trend.noise},
          {"lowest", trend.lowest},
          {"noise_at_lowest", trend.noise_at_lowest},
          {"last_good_step", trend.last_good_step},
          {"high_steps", trend.high_steps},
          {"steps_to_recover", trend.steps_to_recover}};
}

// `document` has been through `upgrade_manifest`, so every key is there.
Manifest manifest_from(const JsonValue& document) {
  Manifest manifest{.id = document["id"].string(),
                    .run = run_from(document),
                    .number = read_count(document["number"]),
                    .time = document["time"].integer(0, latest_time),
                    .progress = progress_from(document),
                    .loss_trend = trend_from(document["loss_trend"]),
                    .evaluation_is_pending = document["owes_evaluation"].boolean(),
                    .is_node_local = document["node_local"].boolean(),
                    .base_weights = document["base_weights"].string(),
                    .readers = read_count(document["readers"]),
                    .precision = document["precision"].string(),
                    .job = read_string_map(document["job"]),
                    .fields = read_strings(document["fields"])};
  require(!manifest.fields.empty() && manifest.fields.size() <= max_fields, "it has no fields, or too many");
  document["data_files"].required().each_member([&](const std::string& pattern, const JsonValue& files) {
    manifest.data_files[pattern] = read_strings(files);
  });
  for (const JsonValue& source : document["sources"].items()) {
    manifest.sources.push_back({.name = source["name"].string(),
                                .samples = read_count(source["samples"]),
                                .fingerprint = source["fingerprint"].string(),
                                .checksum = source["checksum"].string()});
  }
  document["shapes"].required().each_member(
      [&](const std::string& name, const JsonValue& sizes) { manifest.shapes[name] = read_shape(sizes); });
  int64_t bytes = 0;
  for (const JsonValue& entry : document["shards"].required().items()) {
    bytes += manifest.shards.emplace_back(shard_from(entry)).bytes;
    require(bytes <= INT64_MAX / 2, "its shards are larger than any disk");
  }
  for (const JsonValue& entry : document["frozen"].required().items()) {
    manifest.frozen.push_back(frozen_source_from(entry));
  }
  check_frozen(manifest);
  check_pieces(manifest);
  return manifest;
}

json shard_json(const Manifest::Shard& shard) {
  json pieces = json::array();
  for (const auto& [parameter, area] : shard.pieces) {
    pieces.push_back({{"parameter", parameter},
                      {"rows", {area.rows.begin, area.rows.end}},
                      {"columns", {area.columns.begin, area.columns.end}}});
  }
  return {{"file", shard.file},
          {"bytes", shard.bytes},
          {"checksum", shard.checksum},
          {"pieces", std::move(pieces)}};
}

}  // namespace

std::string Manifest::StoredPiece::tensor_name(const std::string& field) const {
  return fmt::format("{}/{}@{},{}", field, parameter, area.rows.begin, area.columns.begin);
}

int64_t Manifest::bytes() const {
  int64_t total = 0;
  for (const Shard& shard : shards) {
    total += shard.bytes;
  }
  return total;
}

const FrozenSource* Manifest::frozen_source_of(const std::string& parameter) const {
  const auto source = std::ranges::find_if(
      frozen, [&](const FrozenSource& each) { return each.parameters.contains(parameter); });
  return source != frozen.end() ? &*source : nullptr;
}

size_t Manifest::stored_fields(const std::string& parameter) const {
  const FrozenSource* source = frozen_source_of(parameter);
  if (source == nullptr) {
    return fields.size();
  }
  return source->kind == FrozenSource::Kind::shards ? 1 : 0;
}

const std::string& Run::branch_at(int64_t step) const {
  const auto later = branches.lower_bound(step);
  return later == branches.begin() ? id : std::prev(later)->second;
}

bool Run::has_taken(const std::string& branch_id) const {
  return id == branch_id ||
         std::ranges::any_of(branches, [&](const auto& each) { return each.second == branch_id; });
}

// The same change gives the same id, so a start that is repeated stays on one branch.
void Run::branch_off(int64_t step, const std::string& change) {
  const std::string branch_id = short_checksum(fmt::format("{} {} {}", branch(), step, change));
  branches[step] = branch_id;
}

std::string short_checksum(std::string_view text) { return checksum_of(text).substr(0, run_id_digits); }

bool is_run_id(std::string_view text) {
  return text.size() == run_id_digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string shard_name(int rank) { return fmt::format("shard-{:05}.safetensors", rank); }

std::string to_json(const Manifest& manifest) {
  const parallel::Progress& progress = manifest.progress;
  json document{{"format", manifest.frozen.empty() ? 1 : checkpoint_format},
                {"id", manifest.id},
                {"number", manifest.number},
                {"time", manifest.time},
                {"step", progress.step},
                {"updates", progress.updates},
                {"seed", progress.seed},
                {"owes_evaluation", manifest.evaluation_is_pending},
                {"precision", manifest.precision},
                {"job", manifest.job},
                {"fields", manifest.fields},
                {"shapes", manifest.shapes}};
  if (const auto& scale = progress.loss_scale) {
    document["loss_scale"] = {{"value", scale->value}, {"clean_steps", scale->clean_steps}};
  }
  if (!manifest.run.id.empty()) {
    document["run"] = manifest.run.id;
  }
  if (!manifest.run.adopted.empty()) {
    document["adopted"] = manifest.run.adopted;
  }
  for (const auto& [step, id] : manifest.run.branches) {
    document["branches"].push_back({{"after_step", step}, {"id", id}});
  }
  if (manifest.loss_trend.steps > 0) {
    document["loss_trend"] = trend_json(manifest.loss_trend);
  }
  if (manifest.is_node_local) {
    document["node_local"] = true;
  }
  if (!manifest.base_weights.empty()) {
    document["base_weights"] = manifest.base_weights;
  }
  if (manifest.readers > 1) {
    document["readers"] = manifest.readers;
  }
  if (!manifest.data_files.empty()) {
    document["data_files"] = manifest.data_files;
  }
  for (size_t index = 0; index < progress.cursors.size(); ++index) {
    const auto& [name, samples, fingerprint, checksum] = manifest.sources.at(index);
    document["sources"].push_back({{"name", name},
                                   {"samples", samples},
                                   {"fingerprint", fingerprint},
                                   {"cursor", progress.cursors[index]}});
    if (!checksum.empty()) {
      document["sources"].back()["checksum"] = checksum;
    }
  }
  for (const FrozenSource& source : manifest.frozen) {
    document["frozen"].push_back(frozen_source_json(source));
  }
  for (const Manifest::Shard& shard : manifest.shards) {
    document["shards"].push_back(shard_json(shard));
  }
  // A path in the job need not be UTF-8.
  std::string text = with_checksum(document.dump(-1, ' ', false, json::error_handler_t::replace) + "\n");
  if (std::ssize(text) > max_checkpoint_json_bytes) {
    throw failure("the manifest would have {} bytes, but its format allows {}", text.size(),
                  max_checkpoint_json_bytes);
  }
  return text;
}

std::string with_checksum(std::string_view object) {
  const std::string_view members = object.substr(1);
  return fmt::format("{}{}{}{}", checksum_opening, checksum_of(members), checksum_closing, members);
}

Manifest parse_manifest(std::string_view text, const std::filesystem::path& path) {
  try {
    const JsonValue stored = JsonValue::parse(text, checkpoint_json_options());
    // Before the checksum, which a later format may compute in another way.
    const int64_t format = read_count(stored["format"]);
    if (format > checkpoint_format) {
      throw NewerFormat(
          fmt::format("{} has checkpoint format {}, but this braid reads formats up to {}; use a newer braid",
                      path.string(), format, checkpoint_format));
    }
    require(has_right_checksum(text), "its checksum is wrong");
    return manifest_from(upgrade_manifest(stored));
  } catch (const NewerFormat&) {
    throw;
  } catch (const Error& error) {
    throw bad_input("{} is damaged: {}", path.string(), error.what());
  }
}

std::string read_manifest_text(const std::filesystem::path& path) {
  const std::unique_ptr<Reader> file = open_reader(path);
  if (const int64_t bytes = file->size(); bytes > max_checkpoint_json_bytes) {
    throw bad_input("{} is damaged: it has {} bytes, but a manifest has at most {}", path.string(), bytes,
                    max_checkpoint_json_bytes);
  }
  return bytes_at(*file, 0, max_checkpoint_json_bytes);
}

}  // namespace braid::checkpoints

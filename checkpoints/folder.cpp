#include "checkpoints/folder.h"

#include <algorithm>
#include <random>

#include "checkpoints/shards.h"
#include "parallel/comm/agreement.h"
#include "support/files.h"
#include "support/text.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view step_prefix = "step-";
constexpr std::string_view partial_prefix = ".partial-";
constexpr const char* manifest_name = "manifest.json";

std::string random_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path path, int64_t keep, Communicator& world)
    : path_(std::move(path)), keep_(keep), world_(world) {
  on_first_rank(world_, [&] { make_folder(path_); });
}

fs::path CheckpointFolder::path_of(int64_t step) const {
  return path_ / fmt::format("{}{:08}", step_prefix, step);
}

std::vector<int64_t> CheckpointFolder::saved_steps() const {
  std::vector<int64_t> steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    const auto step =
        name.starts_with(step_prefix) ? parse_integer(name.substr(step_prefix.size())) : std::nullopt;
    if (step && path_of(*step).filename() == name) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

Error CheckpointFolder::unusable(int64_t step, const Error& cause) const {
  return {cause.status(),
          fmt::format("{}\n  To resume from an earlier checkpoint, move {} out of its folder.", cause.what(),
                      path_of(step).string())};
}

std::optional<Manifest> CheckpointFolder::newest() {
  const std::string text = ask_first_rank(world_, [&] {
    const std::vector<int64_t> steps = saved_steps();
    if (steps.empty()) return std::string();
    try {
      const fs::path file = path_of(steps.back()) / manifest_name;
      const Manifest manifest = parse_manifest(read_text(file), file);
      if (manifest.progress.step != steps.back()) {
        throw bad_input("{} is of step {}", file.string(), manifest.progress.step);
      }
      return to_json(manifest);
    } catch (const Error& error) {
      throw unusable(steps.back(), error);
    }
  });
  if (text.empty()) return std::nullopt;
  return parse_manifest(text, path_);
}

TrainState CheckpointFolder::load(const Manifest& manifest, const Layout& layout, at::Device device) {
  TrainState state;
  together(world_, [&] {
    try {
      state = read_state(path_of(manifest.progress.step), manifest, layout, world_.rank(), device);
    } catch (const Error& error) {
      throw unusable(manifest.progress.step, error);
    }
  });
  return state;
}

int64_t CheckpointFolder::save(Manifest manifest, const TrainState& state, const Layout& layout) {
  const auto partial_of = [&](const std::string& id) { return path_ / (std::string(partial_prefix) + id); };
  manifest.progress = state.progress;
  manifest.id = ask_first_rank(world_, [&] {
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      if (entry.path().filename().string().starts_with(partial_prefix)) fs::remove_all(entry.path());
    }
    std::string id = random_id();
    fs::create_directory(partial_of(id));
    return id;
  });
  const fs::path partial = partial_of(manifest.id);

  int64_t bytes = 0;
  together(world_, [&] { bytes = write_shard(partial, manifest, layout, world_.rank(), state); });
  on_first_rank(world_, [&] {
    list_shards(manifest, layout);
    commit(partial, manifest);
  });
  return static_cast<int64_t>(sum_of(world_, {static_cast<double>(bytes)})[0]);
}

void CheckpointFolder::commit(const fs::path& partial, const Manifest& manifest) const {
  File file(partial / manifest_name, File::Mode::create);
  file.write(to_json(manifest));
  file.sync();
  sync_folder(partial);
  fs::rename(partial, path_of(manifest.progress.step));
  sync_folder(path_);
}

void CheckpointFolder::prune() {
  on_first_rank(world_, [&] {
    const std::vector<int64_t> steps = saved_steps();
    for (int64_t index = 0; index + keep_ < std::ssize(steps); ++index) {
      // Renamed first, so that a kill cannot leave half a checkpoint under a complete one's name.
      const fs::path doomed = path_ / (std::string(partial_prefix) + random_id());
      fs::rename(path_of(steps[index]), doomed);
      fs::remove_all(doomed);
    }
  });
}

fs::path CheckpointFolder::set_aside(int64_t step) {
  return ask_first_rank(world_, [&] {
    const fs::path aside =
        path_ / fmt::format("set-aside-{}-{}", path_of(step).filename().string(), random_id());
    fs::rename(path_of(step), aside);
    sync_folder(path_);
    return aside.string();
  });
}

}  // namespace braid

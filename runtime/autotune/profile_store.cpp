#include "runtime/autotune/profile_store.h"

#include <fmt/ranges.h>

#include "config/schema/model_table.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "parallel/plan/length_profile.h"
#include "planner/cost/device_catalog.h"
#include "support/files.h"
#include "support/random.h"

namespace braid::runtime {
namespace {

namespace fs = std::filesystem;

bool are_same_device_model(const std::string& a, const std::string& b) {
  return a == b || (planner::find_device(a) != nullptr && planner::find_device(a) == planner::find_device(b));
}

}  // namespace

std::string profile_subject(const models::ModelConfig& model, Precision precision,
                            const LengthProfile* lengths) {
  const models::Family& family = models::family_of(model);
  std::vector<std::string> parts;
  for (const auto& [setting, value] : config::model_settings(model)) {
    if (setting == "model.freeze" || (setting.starts_with("lora.") && setting != "lora.alpha")) {
      parts.push_back(fmt::format("{} {}", setting, value));
      continue;
    }
    if (model.imported && setting == config::graph_checksum_key) {
      parts.push_back(fmt::format("graph {:.12}", value));
      continue;
    }
    const models::ModelKey* key = family.find_key(setting.substr(setting.find('.') + 1));
    if (key == nullptr || key->profile == models::ProfileEffect::none) {
      continue;
    }
    if (key->profile == models::ProfileEffect::zero_or_not) {
      parts.push_back((value == "0" ? "no " : "some ") + key->name);
    } else {
      parts.push_back(fmt::format("{} {}", key->name, value));
    }
  }
  // The lengths of windows follow from the model's keys.
  if (lengths != nullptr && lengths->typical(1).tokens().total() != lengths->longest().total()) {
    const Lengths sample = lengths->typical(1);
    parts.push_back(
        fmt::format("samples of {} tokens and {} targets", sample.tokens().total(), sample.targets));
  }
  return fmt::format("{} in {} with {}", models::model_name(model), name_of(precision),
                     fmt::join(parts, ", "));
}

int adopt_device_times(planner::Profile& profile, const planner::Profile& measured) {
  int adopted = 0;
  for (planner::DeviceProfile& device : profile.devices) {
    const planner::DeviceProfile* fastest = nullptr;  // Any others were stragglers.
    for (const planner::DeviceProfile& other : measured.devices) {
      if (are_same_device_model(device.name, other.name) &&
          (fastest == nullptr || other.slowdown < fastest->slowdown)) {
        fastest = &other;
      }
    }
    if (fastest == nullptr) {
      continue;
    }
    device.rates = fastest->rates;
    device.blocks = fastest->blocks;
    device.slowdown = fastest->slowdown;
    ++adopted;
  }
  return adopted;
}

bool are_laid_out_alike(const planner::Profile& a, const planner::Profile& b) {
  bool are_alike = a.rank_count() == b.rank_count();
  for (int rank = 0; are_alike && rank < a.rank_count(); ++rank) {
    are_alike = a.ranks[rank].node == b.ranks[rank].node && a.device_of(rank).name == b.device_of(rank).name;
  }
  return are_alike;
}

bool adopt_measurements(planner::Profile& profile, const planner::Profile& earlier) {
  const auto is_covered = [&](const planner::DeviceProfile& device) {
    return std::ranges::any_of(earlier.devices, [&](const planner::DeviceProfile& other) {
      return other.name == device.name && other.threads == device.threads && !other.blocks.empty();
    });
  };
  if (!std::ranges::all_of(profile.devices, is_covered)) {
    return false;
  }
  adopt_device_times(profile, earlier);
  profile.collectives = earlier.collectives;
  profile.zone_links = earlier.zone_links;
  for (planner::NodeProfile& node : profile.nodes) {
    auto known = std::ranges::find(earlier.nodes, node.name, &planner::NodeProfile::name);
    if (known == earlier.nodes.end()) {
      known = earlier.nodes.begin();
      profile.zone_links.clear();
    }
    node.inside = known->inside;
    node.network = known->network;
    node.zone = known->zone;
  }
  for (planner::NodeProfile& node : profile.nodes) {
    node.zone = profile.zone_links.empty() ? 0 : node.zone;
  }
  return true;
}

std::optional<planner::StoredProfile> latest_profile_on_nodes(const fs::path& file,
                                                              const std::string& subject,
                                                              const planner::Profile& hardware,
                                                              parallel::Communicator& world) {
  const int node = hardware.ranks[world.rank()].node;
  std::string text;
  double step = -1;
  if (std::ranges::find(hardware.ranks, node, &planner::Profile::Rank::node) ==
      hardware.ranks.begin() + world.rank()) {
    try {
      text = read_bytes(file);
      const planner::StoredProfile stored = planner::parse_profile(text, file.string());
      step = stored.subject == subject ? static_cast<double>(stored.step) : -1;
    } catch (const Error&) {
      step = -1;  // The job then measures again.
    }
  }
  const std::vector<std::vector<double>> steps = gather_numbers(world, {step});
  const auto latest = std::ranges::max_element(steps);
  if (latest->front() < 0) {
    return std::nullopt;
  }
  return planner::parse_profile(broadcast_text(world, static_cast<int>(latest - steps.begin()), text),
                                file.string());
}

CachedProfile::CachedProfile(const std::optional<fs::path>& folder, const std::string& subject,
                             const planner::Profile& hardware) {
  if (!folder) {
    return;
  }
  std::error_code ignored;
  const fs::path program = "/proc/self/exe";
  RandomKey key = RandomKey(fs::file_size(program, ignored))
                      .with(fs::last_write_time(program, ignored).time_since_epoch().count())
                      .with(subject);
  for (int rank = 0; rank < hardware.rank_count(); ++rank) {
    key = key.with(hardware.device_of(rank).name)
              .with(hardware.device_of(rank).threads)
              .with(hardware.ranks[rank].node);
  }
  path_ = *folder / fmt::format("{:016x}.json", key.bits());
}

std::string CachedProfile::read() const {
  try {
    return path_.empty() ? "" : planner::to_text(planner::parse_profile(read_bytes(path_), path_.string()));
  } catch (const Error&) {
    return "";
  }
}

std::string CachedProfile::write(const std::string& text) const {
  if (path_.empty()) {
    return "";
  }
  try {
    make_folder(path_.parent_path());
    write_text(path_, text);
    return "";
  } catch (const std::exception& error) {
    return fmt::format("the profile is not cached ({}); set BRAID_PROFILE_CACHE to another folder, or to off",
                       error.what());
  }
}

}  // namespace braid::runtime

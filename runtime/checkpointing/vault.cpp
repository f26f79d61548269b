#include "runtime/checkpointing/vault.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "parallel/comm/agreement.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

Lease::Terms terms_for(const Generation& generation, Communicator& group) {
  if (generation.family.empty()) return {.job = broadcast_text(group, 0, random_id())};
  Lease::Terms terms{.job = generation.family + generation.id, .family = generation.family};
  for (const std::string& id : generation.ancestors) terms.predecessors.push_back(generation.family + id);
  return terms;
}

}  // namespace

Vault::Vault(const CheckpointConfig& config, const Generation& generation,
             const std::vector<std::string>& nodes, Communicator& world, Reporter& reporter)
    : group_(world.in_lane(Lane::saving)), reporter_(reporter) {
  Lease::Terms terms = terms_for(generation, *group_);
  terms.tell = [&reporter](const std::string& why) { reporter.note(why); };
  const Storage storage = config.is_node_local ? Storage::on_nodes(config.dir, nodes, *group_)
                                               : Storage::shared(config.dir, *group_);
  places_.push_back({Store(storage, config.replicas, terms)});
  if (config.shared_dir) {
    places_.push_back({Store(Storage::shared(*config.shared_dir, *group_), 1, terms), true});
  }

  catch_up_on_rewinds(config.is_node_local && !generation.is_veteran(nodes[group_->rank()]));

  if (const int replicas = places_.front().store.replicas();
      config.is_node_local && replicas < config.replicas) {
    reporter_.warn(fmt::format("the job has {}, so its checkpoints have {}, not {}{}",
                               counted(storage.site_count(), "node"), counted(replicas, "replica"),
                               config.replicas,
                               replicas == 1 && !config.shared_dir
                                   ? ", and are lost with its disk; checkpoint.shared_dir would keep a copy"
                                   : ""));
  }
}

// A shared folder is never away, nor has a node been that has just trained, so they only pass the news on.
void Vault::catch_up_on_rewinds(bool may_have_been_away) {
  std::set<std::string> rewinds;
  for (Place& place : places_) {
    for (std::string& rewind : place.store.rewinds()) rewinds.insert(std::move(rewind));
  }
  for (const std::string& rewind : rewinds) {
    for (Place& place : places_) {
      if (const int count = place.store.follow_rewind(rewind, may_have_been_away && !place.is_shared_dir);
          count > 0) {
        reporter_.note(fmt::format("a node has set aside {}, as it was away for a --restart or --resume-from",
                                   counted(count, "checkpoint")));
      }
    }
  }
}

std::vector<const Storage*> Vault::storages() const {
  std::vector<const Storage*> all;
  all.reserve(places_.size());
  for (const Place& place : places_) all.push_back(&place.store.storage());
  return all;
}

bool Vault::is_taken_over() const {
  return std::ranges::any_of(places_, [](const Place& place) { return place.store.is_taken_over(); });
}

void Vault::go_back_to(const Search& resumed, bool is_asked_for) {
  const int64_t start = resumed.found ? resumed.found->manifest.progress.step : -1;
  bool was_searched = true;  // At that step. The search stopped at the first place that had it whole.
  for (Place& place : places_) {
    const Storage& storage = place.store.storage();
    const bool is_source = &storage == resumed.storage;
    for (const int64_t step : storage.steps()) {
      if (step < start) continue;
      if (step == start &&
          (is_source ||
           (!was_searched && inspect(storage, step_name(step), Scrutiny::sizes).front().is_whole()))) {
        place.newest = step;
        place.is_vouched_for = is_source;
      } else {
        reporter_.note(fmt::format("step {} is set aside, as {}", step,
                                   (storage.path() / place.store.set_aside(step)).string()));
      }
    }
    was_searched = was_searched && !is_source;
  }
  const std::string rewind = places_.front().store.new_rewind(std::max<int64_t>(0, start));
  for (Place& place : places_) {
    if (is_asked_for) place.store.follow_rewind(rewind, /*sets_aside=*/false);
    if (resumed.found && &place.store.storage() == resumed.storage) mend(place.store, *resumed.found);
  }
}

std::vector<int64_t> Vault::older_steps() {
  const Place& place = places_.front();
  if (place.store.storage().site_count() == 1) return {};
  std::vector<int64_t> steps = place.store.storage().steps();
  std::erase(steps, place.newest);
  return steps;
}

void Vault::mend_older(int64_t step) {
  Store& store = places_.front().store;
  const Found found = inspect(store.storage(), step_name(step), Scrutiny::sizes).front();
  if (found.is_whole()) mend(store, found);
}

void Vault::evacuate(const std::vector<std::string>& leavers) {
  Store& store = places_.front().store;
  const Storage& storage = store.storage();
  std::set<int> leaving;
  for (int site = 0; site < storage.site_count(); ++site) {
    if (std::ranges::count(leavers, storage.name_of(site)) > 0) leaving.insert(site);
  }
  const std::vector<int64_t> steps = storage.steps();
  for (const int64_t step : std::views::reverse(steps)) {
    const Found found = inspect(storage, step_name(step), Scrutiny::sizes).front();
    if (found.is_whole()) store.mend(found, leaving);
  }
}

void Vault::mend(Store& store, const Found& found) {
  const int64_t step = found.manifest.progress.step;
  if (!found.faults.empty()) {
    reporter_.warn(fmt::format("step {} is taken from its replicas, and what is damaged is set aside:\n  {}",
                               step, fmt::join(troubles_of(found, store.storage()), "\n  ")));
  }
  try {
    if (const int copied = store.mend(found); copied > 0) {
      reporter_.note(fmt::format("step {} has its {} again, after copying {}", step,
                                 counted(store.replicas(), "replica"), counted(copied, "shard")));
    }
  } catch (const AgreedError& error) {
    reporter_.warn(fmt::format("step {} could not be given its {} back: {}", step,
                               counted(store.replicas(), "replica"), error.what()));
  }
}

bool Vault::has(int64_t step) const {
  return std::ranges::all_of(places_, [&](const Place& place) { return place.newest == step; });
}

Vault::Receipt Vault::save(const Request& request) {
  const int64_t step = request.manifest.progress.step;
  Receipt receipt;
  for (Place& place : places_) {
    const bool is_asked = !place.is_shared_dir || request.to_shared_dir || shared_dir_is_behind_;
    if (!is_asked || place.newest == step) continue;
    try {
      receipt.bytes =
          place.store.save(request.manifest, request.layout, request.runs, request.keeps_for_good);
      receipt.is_in_shared_dir = place.is_shared_dir;
      place.newest = step;
      place.is_vouched_for = true;
    } catch (const Ruined&) {
      throw;
    } catch (const AgreedError& error) {
      receipt.failures.push_back(fmt::format("step {} is not saved in {}: {}", step,
                                             place.store.storage().path().string(), error.what()));
    }
    if (place.is_shared_dir) shared_dir_is_behind_ = place.newest != step;
  }
  return receipt;
}

void Vault::prune(Store::Retention retention) {
  for (Place& place : places_) {
    try {
      if (place.newest && place.is_vouched_for) place.store.prune(*place.newest, retention);
    } catch (const AgreedError& error) {
      reporter_.warn(fmt::format("old checkpoints could not be deleted: {}", error.what()));
    }
  }
}

std::optional<std::filesystem::path> Vault::set_aside(int64_t step) {
  std::optional<std::filesystem::path> aside;
  for (Place& place : places_) {
    if (place.newest != step) continue;
    place.newest.reset();
    aside = place.store.storage().path() / place.store.set_aside(step);
  }
  return aside;
}

}  // namespace braid

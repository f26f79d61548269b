#include "checkpoints/manager.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "parallel/comm/agreement.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::checkpoints {
namespace {

LeaseTerms terms_for(const Generation& generation, parallel::Communicator& group) {
  if (generation.lineage.empty()) {
    return {.job = broadcast_text(group, 0, random_id())};
  }
  LeaseTerms terms{.job = generation.lineage + generation.id, .lineage = generation.lineage};
  for (const std::string& id : generation.ancestors) {
    terms.predecessors.push_back(generation.lineage + id);
  }
  return terms;
}

StorageView storage_for(const CheckpointConfig& config, const std::vector<std::string>& nodes,
                        parallel::Communicator& group) {
  if (config.storage == CheckpointStorage::shared) {
    return StorageView::shared(config.dir, group);
  }
  if (config.storage == CheckpointStorage::node_local) {
    return StorageView::on_nodes(config.dir, nodes, group);
  }
  return StorageView::detected(config.dir, nodes, group);
}

}  // namespace

CheckpointManager::CheckpointManager(const CheckpointConfig& config, const Generation& generation,
                                     const std::vector<std::string>& nodes, parallel::Communicator& world,
                                     CheckpointListener listener, SaveHistory save_history)
    : group_(world.on_channel(parallel::Channel::saving)),
      emit_(std::move(listener)),
      save_history_(std::move(save_history)),
      terms_(terms_for(generation, *group_)),
      config_(config),
      nodes_(nodes),
      saves_to_bucket_(is_in_bucket(config.dir)) {
  terms_.notify = [emit = emit_](const std::string& why) { emit(Note{why}); };
  tiers_.push_back({.store = Store(storage_for(config, nodes, *group_), config.replicas, terms_)});
  if (config.shared_dir && is_in_bucket(*config.shared_dir)) {
    upload_group_ = world.on_channel(parallel::Channel::uploading);
  }
  if (config.shared_dir && !(upload_group_ && generation.job_has_begun)) {
    open_shared_dir(*config.shared_dir);
  }
}

void CheckpointManager::open_shared_dir(const std::filesystem::path& dir) {
  const StorageView storage = StorageView::shared(dir, upload_group_ ? *upload_group_ : *group_);
  tiers_.push_back({.store = Store(storage, 1, terms_), .is_shared_dir = true});
}

bool CheckpointManager::open_deferred_bucket() {
  if (!config_.shared_dir || tiers_.back().is_shared_dir) {
    return false;
  }
  open_shared_dir(*config_.shared_dir);
  tiers_.back().store.open_run(run_);
  return true;
}

void CheckpointManager::select_run(const RunEvidence& evidence, const StartOptions& start) {
  settings_ = evidence.settings;
  Catalog catalog = Catalog::of(storages());
  const bool may_have_been_away =
      config_.storage != CheckpointStorage::shared && !start.generation.has_trained(nodes_[group_->rank()]);
  if (catch_up_on_rewinds(catalog, may_have_been_away)) {
    catalog = Catalog::of(storages());
  }
  const std::string folders =
      config_.dir.string() + (config_.shared_dir ? " or " + config_.shared_dir->string() : "");
  const std::optional<Run> earlier = earlier_run(catalog, evidence, start, folders, *group_);
  run_ = earlier && !start.restarts ? *earlier : new_run(start.generation, *group_);
  // After --restart, `rewind_to` moves the stores on to the new run.
  for (Tier& tier : tiers_) {
    tier.store.open_run(earlier.value_or(run_));
  }

  const StorageView& storage = tiers_.front().store.storage();
  const bool is_node_local = config_.storage == CheckpointStorage::node_local || storage.site_count() > 1;
  is_only_on_nodes_ = is_node_local && !config_.shared_dir;
  if (const int replicas = storage.site_count(); is_node_local && replicas < config_.replicas) {
    emit_(Warning{fmt::format("the job has {}, so its checkpoints have {}, not {}{}",
                              counted(replicas, "node"), counted(replicas, "replica"), config_.replicas,
                              replicas == 1 && !config_.shared_dir
                                  ? ", and are lost with its disk; checkpoint.shared_dir would keep a copy"
                                  : "")});
  }
  report_excluded_sites();
}

// A shared folder is never away, nor has a node been that has just trained, so they only record the rewind.
bool CheckpointManager::catch_up_on_rewinds(const Catalog& catalog, bool may_have_been_away) {
  bool has_set_aside = false;
  for (const Rewind& rewind : catalog.rewinds) {
    // A job with other settings has given up that state in its own copy of the run, and not in this one.
    const bool is_of_a_copy = !rewind.settings().empty() && rewind.settings() != settings_ &&
                              std::ranges::any_of(catalog.runs, [&](const StoredRun& each) {
                                return each.run.id == rewind.run && each.settings == settings_;
                              });
    for (Tier& tier : tiers_) {
      const int count = tier.store.follow_rewind(rewind, catalog.run_called(rewind.run),
                                                 may_have_been_away && !tier.is_shared_dir && !is_of_a_copy);
      if (count == 0) {
        continue;
      }
      has_set_aside = true;
      emit_(Note{fmt::format("a node has set aside {}, as it was away for a --restart or --resume-from",
                             counted(count, "checkpoint"))});
    }
  }
  return has_set_aside;
}

void CheckpointManager::report_excluded_sites() {
  const Store& store = tiers_.front().store;
  for (const auto& [site, cause] : store.excluded()) {
    if (!reported_sites_.insert(site).second) {
      continue;
    }
    emit_(Warning{fmt::format("node {} cannot store checkpoints: {}\n  The other nodes keep them, with {}.",
                              store.storage().name_of(site), cause, counted(store.replicas(), "replica"))});
  }
}

std::vector<const StorageView*> CheckpointManager::storages() const {
  std::vector<const StorageView*> all;
  all.reserve(tiers_.size());
  for (const Tier& tier : tiers_) {
    all.push_back(&tier.store.storage());
  }
  return all;
}

bool CheckpointManager::is_taken_over() const {
  return (uploader_ && uploader_->is_taken_over()) ||
         std::ranges::any_of(tiers_, [](const Tier& tier) { return tier.store.is_taken_over(); });
}

void CheckpointManager::rewind_to(const Search& resumed, const Run& run, bool is_asked_for) {
  run_ = run;
  const int64_t start = resumed.found ? resumed.found->manifest.progress.step : -1;
  last_step_ = start;
  bool was_searched = true;  // At that step. The search stopped at the first tier that had it intact.
  for (Tier& tier : tiers_) {
    const StorageView& storage = tier.store.storage();
    const bool is_source = &storage == resumed.storage;
    for (const int64_t step : storage.steps()) {
      if (step < start) {
        continue;
      }
      if (step == start &&
          (is_source ||
           (!was_searched && inspect(storage, step_name(step), VerifyLevel::sizes).front().is_intact()))) {
        tier.newest = step;
        tier.is_verified = is_source;
      } else {
        set_aside_later(tier.store, step, is_asked_for);
      }
    }
    was_searched = was_searched && !is_source;
  }
  const Run earlier = tiers_.front().store.storage().run().value_or(run_);
  // A run that --restart has only just begun has nothing to give up.
  if (is_asked_for && (resumed.found || earlier.id != run_.id)) {
    const Rewind rewind = Rewind::to(std::max<int64_t>(0, start), earlier.id, settings_, *group_);
    for (Tier& tier : tiers_) {
      tier.store.follow_rewind(rewind, earlier, /*sets_aside=*/false);
    }
  }
  for (Tier& tier : tiers_) {
    if (earlier.branch() != run_.branch()) {
      tier.store.open_run(run_);
    }
    if (resumed.found && &tier.store.storage() == resumed.storage) {
      repair(tier.store, *resumed.found);
    }
    rank_stored_steps(tier.store.storage());
  }
}

// Unless the user has given it up, a later step that stays behind does no harm: the run comes to the same
// state.
void CheckpointManager::set_aside_later(Store& store, int64_t step, bool must_succeed) {
  try {
    const std::filesystem::path folder = store.storage().site_count() == 1 ? store.storage().path() : "";
    emit_(Note{fmt::format("step {} is set aside, as {}", step, (folder / store.set_aside(step)).string())});
  } catch (const AgreedError& error) {
    if (must_succeed || store.storage().site_count() == 1) {
      throw;
    }
    emit_(Warning{fmt::format("step {} could not be set aside: {}", step, error.what())});
  }
}

std::vector<int64_t> CheckpointManager::older_steps() {
  const Tier& tier = tiers_.front();
  if (tier.store.storage().site_count() == 1) {
    return {};
  }
  std::vector<int64_t> steps = tier.store.storage().steps();
  std::erase(steps, tier.newest);
  return steps;
}

void CheckpointManager::repair_older(int64_t step) {
  Store& store = tiers_.front().store;
  const CheckpointInfo found = inspect(store.storage(), step_name(step), VerifyLevel::sizes).front();
  if (found.is_intact()) {
    repair(store, found);
  }
}

void CheckpointManager::drain_nodes(const std::vector<std::string>& leaving_nodes) {
  Store& store = tiers_.front().store;
  const StorageView& storage = store.storage();
  std::set<int> leaving;
  for (int site = 0; site < storage.site_count(); ++site) {
    leaving.insert(site);
  }
  for (int rank = 0; rank < group_->size(); ++rank) {
    if (std::ranges::count(leaving_nodes, nodes_[rank]) == 0) {
      leaving.erase(storage.site_of(rank));
    }
  }
  store.exclude_leaving_sites(leaving);
  const auto has_stayer = [&](const std::vector<int>& holders) {
    return std::ranges::any_of(holders, [&](int site) { return !leaving.contains(site); });
  };

  std::string failure;
  const std::vector<int64_t> steps = storage.steps();
  for (const int64_t step : std::views::reverse(steps)) {
    const auto look = [&] { return inspect(storage, step_name(step), VerifyLevel::sizes).front(); };
    const CheckpointInfo found = look();
    if (!found.is_intact()) {
      continue;
    }
    std::string cause;
    for (const auto& [site, why] : store.excluded()) {
      if (!leaving.contains(site)) {
        cause = storage.with_site_name(site, why);
      }
    }
    try {
      store.repair(found);
    } catch (const AgreedError& error) {
      cause = error.what();
    }
    if (!failure.empty() || std::ranges::all_of(look().holders, has_stayer)) {
      continue;
    }
    failure = fmt::format("the other nodes lack a part of step {}: {}", step, cause);
  }
  if (!failure.empty()) {
    throw AgreedError(ExitStatus::failed, failure);
  }
}

void CheckpointManager::repair(Store& store, const CheckpointInfo& found) {
  const int64_t step = found.manifest.progress.step;
  if (!found.faults.empty()) {
    emit_(Warning{fmt::format("step {} is taken from its replicas, and what is damaged is set aside:\n  {}",
                              step, fmt::join(describe_problems(found, store.storage()), "\n  "))});
  }
  try {
    if (const int copied = store.repair(found); copied > 0) {
      emit_(Note{fmt::format("step {} has its {} again, after copying {}", step,
                             counted(store.replicas(), "replica"), counted(copied, "shard"))});
    }
  } catch (const AgreedError& error) {
    emit_(Warning{fmt::format("step {} could not be given its {} back: {}", step,
                              counted(store.replicas(), "replica"), error.what())});
  }
  report_excluded_sites();
}

bool CheckpointManager::has(int64_t step) const {
  return std::ranges::all_of(tiers_, [&](const Tier& tier) { return tier.newest == step; });
}

CheckpointManager::SaveResult CheckpointManager::save(const Request& request) {
  const int64_t step = request.manifest.progress.step;
  SaveResult result;
  last_step_ = step;
  for (Tier& tier : tiers_) {
    const bool is_asked = !tier.is_shared_dir || request.to_shared_dir || shared_dir_is_behind_;
    if (!is_asked || tier.newest == step) {
      continue;
    }
    try {
      save_history_before_writing(tier.store);
      result.bytes = tier.store.save(request.manifest, request.layout, request.buffers, request.is_permanent);
      result.is_in_shared_dir = tier.is_shared_dir;
      tier.newest = step;
      tier.is_verified = true;
    } catch (const NonFiniteState&) {
      throw;
    } catch (const AgreedError& error) {
      result.failures.push_back(fmt::format("step {} is not saved in {}: {}", step,
                                            tier.store.storage().path().string(), error.what()));
    }
    if (tier.is_shared_dir) {
      shared_dir_is_behind_ = tier.newest != step;
    }
  }
  if (result.failures.empty()) {
    std::erase_if(reported_sites_, [&](int site) { return !tiers_.front().store.excluded().contains(site); });
    report_excluded_sites();
  }
  if (!uploader_) {
    return result;
  }
  const bool has_failed = !result.failures.empty();
  saves_to_bucket_ = has_failed || is_in_bucket(config_.dir);
  if (has_failed && request.to_shared_dir) {
    save_to_bucket_instead(request, result);
  } else if (!has_failed) {
    upload_goal_.wants_newest |= request.to_shared_dir;
    has_pending_upload_ = true;
  }
  return result;
}

void CheckpointManager::save_history_before_writing(const Store& store) {
  if (is_in_bucket(store.storage().path())) {
    with_synced_errors(*group_, save_history_);
  }
}

void CheckpointManager::rank_by_validation(int64_t step, const ValidationLoss& validation) {
  auto& best = best_.try_emplace(validation.data, validation.loss, step).first->second;
  best = std::min(best, {validation.loss, step});
}

void CheckpointManager::rank_stored_steps(const StorageView& storage) {
  for (const auto& [step, validation] : validation_losses(storage)) {
    rank_by_validation(step, validation);
  }
}

double CheckpointManager::lowest_validation_loss(const std::string& data) const {
  return best_.contains(data) ? best_.at(data).first : std::numeric_limits<double>::infinity();
}

void CheckpointManager::annotate(Store& store, int64_t step, const char* file, const std::string& text) {
  try {
    save_history_before_writing(store);
    store.annotate(step, file, text);
  } catch (const AgreedError& error) {
    emit_(Warning{fmt::format("the file {} could not be added to step {}: {}", file, step, error.what())});
  }
}

void CheckpointManager::record_validation(int64_t step, const ValidationLoss& validation) {
  for (Tier& tier : tiers_) {
    if (tier.newest != step) {
      continue;
    }
    annotate(tier.store, step, validation_name, to_json(validation));
    rank_by_validation(step, validation);
  }
  if (step == step_in_bucket_) {
    upload_goal_.annotations[step][validation_name] = to_json(validation);
    rank_by_validation(step, validation);
  }
  has_pending_upload_ = uploader_ != nullptr;
}

std::optional<int64_t> CheckpointManager::keep_permanently(int64_t step) {
  std::optional<int64_t> newest;
  for (Tier& tier : tiers_) {
    const std::vector<int64_t> steps = tier.store.storage().steps();
    const auto after = std::ranges::upper_bound(steps, step);
    if (after == steps.begin()) {
      continue;
    }
    annotate(tier.store, *std::prev(after), keep_mark, "");
    newest = std::max(newest.value_or(0), *std::prev(after));
  }
  if (step_in_bucket_ > newest && step_in_bucket_ <= step) {
    newest = step_in_bucket_;
    upload_goal_.annotations[newest.value_or(0)][keep_mark] = "";
  }
  if (newest) {
    copy_to_shared_dir(*newest);
  }
  has_pending_upload_ = uploader_ != nullptr;
  return newest;
}

std::set<int64_t> CheckpointManager::best_steps() const {
  std::set<int64_t> steps;
  for (const auto& [data, best] : best_) {
    if (config_.keep_best) {
      steps.insert(best.second);
    }
  }
  return steps;
}

void CheckpointManager::copy_best_to_shared_dir() {
  for (const int64_t step : best_steps()) {
    copy_to_shared_dir(step);
  }
}

void CheckpointManager::copy_to_shared_dir(int64_t step) try {
  Tier& shared = tiers_.back();
  if (!shared.is_shared_dir || std::ranges::count(shared.store.storage().steps(), step) > 0) {
    return;
  }
  const StorageView& source = tiers_.front().store.storage();
  const CheckpointInfo found = inspect(source, step_name(step), VerifyLevel::sizes).front();
  if (!found.is_intact()) {
    return;
  }
  shared.store.copy_from(source, found);
  if (step < shared.newest) {
    return;
  }
  shared.newest = step;
  shared.is_verified = true;
} catch (const AgreedError& error) {
  emit_(Warning{fmt::format("step {} could not be copied to checkpoint.shared_dir: {}", step, error.what())});
}

void CheckpointManager::prune(RetentionPolicy retention) {
  if (uploader_) {
    upload_goal_.retention = retention;
    upload_goal_.confirmed_step = last_step_;
    has_pending_upload_ = true;
    if (on_any_rank(*group_, is_uploading())) {
      retention.spared_steps.insert(uploading_steps_.begin(), uploading_steps_.end());
    }
  }
  retention.spared_steps.merge(best_steps());
  for (Tier& tier : tiers_) {
    try {
      if (tier.newest && tier.is_verified) {
        tier.store.prune(*tier.newest, retention);
      }
    } catch (const AgreedError& error) {
      emit_(Warning{fmt::format("old checkpoints could not be deleted: {}", error.what())});
    }
  }
}

std::optional<std::filesystem::path> CheckpointManager::set_aside(int64_t step) {
  std::optional<std::filesystem::path> aside;
  if (uploader_) {
    uploader_->wait();
    try {
      aside = uploader_->set_aside(step);
    } catch (const AgreedError& error) {
      emit_(Warning{fmt::format("step {} could not be set aside in the bucket: {}", step, error.what())});
    }
  }
  for (Tier& tier : tiers_) {
    if (tier.newest != step) {
      continue;
    }
    tier.newest.reset();
    aside = tier.store.storage().path() / tier.store.set_aside(step);
  }
  return aside;
}

}  // namespace braid::checkpoints

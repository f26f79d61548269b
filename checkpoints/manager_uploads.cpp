// The part of `CheckpointManager` that directs its `Uploader`.
#include "checkpoints/manager.h"

namespace braid::checkpoints {

void CheckpointManager::start_uploader() {
  if (!upload_group_) {
    return;
  }
  std::optional<Store> store;
  std::optional<int64_t> intact_step;
  if (Tier& tier = tiers_.back(); tier.is_shared_dir) {
    store.emplace(std::move(tier.store));
    intact_step = tier.is_verified ? tier.newest : std::nullopt;
    step_in_bucket_ = intact_step;
    tiers_.pop_back();
  }
  const Uploader::Config config{.dir = absolute_path(config_.shared_dir.value_or("")),
                                .keeps_best = config_.keep_best,
                                .terms = terms_,
                                .emit = emit_,
                                .save_history = save_history_};
  uploader_ =
      std::make_unique<Uploader>(config, tiers_.front().store.storage().for_another_thread(*upload_group_),
                                 std::move(store), intact_step);
  // The end of the last generation may have cancelled an upload.
  upload_goal_.wants_newest = true;
  has_pending_upload_ = true;
}

Uploader::Goal CheckpointManager::take_upload_goal() {
  Uploader::Goal goal = upload_goal_;
  goal.newest = tiers_.front().newest;
  uploading_steps_ = goal.best_steps = best_steps();
  uploading_steps_.insert(goal.newest.value_or(0));
  upload_goal_.wants_newest = false;
  has_pending_upload_ = false;
  return goal;
}

void CheckpointManager::start_upload() {
  if (has_pending_upload_ && !on_any_rank(*group_, is_uploading())) {
    uploader_->start(take_upload_goal());
  }
}

std::optional<std::string> CheckpointManager::finish_uploads(bool copies_older) {
  if (!uploader_) {
    return std::nullopt;
  }
  uploader_->wait();
  Uploader::Goal goal = take_upload_goal();
  goal.wants_newest = true;
  goal.copies_older = copies_older;
  return uploader_->run(goal);
}

std::optional<std::string> CheckpointManager::upload_from_disks(int64_t saved_step) {
  Tier& tier = tiers_.front();
  const Search search = newest_intact({&tier.store.storage()}, std::nullopt, VerifyLevel::sizes);
  if (search.found) {
    tier.newest = search.found->manifest.progress.step;
  }
  const bool lacks_newest = tier.newest.value_or(0) < saved_step && !search.skipped.empty();
  rank_stored_steps(tier.store.storage());
  start_uploader();
  std::optional<std::string> cause = finish_uploads(/*copies_older=*/true);
  if (!lacks_newest || (!cause && uploader_->is_known_to_hold(saved_step))) {
    return cause;
  }
  return fmt::format("step {} cannot be uploaded from these nodes:{}{}", saved_step, search.skipped,
                     cause ? "\n  " + *cause : "");
}

// There are no files to upload, so it is saved from memory.
void CheckpointManager::save_to_bucket_instead(const Request& request, SaveResult& result) {
  if (!request.is_last && on_any_rank(*group_, is_uploading())) {
    return;
  }
  uploader_->wait();
  try {
    result.bytes = uploader_->save(request.manifest, request.layout, request.buffers, request.is_permanent);
    result.is_in_shared_dir = true;
    step_in_bucket_ = request.manifest.progress.step;
    upload_goal_.wants_newest = false;
  } catch (const NonFiniteState&) {
    throw;
  } catch (const AgreedError& error) {
    result.failures.push_back(fmt::format("step {} is not saved in {}: {}", request.manifest.progress.step,
                                          config_.shared_dir.value_or("").string(), error.what()));
  }
}

}  // namespace braid::checkpoints

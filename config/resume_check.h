// How a job differs from the one that wrote a checkpoint, and which differences a resume accepts.
#pragma once

#include "checkpoints/format/manifest.h"
#include "config/schema/job.h"
#include "data/datasets/job_data.h"

namespace braid::config {

/// For messages.
inline constexpr const char* ways_to_start_afresh =
    "set another output.dir (and checkpoint.dir, if the job has one), or add --restart, which sets the old "
    "checkpoints aside";

/// Whether the job's samples differ only because an earlier release made those of the checkpoint.
bool is_read_differently(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                         const data::JobData& data);

/// "optimizer.lr was 0.001, and is now 0.002", for each difference.
std::vector<std::string> differences_between(const checkpoints::Manifest& saved,
                                             const checkpoints::Manifest& now);

/// Where the job goes on from the checkpoint at `path`. It is bad input if the job has changed in a way that
/// alters what the state means, unless `start` allows that.
parallel::Progress carry_over(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                              uint64_t seed, const checkpoints::StartOptions& start,
                              const std::filesystem::path& path);

/// Only those that change what a step computes.
std::vector<std::string> training_differences(const checkpoints::Manifest& saved,
                                              const checkpoints::Manifest& now);

/// The length of the job that wrote a checkpoint, in steps.
int64_t saved_length(const checkpoints::Manifest& saved);

/// Throws bad input if a job that has nothing left to train is not the one that wrote the checkpoint at
/// `path`.
void require_same_result(const checkpoints::Manifest& saved, const checkpoints::Manifest& now, int64_t steps,
                         const std::filesystem::path& path);

/// Throws bad input unless the weights at `path` are for this model. They may lack its adapters.
void require_same_model(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                        const std::filesystem::path& path);

}  // namespace braid::config

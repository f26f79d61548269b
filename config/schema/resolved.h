// A job's settings as a checkpoint's manifest stores them, and what a resume may change of them.
#pragma once

#include "config/schema/job.h"
#include "config/schema/job_key.h"

namespace braid::config {

/// The value of each key that the schema says to record, whether given or by default. The keys of [parallel]
/// and [[switch]] are as the user gave them.
SettingTexts resolved_settings(const Job& job, Precision precision);

struct TrainingSettings {
  TrainConfig train;
  OptimizerConfig optimizer;
  ScheduleConfig lr_schedule;
};

/// The reverse of `resolved_settings`, for three tables. It throws nothing: a key that is absent, or that
/// this release cannot read, has its member's default.
TrainingSettings training_from_settings(const SettingTexts& saved);

/// For any key of a manifest, including those of users' models and formats, and of later releases.
ResumeRule resume_rule(std::string_view key);

/// Whether a key decides what a step computes. Paths and the run's length do not.
bool affects_training(std::string_view key);

/// The keys with that rule that differ between two manifests' settings, or that only one of them has.
std::vector<std::string> changed_keys(const SettingTexts& saved, const SettingTexts& now, ResumeRule rule);

}  // namespace braid::config

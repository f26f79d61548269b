// The job schema: one entry defines a key, and parsing, the unknown-key check, the manifest, resume checks
// and the test of the manual all read it. To add a key, add a member to its config struct, an entry to
// schema.cpp (or data_table.cpp, for [data]), and a row to docs/job-file.md.
#pragma once

#include "config/schema/job.h"
#include "config/schema/job_key.h"

namespace braid::config {

/// The [checkpoint] table, with the defaults of a job file.
struct CheckpointTable : checkpoints::CheckpointConfig {
  CheckpointTable()
      : checkpoints::CheckpointConfig{.is_automatic = true,
                                      .storage = checkpoints::CheckpointStorage::automatic} {}
  explicit CheckpointTable(const checkpoints::CheckpointConfig& config)
      : checkpoints::CheckpointConfig(config) {}

  bool enabled = true;
};

const JobKeys<TrainConfig>& train_keys();
const JobKeys<OptimizerConfig>& optimizer_keys();
const JobKeys<ScheduleConfig>& lr_schedule_keys();
const JobKeys<CheckpointTable>& checkpoint_keys();
const JobKeys<Job>& output_keys();

/// The entries of those tables and of [data] and [lora]. [model] and [parallel] have their own tables.
const JobSchema& job_schema();

/// The entry of a dotted key, or null. "data.mix.2.pack" has that of "data.pack".
const JobKeyInfo* find_job_key(std::string_view key);

}  // namespace braid::config

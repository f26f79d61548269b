// Reads a job's [lora] table, and the adapter that it may start from.
#pragma once

#include "config/schema/job.h"
#include "config/schema/job_key.h"

namespace braid::config {

/// Where a manifest records which adapter a run started from.
inline constexpr const char* adapter_checksum_key = "lora.from_checksum";

struct LoraTable : models::LoraConfig {
  std::optional<std::filesystem::path> from;
};

const JobKeys<LoraTable>& lora_keys();

/// Sets `job.model.lora` and the job's adapter, if the table exists. The rest of `job.model` must have been
/// read. It is bad input if the adapter does not fit the model, or if a key contradicts the adapter.
void read_lora(const Section& section, Job& job);

/// A sentence, if the adapter and `model.from` name different models on the Hub.
std::optional<std::string> adapter_base_warning(const Job& job);

}  // namespace braid::config

#include "config/job_file.h"

#include "config/schema/lora_table.h"
#include "config/schema/model_table.h"

namespace braid::config {
namespace {

// Ranks that have not met yet count as one, but that may change.
constexpr StartupInfo before_rendezvous{.may_change = true};

void set_batch_sizes(Job& job, const Settings& settings, const std::filesystem::path& file) {
  const Section parallel(settings, "parallel", file);
  job.train.batch =
      Section(settings, "train", file).integer("batch", 1, largest_batch).value_or(job.train.batch);
  job.parallel.micro_batch = parallel.integer("micro_batch", 1);
  job.parallel.subjects["micro_batch"] = parallel.subject("micro_batch");
  for (const char* key : {"train.batch", "parallel.micro_batch"}) {
    job.settings.erase(key);
    if (settings.contains(key)) {
      job.settings[key] = settings.at(key).text;
    }
  }
}

}  // namespace

JobFile::JobFile(deepspeed::JobSources sources, JobUse use)
    : sources_(std::move(sources)),
      provisional_(
          job_from(deepspeed::translate(sources_, before_rendezvous).settings, sources_.job_file, use)) {}

ResolvedJob JobFile::resolve(const StartupInfo& startup) const {
  ResolvedJob resolved{.job = provisional_};
  if (provisional_.hub_model && !provisional_.hub_model->note.empty()) {
    resolved.notes.push_back(provisional_.hub_model->note);
  }
  if (sources_.config_file) {
    const deepspeed::Translation translation = deepspeed::translate(sources_, startup);
    set_batch_sizes(resolved.job, translation.settings, sources_.job_file);
    resolved.notes.insert(resolved.notes.end(), translation.notes.begin(), translation.notes.end());
    resolved.warnings = translation.warnings;
  }
  if (auto warning = adapter_base_warning(provisional_)) {
    resolved.warnings.push_back(std::move(*warning));
  }
  if (auto warning = provisional_.model_folder ? context_length_warning(provisional_.model) : std::nullopt) {
    resolved.warnings.push_back(std::move(*warning));
  }
  return resolved;
}

}  // namespace braid::config

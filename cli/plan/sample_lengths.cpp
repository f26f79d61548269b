#include "cli/plan/sample_lengths.h"

#include <algorithm>

#include "config/job_inputs.h"
#include "data/datasets/file_lists.h"
#include "data/datasets/length_survey.h"
#include "models/families.h"
#include "support/units.h"

namespace braid::cli {
namespace {

// Tokenizing more would take minutes, and so much is usually text that is packed to full length anyway.
constexpr int64_t most_surveyed_bytes = 1024 * mebibyte;

std::optional<LengthProfile> surveyed_lengths(config::Job job, Task task) {
  const auto has_records = [](const data::SourceConfig& source) {
    return data::has_records(source.corpus.format);
  };
  const auto has_own_lengths = [&](const data::SourceConfig& source) {
    return has_records(source) || source.corpus.format == data::DataFormat::python;
  };
  if (!job.data.isolates_documents && std::ranges::none_of(job.data.sources, has_own_lengths)) {
    if (task == Task::next_token) {
      return std::nullopt;
    }
    // Windows of any text have the same lengths.
    job.data.sources = std::vector<data::SourceConfig>(1);
    job.data.tokenizer.reset();
  }
  if (!job.data.tokenizer && !job.data.is_tokenizer_given && job.model.vocab > data::largest_byte_vocab &&
      std::ranges::any_of(job.data.sources, has_records)) {
    throw bad_input("the job has no tokenizer; set data.tokenizer");
  }
  int64_t bytes = 0;
  for (const std::filesystem::path& file : data::content_files(job.data)) {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(file, error);
    bytes += error ? 0 : static_cast<int64_t>(size);
  }
  if (bytes > most_surveyed_bytes) {
    throw bad_input("the data has {}, and planning reads at most {}; --set data.train to a part of it",
                    format_bytes(bytes), format_bytes(most_surveyed_bytes));
  }
  return data::survey_lengths(data::open_data(config::datasets_config(job), {}));
}

}  // namespace

SampleLengths sample_lengths(const config::Job& job, const std::function<config::Job()>& with_data) {
  const bool has_data = std::ranges::any_of(
      job.settings, [](const auto& setting) { return setting.first.starts_with("data."); });
  SampleLengths found;
  try {
    if (has_data && models::can_pack(job.model)) {
      found.profile = surveyed_lengths(with_data(), models::task_of(job.model));
    }
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) {
      throw;
    }
    found.note = fmt::format("samples are priced at their full length, as their real ones are not known: {}",
                             error.what());
  }
  if (!found.profile && job.train.is_dpo()) {
    const int64_t length = job.model.sequence;
    found.profile = LengthProfile({{.sequences = {length, length}, .targets = 2 * length}},
                                  {.sample = {2 * length}, .sequence = length, .sequence_group = 2});
  }
  return found;
}

}  // namespace braid::cli

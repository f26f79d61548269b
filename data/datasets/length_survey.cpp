#include "data/datasets/length_survey.h"

namespace braid::data {
namespace {

constexpr int64_t most_surveyed_samples = 2048;

std::optional<LengthLimits> limits_of(const JobData& data) {
  std::vector<const Dataset*> sets;
  sets.reserve(data.train.sources.size() + data.validation.size());
  for (const Mix::Source& source : data.train.sources) {
    sets.push_back(source.data.get());
  }
  for (const auto& part : data.validation) {
    sets.push_back(part.get());
  }
  LengthLimits all{.is_full = true};
  for (const Dataset* set : sets) {
    const std::optional<LengthLimits> one = set->length_limits();
    if (!one) {
      return std::nullopt;
    }
    all = {.sample = {std::max(all.sample.input, one->sample.input),
                      std::max(all.sample.decoder, one->sample.decoder)},
           .sequence = std::max(all.sequence, one->sequence),
           .sequence_group = one->sequence_group,
           .is_full = all.is_full && one->is_full};
  }
  return all;
}

}  // namespace

std::optional<LengthProfile> survey_lengths(const JobData& data) {
  const std::optional<LengthLimits> limits = limits_of(data);
  if (!limits || limits->is_full) {
    return std::nullopt;
  }
  std::vector<int64_t> cursors(data.train.sources.size());
  const int64_t count = std::min(data.train.size(), most_surveyed_samples);
  return LengthProfile(lengths_of_all(data.train.draw(cursors, count, /*shuffle=*/true, /*seed=*/0)),
                       *limits);
}

}  // namespace braid::data

// Measures the lengths of a job's samples.
#pragma once

#include "data/datasets/job_data.h"
#include "parallel/plan/length_profile.h"

namespace braid::data {

/// The distribution comes from a few thousand training samples, and is the same on every rank and at every
/// start. The limits cover all the data. There is no profile if packing would gain nothing, or if a dataset
/// does not give its lengths.
std::optional<LengthProfile> survey_lengths(const JobData& data);

}  // namespace braid::data

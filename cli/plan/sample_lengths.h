// Finds the lengths of a job's samples, for planning.
#pragma once

#include <functional>

#include "config/schema/job.h"
#include "parallel/plan/length_profile.h"

namespace braid::cli {

struct SampleLengths {
  std::optional<LengthProfile> profile;  ///< Empty if the samples would not be packed.
  std::optional<std::string> note;       ///< Why they are assumed to be of full length.
};

/// `job` has been read without its data, which need not be on this machine. `with_data` reads it again.
SampleLengths sample_lengths(const config::Job& job, const std::function<config::Job()>& with_data);

}  // namespace braid::cli

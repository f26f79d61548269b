#pragma once

#include "runtime/config/job.h"

namespace braid {

/// `braid prepare`: opens and checks a job's data, which fills the cache, and says what it holds. With
/// `shown`, it prints so many of the run's first samples instead, as JSON lines, exactly as the model will
/// get them.
void prepare(const Job& job, std::optional<int64_t> shown);

}  // namespace braid

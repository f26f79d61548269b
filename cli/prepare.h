#pragma once

#include "config/job.h"

namespace braid {

struct PrepareOptions {
  std::optional<int64_t> shown;
  bool decodes = false;
};

/// `braid prepare`: opens and checks a job's data, which fills the cache, and says what it holds. With
/// `shown`, it prints the run's first samples instead, exactly as the model will get them: as JSON lines, or
/// as text if it `decodes`.
void prepare(const Job& job, const PrepareOptions& options);

}  // namespace braid

// What follows from a job for the files that it reads.
#pragma once

#include "config/schema/job.h"

namespace braid {
class Model;
}  // namespace braid

namespace braid::data {
struct JobData;
}  // namespace braid::data

namespace braid::config {

data::DatasetsConfig datasets_config(const Job& job);

/// Has the model compute no padding, if it and the data allow that, and gives it the job's objective.
void pack_samples(Model& model, const Job& job, const data::JobData& data);

/// What the job's patterns expand to, and what else stays fixed for a whole run. `pinned` takes precedence.
FileLists pinned_inputs(const Job& job, const FileLists& pinned);

/// The permissions that all of a job's output must lack, so as to be no more readable than its data and the
/// weights that it starts from.
std::filesystem::perms withheld_from_output(const Job& job);

}  // namespace braid::config

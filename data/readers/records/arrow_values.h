// Converts rows of Arrow tables into records.
#pragma once

#include <arrow/type_fwd.h>

#include "data/readers/records/reader.h"

namespace braid::data {

/// A row of a batch that has been validated. Arrow fills in the fields that a nested object lacks with null,
/// so those are left out. Bytes that are not text, such as a picture's, become a note of their size.
RecordValue record_in(const arrow::RecordBatch& batch, int64_t row);

}  // namespace braid::data

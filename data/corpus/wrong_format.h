// Recognises the files that are often given by mistake, so that an error can say what a file is.
//
// Bare tokens and images can start with any bytes, so a chance resemblance is never enough to refuse them.
#pragma once

#include "data/corpus/config.h"
#include "support/files.h"

namespace braid::data {

/// Refuses a file that is empty, or is of another kind beyond doubt.
void refuse_if_wrong_format(const File& file, DataFormat format);

/// Refuses a file that merely resembles another kind. It is for text, and for binary files that have already
/// failed a check.
void refuse_if_suspect(const File& file, DataFormat format);

/// Refuses a file that starts with a lot of text, which integers wider than a byte never do.
void refuse_if_text(const File& file, DataFormat format);

}  // namespace braid::data

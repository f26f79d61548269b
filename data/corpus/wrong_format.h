// Recognises the files that are often given by mistake, so that an error can say what a file is.
//
// Bare tokens and images can start with any bytes, so a likeness alone never counts against them.
#pragma once

#include "data/corpus/config.h"
#include "support/files.h"

namespace braid {

/// Refuses a file that is empty, or is of another kind beyond doubt.
void refuse_if_wrong_format(const File& file, DataFormat format);

/// Refuses a file that so much as looks like another kind. It is for text, and for binary files that have
/// already been found unsound.
void refuse_if_suspect(const File& file, DataFormat format);

/// Refuses a file that starts with a good stretch of text, as no run of integers wider than a byte does.
void refuse_if_text(const File& file, DataFormat format);

}  // namespace braid

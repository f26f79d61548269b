// The metrics as TensorBoard reads them: Event protocol buffers, in the framing of TFRecord.
#pragma once

#include <string>
#include <string_view>

namespace braid::runtime {

/// A name that TensorBoard looks for, and that sorts after those of earlier files.
std::string new_event_file_name();

/// What a file starts with.
std::string event_file_header();

/// The records for some lines of metrics. Each plan tells TensorBoard to forget any later steps, so those
/// that are trained again appear once.
std::string event_records(std::string_view lines);

}  // namespace braid::runtime

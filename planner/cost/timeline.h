// A step's actions laid out in time, predicted or measured, and their form for Perfetto.
#pragma once

#include <string>
#include <vector>

namespace braid::planner {

enum class Stream { compute, transfers };

struct Span {
  Stream stream = Stream::compute;
  std::string name;
  double start = 0;
  double seconds = 0;
};

/// The spans of one rank, or of several that are alike.
struct Timeline {
  std::vector<int> ranks;
  std::vector<Span> spans;
};

/// The Trace Event Format, with a process for each rank and a thread for each of its streams. Where that
/// would be too large to open, ranks that are alike share a process.
std::string trace_text(const std::vector<Timeline>& timelines);

}  // namespace braid::planner

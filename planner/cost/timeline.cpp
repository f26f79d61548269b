#include "planner/cost/timeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

namespace braid::planner {
namespace {

// A trace with more events is too large for Perfetto to open.
constexpr size_t most_events = 500'000;

constexpr int ids_per_rank = 4;  // Enough for its process and for each stream's thread.
constexpr double microseconds_per_second = 1e6;

void add_process(std::string& text, int rank, const std::string& name, const std::vector<Span>& spans) {
  constexpr std::array stream_names = {"compute", "transfers"};
  const auto out = std::back_inserter(text);
  // Perfetto gives the number 0 a meaning of its own, and wants no two threads numbered alike.
  const int process = ids_per_rank * (rank + 1);
  const auto name_track = [&](const char* what, int thread, const std::string& label) {
    fmt::format_to(out,
                   R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":"{}"}}}},)"
                   "\n",
                   what, process, thread, label);
  };
  name_track("process_name", process, name);
  for (int stream = 0; stream < std::ssize(stream_names); ++stream) {
    name_track("thread_name", process + 1 + stream, stream_names[stream]);
  }
  // In whole microseconds, so that rounding cannot make neighbours overlap.
  std::array<int64_t, 2> free_from{};
  for (const Span& span : spans) {
    const auto stream = static_cast<int>(span.stream);
    const int64_t start =
        std::max<int64_t>(free_from[stream], std::llround(span.start * microseconds_per_second));
    free_from[stream] =
        std::max<int64_t>(start, std::llround((span.start + span.seconds) * microseconds_per_second));
    fmt::format_to(out,
                   R"({{"ph":"X","name":{},"pid":{},"tid":{},"ts":{},"dur":{}}},)"
                   "\n",
                   nlohmann::json(span.name).dump(), process, process + 1 + stream, start,
                   free_from[stream] - start);
  }
}

}  // namespace

std::string trace_text(const std::vector<Timeline>& timelines) {
  size_t events = 0;
  for (const auto& [ranks, spans] : timelines) {
    events += ranks.size() * spans.size();
  }
  std::string text;
  for (const auto& [ranks, spans] : timelines) {
    if (events > most_events && ranks.size() > 1) {
      add_process(text, ranks.front(), fmt::format("rank {} and {} like it", ranks.front(), ranks.size() - 1),
                  spans);
      continue;
    }
    for (const int rank : ranks) {
      add_process(text, rank, fmt::format("rank {}", rank), spans);
    }
  }
  text.erase(text.find_last_not_of(",\n") + 1);
  return "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n" + text + "\n]}\n";
}

}  // namespace braid::planner

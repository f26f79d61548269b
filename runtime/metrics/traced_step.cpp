#include "runtime/metrics/traced_step.h"

#include <nlohmann/json.hpp>

#include "planner/json.h"
#include "support/files.h"
#include "support/terminal.h"

namespace braid::runtime {
namespace {

constexpr const char* file_name = "timeline.json";

planner::Json timelines_json(const std::vector<planner::Timeline>& timelines) {
  planner::Json all = planner::Json::array();
  for (const auto& [ranks, spans] : timelines) {
    planner::Json rows = planner::Json::array();
    for (const planner::Span& span : spans) {
      rows.push_back({span.stream == planner::Stream::transfers, span.name, span.start, span.seconds});
    }
    all.push_back({{"ranks", ranks}, {"spans", rows}});
  }
  return all;
}

std::vector<planner::Timeline> timelines_from(const planner::Json& all) {
  std::vector<planner::Timeline> timelines;
  for (const planner::Json& each : all) {
    if (each.at("ranks").empty()) {
      continue;
    }
    planner::Timeline& timeline = timelines.emplace_back(planner::Timeline{each.at("ranks")});
    for (const planner::Json& row : each.at("spans")) {
      timeline.spans.push_back({row.at(0) == true ? planner::Stream::transfers : planner::Stream::compute,
                                row.at(1), row.at(2), row.at(3)});
    }
  }
  return timelines;
}

}  // namespace

void write_traced_step(const std::filesystem::path& output_dir, const TracedStep& traced) {
  const planner::Json all{{"step", traced.step},
                          {"measured", timelines_json(traced.measured)},
                          {"predicted", timelines_json(traced.predicted)}};
  write_text(output_dir / file_name, all.dump(-1, ' ', false, planner::Json::error_handler_t::replace));
}

std::optional<TracedStep> read_traced_step(const std::filesystem::path& output_dir) {
  const std::filesystem::path file = output_dir / file_name;
  if (is_absent(file)) {
    return std::nullopt;
  }
  try {
    const planner::Json all = planner::Json::parse(read_bytes(file));
    return TracedStep{all.at("step"), timelines_from(all.at("measured")),
                      timelines_from(all.at("predicted"))};
  } catch (const planner::Json::exception&) {
    print_error(fmt::format("Warning: {} is damaged, so the report has no timeline\n", file.string()));
    return std::nullopt;
  }
}

}  // namespace braid::runtime

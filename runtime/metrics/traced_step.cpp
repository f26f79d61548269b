#include "runtime/metrics/traced_step.h"

#include <nlohmann/json.hpp>

#include "planner/json.h"
#include "support/files.h"
#include "support/terminal.h"

namespace braid {
namespace {

constexpr const char* file_name = "timeline.json";

Json timelines_json(const std::vector<Timeline>& timelines) {
  Json all = Json::array();
  for (const auto& [ranks, spans] : timelines) {
    Json rows = Json::array();
    for (const Span& span : spans) {
      rows.push_back({span.stream == Stream::transfers, span.name, span.start, span.seconds});
    }
    all.push_back({{"ranks", ranks}, {"spans", rows}});
  }
  return all;
}

std::vector<Timeline> timelines_from(const Json& all) {
  std::vector<Timeline> timelines;
  for (const Json& each : all) {
    if (each.at("ranks").empty()) {
      continue;
    }
    Timeline& timeline = timelines.emplace_back(Timeline{each.at("ranks")});
    for (const Json& row : each.at("spans")) {
      timeline.spans.push_back(
          {row.at(0) == true ? Stream::transfers : Stream::compute, row.at(1), row.at(2), row.at(3)});
    }
  }
  return timelines;
}

}  // namespace

void write_traced_step(const std::filesystem::path& output_dir, const TracedStep& traced) {
  const Json all{{"step", traced.step},
                 {"measured", timelines_json(traced.measured)},
                 {"predicted", timelines_json(traced.predicted)}};
  write_text(output_dir / file_name, all.dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::optional<TracedStep> read_traced_step(const std::filesystem::path& output_dir) {
  const std::filesystem::path file = output_dir / file_name;
  if (is_absent(file)) {
    return std::nullopt;
  }
  try {
    const Json all = Json::parse(read_bytes(file));
    return TracedStep{all.at("step"), timelines_from(all.at("measured")),
                      timelines_from(all.at("predicted"))};
  } catch (const Json::exception&) {
    print_error(fmt::format("Warning: {} is damaged, so the report has no timeline\n", file.string()));
    return std::nullopt;
  }
}

}  // namespace braid

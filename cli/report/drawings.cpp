#include "cli/report/drawings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "support/units.h"

namespace braid::cli {
namespace {

constexpr double width = 960;
constexpr double left_edge = 72;
constexpr double right_edge = width - 24;
constexpr double top = 10;

// From values to pixels.
struct Axis {
  double from = 0;
  double to = 0;
  double least = INFINITY;
  double most = -INFINITY;

  void include(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  void leave_room(double fraction) {
    if (least > most) {
      include(0);
    }
    const double room = most > least ? fraction * (most - least) : std::max(1.0, std::abs(most) / 2);
    most += room;
    if (least != 0) {
      least -= room;
    }
  }

  double operator()(double value) const { return from + (value - least) / (most - least) * (to - from); }

  // A few round numbers, which are at least `finest` apart.
  std::vector<double> ticks(double finest = 0) const {
    const double rough = std::max(finest, (most - least) / 7);
    double stride = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {2.0, 2.5, 2.0}) {
      stride *= stride < rough ? factor : 1;
    }
    std::vector<double> values;
    for (int index = 0; index < 10; ++index) {
      const double value = (std::ceil(least / stride) + index) * stride;
      if (value <= most) {
        values.push_back(value);
      }
    }
    return values;
  }
};

bool is_drawable(const std::pair<double, double>& point) { return std::abs(point.second) < 1e100; }

std::string svg_label(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     escaped(text));
}

std::string figure_of(double value) {
  return std::abs(value) >= 1000 && std::abs(value) < 1e9 ? format_count(std::llround(value))
                                                          : fmt::format("{:.4g}", value);
}

std::string framed(const std::string& title, double height, const std::string& content) {
  return fmt::format(R"(<h3>{0}</h3><svg role="img" aria-label="{0}" viewBox="0 0 {1} {2}">{3}</svg>)"
                     "\n",
                     escaped(title), width, height, content);
}

std::string draw_line(const Chart::Line& line, const Axis& across, const Axis& up) {
  struct Column {
    Axis values;
    double sum = 0;
    double count = 0;
  };
  std::map<int64_t, Column> columns;
  for (const auto& point : line.points) {
    if (!is_drawable(point)) {
      continue;
    }
    Column& column = columns[std::lround(across(point.first))];
    column.values.include(point.second);
    column.sum += point.second;
    ++column.count;
  }
  std::string means;
  std::string band;
  for (const auto& [x, column] : columns) {
    means += fmt::format("{},{:.1f} ", x, up(column.sum / column.count));
    if (column.count > 1) {
      band += fmt::format("M{},{:.1f}V{:.1f}", x, up(column.values.least), up(column.values.most));
    }
  }
  if (columns.size() == 1) {
    means += means;  // So that its round ends make a dot.
  }
  return fmt::format(R"(<path class="band {0}" d="{1}"/><polyline class="{0}" points="{2}"/>)", line.style,
                     band, means);
}

std::string style_of(const planner::Span& span) {
  if (span.stream == planner::Stream::transfers) {
    return "transfer";
  }
  for (const char* kind : {"forward", "backward", "wait"}) {
    if (span.name.starts_with(kind)) {
      return kind;
    }
  }
  return span.name.starts_with("recompute") || span.name.starts_with("weight gradient") ? "backward"
                                                                                        : "other";
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

std::string draw(const Chart& chart) {
  constexpr double bottom = 210;
  Axis across{left_edge, right_edge};
  Axis up{bottom, top};
  if (chart.starts_at_zero) {
    up.include(0);
  }
  for (const Chart::Line& line : chart.lines) {
    for (const auto& point : line.points) {
      if (!is_drawable(point)) {
        continue;
      }
      across.include(point.first);
      up.include(point.second);
    }
  }
  across.leave_room(0);
  up.leave_room(0.05);

  std::string content;
  for (const double value : up.ticks()) {
    content += fmt::format(R"(<path class="grid" d="M{},{:.1f}H{}"/>)", left_edge, up(value), right_edge) +
               svg_label(left_edge - 8, up(value) + 4, "end", figure_of(value));
  }
  for (const double step : across.ticks(1)) {
    content += svg_label(across(step), bottom + 24, "middle", figure_of(step));
  }
  content += svg_label(left_edge - 24, bottom + 24, "end", "step");
  std::set<std::pair<std::string, int64_t>> taken;
  for (const Chart::Mark& mark : chart.marks) {
    const double x = std::clamp(across(mark.step), left_edge, right_edge);
    if (!taken.emplace(mark.style, std::lround(x / 4)).second) {
      continue;
    }
    content += fmt::format(R"(<path class="{}" d="M{:.1f},{}V{}"><title>{}</title></path>)", mark.style, x,
                           bottom + 8, mark.style == "save" ? bottom : top, escaped(mark.text));
  }
  for (const Chart::Line& line : chart.lines) {
    content += draw_line(line, across, up);
  }
  return framed(chart.title, bottom + 32, content);
}

std::string draw(const std::string& title, const std::vector<planner::Timeline>& timelines, double seconds) {
  constexpr double row = 34;
  const Axis across{left_edge, right_edge, 0, std::max(seconds, 1e-9)};
  std::string content;
  double y = top;
  for (const auto& [ranks, spans] : timelines) {
    content += svg_label(left_edge - 8, y + 14, "end",
                         fmt::format("rank {}{}", ranks.front(),
                                     ranks.size() > 1 ? fmt::format(" +{}", ranks.size() - 1) : ""));
    for (const planner::Span& span : spans) {
      const double length = across(span.seconds) - left_edge;
      if (length < 0.05) {
        continue;
      }
      const bool is_transfer = span.stream == planner::Stream::transfers;
      content += fmt::format(
          R"(<rect class="{}" x="{:.2f}" y="{}" width="{:.2f}" height="{}"><title>{}: {}</title></rect>)",
          style_of(span), across(span.start), is_transfer ? y + 21 : y, length, is_transfer ? 6 : 20,
          escaped(span.name), format_seconds(span.seconds));
    }
    y += row;
  }
  for (const double time : across.ticks()) {
    content += svg_label(across(time), y + 12, "middle", time > 0 ? format_seconds(time) : "0");
  }
  return framed(title, y + 20, content);
}

}  // namespace braid::cli

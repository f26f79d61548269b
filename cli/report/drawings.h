// The report's figures, as SVG elements. Their colours come from the page's style sheet, by class.
#pragma once

#include <string>
#include <vector>

#include "planner/cost/timeline.h"

namespace braid::cli {

/// `text` as it must stand in HTML to be shown as it is.
std::string escaped(std::string_view text);

struct Chart {
  struct Line {
    std::string style;
    std::vector<std::pair<double, double>>
        points;  ///< From left to right. Any that is not finite is left out.
  };

  struct Mark {
    std::string style;
    double step = 0;
    std::string text;
  };

  std::string title;
  std::vector<Line> lines;
  std::vector<Mark> marks;
  bool starts_at_zero = true;
};

/// Its size does not grow with the points: those of one column of pixels become their mean, and a band from
/// the least to the largest.
std::string draw(const Chart& chart);

/// A row for each timeline, on an axis that ends at `seconds`.
std::string draw(const std::string& title, const std::vector<planner::Timeline>& timelines, double seconds);

}  // namespace braid::cli

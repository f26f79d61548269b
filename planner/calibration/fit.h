// A robust non-linear least-squares solver.
#pragma once

#include <functional>
#include <vector>

namespace braid::planner {

/// Each observation's error, given the unknowns.
using Residuals = std::function<std::vector<double>(const std::vector<double>&)>;

struct Unknown {
  double start = 0;
  double expected = 0;
  double spread = 1;  ///< How far from that it might well be.
};

struct Fit {
  std::vector<double> values;
  double loss = 0;
};

/// Minimises the sum of the errors' sizes, so that a few wild observations cannot drag the fit, with a weak
/// pull of each unknown towards what is expected, so that those on which the observations are silent stay
/// there. This is Levenberg and Marquardt's method, with weights, and finds a minimum near the start.
Fit fit_robustly(const Residuals& residuals, const std::vector<Unknown>& unknowns);

}  // namespace braid::planner

#include "planner/calibration/fit.h"

#include <algorithm>
#include <cmath>

namespace braid::planner {
namespace {

using Vector = std::vector<double>;

constexpr double noise = 0.02;  // Errors below this count by their squares.
// An unknown that is one spread away costs as much as an error of this size.
constexpr double prior_weight = 0.02;
constexpr int most_rounds = 25;
// The fit ends after a round that lowers the loss by less than this part.
constexpr double least_improvement = 1e-3;

// The damping falls after a step that lowers the loss, and otherwise rises until the round gives up.
constexpr double damping_decrease = 0.3;
constexpr double damping_increase = 5;
constexpr double most_damping = 1e4;

double loss_of(const Vector& errors, const Vector& values, const std::vector<Unknown>& unknowns) {
  double loss = 0;
  for (const double error : errors) {
    loss += std::hypot(error, noise);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    loss += prior_weight * std::pow((values[i] - unknowns[i].expected) / unknowns[i].spread, 2);
  }
  return loss;
}

// Each row ends with its right-hand side. The matrix is positive definite, so it needs no pivoting.
Vector solve(std::vector<Vector> rows) {
  const size_t size = rows.size();
  for (size_t pivot = 0; pivot < size; ++pivot) {
    for (size_t row = 0; row < size; ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (size_t column = pivot; column <= size; ++column) {
        rows[row][column] -= factor * rows[pivot][column];
      }
    }
  }
  Vector solution(size);
  for (size_t row = 0; row < size; ++row) {
    solution[row] = rows[row][size] / rows[row][row];
  }
  return solution;
}

std::vector<Vector> normal_equations(const Residuals& residuals, const Vector& errors, const Vector& values,
                                     const std::vector<Unknown>& unknowns) {
  constexpr double difference_step = 0.02;
  const size_t size = values.size();
  std::vector<Vector> slopes;
  for (size_t i = 0; i < size; ++i) {
    Vector shifted = values;
    shifted[i] += difference_step;
    Vector& slope = slopes.emplace_back(residuals(shifted));
    for (size_t k = 0; k < errors.size(); ++k) {
      slope[k] = (slope[k] - errors[k]) / difference_step;
    }
  }
  std::vector rows(size, Vector(size + 1));
  for (size_t i = 0; i < size; ++i) {
    for (size_t k = 0; k < errors.size(); ++k) {
      const double weighted = slopes[i][k] / std::hypot(errors[k], noise);
      for (size_t j = 0; j < size; ++j) {
        rows[i][j] += weighted * slopes[j][k];
      }
      rows[i][size] -= weighted * errors[k];
    }
    const double stiffness = 2 * prior_weight / std::pow(unknowns[i].spread, 2);
    rows[i][i] += stiffness;
    rows[i][size] -= stiffness * (values[i] - unknowns[i].expected);
  }
  return rows;
}

}  // namespace

Fit fit_robustly(const Residuals& residuals, const std::vector<Unknown>& unknowns) {
  Fit fit;
  for (const Unknown& unknown : unknowns) {
    fit.values.push_back(unknown.start);
  }
  Vector errors = residuals(fit.values);
  fit.loss = loss_of(errors, fit.values, unknowns);
  double damping = 1;
  for (int round = 0; round < most_rounds; ++round) {
    const std::vector<Vector> equations = normal_equations(residuals, errors, fit.values, unknowns);
    const double loss_before = fit.loss;
    while (fit.loss == loss_before && damping < most_damping) {
      std::vector<Vector> damped = equations;
      for (size_t i = 0; i < damped.size(); ++i) {
        damped[i][i] += damping;
      }
      Vector values = solve(std::move(damped));
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = fit.values[i] + std::clamp(values[i], -1.0, 1.0);
      }
      Vector next_errors = residuals(values);
      if (const double loss = loss_of(next_errors, values, unknowns); loss < fit.loss) {
        fit = {std::move(values), loss};
        errors = std::move(next_errors);
      }
      damping *= fit.loss < loss_before ? damping_decrease : damping_increase;
    }
    if (fit.loss > loss_before * (1 - least_improvement)) {
      break;
    }
  }
  return fit;
}

}  // namespace braid::planner

#include "cli/verify/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace braid::cli {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

double relative(double difference, double size) {
  if (difference == 0) {
    return 0;
  }
  return std::isnan(difference / size) ? infinity : difference / size;
}

template <class T, class Difference>
double largest_difference(const std::vector<T>& expected, const std::vector<T>& actual,
                          const Difference& difference) {
  if (expected.size() != actual.size()) {
    return infinity;
  }
  double largest = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    largest = std::max(largest, difference(expected[i], actual[i]));
  }
  return largest;
}

double number_difference(double expected, double actual) {
  return relative(std::abs(actual - expected), std::abs(expected));
}

double norm_of(const at::Tensor& x) { return x.to(at::kDouble).norm().item<double>(); }

double tensor_difference(const ModelSpec& spec, const parallel::Shards& expected,
                         const parallel::Shards& actual) {
  if (std::ssize(expected) != spec.bucket_count() || actual.size() != expected.size()) {
    return infinity;
  }
  double whole = 0;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    if (!spec.buckets[bucket].is_frozen) {
      whole = std::hypot(whole, norm_of(expected[bucket]));
    }
  }
  double largest = 0;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    if (!expected[bucket].defined() && !actual[bucket].defined()) {
      continue;
    }
    for (const parallel::Piece& piece : parallel::bucket_pieces(spec, bucket, {})) {
      const at::Tensor wanted = parallel::view_of(expected[bucket], piece, piece.area);
      const double difference = norm_of(parallel::view_of(actual[bucket], piece, piece.area).sub(wanted));
      largest = std::max(largest, relative(difference, std::max(norm_of(wanted), whole / 1000)));
    }
  }
  return largest;
}

}  // namespace

double Differences::largest() const { return std::max({loss, validation_loss, gradient, weights}); }

std::string to_string(const Differences& differences) {
  return fmt::format("loss {:.0e}, validation loss {:.0e}, gradients {:.0e}, final weights {:.0e}",
                     differences.loss, differences.validation_loss, differences.gradient,
                     differences.weights);
}

Differences compare(const ModelSpec& spec, const Record& expected, const Record& actual) {
  const auto tensors = [&](const parallel::Shards& a, const parallel::Shards& b) {
    return tensor_difference(spec, a, b);
  };
  return {.loss = std::max(largest_difference(expected.losses, actual.losses, number_difference),
                           largest_difference(expected.routing, actual.routing, number_difference)),
          .validation_loss =
              largest_difference(expected.validation_losses, actual.validation_losses, number_difference),
          .gradient = std::max(largest_difference(expected.gradients, actual.gradients, tensors),
                               largest_difference(expected.grad_norms, actual.grad_norms, number_difference)),
          .weights = tensors(expected.weights, actual.weights)};
}

}  // namespace braid::cli

#include "kernels/cpu/convolution_plan.h"

#include <numeric>

namespace braid::kernels::cpu {
namespace {

// Along one side, the inputs of a phase and the taps that reach them.
struct PhaseSide {
  std::vector<int64_t> taps;
  std::vector<int64_t> inputs;
  std::vector<int64_t> first_outputs;  // For each input, the output that meets the first of the taps.
};

// Output o reads input o × stride + tap - padding.
std::vector<PhaseSide> phase_sides(const ConvolutionShape& shape, int64_t inputs) {
  // The remainders that no tap has share the last phase, whose results are zero.
  std::vector<PhaseSide> sides(std::min(shape.stride, shape.size + 1));
  for (int64_t tap = shape.size - 1; tap >= 0; --tap) {
    sides[tap % shape.stride].taps.push_back(tap);
  }
  for (int64_t input = 0; input < inputs; ++input) {
    PhaseSide& side = sides[std::min((input + shape.padding()) % shape.stride, shape.size)];
    side.inputs.push_back(input);
    side.first_outputs.push_back(side.taps.empty() ? 0
                                                   : (input + shape.padding() - side.taps[0]) / shape.stride);
  }
  return sides;
}

Walk walk_over(const PaddedImage& source, int64_t rows, int64_t columns) {
  return {.runs = rows, .run_step = source.line(), .length = columns * source.words, .step = 1};
}

}  // namespace

ConvolutionPlan forward_plan(const ConvolutionShape& shape, int64_t per_word) {
  ConvolutionPlan plan{.source = shape.input(per_word),
                       .taps = std::vector<int64_t>(shape.size * shape.size)};
  std::iota(plan.taps.begin(), plan.taps.end(), 0);
  ConvolutionPlan::Phase& all = plan.phases.emplace_back();
  all.walk = walk_over(plan.source, shape.size, shape.size);
  all.windows.reserve(shape.pixels());
  for (int64_t y = 0; y < shape.output_side(shape.height); ++y) {
    for (int64_t x = 0; x < shape.output_side(shape.width); ++x) {
      all.windows.push_back(
          {plan.source.offset(y * shape.stride - shape.padding(), x * shape.stride - shape.padding()),
           std::ssize(all.windows)});
    }
  }
  return plan;
}

ConvolutionPlan input_gradient_plan(const ConvolutionShape& shape, int64_t per_word) {
  ConvolutionPlan plan{.source = shape.output(per_word)};
  for (const PhaseSide& down : phase_sides(shape, shape.height)) {
    for (const PhaseSide& across : phase_sides(shape, shape.width)) {
      ConvolutionPlan::Phase& phase = plan.phases.emplace_back();
      phase.first_tap = std::ssize(plan.taps);
      phase.walk = walk_over(plan.source, std::ssize(down.taps), std::ssize(across.taps));
      for (const int64_t row : down.taps) {
        for (const int64_t column : across.taps) {
          plan.taps.push_back(row * shape.size + column);
        }
      }
      for (size_t y = 0; y < down.inputs.size(); ++y) {
        for (size_t x = 0; x < across.inputs.size(); ++x) {
          phase.windows.push_back({plan.source.offset(down.first_outputs[y], across.first_outputs[x]),
                                   down.inputs[y] * shape.width + across.inputs[x]});
        }
      }
    }
  }
  return plan;
}

}  // namespace braid::kernels::cpu

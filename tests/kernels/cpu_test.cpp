// The parts of the CPU kernels that a processor's own path may never reach.
#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <random>

#include "kernels/cpu/amx.h"
#include "kernels/cpu/attention_tasks.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/narrow.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/tile_product.h"
#include "kernels/cpu/winograd_convolution.h"
#include "kernels/kernels.h"
#include "kernels/reference.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// Here the compiler builds wide vectors from narrow ones, so this runs on any processor.
TEST(TileProduct, IsRightAtEveryRegisterWidth) {
  const Tensor a = at::randn({6, 64});
  const Tensor b = at::randn({6, 96});
  for (const auto product :
       {&cpu::tile_product<cpu::FloatMultiplier<4>, true>, &cpu::tile_product<cpu::FloatMultiplier<8>, true>,
        &cpu::tile_product<cpu::FloatMultiplier<16>, true>}) {
    const Tensor c = at::ones({64, 96});
    product({c.data_ptr<float>(), 96}, cpu::Matrix{a.data_ptr<float>(), 64}.transposed(),
            {b.data_ptr<float>(), 96}, {64, 96, 6});
    EXPECT_LE(error_of(c, exact(a).t().mm(exact(b)).add(1)), 1e-6);
  }
}

// AMX's instructions as Intel's manual describes them.
struct SimulatedAmx {
  static constexpr int side = cpu::amx_side;
  static inline std::array<std::array<std::array<cpu::Bf16, size_t{2} * side>, side>, 8> tiles;

  template <int Tile>
  static void zero() {
    tiles[Tile] = {};
  }
  template <int Tile>
  static void load(cpu::Matrix from) {
    for (int row = 0; row < side; ++row) {
      std::memcpy(static_cast<void*>(&tiles[Tile][row]), from.row(row), side * sizeof(float));
    }
  }
  template <int Tile>
  static void store(cpu::Matrix to) {
    for (int row = 0; row < side; ++row) {
      std::memcpy(to.row(row), &tiles[Tile][row], side * sizeof(float));
    }
  }
  template <int Sums, int Left, int Right>
  static void add_product() {
    std::array<float, size_t{side} * side> sums{};
    store<Sums>({sums.data(), side});
    for (int row = 0; row < side; ++row) {
      for (int column = 0; column < side; ++column) {
        for (int k = 0; k < 2 * side; ++k) {
          sums[row * side + column] += tiles[Left][row][k] * tiles[Right][k / 2][2 * column + k % 2];
        }
      }
    }
    load<Sums>({sums.data(), side});
  }
};

TEST(AmxProduct, IsRightOnSimulatedTilesWithEitherLayoutOfItsLeftOperand) {
  const Tensor a = at::randn({64, 96}).to(at::kBFloat16);
  const Tensor b = at::randn({96, 96}).to(at::kBFloat16);
  const Tensor left = a.view(at::kFloat);
  const Tensor turned = left.t().contiguous();
  const Tensor right = b.t().contiguous().view(at::kFloat).t().contiguous();
  const Tensor c = at::randn({64, 96});
  const auto matrix = [](const Tensor& words) {
    return cpu::Matrix{words.data_ptr<float>(), words.stride(0)};
  };
  cpu::amx_product<SimulatedAmx, false>(matrix(c), matrix(left), matrix(right), {64, 96, 48});
  EXPECT_LE(error_of(c, exact(a).mm(exact(b))), 1e-6);
  cpu::amx_product<SimulatedAmx, true>(matrix(c), matrix(turned).transposed(), matrix(right), {64, 96, 48});
  EXPECT_LE(error_of(c, exact(a).mm(exact(b)).mul(2)), 1e-6);
}

TEST(AttentionTasks, CoverEachGroupOnceAndGiveALongSequenceItsShareOfTheThreads) {
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    std::vector<int64_t> costs(1 + random() % 12);
    std::ranges::generate(costs, [&] { return random() % 4 == 0 ? 0 : 1 << random() % 16; });
    const auto threads = static_cast<int>(1 + random() % 128);
    const auto tasks = cpu::attention_tasks(costs, threads);
    ASSERT_LE(std::ssize(tasks), threads);
    std::vector<double> covered(costs.size());
    for (size_t thread = 0; thread < tasks.size(); ++thread) {
      double cost = 0;
      for (const auto& [group, part] : tasks[thread]) {
        covered[group] += 1.0 / part.parts;
        cost += static_cast<double>(costs[group]) / part.parts;
        // The parts find each other's sums by the threads' numbers, and no later task overwrites them.
        ASSERT_TRUE(part.parts == 1 || tasks[thread].back().group == group);
        ASSERT_TRUE(part.parts == 1 || tasks[thread - part.index].back().group == group);
      }
      ASSERT_LE(cost * threads, 3.0 * static_cast<double>(std::reduce(costs.begin(), costs.end())));
    }
    for (const double share : covered) {
      ASSERT_NEAR(share, 1, 1e-9);
    }
  }
}

TEST(AttentionTasks, LeaveNoThreadIdleWhereSharesFallJustShortOfAWholeThread) {
  EXPECT_EQ(cpu::attention_parts({51, 49}, 4), (std::vector{2, 2}));
  EXPECT_EQ(cpu::attention_parts({10, 0, 39, 1}, 8), (std::vector{1, 1, 6, 1}));
  EXPECT_EQ(cpu::attention_tasks({105, 105, 105, 105, 100, 100, 100, 100}, 16).size(), 16);
}

TEST(RowLoops, ExponentiateAndRoundAsTheScalarCodeDoes) {
  const Tensor x = at::cat({at::linspace(-86, 30, 4001), at::tensor({-88.F, -1e30F, -INFINITY, 0.F})});
  const Tensor y = at::empty_like(x);
  const Tensor narrow = at::empty_like(x, at::kBFloat16);
  cpu::run(x, 1, [&](auto target, Share /*share*/) {
    cpu::for_each(target, x.numel(), [&](auto at) {
      store(y.data_ptr<float>(), at, fast_exp(load(x.data_ptr<float>(), at)));
      store(static_cast<cpu::Bf16*>(narrow.data_ptr()), at, load(x.data_ptr<float>(), at));
    });
  });
  const Tensor errors = exact(y).div(exact(x).exp()).sub(1).abs().div(exact(x).abs().add(3));
  EXPECT_LE(errors.slice(0, 0, 4001).max().item<double>(), 1e-7);
  EXPECT_TRUE(y.slice(0, 4001).equal(at::tensor({0.F, 0.F, 0.F, 1.F})));
  EXPECT_TRUE(narrow.equal(x.to(at::kBFloat16)));
}

TEST(WinogradConvolution, IsRightAtTheWidestRegistersWithAStripHalfFull) {
  const cpu::WinogradSizes sizes{
      {.inputs = 32, .outputs = 48, .height = 6, .width = 10, .size = 3, .stride = 1, .strip = 32}};
  const Tensor x = at::randn({5, 32, 6, 10});
  const Tensor filters = at::randn({48, 32, 3, 3});
  const Tensor side = at::tensor({1.F, 0.F, 0.F, .5F, .5F, .5F, .5F, -.5F, .5F, 0.F, 0.F, 1.F}).view({4, 3});
  const Tensor strips = at::constant_pad_nd(filters, {0, 0, 0, 0, 0, 0, 0, 16}).unflatten(0, {2, 32});
  const Tensor terms = at::einsum("ay,bx,soiyx->absio", {side, side, strips}).contiguous();
  const Tensor workspace = at::randn({sizes.workspace_floats()});
  const cpu::WinogradConvolution<cpu::FloatMultiplier<16>> convolution(sizes, workspace.data_ptr<float>());

  const Tensor y = at::randn({5, 48, 6, 10});
  const cpu::Images<float> inputs{x.data_ptr<float>(), 32, 60};
  const cpu::Images<float> outputs{y.data_ptr<float>(), 48, 60};
  convolution.forward(outputs, inputs, terms.data_ptr<float>(), {0, 5});
  EXPECT_LE(error_of(y, Kernels().convolve(exact(x), exact(filters), 1)), 1e-6);
  const Tensor sums = terms.new_zeros(terms.sizes());
  convolution.add_filter_gradient(sums.data_ptr<float>(), outputs, inputs, {0, 5});
  EXPECT_LE(error_of(at::einsum("ay,bx,absio->soiyx", {side, side, sums}).flatten(0, 1).narrow(0, 0, 48),
                     Kernels().convolve_backward(exact(y), exact(x), exact(filters), 1, false).filters),
            1e-6);
}

void expect_library_products() {
  for (const auto& [rows, in, out] :
       {std::tuple(1, 1, 1), {1, 40, 33}, {9, 1, 5}, {7, 33, 1}, {67, 129, 45}, {790, 800, 810}}) {
    SCOPED_TRACE(testing::Message() << rows << " x " << in << " x " << out);
    const Tensor x = at::randn({rows, in});
    const Tensor weight = at::randn({out, in});
    const Tensor bias = at::randn({out});
    const Tensor y = at::randn({rows, out});
    cpu::product(y, x, weight.t(), {.bias = bias});
    EXPECT_LE(error_of(y, exact(x).mm(exact(weight).t()).add(exact(bias))), 3e-6);
    const Tensor before = exact(weight);
    cpu::product(weight, y.t(), x, {.accumulate = true});
    EXPECT_LE(error_of(weight, before.add(exact(y).t().mm(exact(x)))), 3e-6);
    cpu::product(x, y, weight, {});
    EXPECT_LE(error_of(x, exact(y).mm(exact(weight))), 3e-6);
  }
}

TEST(TunedKernelsLibrary, MultipliesInEveryLayout) {
  for (const int threads : {3, 1}) {
    at::set_num_threads(threads);
    expect_library_products();
  }
}

TEST(Fp16, ConvertsEveryValueAndEveryTieAsLibTorchDoes) {
  const auto expect_same_rounding = [](float value) {
    cpu::Fp16 narrow{};
    narrow = value;
    ASSERT_EQ(std::bit_cast<uint16_t>(narrow), c10::Half(value).x) << value;
  };
  for (int pattern = 0; pattern < 65536; ++pattern) {
    const auto bits = static_cast<uint16_t>(pattern);
    const float value = c10::Half(bits, c10::Half::from_bits());
    const float widened = std::bit_cast<cpu::Fp16>(bits);
    ASSERT_TRUE(widened == value || (std::isnan(widened) && std::isnan(value))) << pattern;
    if (!std::isfinite(value)) {
      continue;
    }
    const float next = c10::Half(bits + 1, c10::Half::from_bits());
    const float tie = std::isinf(next) ? std::copysign(65520.0F, value) : (value + next) / 2;
    for (const float near : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      expect_same_rounding(near);
    }
  }
  for (const float beyond : {1e5F, -1e30F, INFINITY, NAN}) {
    expect_same_rounding(beyond);
  }
}

}  // namespace
}  // namespace braid::kernels

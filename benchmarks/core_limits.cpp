// Prints, as JSON, what one core's instructions and memory allow: operations a second in a loop of nothing
// but multiplications, and bytes a second in a pass over more memory than the caches hold.
//
//   core_limits fp32|bf16
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/cpu/amx.h"
#include "kernels/cpu/dispatch.h"
#include "support/stopwatch.h"
#include "support/units.h"

namespace braid::kernels::cpu {
namespace {

constexpr int repeats = 100'000;

// `work` gives the amount that it has done.
template <class Work>
double median_rate(const Work& work) {
  std::vector<double> rates;
  for (const Stopwatch all; all.seconds() < 0.25;) {
    const Stopwatch one;
    const double amount = work();
    rates.push_back(amount / one.seconds());
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

template <class Multiplier>
double multiply_registers() {
  using Vector = typename Multiplier::Vector;
  constexpr int count = Multiplier::lanes == 16 ? 24 : 12;
  static std::array<float, size_t{count} * Multiplier::lanes> memory{};
  auto* kept = reinterpret_cast<Vector*>(memory.data());
  const float word = memory.back();
  Vector sums[count];  // NOLINT(modernize-avoid-c-arrays): a template argument loses attributes.
#pragma GCC unroll 24
  for (int i = 0; i < count; ++i) {
    sums[i] = kept[i];
  }
  for (int repeat = 0; repeat < repeats; ++repeat) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      // With a constant factor, the compiler would multiply only once.
      Multiplier::add(&sum, &word, &sum);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < count; ++i) {
    kept[i] = sums[i];
  }
  return 2.0 * repeats * count * Multiplier::lanes * Multiplier::per_word;
}

#if defined(__x86_64__)
double multiply_tiles() {
  Amx::configure();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    Amx::add_product<0, 4, 6>();
    Amx::add_product<1, 4, 7>();
    Amx::add_product<2, 5, 6>();
    Amx::add_product<3, 5, 7>();
  }
  Amx::release();
  return 2.0 * repeats * 4 * amx_side * amx_side * 2 * amx_side;
}
#endif

template <class T>
double instruction_rate() {
#if defined(__x86_64__)
  if (std::is_same_v<T, Bf16> && multiplies_tiles()) {
    return median_rate(multiply_tiles);
  }
#endif
  return median_rate([] {
    double operations = 0;
    detail::with_best<T>(
        [&]<class Target>(Target /*target*/, Share /*share*/) {
          operations = multiply_registers<typename Target::Multiplier>();
        },
        {});
    return operations;
  });
}

// Each byte is read and written. Every core does this at once, so with many, each needs less to overflow the
// caches.
double bandwidth() {
  std::vector<float> values(std::max<int64_t>(16, 512 / std::max(2U, std::thread::hardware_concurrency())) *
                            mebibyte / sizeof(float));
  return median_rate([&] {
    detail::with_best<float>(
        [&](auto target, Share /*share*/) {
          for_each(target, std::ssize(values),
                   [data = values.data()](auto at) { store(data, at, load(data, at) + 1); });
        },
        {});
    return 2.0 * static_cast<double>(values.size() * sizeof(float));
  });
}

}  // namespace
}  // namespace braid::kernels::cpu

int main(int argc, char** argv) {
  using namespace braid::kernels::cpu;
  const std::string_view precision = argc == 2 ? argv[1] : "";
  if (precision != "fp32" && precision != "bf16") {
    std::fputs("usage: core_limits fp32|bf16\n", stderr);
    return 2;
  }
  const double operations = precision == "bf16" ? instruction_rate<Bf16>() : instruction_rate<float>();
  fmt::print("{{\"instructions\": {}, \"bandwidth\": {}}}\n", operations, bandwidth());
}

#include "kernels/cpu/memory_pool.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <gtest/gtest.h>

#include "support/random.h"
#include "support/units.h"

namespace braid::kernels {
namespace {

at::Tensor bytes(int64_t count) { return at::empty({count}, at::kByte); }

TEST(MemoryPool, ReusesFreedNeighboursForALargerTensor) {
  memory_pool::trim();
  std::vector<at::Tensor> small{bytes(40 * mebibyte), bytes(40 * mebibyte), bytes(40 * mebibyte)};
  const int64_t resident = memory_pool::usage().resident_bytes;
  small.clear();
  const at::Tensor large = bytes(110 * mebibyte);
  EXPECT_EQ(memory_pool::usage().resident_bytes, resident);
}

TEST(MemoryPool, ReturnsGapsRatherThanGrowPastItsCap) {
  memory_pool::trim();
  const int64_t cap = memory_pool::usage().resident_bytes + 130 * mebibyte;
  memory_pool::set_cap(cap);
  at::Tensor gap = bytes(80 * mebibyte);
  const at::Tensor wall = bytes(20 * mebibyte);
  gap.reset();
  const at::Tensor too_large_for_the_gap = bytes(100 * mebibyte);
  EXPECT_LE(memory_pool::usage().resident_bytes, cap);
  memory_pool::set_cap(INT64_MAX);
}

TEST(MemoryPool, KeepsLiveTensorsIntactThroughChurnAndTrims) {
  const int64_t used = memory_pool::usage().used_bytes;
  std::vector<at::Tensor> slots(16);
  for (int round = 0; round < 400; ++round) {
    const RandomKey key = RandomKey(3).with(round);
    const int64_t slot = key.below(16);
    if (slots[slot].defined()) {
      ASSERT_TRUE(slots[slot].eq(slot + 1).all().item<bool>());
    }
    slots[slot] = at::full({1 + key.with(1).below(5 * mebibyte)}, slot + 1, at::kByte);
    if (round % 7 == 0) {
      memory_pool::trim();
    }
  }
  slots.clear();
  EXPECT_EQ(memory_pool::usage().used_bytes, used);
}

}  // namespace
}  // namespace braid::kernels

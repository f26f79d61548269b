#include <ATen/Context.h>
#include <gtest/gtest.h>

#include "kernels/cpu/memory_pool.h"

namespace {

// Now and then a lone sum of random terms all but cancels, and no rounding is close to that.
class SameNumbersEachTime : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { at::manual_seed(1); }
};

}  // namespace

int main(int argc, char** argv) {
  braid::kernels::memory_pool::install();
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new SameNumbersEachTime);
  return RUN_ALL_TESTS();
}

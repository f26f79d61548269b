#include <gtest/gtest.h>

#include "kernels/cpu/memory_pool.h"

int main(int argc, char** argv) {
  braid::memory_pool::install();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}

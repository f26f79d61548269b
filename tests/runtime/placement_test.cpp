#include "runtime/engine/placement.h"

#include "helpers.h"

namespace braid::runtime {
namespace {

using Indices = std::vector<int>;

// A process for each rank, seeing these GPUs.
std::vector<RankDevices> processes(const std::vector<std::vector<std::string>>& views) {
  std::vector<RankDevices> seats;
  seats.reserve(views.size());
  for (const auto& uuids : views) {
    seats.push_back({"node", std::to_string(seats.size()), {uuids, "no driver"}});
  }
  return seats;
}

Indices assigned(const std::vector<std::vector<std::string>>& views) {
  return assign_gpus(processes(views), config::DeviceChoice::automatic);
}

TEST(DeviceAssignment, RanksTakeTheGpusThatTheySeeInOrder) {
  EXPECT_EQ(assigned({{"a", "b", "c"}, {"a", "b", "c"}}), (Indices{0, 1}));
  EXPECT_EQ(assigned({{"a", "b"}, {"x", "y"}, {"a", "b"}, {"x", "y"}}), (Indices{0, 0, 1, 1}))
      << "two nodes, mapped in turn";
}

TEST(DeviceAssignment, ARankThatSeesOneGpuUsesIt) {
  EXPECT_EQ(assigned({{"a"}, {"b"}, {"c"}}), (Indices{0, 0, 0}));
}

TEST(DeviceAssignment, TwoProcessesOnOneGpuAreRefusedWhateverItsNumber) {
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"ranks 0 and 2 would share a", "2 GPUs"},
                         [] { assigned({{"a", "b"}, {"a", "b"}, {"a", "b"}}); }));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"ranks 1 and 2 would share b"},
                         [] { assigned({{"a", "b"}, {"a", "b"}, {"b"}}); }));
}

TEST(DeviceAssignment, ThreadsOfOneProcessShareAGpu) {
  const RankDevices thread{"node", "one process", {{"a", "b"}, ""}};
  EXPECT_EQ(assign_gpus({thread, thread, thread}, config::DeviceChoice::cuda), (Indices{0, 0, 0}));
}

TEST(DeviceAssignment, CpusAreUsedOnlyIfAskedForOrIfNoRankHasAGpu) {
  EXPECT_EQ(assigned({{}, {}}), Indices());
  EXPECT_EQ(assign_gpus(processes({{"a"}, {"a"}}), config::DeviceChoice::cpu), Indices());
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"some ranks have GPUs", "rank 1 on node", "no driver"},
                         [] { assigned({{"a"}, {}}); }));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"train.device", "no driver"},
                         [] { assign_gpus(processes({{}}), config::DeviceChoice::cuda); }));
}

}  // namespace
}  // namespace braid::runtime

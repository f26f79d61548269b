#include "cli/netbench/netbench.h"

#include <gtest/gtest.h>

#include "cli/doctor/doctor.h"
#include "parallel/comm/in_process.h"
#include "support/error.h"

namespace braid::cli {
namespace {

// Flips a bit of each large array of floats that this rank receives.
class CorruptingCommunicator : public parallel::Communicator {
 public:
  explicit CorruptingCommunicator(std::unique_ptr<parallel::Communicator> inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  parallel::Work all_reduce(const at::Tensor& data) override {
    return corrupt(inner_->all_reduce(data), data);
  }
  parallel::Work reduce_scatter(const at::Tensor& data) override {
    return corrupt(inner_->reduce_scatter(data), data.chunk(size())[rank()]);
  }
  parallel::Work all_gather(const at::Tensor& data) override {
    return corrupt(inner_->all_gather(data), data);
  }
  parallel::Work exchange(const std::vector<parallel::Message>& sends,
                          const std::vector<parallel::Message>& receives) override {
    return corrupt(inner_->exchange(sends, receives),
                   receives.empty() ? at::Tensor() : receives.front().data);
  }
  std::unique_ptr<parallel::Communicator> subgroup(const std::vector<int>& ranks) override {
    return std::make_unique<CorruptingCommunicator>(inner_->subgroup(ranks));
  }
  std::unique_ptr<parallel::Communicator> on_channel(parallel::Channel channel) override {
    return inner_->on_channel(channel);
  }

 private:
  static parallel::Work corrupt(const parallel::Work& transfer, const at::Tensor& data) {
    transfer.wait();
    if (data.defined() && data.scalar_type() == at::kFloat && data.numel() > 100) {
      static_cast<uint32_t*>(data.data_ptr())[77] ^= 1U;
    }
    return {};
  }

  std::unique_ptr<parallel::Communicator> inner_;
};

// Runs a command on three ranks, of which the last corrupts data. Returns their output, followed by their
// error.
std::string with_a_fault(const std::function<void(parallel::Communicator&)>& command) {
  testing::internal::CaptureStdout();
  std::string error;
  try {
    parallel::run_in_process(3, [&](parallel::Communicator& world) {
      if (world.rank() < 2) {
        return command(world);
      }
      CorruptingCommunicator faulty(world.subgroup({0, 1, 2}));
      command(faulty);
    });
  } catch (const Error& thrown) {
    EXPECT_EQ(thrown.status(), ExitStatus::failed);
    error = thrown.what();
  }
  return testing::internal::GetCapturedStdout() + error;
}

void expect_in(const std::string& text, const std::string& words) {
  EXPECT_NE(text.find(words), std::string::npos) << text;
}

constexpr int64_t message_bytes = 12 * kibibyte;

TEST(Netbench, CountsOneFlippedBitAsWrongInEveryCollective) {
  for (const auto& entry : benchmark_names) {
    const std::string text = with_a_fault([&](parallel::Communicator& world) {
      netbench({.kind = entry.first, .min_bytes = message_bytes, .max_bytes = message_bytes, .rounds = 1},
               world);
    });
    expect_in(text, "# Out of bounds values : 2 FAILED");
    expect_in(text, "2 values came out wrong");
  }
}

TEST(Netbench, NamesTheFaultyLinksAndNoOthers) {
  const std::string text = with_a_fault([](parallel::Communicator& world) {
    netbench({.max_bytes = message_bytes, .rounds = 1, .by_pairs = true}, world);
  });
  expect_in(text, "# Faulty link: rank-0 to rank-2\n# Faulty link: rank-1 to rank-2\n");
  expect_in(text, "2 values came out wrong");
}

TEST(Doctor, FailsOnAWrongSum) {
  const std::string text = with_a_fault([](parallel::Communicator& world) { doctor(".", world); });
  expect_in(text, "problem  all-reduce: a sum over 3 ranks on CPUs has 1 wrong value");
  expect_in(text, "the doctor found 1 problem");
}

}  // namespace
}  // namespace braid::cli

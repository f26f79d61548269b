#include "launch/net/codec.h"

#include <gtest/gtest.h>

#include "launch/agent/agent_config.h"

namespace braid::launch {
namespace {

AgentReport sample_report() {
  const std::string not_utf8("\0\xff\xc3(", 4);
  return {
      .node = {.name = "name", .id = "id", .endpoint = {"::1", 7}},
      .history = {.policy = {.wait_seconds = 0.1}, .last = {.number = int64_t{1} << 40}},
      .standby = StandbyWorkers{.traits = {.data_files = {{not_utf8, {not_utf8}}}}, .addresses = {not_utf8}},
      .outcomes = {{.kind = WorkerOutcome::Kind::stopped, .status = -1}}};
}

TEST(Codec, AMessageSurvivesARoundTripWithBytesThatAreNotUtf8) {
  const ToCoordinator message =
      decode<ToCoordinator>(encode(ToCoordinator(sample_report()))).value_or(ToCoordinator());
  EXPECT_TRUE(std::get<AgentReport>(message) == sample_report());
}

TEST(Codec, TruncatedOrExtendedBytesAreRejected) {
  const std::string bytes = encode(ToCoordinator(sample_report()));
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_FALSE(decode<ToCoordinator>(bytes.substr(0, length)));
  }
  EXPECT_FALSE(decode<ToCoordinator>(bytes + '\0'));
  EXPECT_FALSE(
      decode<ToCoordinator>("\xdd\xff\xff\xff\xff"));  // It claims to be an array of four billion values.
}

TEST(Codec, AnotherTypeOrAnUnknownAlternativeIsRejected) {
  EXPECT_FALSE(decode<ToWorker>(encode(ToCoordinator(sample_report()))));
  EXPECT_FALSE(decode<ToCoordinator>(encode(ConsoleCommand(Leave()))));
  EXPECT_TRUE(decode<ConsoleCommand>(encode(ConsoleCommand(Leave()))));
}

TEST(Codec, DeepNestingIsRejectedWithoutOverflowingTheStack) {
  constexpr size_t depth = 1'000'000;
  EXPECT_FALSE(decode<ToCoordinator>(std::string(depth, '\x91') + '\0'));
  std::string maps;
  for (size_t level = 0; level < depth; ++level) {
    maps += "\x81\xa1k";
  }
  EXPECT_FALSE(decode<ToCoordinator>(maps + '\0'));
}

}  // namespace
}  // namespace braid::launch

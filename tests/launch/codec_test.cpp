#include <gtest/gtest.h>

#include "launch/net/codec.h"
#include "launch/rendezvous/protocol.h"

namespace braid {
namespace {

TEST(Codec, AMessageComesBackWholeOrNotAtAll) {
  Report report{.node = {"name", "id", {"::1", 7}},
                .standby = Standby{"crew", {{{"key", "value"}}}, {{"\0a", 2}}}};
  report.history.failures = {{"name", 2}};
  const std::string bytes = encode(Upward(report));
  const Report back = std::get<Report>(decode<Upward>(bytes).value_or(Upward()));
  EXPECT_EQ(back.standby.value_or(Standby()).addresses, std::vector{std::string("\0a", 2)});
  EXPECT_EQ(back.history.failures, report.history.failures);
  EXPECT_EQ(encode(Upward(back)), bytes);
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_FALSE(decode<Upward>(bytes.substr(0, length)));
  }
  EXPECT_FALSE(decode<std::vector<std::string>>(std::string(64, '\xff')));
}

}  // namespace
}  // namespace braid

#include <gtest/gtest.h>

#include "launch/net/codec.h"
#include "launch/net/seal.h"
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

struct Conversation {
  Conversation(const std::string& callers_token, const std::string& hosts_token)
      : caller({callers_token}, /*has_dialled=*/true), host({hosts_token}, /*has_dialled=*/false) {
    EXPECT_FALSE(caller.accept_greeting(host.greeting()));
    EXPECT_FALSE(host.accept_greeting(caller.greeting()));
  }

  Seal caller;
  Seal host;
};

TEST(Seal, AFrameOpensOnlyOnceUnchangedAndAtTheOtherEndOfItsOwnConnection) {
  Conversation talk("secret", "secret");
  const std::string frame = talk.caller.wrap("stop");
  EXPECT_EQ((talk.caller.greeting() + frame).find("secret"), std::string::npos);
  EXPECT_FALSE(Conversation("secret", "secret").host.unwrap(frame));
  EXPECT_FALSE(Seal(talk.caller).unwrap(frame));
  for (size_t place = 0; place < frame.size(); ++place) {
    std::string changed = frame;
    changed[place] ^= 1;
    EXPECT_FALSE(Seal(talk.host).unwrap(changed));
  }
  EXPECT_EQ(talk.host.unwrap(frame), "stop");
  EXPECT_FALSE(talk.host.unwrap(frame));
}

TEST(Seal, AnotherTokenOpensNothing) {
  Conversation talk("guess", "secret");
  EXPECT_FALSE(talk.host.unwrap(talk.caller.wrap("")));
}

}  // namespace
}  // namespace braid

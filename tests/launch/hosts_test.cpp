#include "helpers.h"
#include "launch/agent/environment.h"
#include "launch/hosts/slurm.h"
#include "launch/rendezvous/backend.h"

namespace braid::launch {
namespace {

using Hosts = std::vector<Host>;

TEST(Hostfile, TakesDeepSpeedsAndOpenMpisForms) {
  const std::string text =
      "# Our machines\nworker-1 slots=4\n\n  10.0.0.2\tslots = 2 max_slots=8  # old\n"
      "bare\nbare\nfd00::1 max-slots=3";
  EXPECT_EQ(parse_hostfile(text, "hosts"),
            (Hosts{{"worker-1", 4}, {"10.0.0.2", 2}, {"bare", 2}, {"fd00::1", 3}}));
}

TEST(Hostfile, AMistakeIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"b slots=-1", "from 0 to"},    {"b slots=two", "\"two\""},
      {"b slot=2", "\"slot=2\""},     {"b 4", "cannot read"},
      {"a slots=2", "listed again"},  {"me@b", "~/.ssh/config"},
      {"b:22", "~/.ssh/config"},      {"-oProxyCommand", "not a host name"},
      {"b slots=1 slots=1", "twice"}, {"b slots=4 max_slots=2", "max_slots is 2"}};
  for (const auto& [line, words] : mistakes) {
    const std::string text = "a slots=1\n" + line;
    EXPECT_TRUE(
        fails_with(ExitStatus::bad_input, {"hosts:2:", words}, [&] { parse_hostfile(text, "hosts"); }));
  }
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"lists no host"}, [] { parse_hostfile("# a\n", "hosts"); }));
}

TEST(Hostfile, LikeDeepSpeedItTakesAHostWithoutSlotsAndTextAfterThem) {
  std::vector<std::string> warnings;
  const Hosts hosts = parse_hostfile("a slots=0\nb slots=4x rack 7", "hosts", &warnings);
  EXPECT_EQ(HostFilter().apply(hosts), (Hosts{{"b", 4}}));
  EXPECT_EQ(warnings, std::vector<std::string>{"hosts:2: ignoring \"x rack 7\" after slots=4"});
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"hosts:1: slots is 0"},
                         [] { parse_hostfile("a slots=0", "hosts"); }));
}

TEST(HostFilter, CountsTakeTheFirstHostsAndSetTheirSlots) {
  const Hosts hosts{{"a", 4}, {"b", 2}, {"c", 1}};
  EXPECT_EQ((HostFilter{.host_count = 2, .slots_per_host = 3}.apply(hosts)), (Hosts{{"a", 3}, {"b", 3}}));
  EXPECT_TRUE(
      fails_with(ExitStatus::bad_input, {"only 3 hosts"}, [&] { HostFilter{.host_count = 4}.apply(hosts); }));
}

TEST(DeepSpeedEnv, IsReadAsAShellWouldAndNeverEchoed) {
  EXPECT_EQ(parse_variables("# Ours\nA=1=2\n\nexport B = \"x y\"\nC=", "env"),
            (std::map<std::string, std::string>{{"A", "1=2"}, {"B", "x y"}, {"C", ""}}));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"env:2: a line must be"},
                         [] { parse_variables("A=1\nsecret", "env"); }));
}

TEST(HostFilter, KeepsWholeHostsAndChosenSlots) {
  const Hosts hosts{{"a", 4}, {"b", 2}, {"c", 1}};
  EXPECT_EQ(HostFilter{.include = "b@a:2,0"}.apply(hosts), (Hosts{{"a", 2, {0, 2}}, {"b", 2}}));
  EXPECT_EQ(HostFilter{.exclude = "a:1@b:0,1"}.apply(hosts), (Hosts{{"a", 3, {0, 2, 3}}, {"c", 1}}));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"\"d\""}, [&] { HostFilter{.include = "d"}.apply(hosts); }));
  EXPECT_TRUE(
      fails_with(ExitStatus::bad_input, {"0 to 1"}, [&] { HostFilter{.exclude = "b:2"}.apply(hosts); }));
  EXPECT_TRUE(
      fails_with(ExitStatus::bad_input, {"no host"}, [&] { HostFilter{.exclude = "a@b@c"}.apply(hosts); }));
}

TEST(Slurm, NodeListsExpandWithTheirZeros) {
  EXPECT_EQ(expand_node_list("gpu[08-10,12],login,r[1-2]n[0-1]"),
            (std::vector<std::string>{"gpu08", "gpu09", "gpu10", "gpu12", "login", "r1n0", "r1n1", "r2n0",
                                      "r2n1"}));
  for (const char* list : {"gpu[1-", "gpu[3-1]", "a,,b", "n[0-99999999999]"}) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"Slurm"}, [&] { expand_node_list(list); }));
  }
}

TEST(EtcdUrl, HasServersAndAJobAndNeverEchoesAPassword) {
  const EtcdUrl url = parse_etcd_url("etcds://a,[::1]:23/run-7");
  EXPECT_TRUE(url.uses_tls);
  EXPECT_EQ(url.servers, (std::vector<Endpoint>{{"a", 2379}, {"::1", 23}}));
  EXPECT_EQ(url.job, "run-7");
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"is a URL with a user's name"},
                         [] { parse_etcd_url("etcd://me:pw@a"); }));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"etcd://host"}, [] { parse_etcd_url("c10d"); }));
}

}  // namespace
}  // namespace braid::launch

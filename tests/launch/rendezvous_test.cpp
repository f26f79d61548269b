// One suite, on the embedded rendezvous and on a real etcd. The agents are simulated, and their sockets are
// real.
#include <fcntl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>

#include "launch/agent/process.h"
#include "launch/rendezvous/coordinator.h"
#include "launch/simulated_agent.h"
#include "support/health.h"
#include "support/sanitizers.h"
#include "support/stopwatch.h"

namespace braid::launch {
namespace {

constexpr int port = 9500;

std::string name_of(int index) { return fmt::format("127.1.{}.{}", index / 200, 1 + index % 200); }

class RendezvousTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    raise_open_file_limit();
    if (GetParam() == "etcd") {
      start_etcd();
    }
  }

  void TearDown() override {
    agents_.clear();
    etcd_.reset();
    std::filesystem::remove_all(folder_);
  }

  void start_etcd() {
    const std::string url = fmt::format("http://127.1.9.1:{}", port);
    const OwnedDescriptor nowhere(::open("/dev/null", O_RDWR | O_CLOEXEC));
    Process& etcd = etcd_.emplace(Process::Spec{
        .command = {"etcd", "--data-dir", folder_, "--listen-client-urls", url, "--advertise-client-urls",
                    url, "--listen-peer-urls", fmt::format("http://127.1.9.2:{}", port), "--election-timeout",
                    "100", "--heartbeat-interval", "10"},
        .streams = {nowhere.number(), nowhere.number(), nowhere.number()}});
    url_ = "etcd" + url.substr(4);
    const auto probe = etcd_backend(url_ + "/probe", {});
    ASSERT_TRUE(run_until([&] { return etcd.poll() || probe->poll({}).holds_lease; }));
    if (etcd.poll() && !environment_variable("CI")) {
      GTEST_SKIP() << "needs etcd";
    }
    ASSERT_FALSE(etcd.poll()) << "etcd has ended";
  }

  void list_hosts(int count, const LaunchPolicy& policy) {
    policy_ = policy;
    for (int index = 0; index < count; ++index) {
      hosts_.push_back({.name = name_of(index), .endpoint = {name_of(index), port}, .node_rank = index});
    }
  }

  void add(int index, const std::string& token = "token") {
    const bool is_unlisted = index >= std::ssize(hosts_);
    const Node node{.name = name_of(index),
                    .id = random_id(),
                    .endpoint = {name_of(index), port},
                    .node_rank = is_unlisted ? no_limit : index};
    agents_.try_emplace(
        index, loop_,
        Rendezvous::Setup{.node = node,
                          .address = node.name,
                          .token = token,
                          .url = url_,
                          .hosts = is_unlisted ? NodeList() : hosts_,
                          .seeds = is_unlisted ? std::vector{hosts_[1].endpoint} : std::vector<Endpoint>(),
                          .history = {policy_},
                          .may_create_job = !is_unlisted},
        traits_);
  }

  void start(int count, const LaunchPolicy& policy) {
    list_hosts(count, policy);
    for (int index = count - 1; index >= 0; --index) {
      add(index);
    }
  }

  // The limit only turns a hang into a failure.
  testing::AssertionResult run_until(const std::function<bool()>& condition) {
    const Stopwatch waited;
    const Subscription checks = loop_.every(0.01, [&] {
      if (condition() || waited.seconds() > 60) {
        loop_.stop();
      }
    });
    loop_.run();
    if (condition()) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << (agents_.empty() ? "" : agents_.begin()->second.notices());
  }

  // Waits until `count` agents train in one new generation, each at its own rank.
  testing::AssertionResult settles_on(int count) {
    std::map<std::string, int> groups;
    const auto result = run_until([&] {
      groups.clear();
      for (const auto& [index, agent] : agents_) {
        if (!agent.is_training()) {
          continue;
        }
        const StartOrder& start = agent.start();
        const bool has_right_rank =
            std::ssize(start.addresses) == count && start.addresses[start.first_rank] == name_of(index);
        groups[start.generation.id] += has_right_rank ? 1 : 0;
      }
      return groups.size() == 1 && groups.begin()->second == count && groups.begin()->first != settled_;
    });
    if (result) {
      settled_ = groups.begin()->first;
    }
    return result;
  }

  testing::AssertionResult all_end_with(int status) {
    return run_until([&] {
      return std::ranges::all_of(agents_, [&](const auto& entry) {
        return entry.second.shutdown().value_or(Shutdown{.status = -1}).status == status;
      });
    });
  }

  EventLoop loop_;
  JobTraits traits_{.can_resume = true};
  std::filesystem::path folder_ = std::filesystem::temp_directory_path() / ("braid-etcd-" + random_id());
  std::optional<Process> etcd_;
  std::string url_;
  LaunchPolicy policy_;
  NodeList hosts_;
  std::map<int, SimulatedAgent> agents_;
  std::string settled_;
};

TEST_P(RendezvousTest, RanksFollowTheHostfileAndAllEndTogether) {
  start(5, {.min_nodes = 2, .max_nodes = 4});
  ASSERT_TRUE(settles_on(4));
  for (auto& [index, agent] : agents_) {
    if (!agent.is_training()) {
      continue;
    }
    EXPECT_EQ(agent.start().generation.number, 1);
    EXPECT_TRUE(std::ranges::is_sorted(agent.start().addresses));
    agent.end_work({});
  }
  EXPECT_TRUE(all_end_with(0));
}

TEST_P(RendezvousTest, NoNodeIsIndispensable) {
  start(5, {.min_nodes = 1, .max_nodes = 5});
  for (int index = 0; index < 4; ++index) {
    ASSERT_TRUE(settles_on(5 - index));
    agents_.erase(index);
  }
  ASSERT_TRUE(settles_on(1));
  EXPECT_EQ(agents_.at(4).start().generation.number, 5);
  add(0);
  EXPECT_TRUE(settles_on(2));
}

TEST_P(RendezvousTest, UnlistedNodesContinueWhenEveryNodeOfTheHostfileHasGone) {
  start(2, {.min_nodes = 1, .max_nodes = 4});
  ASSERT_TRUE(settles_on(2));
  add(2);
  add(3);
  ASSERT_TRUE(settles_on(4));
  agents_.erase(0);
  agents_.erase(1);
  EXPECT_TRUE(settles_on(2));
}

TEST_P(RendezvousTest, EachNodeCanLeaveCleanly) {
  start(3, {.min_nodes = 1, .max_nodes = 3});
  for (int index = 0; index < 2; ++index) {
    ASSERT_TRUE(settles_on(3 - index));
    agents_.at(index).leave();
    ASSERT_TRUE(run_until([&] { return agents_.at(index).shutdown().has_value(); }));
    EXPECT_EQ(agents_.at(index).shutdown().value_or(Shutdown()).kind, Shutdown::Kind::left);
    agents_.erase(index);
  }
  EXPECT_TRUE(settles_on(1));
}

TEST_P(RendezvousTest, TheLastNodeFailsIfItHasNoWorkersToUploadItsCheckpoints) {
  traits_.is_node_local = traits_.has_bucket = true;
  start(1, {.min_nodes = 1, .max_nodes = 2, .stuck_seconds = 1});
  ASSERT_TRUE(settles_on(1));
  agents_.at(0).lose_standby_workers();
  agents_.at(0).leave();
  ASSERT_TRUE(all_end_with(1));
  EXPECT_NE(agents_.at(0).shutdown().value_or(Shutdown()).message.find("no workers were ready to upload"),
            std::string::npos);
}

TEST_P(RendezvousTest, TheCountOfRestartsOutlivesItsCoordinator) {
  start(3, {.min_nodes = 1, .max_nodes = 3, .max_restarts = 1});
  ASSERT_TRUE(settles_on(3));
  agents_.at(2).end_work({.kind = WorkerOutcome::Kind::failure, .status = 1, .message = "the first"});
  for (int index = 0; index < 2; ++index) {
    ASSERT_TRUE(settles_on(3 - index));
    agents_.erase(index);
  }
  ASSERT_TRUE(settles_on(1));
  agents_.at(2).end_work({.kind = WorkerOutcome::Kind::failure, .status = 1, .message = "the second"});
  ASSERT_TRUE(all_end_with(1));
  EXPECT_TRUE(agents_.at(2).shutdown().value_or(Shutdown()).message.starts_with("the second"));
}

TEST_P(RendezvousTest, WhenNoPlanFitsTheSurvivorsTheyWaitForMore) {
  start(3, {.min_nodes = 1, .max_nodes = 3});
  ASSERT_TRUE(settles_on(3));
  agents_.erase(2);
  ASSERT_TRUE(settles_on(2));
  agents_.at(1).end_work({.kind = WorkerOutcome::Kind::needs_more_nodes,
                          .status = 3,
                          .message = "no plan fits",
                          .is_agreed = true});
  ASSERT_TRUE(run_until([&] { return agents_.at(0).notices().ends_with(": no plan fits\n"); }));
  EXPECT_FALSE(agents_.at(0).is_training());
  add(3);
  EXPECT_TRUE(settles_on(3));
}

TEST_P(RendezvousTest, ASlowStartDoesNotUseUpTheWaitForALostNode) {
  list_hosts(2, {.min_nodes = 2, .max_nodes = 3, .wait_seconds = 5});
  add(0);
  ASSERT_TRUE(run_until([&] { return !agents_.at(0).notices().empty(); }));
  add(1);
  agents_.at(1).never_finish_starting();
  const Stopwatch starting;
  ASSERT_TRUE(settles_on(2));
  ASSERT_TRUE(run_until([&] { return starting.seconds() > policy_.wait_seconds; }));
  agents_.erase(1);
  ASSERT_TRUE(run_until([&] { return !agents_.at(0).is_training(); }));
  add(1);
  EXPECT_TRUE(settles_on(2));
}

TEST_P(RendezvousTest, AJoinerThatTheJobCannotStartWithIsExcludedWithoutARestart) {
  start(2, {.min_nodes = 1, .max_nodes = 3, .max_restarts = 0});
  ASSERT_TRUE(settles_on(2));
  add(2);
  agents_.at(2).fail_every_start(
      {.kind = WorkerOutcome::Kind::failure, .status = 1, .message = "a disk has failed", .is_agreed = true});
  ASSERT_TRUE(run_until([&] { return agents_.at(0).notices().find("set aside") != std::string::npos; }));
  EXPECT_TRUE(settles_on(2));
}

TEST_P(RendezvousTest, AHostWithTheWrongTokenNeverTrainsACopyOfItsOwn) {
  start(3, {.min_nodes = 1, .max_nodes = 3});
  ASSERT_TRUE(settles_on(3));
  agents_.erase(0);
  ASSERT_TRUE(settles_on(2));
  add(0, "another");
  ASSERT_TRUE(run_until([&] { return agents_.at(0).shutdown().has_value(); }));
  EXPECT_EQ(agents_.at(0).start().generation.number, 0);
  EXPECT_EQ(agents_.at(1).start().generation.id, settled_);
}

// benchmarks/elastic.py reads the times.
TEST_P(RendezvousTest, HundredsOfNodesSettleAndLoseTheirFirst) {
  // All share one thread, which under a sanitizer cannot serve 256 within their timeouts.
  constexpr int nodes = is_sanitized ? 32 : 256;
  const Stopwatch starting;
  // That thread runs both ends of every TLS handshake, so on a busy machine heartbeats can be seconds late.
  // The first node's loss is still noticed at once, as its connections close.
  start(nodes, {.min_nodes = nodes * 25 / 32, .max_nodes = nodes, .heartbeat_seconds = 30});
  ASSERT_TRUE(settles_on(nodes));
  RecordProperty("start_seconds", std::to_string(starting.seconds()));
  const Stopwatch recovering;
  agents_.erase(0);
  ASSERT_TRUE(settles_on(nodes - 1));
  RecordProperty("recovery_seconds", std::to_string(recovering.seconds()));
}

TEST(Coordinator, NamesTheNodeWhoseWorkersAreSlowUnlessTheJobIsOnOneMachine) {
  const auto notices_about = [](const std::string& name) {
    std::vector<std::string> notices;
    const auto record = [&](const CoordinatorOrder& order) {
      if (const auto* notice = std::get_if<Notice>(&order)) {
        notices.push_back(notice->text);
      }
    };
    Coordinator coordinator({.own_id = "id"}, {[](const std::string&, const CoordinatorOrder&) {}, record},
                            0);
    coordinator.on_report({.node = {.name = name, .id = "id"}}, 0);
    coordinator.decide(10);
    return notices;
  };
  using Lines = std::vector<std::string>;
  EXPECT_EQ(notices_about("n0"), Lines{"waiting for the workers on n0 to start and read the data"});
  EXPECT_EQ(notices_about(""), Lines{"waiting for the workers to start and read the data"});
}

TEST(Hang, OfManyRanksGroupsThoseThatAreAlike) {
  std::map<std::string, std::vector<StallLocation>> places;
  for (int rank = 0; rank < 64; ++rank) {
    places[std::to_string(rank / 8)].push_back(
        {rank, rank == 9 ? "step 3: reading data" : "step 3: gather", rank != 9});
  }
  EXPECT_EQ(describe_hang(places),
            "\n  The others wait for rank 9:"
            "\n    ranks 0 to 8, 10 to 63: step 3: gather, waiting"
            "\n    rank 9: step 3: reading data");
}

INSTANTIATE_TEST_SUITE_P(Each, RendezvousTest, testing::Values("embedded", "etcd"),
                         [](const auto& each) { return each.param; });

}  // namespace
}  // namespace braid::launch

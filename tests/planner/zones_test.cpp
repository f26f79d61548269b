#include "planner/json.h"
#include "planner/network_survey.h"
#include "planner/planning.h"
#include "support/random.h"

namespace braid::planner {
namespace {

constexpr double fast_rate = 1e10;
constexpr double slow_rate = 1e8;

// Surveys nodes in these zones. Pairs that cross between two zones in one round share their link, and no pair
// is faster than either node's adapter. Returns the number of rounds.
int survey(Profile& profile, const std::vector<int>& zones, const std::vector<double>& adapters,
           RandomKey key) {
  profile.nodes.resize(zones.size());
  NetworkSurvey survey(static_cast<int>(zones.size()));
  int rounds = 0;
  for (auto pairs = survey.next_round(); !pairs.empty(); pairs = survey.next_round(), ++rounds) {
    const auto ends = [&](NetworkSurvey::Pair pair) {
      return std::minmax({zones[pair.first], zones[pair.second]});
    };
    std::vector<LinkSpeed> links;
    for (const auto& [a, b] : pairs) {
      const auto sharers = static_cast<double>(std::ranges::count(pairs, ends({a, b}), ends));
      const double rate =
          std::min({adapters[a], adapters[b], zones[a] == zones[b] ? fast_rate : slow_rate / sharers});
      links.push_back({1e-5, rate * std::exp(0.1 * key.with(rounds).with(a).normal())});
    }
    survey.record_round(pairs, links);
  }
  survey.apply_to(profile);
  return rounds;
}

TEST(NetworkSurvey, FindsZonesInAnyOrderInAFewRounds) {
  for (int seed = 0; seed < 100; ++seed) {
    const RandomKey key(seed);
    const auto count = static_cast<int>(1 + key.with("zones").below(4));
    std::vector<std::pair<uint64_t, int>> shuffled;
    for (int zone = 0; zone < count; ++zone) {
      for (int64_t node = 2 + key.with("size").with(zone).below(seed % 2 == 0 ? 2 : 40); node > 0; --node) {
        shuffled.emplace_back(key.with(zone).with(node).bits(), zone);
      }
    }
    std::ranges::sort(shuffled);
    std::vector<int> zones(shuffled.size());
    std::ranges::transform(shuffled, zones.begin(), &std::pair<uint64_t, int>::second);

    Profile profile;
    EXPECT_LE(survey(profile, zones, std::vector(zones.size(), fast_rate), key), count == 1 ? 6 : 20) << seed;
    ASSERT_EQ(profile.zone_count(), count) << seed;
    for (size_t a = 0; a < zones.size(); ++a) {
      for (size_t b = 0; b < a; ++b) {
        ASSERT_EQ(profile.nodes[a].zone == profile.nodes[b].zone, zones[a] == zones[b]) << seed;
      }
    }
    if (count > 1) {
      EXPECT_NEAR(profile.zone_links[0][1].speed.bytes_per_second / slow_rate, 1, 0.4) << seed;
    }
  }
}

TEST(NetworkSurvey, TakesNoSlowAdaptersForAZone) {
  Profile profile;
  survey(profile, std::vector(6, 0), {fast_rate, slow_rate, fast_rate, slow_rate, fast_rate, slow_rate},
         RandomKey(1));
  EXPECT_EQ(profile.zone_count(), 1);
  EXPECT_GT(profile.nodes[0].network.bytes_per_second, 10 * profile.nodes[1].network.bytes_per_second);
}

// Nodes 0 and 2 are in one zone, and 1 and 3 in the other.
Profile in_two_zones(Profile profile, ZoneLink link) {
  for (int node = 0; node < std::ssize(profile.nodes); ++node) {
    profile.nodes[node].zone = node % 2;
    profile.nodes[node].name = fmt::format("n{}", node);
  }
  profile.zone_links = {{{}, link}, {link, {}}};
  return profile;
}

TEST_F(Planning, TrafficBetweenZonesSharesTheirLinkAndIsCounted) {
  const Profile profile = in_two_zones(ideal(4), {{0, 1e3}, /*price_per_byte=*/1e-9});
  const auto gradient_bytes = static_cast<double>(4 * spec().parameter_count());
  const Candidate mixed = price(workload_, profile, even({.data = 4}));
  const Candidate sorted =
      price(workload_, profile, even({.data = 4, .rank_order = {{0, 1}, {2, 3}, {1, 2}, {3, 4}}}));
  EXPECT_NEAR(sorted.traffic.bytes / gradient_bytes, 2 * 1.5, 1e-3);
  EXPECT_NEAR(mixed.traffic.bytes / sorted.traffic.bytes, 2, 1e-9);
  EXPECT_NEAR(mixed.seconds() / sorted.seconds(), 2, 1e-2);
  EXPECT_NEAR(Goal().cost_of(sorted.seconds(), sorted.price_per_hour), sorted.traffic.bytes * 1e-9, 1e-9);
  EXPECT_NEAR(price(workload_, profile, even({.data = 4, .zero = 2, .micro_batch = 2})).traffic.bytes /
                  gradient_bytes,
              4 * 0.75 * (4 + 1), 1e-2);
  EXPECT_EQ(price(workload_, profile, even({.pipeline = 2})).traffic.bytes, workload_.live_bytes(5) * 2 * 32);
}

TEST_F(Planning, TheSearchPutsTheLeastTrafficOnTheSlowLink) {
  set_batch(8);
  const Profile profile = in_two_zones(ideal(4), {{0, 1e6}});
  const Candidate best = Planner(workload_, profile, {}).candidates(1).front();
  EXPECT_EQ(best.traffic.bytes, workload_.live_bytes(5) * 2 * 8) << to_string(best.plan);
  const Candidate replicas = Planner(workload_, profile, {.data = 4}).candidates(1).front();
  EXPECT_LE(replicas.traffic.bytes, 3.001 * 4 * spec().parameter_count()) << to_string(replicas.plan);
}

TEST_F(Planning, TheCostObjectiveAvoidsPricedTraffic) {
  for (const double price_per_byte : {0.0, 1.0}) {
    Profile profile = in_two_zones(ideal(4), {{0, 1e30}, price_per_byte});
    for (NodeProfile& node : profile.nodes) {
      node.price_per_hour = node.name == "n0" || node.name == "n1" ? 1 : 2;
    }
    const Goal goal{.least_cost = true, .deadline_seconds = 32 * 24 / 2 + 1};
    const Candidate best = Planner(workload_, profile, {}, Planner::Mode::advise, goal).candidates(1).front();
    EXPECT_EQ(best.traffic.bytes > 0, price_per_byte == 0) << to_string(best.plan);
  }
}

TEST(StoredProfile, KeepsItsZones) {
  const Profile profile = in_two_zones(
      {.devices = {{.memory_bytes = 1}}, .nodes = std::vector<NodeProfile>(4), .ranks = {{}}}, {{0.01, 1e6}});
  const Profile read = parse_profile(to_text({.profile = profile}), "it").profile;
  EXPECT_EQ(zones_text(read), "(n0, n2) and (n1, n3)");
  EXPECT_EQ(read.zone_links.at(1).at(0).speed, (LinkSpeed{0.01, 1e6}));
}

}  // namespace
}  // namespace braid::planner

#include <gtest/gtest.h>

#include <fstream>
#include <set>

#include "helpers.h"
#include "support/affinity.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/random.h"
#include "support/range.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

TEST(Split, GivesTheRemainderToTheFirstParts) {
  EXPECT_EQ(split(16, {0, 3}), (Range{0, 6}));
  EXPECT_EQ(split(16, {1, 3}), (Range{6, 11}));
  EXPECT_EQ(split(16, {2, 3}), (Range{11, 16}));
  EXPECT_TRUE(split(2, {2, 3}).empty());
}

TEST(TextFile, IsTheSameFromAnyEditor) {
  using namespace std::string_literals;
  const Scratch scratch;
  const auto read = [&](const std::string& bytes) {
    write_text(scratch / "file", bytes);
    return read_text_file(scratch / "file");
  };
  for (const std::string& bytes :
       {"é\n😀\n"s, "\xEF\xBB\xBFé\r\n😀\r\n"s, "é\r😀\r"s, "\xFF\xFE\xE9\0\r\0\n\0\x3D\xD8\0\xDE\n\0"s,
        "\xFE\xFF\0\xE9\0\n\xD8\x3D\xDE\0\0\n"s}) {
    EXPECT_EQ(read(bytes), "é\n😀\n");
  }
  for (const std::string& bytes : {"a\0b\0"s, "\xFF\xFE\x3D\xD8"s, "\xFF\xFE\0\xDE\n\0"s, "\xFF\xFEz"s}) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"save it as UTF-8"}, [&] { read(bytes); }));
  }
}

TEST(Split, CutsOnlyAtGranules) {
  EXPECT_EQ(split(40, {0, 2}, 8), (Range{0, 24}));
  EXPECT_EQ(split(37, {1, 2}, 8), (Range{24, 37}));
}

TEST(Nearness, KeepsNodesAndThenACoresThreadsTogether) {
  const auto topology = std::filesystem::temp_directory_path() / ("braid-topology-" + random_id());
  for (int core = 0; core < 8; ++core) {
    const auto folder = topology / ("cpu" + std::to_string(core));
    std::filesystem::create_directories(folder / ("node" + std::to_string(core % 2)));
    std::filesystem::create_directories(folder / "topology");
    std::ofstream(folder / "topology/thread_siblings_list") << core % 4 << "," << core % 4 + 4;
  }
  EXPECT_EQ(by_nearness({0, 1, 2, 3, 4, 5, 6, 7}, topology), (std::vector{0, 4, 2, 6, 1, 5, 3, 7}));
  std::filesystem::remove_all(topology);
  EXPECT_EQ(by_nearness({3, 1, 2}, topology), (std::vector{1, 2, 3}));
}

TEST(RandomKey, PermutesEveryCount) {
  for (int64_t count = 1; count < 300; ++count) {
    std::set<int64_t> seen;
    for (int64_t index = 0; index < count; ++index) {
      seen.insert(RandomKey(count).permute(index, count));
    }
    ASSERT_EQ(std::ssize(seen), count);
    ASSERT_EQ(*seen.begin(), 0);
    ASSERT_EQ(*seen.rbegin(), count - 1);
  }
}

TEST(RandomKey, DrawsAStandardNormal) {
  constexpr int count = 200000;
  double sum = 0;
  double squares = 0;
  double fourths = 0;
  for (int index = 0; index < count; ++index) {
    const double value = RandomKey(1).with(index).normal();
    sum += value;
    squares += value * value;
    fourths += value * value * value * value;
  }
  EXPECT_NEAR(sum / count, 0, 0.01);
  EXPECT_NEAR(squares / count, 1, 0.01);
  EXPECT_NEAR(fourths / count, 3, 0.1);
}

TEST(RandomKey, DistinguishesSeedsFromCounters) {
  std::set<uint64_t> seen;
  for (int seed = 0; seed < 20; ++seed) {
    for (int first = 0; first < 20; ++first) {
      for (int second = 0; second < 20; ++second) {
        seen.insert(RandomKey(seed).with(first).with(second).bits());
      }
    }
  }
  EXPECT_EQ(seen.size(), 8000);
}

TEST(Units, ReadsSizesWithUnitsOnly) {
  EXPECT_EQ(parse_bytes("2GiB"), 2 * gibibyte);
  EXPECT_EQ(parse_bytes("1.5 mb"), 1500000);
  for (const char* bad : {"", "2", "GiB", "-1GiB", "2Gbit", "nanGiB", "1e30GB"}) {
    EXPECT_FALSE(parse_bytes(bad)) << bad;
  }
}

TEST(Units, FormatsForPeople) {
  EXPECT_EQ(format_bytes(3 * gibibyte / 2), "1.50 GiB");
  EXPECT_EQ(format_clock(3900), "1h05m");
  EXPECT_EQ(counted(1234, "rank"), "1,234 ranks");
}

}  // namespace
}  // namespace braid

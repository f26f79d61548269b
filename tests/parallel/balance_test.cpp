// The assignment of packed samples to replicas and micro-batches.
#include "parallel/plan/balance.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "support/random.h"

namespace braid::parallel {
namespace {

// One in eight is up to `longest` tokens long, and the others are a tenth of that.
std::vector<Lengths> skewed_samples(int64_t count, int64_t longest, RandomKey key) {
  std::vector<Lengths> samples;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t most = key.with(index).with("kind").below(8) == 0 ? longest : longest / 10;
    const int64_t length = 1 + key.with(index).below(most);
    samples.push_back({.sequences = {length}, .targets = length / 2});
  }
  return samples;
}

LengthProfile skewed_profile(int64_t longest) {
  LengthProfile profile(skewed_samples(500, longest, RandomKey(1)),
                        {.sample = {longest}, .sequence = longest});
  profile.set_cost_shares({.attention = 0.1, .head = 0.2});
  return profile;
}

std::vector<Lengths> of_lengths(const std::vector<int64_t>& lengths) {
  std::vector<Lengths> samples;
  samples.reserve(lengths.size());
  for (const int64_t length : lengths) {
    samples.push_back({.sequences = {length}, .targets = length});
  }
  return samples;
}

int64_t tokens_of(const Samples& places, const std::vector<Lengths>& samples) {
  int64_t tokens = 0;
  for (const int64_t place : places) {
    tokens += samples[place].tokens().input;
  }
  return tokens;
}

Plan random_data_plan(int64_t batch, RandomKey key) {
  Plan plan{.data = 1 + static_cast<int>(key.with("data").below(6)),
            .pipeline = 1 + static_cast<int>(key.with("stages").below(3)),
            .micro_batch = 1 + key.with("micro-batch").below(batch),
            .virtual_stages = 1 + static_cast<int>(key.with("rounds").below(2))};
  if (key.with("shares").below(2) == 0) {
    plan.replica_batches.assign(plan.data, 0);
    for (int64_t sample = 0; sample < batch; ++sample) {
      ++plan.replica_batches[key.with(sample).below(plan.data)];
    }
  }
  return plan;
}

TEST(Balance, EachSampleGoesToOneMicroBatchThatHasRoomForIt) {
  constexpr int64_t longest = 300;
  const LengthProfile profile = skewed_profile(longest);
  int longer_steps = 0;
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const RandomKey key(seed);
    const int64_t batch = 1 + key.with("batch").below(40);
    const Plan plan = random_data_plan(batch, key);
    // Some batches are short, as an evaluation's last is, and some have only the longest samples.
    const int64_t count = seed % 5 == 0 ? 1 + key.with("short").below(batch) : batch;
    const std::vector<Lengths> samples =
        seed % 7 == 0 ? of_lengths(std::vector(count, longest)) : skewed_samples(count, longest, key);
    const Assignment assignment = assign_by_cost(plan, batch, profile, samples);

    Samples all;
    ASSERT_EQ(std::ssize(assignment.samples), plan.data);
    for (int replica = 0; replica < plan.data; ++replica) {
      const int64_t planned = plan.largest_micro_batch(batch, plan.samples_of(replica, batch).size());
      ASSERT_EQ(std::ssize(assignment.samples[replica]), assignment.micro_batch_count());
      for (const Samples& places : assignment.samples[replica]) {
        EXPECT_LE(tokens_of(places, samples), profile.capacity(planned).input);
        EXPECT_LE(tokens_of(places, samples), plan.micro_batch * longest);
        all.insert(all.end(), places.begin(), places.end());
      }
    }
    Samples expected(count);
    std::iota(expected.begin(), expected.end(), 0);
    std::ranges::sort(all);
    EXPECT_EQ(all, expected);
    const int extra = assignment.micro_batch_count() - plan.micro_batch_count(batch);
    EXPECT_GE(extra, 0);
    EXPECT_EQ(extra % (plan.rounds() > 1 ? plan.pipeline : 1), 0);
    longer_steps += extra > 0 ? 1 : 0;
  }
  EXPECT_GT(longer_steps, 20);
}

TEST(Balance, ReplicasGetTheirShareOfTheCostAndNotOfTheSamples) {
  const std::vector<Lengths> samples = of_lengths({30, 30, 20, 20, 20, 120});
  const LengthProfile profile(samples, {.sample = {120}, .sequence = 120});
  const auto tokens_by_replica = [&](const Plan& plan) {
    std::vector<int64_t> tokens;
    for (const auto& micro_batches : assign_by_cost(plan, 6, profile, samples).samples) {
      tokens.push_back(tokens_of(micro_batches.at(0), samples));
    }
    return tokens;
  };
  EXPECT_EQ(tokens_by_replica({.data = 2, .micro_batch = 3}), (std::vector<int64_t>{120, 120}));
  EXPECT_EQ(tokens_by_replica({.data = 3, .micro_batch = 6, .replica_batches = {3, 0, 3}}),
            (std::vector<int64_t>{120, 0, 120}));
  EXPECT_EQ(tokens_by_replica({.data = 2, .micro_batch = 6, .replica_batches = {2, 4}}),
            (std::vector<int64_t>{80, 160}));
}

TEST(Balance, AStepsWorkIsRelativeToAnAverageOnes) {
  const LengthProfile profile(of_lengths({10, 30}), {.sample = {30}, .sequence = 30});
  const Plan plan{.data = 2, .micro_batch = 2};
  EXPECT_DOUBLE_EQ(assign_by_cost(plan, 4, profile, of_lengths({10, 10, 30, 30})).work, 1);
  EXPECT_DOUBLE_EQ(assign_by_cost(plan, 4, profile, of_lengths({30, 30, 30, 30})).work, 1.5);
  // With one sample for each replica, the planner expects the longest to set the pace.
  EXPECT_DOUBLE_EQ(profile.imbalance(1, 2), 1.5);
  EXPECT_DOUBLE_EQ(assign_by_cost(plan, 2, profile, of_lengths({10, 30})).work, 1);
}

}  // namespace
}  // namespace braid::parallel

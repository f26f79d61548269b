#include "parallel/plan/length_profile.h"

#include <algorithm>
#include <cmath>

namespace braid {
namespace {

// A micro-batch has room for a sum of lengths this many standard deviations above its mean.
constexpr double spare_deviations = 2;

// What attention's work is proportional to.
double score_count(const Lengths& sample) {
  double scores = 0;
  for (size_t index = 0; index < sample.sequences.size(); ++index) {
    const int64_t source = sample.sequences[index];
    const int64_t target = sample.decoder_sequences.empty() ? 0 : sample.decoder_sequences[index];
    scores += static_cast<double>(source * source + target * (target + source));
  }
  return scores;
}

template <class Value>
double mean_over(const std::vector<Lengths>& samples, const Value& value) {
  double sum = 0;
  for (const Lengths& sample : samples) {
    sum += static_cast<double>(value(sample));
  }
  return sum / static_cast<double>(samples.size());
}

int64_t scaled_count(int64_t count, double factor) {
  return std::llround(static_cast<double>(count) * factor);
}

// `count` sequences, none empty, that share `tokens`. The first ones take all that `longest` allows.
std::vector<int64_t> filled_sequences(int64_t tokens, int64_t count, int64_t longest) {
  std::vector<int64_t> sequences;
  for (int64_t left = tokens > 0 ? count : 0; left > 0; --left) {
    tokens -= sequences.emplace_back(std::max<int64_t>(1, std::min(longest, tokens - left + 1)));
  }
  return sequences;
}

}  // namespace

LengthProfile::LengthProfile(std::vector<Lengths> drawn, LengthLimits limits)
    : drawn_(std::move(drawn)),
      limits_(limits),
      mean_scores_(mean_over(drawn_, score_count)),
      mean_targets_(mean_over(drawn_, [](const Lengths& sample) { return sample.targets; })) {
  const auto moments = [&](int64_t TokenCounts::* stream) {
    const double mean = mean_over(drawn_, [&](const Lengths& sample) { return sample.tokens().*stream; });
    const double variance = mean_over(drawn_, [&](const Lengths& sample) {
      const double offset = static_cast<double>(sample.tokens().*stream) - mean;
      return offset * offset;
    });
    return Moments{mean, std::sqrt(variance)};
  };
  input_ = moments(&TokenCounts::input);
  decoder_ = moments(&TokenCounts::decoder);
  set_cost_shares({});
}

void LengthProfile::set_cost_shares(CostShares shares) {
  shares_ = shares;
  std::ranges::sort(drawn_, {}, [&](const Lengths& sample) { return cost(sample); });
}

TokenCounts LengthProfile::capacity(int64_t samples) const {
  const auto room = [&](const Moments& moments, int64_t longest) {
    const auto count = static_cast<double>(samples);
    const double likely = count * moments.mean + spare_deviations * moments.deviation * std::sqrt(count);
    return std::min(samples * longest, std::max(longest, static_cast<int64_t>(std::ceil(likely))));
  };
  return {room(input_, longest().input), room(decoder_, longest().decoder)};
}

int64_t LengthProfile::guaranteed_samples(int64_t samples) const {
  const TokenCounts room = capacity(samples);
  return std::min(room.input / longest().input,
                  longest().decoder > 0 ? room.decoder / longest().decoder : samples);
}

double LengthProfile::capacity_in_samples(int64_t samples) const {
  const TokenCounts room = capacity(samples);
  return std::max(static_cast<double>(room.input) / input_.mean,
                  room.decoder > 0 ? static_cast<double>(room.decoder) / decoder_.mean : 0);
}

// Cut into N equal sequences, a row has 1/N of the scores that it has as one.
Lengths LengthProfile::typical(int64_t samples) const {
  const TokenCounts tokens{scaled_count(samples, input_.mean), scaled_count(samples, decoder_.mean)};
  const double as_one = score_count({{tokens.input}, {tokens.decoder}});
  const int64_t count =
      sequence_count(tokens, std::llround(as_one / (static_cast<double>(samples) * mean_scores_)));
  return {filled_sequences(tokens.input, count, ceil_div(tokens.input, count)),
          filled_sequences(tokens.decoder, count, ceil_div(tokens.decoder, count)),
          std::max<int64_t>(1, scaled_count(samples, mean_targets_))};
}

Lengths LengthProfile::largest(int64_t samples) const {
  const TokenCounts room = capacity(samples);
  const int64_t count = sequence_count(room, 1);
  return {filled_sequences(room.input, count, limits_.sequence),
          filled_sequences(room.decoder, count, longest().decoder),
          room.decoder > 0 ? room.decoder : room.input};
}

// Enough that none is longer than a real one.
int64_t LengthProfile::sequence_count(TokenCounts tokens, int64_t at_least) const {
  return round_up(std::max({at_least, ceil_div(tokens.input, limits_.sequence),
                            ceil_div(tokens.decoder, std::max<int64_t>(1, longest().decoder))}),
                  limits_.sequence_group);
}

double LengthProfile::cost(const Lengths& sample) const {
  const double tokens = static_cast<double>(sample.tokens().total()) / (input_.mean + decoder_.mean);
  const double targets = static_cast<double>(sample.targets) / std::max(1.0, mean_targets_);
  return (1 - shares_.attention - shares_.head) * tokens +
         shares_.attention * score_count(sample) / mean_scores_ + shares_.head * targets;
}

// The largest of N draws lies near the quantile N / (N + 1).
double LengthProfile::imbalance(int64_t share, int64_t batch) const {
  if (share == 0 || share >= batch) {
    return 1;
  }
  return std::max(1.0, cost(drawn_[std::ssize(drawn_) * batch / (batch + 1)]) / static_cast<double>(share));
}

}  // namespace braid

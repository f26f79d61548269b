// The lengths of samples, for models that pack a micro-batch's samples into one row with no padding.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace braid {

struct TokenCounts {
  int64_t input = 0;
  int64_t decoder = 0;  ///< Only an encoder-decoder has any.

  int64_t total() const { return input + decoder; }
  bool fits_in(TokenCounts room) const { return input <= room.input && decoder <= room.decoder; }
  TokenCounts operator+(TokenCounts other) const { return {input + other.input, decoder + other.decoder}; }
};

/// The real lengths of a sample, or of a micro-batch.
struct Lengths {
  /// Attention and positions restart at each. A sample has one, or one for each document or answer.
  std::vector<int64_t> sequences;
  std::vector<int64_t> decoder_sequences;  ///< An encoder-decoder has one for each of those.
  int64_t targets = 0;                     ///< The positions that the output layer runs on.

  TokenCounts tokens() const {
    return {std::reduce(sequences.begin(), sequences.end()),
            std::reduce(decoder_sequences.begin(), decoder_sequences.end())};
  }
};

/// What holds for all of a dataset's samples.
struct LengthLimits {
  TokenCounts sample;
  int64_t sequence = 0;        ///< The longest of `Lengths::sequences`.
  int64_t sequence_group = 1;  ///< A sample has a multiple of this many sequences.
  bool is_full = false;  ///< Each is one sequence that fills its fields, with a target at every position.
};

}  // namespace braid

// A model's scores on a job's validation data.
#pragma once

#include "runtime/engine/engine.h"
#include "runtime/engine/session.h"

namespace braid::runtime {

/// The score of all the validation data, in which each target weighs the same.
struct Evaluation : Score {
  struct Source {
    data::SourceName name;
    Score score;
  };

  std::vector<Source> sources;
  bool has_perplexity = false;  ///< The loss is a cross-entropy over tokens.

  /// Of all the data, or of one of its sources.
  std::optional<double> perplexity_of(const Score& score) const;
};

/// Scores each corpus of the session's validation data. There must be some. Collective.
Evaluation evaluate_sources(Engine& engine, const Session& session);

}  // namespace braid::runtime

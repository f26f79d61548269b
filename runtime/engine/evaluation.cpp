#include "runtime/engine/evaluation.h"

#include <cmath>

#include "models/families.h"

namespace braid::runtime {
namespace {

// Both have the same metrics, unless `total` is still empty.
void add_score(Score& total, const Score& part) {
  if (total.samples == 0) {
    total = part;
    return;
  }
  total.samples += part.samples;
  total.targets += part.targets;
  const double weight =
      static_cast<double>(part.targets) / static_cast<double>(std::max<int64_t>(1, total.targets));
  total.loss = std::lerp(total.loss, part.loss, weight);
  if (total.accuracy && part.accuracy) {
    total.accuracy = std::lerp(*total.accuracy, *part.accuracy, weight);
  }
  for (size_t index = 0; index < total.metrics.size(); ++index) {
    double& mean = total.metrics[index].second;
    mean = std::lerp(mean, part.metrics.at(index).second, weight);
  }
}

}  // namespace

std::optional<double> Evaluation::perplexity_of(const Score& score) const {
  return has_perplexity ? std::optional(std::exp(score.loss)) : std::nullopt;
}

Evaluation evaluate_sources(Engine& engine, const Session& session) {
  const data::JobData& data = session.data;
  Evaluation evaluation;
  evaluation.has_perplexity = is_text(models::task_of(session.job.model)) && !session.job.train.is_dpo();
  for (size_t index = 0; index < data.validation.size(); ++index) {
    const Range samples{evaluation.samples, evaluation.samples + data.validation[index]->size()};
    const Score score = engine.evaluate(data.validation, samples);
    evaluation.sources.push_back({.name = data.validation_names.at(index), .score = score});
    add_score(evaluation, score);
  }
  return evaluation;
}

}  // namespace braid::runtime

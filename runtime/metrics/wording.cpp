#include "runtime/metrics/wording.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "support/units.h"

namespace braid::runtime {
namespace {

std::string in_words(std::string name) {
  std::ranges::replace(name, '_', ' ');
  return name;
}

// "reward margin 0.12, accuracy 0.62": a first word that the previous name has too is not repeated.
std::string compact_metrics(const NamedMetrics& metrics) {
  std::vector<std::string> parts;
  std::string first_word;
  for (const auto& [name, value] : metrics) {
    const std::string word = name.substr(0, name.find('_') + 1);
    const size_t repeated = std::exchange(first_word, word) == word ? word.size() : 0;
    parts.push_back(fmt::format("{} {:.2f}", in_words(name.substr(repeated)), value));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string rate_of(const TrainingStarted& run, const StepResult& result, double seconds) {
  const int64_t targets = run.counts_tokens ? result.targets : 0;
  const int64_t tokens = result.input_tokens > 0 ? result.input_tokens : targets;
  const bool is_in_tokens = run.counts_tokens || tokens > 0;
  const auto work = static_cast<double>(is_in_tokens ? tokens : result.samples);
  return fmt::format("{} {}/s", format_count(std::llround(work / seconds)),
                     is_in_tokens ? "tokens" : "samples");
}

}  // namespace

std::string progress_line(const TrainingStarted& run, const StepFinished& step, double step_seconds,
                          int64_t columns) {
  const StepResult& result = step.result;
  std::string metrics = compact_metrics(result.metrics);
  std::string rate = rate_of(run, result, step_seconds);
  std::string lr = fmt::format("lr {:.1e}", result.lr);
  std::string norm = fmt::format("grad norm {:.3g}", result.grad_norm);
  std::string epoch = fmt::format("epoch {:.2f}", step.epoch);
  const auto line = [&] {
    std::string text = fmt::format("step {}/{}  loss {:.4f}  ", result.step, run.steps, result.loss);
    for (const std::string* part : {&metrics, &lr, &norm, &epoch, &rate}) {
      text += part->empty() ? "" : *part + "  ";
    }
    return text + format_clock(static_cast<double>(run.steps - result.step) * step_seconds) + " left";
  };
  for (std::string* part : {&rate, &metrics, &epoch, &norm, &lr}) {
    if (std::ssize(line()) > columns) {
      part->clear();
    }
  }
  return line();
}

std::string describe_score(const Score& score, const Evaluation& evaluation) {
  std::string text = fmt::format("{:.4f}", score.loss);
  if (const auto perplexity = evaluation.perplexity_of(score)) {
    text += *perplexity < 1e6 ? fmt::format(", perplexity {:.2f}", *perplexity)
                              : fmt::format(", perplexity {:.3g}", *perplexity);
  }
  if (score.accuracy) {
    text += fmt::format(", accuracy {:.2f}%", 100 * *score.accuracy);
  }
  for (const auto& [name, value] : score.metrics) {
    text += fmt::format(", {} {:.4f}", in_words(name), value);
  }
  return text;
}

}  // namespace braid::runtime

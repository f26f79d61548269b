// The commands that use a trained model. Each is collective, so that it can read node-local checkpoints, and
// does its work on rank 0.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "parallel/comm/communicator.h"
#include "support/precision.h"

namespace braid::cli {

/// Which trained model a command is for.
struct ModelChoice {
  std::filesystem::path checkpoints;               ///< A folder of them, or one.
  std::optional<std::string> run;                  ///< Needed only if the folder holds several.
  std::optional<int64_t> step;                     ///< By default, the newest.
  std::optional<std::filesystem::path> tokenizer;  ///< By default, the one that the job had.
  std::optional<std::string> chat_template;        ///< A file, "chatml", or the number of a corpus.
  std::optional<std::filesystem::path> base;       ///< Where its frozen weights are, if they have moved.
};

struct ExportOptions {
  std::filesystem::path folder;
  std::optional<Precision> precision;  ///< By default fp32, but an imported model keeps fp64.
  int64_t shard_bytes = 5'000'000'000;
  bool is_adapter = false;  ///< Only LoRA's adapters, in PEFT's format. Otherwise they are merged.
};

/// Writes a Hugging Face folder, a tensor at a time. It appears atomically, and replaces nothing.
void export_model(const ModelChoice& choice, const ExportOptions& options, parallel::Communicator& world);

struct SampleOptions {
  std::string prompt;
  bool is_chat = false;
  int64_t tokens = 100;
  double temperature = 0.8;  ///< Zero is greedy decoding.
  int64_t top_k = 40;        ///< Zero for all.
  uint64_t seed = 0;
};

/// Prints the model's output for a prompt: a continuation, an answer, or predictions for the masks. In place
/// of checkpoints, `choice` may name a Hugging Face folder, a PEFT adapter, or a model on the Hub.
void sample(const ModelChoice& choice, const SampleOptions& options, parallel::Communicator& world);

}  // namespace braid::cli

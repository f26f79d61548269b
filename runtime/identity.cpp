#include "runtime/identity.h"

#include <fmt/ranges.h>

#include "runtime/optimizer.h"
#include "support/error.h"

namespace braid {
namespace {

// Reads a few samples from end to end, which tells one corpus from another at any size.
std::string fingerprint(const Dataset& data) {
  constexpr int64_t probes = 16;
  RandomKey hash;
  for (int64_t probe = 0; probe <= probes; ++probe) {
    const int64_t sample = (data.size() - 1) * probe / probes;
    for (const auto& [name, field] : data.load({&sample, 1})) {
      for (const int64_t value : std::span(field.const_data_ptr<int64_t>(), field.numel())) {
        hash = hash.with(value);
      }
    }
  }
  return fmt::format("{} samples with fingerprint {:016x}", data.size(), hash.bits());
}

}  // namespace

Identity identity_of(const Job& job, const ModelSpec& spec, const Dataset& data) {
  const auto text = [](const auto& value) { return fmt::to_string(value); };
  const ModelConfig& model = job.model;
  return {{"model.family", model.family},
          {"model.layers", text(model.layers)},
          {"model.hidden", text(model.hidden)},
          {"model.heads", text(model.heads)},
          {"model.kv_heads", text(model.kv_heads)},
          {"model.vocab", text(model.vocab)},
          {"model.sequence", text(model.sequence)},
          {"model.norm_eps", text(model.norm_eps)},
          {"model.rope_theta", text(model.rope_theta)},
          {"model parameters", text(spec.parameter_count())},
          {"data.train", fingerprint(data)},
          {"data.shuffle", text(job.data.shuffle)},
          {"train.batch", text(job.train.batch)},
          {"train.seed", text(job.train.seed)},
          {"optimizer state", text(fmt::join(field_names(job.optimizer), ", "))}};
}

void require_same_job(const Identity& identity, const Manifest& manifest, const std::filesystem::path& path) {
  std::string differences;
  for (const auto& [key, value] : identity) {
    const auto saved = manifest.job.find(key);
    const std::string before = saved != manifest.job.end() ? saved->second : "not recorded";
    if (before != value) differences += fmt::format("  {} was {}, and is now {}\n", key, before, value);
  }
  if (differences.empty()) return;
  throw bad_input(
      "the checkpoint {} belongs to another job:\n{}  Undo the change to resume, or set another "
      "checkpoint.dir to start afresh.",
      path.string(), differences);
}

}  // namespace braid

#include "data/datasets/python_dataset.h"

#include <fmt/ranges.h>

#include "data/datasets/objectives.h"
#include "data/datasets/python_workers.h"
#include "support/checksum.h"
#include "support/units.h"

namespace braid::data {
namespace {

// Each may take a user's code milliseconds.
constexpr int64_t checked_samples = 8;
constexpr int64_t python_fingerprint_samples = 1024;
constexpr int64_t python_fingerprint_bytes = 32 * mebibyte;

// Samples from throughout a dataset, which are the same whatever the job's seed.
std::vector<SampleUse> fixed_samples(Range places, int64_t size) {
  const RandomKey key = RandomKey(0).with("fingerprint");
  std::vector<SampleUse> samples;
  for (int64_t place = places.begin; place < std::min(places.end, size); ++place) {
    samples.push_back({.index = key.permute(place, size), .key = key.with(place)});
  }
  return samples;
}

class PythonDataset : public Dataset {
 public:
  explicit PythonDataset(std::unique_ptr<python::WorkerPool> workers) : workers_(std::move(workers)) {}

  int64_t size() const override { return workers_->size(); }
  std::string describe_sample(int64_t index) const override { return workers_->describe_sample(index); }

  Values load(int64_t index, RandomKey key) const override {
    return load_all({{.index = index, .key = key}}).front();
  }
  std::vector<Values> load_all(const std::vector<SampleUse>& samples) const override {
    return workers_->load(samples);
  }

  std::string fingerprint() const override {
    const std::scoped_lock lock(mutex_);
    if (fingerprint_.empty()) {
      fingerprint_ = compute_fingerprint();
    }
    return fingerprint_;
  }

 private:
  std::string compute_fingerprint() const {
    constexpr int64_t at_once = 32;
    Checksum checksum;
    int64_t bytes = 0;
    for (int64_t first = 0; first < python_fingerprint_samples && bytes < python_fingerprint_bytes;
         first += at_once) {
      for (const Values& sample : workers_->load(fixed_samples({first, first + at_once}, size()))) {
        for (const auto& [name, field] : sample) {
          checksum.add({static_cast<const std::byte*>(field.const_data_ptr()), field.nbytes()});
          bytes += static_cast<int64_t>(field.nbytes());
        }
      }
    }
    return checksum.text();
  }

  std::unique_ptr<python::WorkerPool> workers_;
  mutable std::mutex mutex_;
  mutable std::string fingerprint_;
};

TextSample text_of(const Values& fields) {
  const auto ids = [&](const char* name) {
    const auto found = fields.find(name);
    const auto* first = found != fields.end() ? found->second.const_data_ptr<int64_t>() : nullptr;
    return first != nullptr ? std::vector(first, first + found->second.numel()) : std::vector<int64_t>();
  };
  return {.tokens = ids("tokens"), .targets = ids("targets")};
}

// The workers give "tokens" without padding, and either their "targets" or a classifier's "labels".
class PythonText final : public PythonDataset {
 public:
  PythonText(std::unique_ptr<python::WorkerPool> workers, const SampleShape& model)
      : PythonDataset(std::move(workers)),
        has_classes_(model.task == Task::text_classes),
        rules_{.objective = model.task == Task::next_token         ? Objective::next_token
                            : model.task == Task::source_to_target ? Objective::source_to_target
                                                                   : Objective::masked_tokens,
               .sequence = model.sequence,
               .target_sequence = model.target_sequence} {
    rules_.specials.pad = model.pad_token >= 0 && model.pad_token < model.vocab ? model.pad_token : 0;
  }

  std::vector<Values> load_all(const std::vector<SampleUse>& samples) const override {
    std::vector<Values> loaded = PythonDataset::load_all(samples);
    for (Values& sample : loaded) {
      Values fields = padded(text_of(sample), rules_);
      if (has_classes_) {
        fields.erase("targets");
        fields["labels"] = sample.at("labels");
      }
      sample = std::move(fields);
    }
    return loaded;
  }

  int64_t target_count(int64_t index, RandomKey key) const override { return lengths(index, key).targets; }

  Lengths lengths(int64_t index, RandomKey key) const override {
    return lengths_of_all({{.index = index, .key = key}}).front();
  }

  std::vector<Lengths> lengths_of_all(const std::vector<SampleUse>& samples) const override {
    std::vector<Lengths> all;
    for (const Values& sample : PythonDataset::load_all(samples)) {
      const TextSample text = text_of(sample);
      Lengths& own = all.emplace_back(
          Lengths{.sequences = {std::ssize(text.tokens)}, .targets = has_classes_ ? 1 : text.target_count()});
      if (has_decoder()) {
        own.decoder_sequences = {std::ssize(text.targets)};
      }
    }
    return all;
  }

  // Only loading every sample would give a lower limit.
  std::optional<LengthLimits> length_limits() const override {
    if (has_classes_) {
      return std::nullopt;
    }
    return LengthLimits{.sample = {rules_.sequence, has_decoder() ? rules_.target_sequence : 0},
                        .sequence = rules_.sequence};
  }

 private:
  bool has_decoder() const { return rules_.objective == Objective::source_to_target; }

  bool has_classes_;
  TextRules rules_;
};

}  // namespace

std::unique_ptr<Dataset> open_python_dataset(const std::filesystem::path& name, const SampleShape& model,
                                             const PythonConfig& config, std::vector<std::string>& notes) {
  auto workers = std::make_unique<python::WorkerPool>(name, model, config);
  const std::vector<std::string> unused =
      workers->check(fixed_samples({0, checked_samples}, workers->size()));
  const std::string note = fmt::format("the model does not read these keys of {}: {}",
                                       name.filename().string(), fmt::join(unused, ", "));
  if (!unused.empty() && std::ranges::count(notes, note) == 0) {
    notes.push_back(note);
  }
  if (reads_text(model.task)) {
    return std::make_unique<PythonText>(std::move(workers), model);
  }
  return std::make_unique<PythonDataset>(std::move(workers));
}

}  // namespace braid::data

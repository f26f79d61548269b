#include "runtime/data/dataset.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "runtime/data/token_source.h"
#include "support/checksum.h"
#include "support/error.h"
#include "support/text.h"
#include "support/vitals.h"

namespace braid {
namespace {

constexpr int64_t default_synthetic_samples = 4096;

// Uniform random tokens, which are worked out instead of stored.
class SyntheticTokens final : public TokenSource {
 public:
  SyntheticTokens(int64_t size, int64_t vocab, RandomKey key) : size_(size), vocab_(vocab), key_(key) {}

  int64_t size() const override { return size_; }

  void read(int64_t start, std::span<int64_t> tokens) const override {
    for (int64_t& token : tokens) token = key_.with(start++).below(vocab_);
  }

 private:
  int64_t size_;
  int64_t vocab_;
  RandomKey key_;
};

// Sample i is `sequence` tokens from i × `sequence`, each predicting the next.
class Windows final : public Dataset {
 public:
  Windows(std::shared_ptr<TokenSource> source, Range tokens, int64_t sequence, std::optional<int64_t> most)
      : source_(std::move(source)),
        first_(tokens.begin),
        sequence_(sequence),
        size_(std::min(most.value_or(INT64_MAX), (tokens.size() - 1) / sequence)) {}

  int64_t size() const override { return size_; }

  Values load(std::span<const int64_t> samples) const override {
    const at::Tensor tokens = at::empty({std::ssize(samples), sequence_}, at::kLong);
    const at::Tensor targets = at::empty(tokens.sizes(), at::kLong);
    std::vector<int64_t> window(sequence_ + 1);
    for (int64_t row = 0; row < std::ssize(samples); ++row) {
      source_->read(first_ + samples[row] * sequence_, window);
      std::copy_n(window.begin(), sequence_, tokens.data_ptr<int64_t>() + row * sequence_);
      std::copy_n(window.begin() + 1, sequence_, targets.data_ptr<int64_t>() + row * sequence_);
    }
    return {{"tokens", tokens}, {"targets", targets}};
  }

  int64_t target_count(std::span<const int64_t> samples) const override {
    return std::ssize(samples) * sequence_;
  }

  std::string fingerprint() const override {
    constexpr int parts = 256;
    constexpr int64_t most_of_each = 1 << 16;
    Checksum checksum;
    std::vector<int64_t> tokens;
    for (int part = 0; part < parts; ++part) {
      const Range range = split(size_ * sequence_ + 1, {part, parts});
      tokens.resize(std::min(range.size(), most_of_each));
      source_->read(first_ + range.begin, tokens);
      checksum.add(std::as_bytes(std::span(tokens)));
    }
    return checksum.text();
  }

 private:
  std::shared_ptr<TokenSource> source_;
  int64_t first_;
  int64_t sequence_;
  int64_t size_;
};

std::shared_ptr<TokenSource> open_file(const Job& job, const std::filesystem::path& path, Share share) {
  auto source = job.data.format == DataFormat::text ? open_text(path, job.model.vocab)
                                                    : open_tokens(path, job.data.dtype, job.model.vocab);
  if (job.data.format == DataFormat::text && job.model.vocab >= 256) return source;
  std::vector<int64_t> tokens(1 << 16);
  const Range mine = split(std::min<int64_t>(source->size(), 1 << 30), share);
  for (int64_t start = mine.begin; start < mine.end; start += std::ssize(tokens)) {
    source->read(start, std::span(tokens).first(std::min(std::ssize(tokens), mine.end - start)));
    mark_progress();
  }
  return source;
}

Datasets synthetic_datasets(const Job& job) {
  const auto make = [&](int64_t samples, const char* name, std::optional<int64_t> most) {
    const int64_t tokens = samples * job.model.sequence + 1;
    const auto source =
        std::make_shared<SyntheticTokens>(tokens, job.model.vocab, RandomKey(job.train.seed).with(name));
    return std::make_unique<Windows>(source, Range{0, tokens}, job.model.sequence, most);
  };
  const int64_t samples = job.data.samples.value_or(default_synthetic_samples);
  const auto held_out =
      static_cast<int64_t>(std::ceil(static_cast<double>(samples) * job.data.validation_fraction));
  return {make(samples, "synthetic", {}),
          held_out > 0 ? make(held_out, "synthetic validation", job.train.eval_samples) : nullptr};
}

}  // namespace

Datasets open_datasets(const Job& job, Share share) {
  const DataConfig& data = job.data;
  if (data.format == DataFormat::synthetic) return synthetic_datasets(job);

  const auto windows = [&](const auto& source, Range tokens, std::optional<int64_t> most,
                           const std::string& subject, const char* remedy) {
    if (tokens.size() <= job.model.sequence) {
      throw bad_input(
          "{} is too short: it has {}, but one sample needs model.sequence + 1 = {}; {}, or lower "
          "model.sequence",
          subject, counted(tokens.size(), "token"), job.model.sequence + 1, remedy);
    }
    return std::make_unique<Windows>(source, tokens, job.model.sequence, most);
  };
  const auto source = open_file(job, data.train, share);
  const auto cut = static_cast<int64_t>(static_cast<double>(source->size()) * (1 - data.validation_fraction));
  const bool holds_out = data.validation_fraction > 0;
  Datasets datasets;
  datasets.train =
      windows(source, {0, cut}, data.samples,
              (holds_out ? "the training part of " : "") + data.train.string(), "give more data");
  if (data.validation_file) {
    const auto other = open_file(job, *data.validation_file, share);
    datasets.validation = windows(other, {0, other->size()}, job.train.eval_samples,
                                  data.validation_file->string(), "give more data");
  } else if (holds_out) {
    datasets.validation = windows(source, {cut, source->size()}, job.train.eval_samples,
                                  "the validation part of " + data.train.string(), "raise data.validation");
  }
  return datasets;
}

std::vector<int64_t> samples_at(Range positions, int64_t dataset_size, bool shuffle, uint64_t seed) {
  const RandomKey order = RandomKey(seed).with("order");
  std::vector<int64_t> samples;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const int64_t index = position % dataset_size;
    samples.push_back(shuffle ? order.with(position / dataset_size).permute(index, dataset_size) : index);
  }
  return samples;
}

}  // namespace braid

#include "data/datasets/dataset.h"

#include "support/checksum.h"
#include "support/units.h"

namespace braid {

namespace {

constexpr int64_t fingerprint_samples = 8192;
constexpr int64_t fingerprint_bytes = 32 * mebibyte;

}  // namespace

bool fingerprint_covers(const Dataset& data) {
  if (data.size() > fingerprint_samples) {
    return false;
  }
  const Values first = data.load(0, RandomKey(0));
  int64_t sample_bytes = 0;
  for (const auto& [name, field] : first) {
    sample_bytes += static_cast<int64_t>(field.nbytes());
  }
  // Pairs are not padded, so another may be longer than the first.
  if (const auto limits = data.length_limits(); limits && limits->sequence_group > 1) {
    sample_bytes = std::ssize(first) * limits->sample.input * static_cast<int64_t>(sizeof(int64_t));
  }
  return data.size() * sample_bytes <= fingerprint_bytes;
}

std::string Dataset::fingerprint() const {
  const RandomKey key = RandomKey(0).with("fingerprint");
  Checksum checksum;
  int64_t bytes = 0;
  for (int64_t index = 0; index < std::min(size(), fingerprint_samples) && bytes < fingerprint_bytes;
       ++index) {
    for (const auto& [name, field] : load(key.permute(index, size()), key.with(index))) {
      const at::Tensor dense = field.contiguous();
      checksum.add({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
      bytes += static_cast<int64_t>(dense.nbytes());
    }
  }
  return checksum.text();
}

std::vector<Values> Dataset::load_all(const std::vector<SampleUse>& samples) const {
  std::vector<Values> all;
  all.reserve(samples.size());
  for (const SampleUse& sample : samples) {
    all.push_back(load(sample.index, sample.key));
  }
  return all;
}

std::vector<Lengths> Dataset::lengths_of_all(const std::vector<SampleUse>& samples) const {
  std::vector<Lengths> all;
  all.reserve(samples.size());
  for (const SampleUse& sample : samples) {
    all.push_back(lengths(sample.index, sample.key));
  }
  return all;
}

std::string Dataset::describe_sample(int64_t index) const { return "sample " + std::to_string(index); }

}  // namespace braid

#include "parallel/plan/spec.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "parallel/plan/length_profile.h"

namespace braid {

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Shape batched(int64_t samples, Shape sample_shape) {
  sample_shape.insert(sample_shape.begin(), samples);
  return sample_shape;
}

int64_t ModelSpec::parameter_count() const {
  int64_t count = 0;
  for (const ParameterSpec& parameter : parameters) {
    if (!parameter.is_statistic) {
      count += element_count(parameter.shape);
    }
  }
  return count;
}

int64_t ModelSpec::trained_parameter_count() const {
  int64_t count = 0;
  for (const ParameterSpec& parameter : parameters) {
    if (!parameter.is_statistic && !parameter.is_frozen) {
      count += element_count(parameter.shape);
    }
  }
  return count;
}

int ModelSpec::first_trained_block() const {
  const auto is_trained = [&](const BlockSpec& block) {
    return std::ranges::any_of(block.buckets, [&](int bucket) { return !buckets[bucket].is_frozen; });
  };
  return static_cast<int>(std::ranges::find_if(blocks, is_trained) - blocks.begin());
}

const TokenRowsSpec* ModelSpec::token_rows_of(int table) const {
  const auto found =
      std::ranges::find(token_rows, table, [](const TokenRowsSpec& each) { return each.table.first; });
  return found != token_rows.end() ? &*found : nullptr;
}

bool ModelSpec::counts_hits() const {
  return std::ranges::count(blocks.back().outputs, hits_value, &ValueSpec::name) > 0;
}

std::vector<std::string> ModelSpec::metric_names() const {
  std::vector<std::string> names;
  for (const ValueSpec& output : blocks.back().outputs) {
    if (output.is_scalar && output.name != loss_value && output.name != hits_value &&
        output.name != log_probabilities_value) {
      names.push_back(output.name);
    }
  }
  return names;
}

bool ModelSpec::can_pack() const {
  return std::ranges::any_of(fields, [](const auto& field) { return field.second.stream.has_value(); });
}

int64_t ModelSpec::expert_count() const {
  return expert_layers.empty() ? 0 : std::ranges::max(expert_layers, {}, &ExpertLayerSpec::experts).experts;
}

int64_t ModelSpec::longest_sample() const {
  return lengths ? lengths->longest().input : fields.at("tokens").shape.front();
}

std::vector<ValueSpec> ModelSpec::live_values(int cut) const {
  std::set<std::string> wanted;
  for (int block = block_count() - 1; block >= cut; --block) {
    for (const ValueSpec& output : blocks[block].outputs) {
      wanted.erase(output.name);
    }
    wanted.insert(blocks[block].inputs.begin(), blocks[block].inputs.end());
  }
  std::vector<ValueSpec> live;
  for (int block = cut - 1; block >= 0 && !wanted.empty(); --block) {
    for (const ValueSpec& output : blocks[block].outputs) {
      if (wanted.erase(output.name) != 0) {
        live.push_back(output);
      }
    }
  }
  return live;
}

int64_t ModelSpec::value_bytes(const ValueSpec& value) const {
  Shape shape = value.sample_shape;
  if (lengths) {
    shape.front() = std::llround(lengths->mean_tokens(value.stream));
  }
  return element_count(shape) * element_bytes(precision);
}

int64_t ModelSpec::live_bytes(int cut) const {
  int64_t bytes = 0;
  for (const ValueSpec& value : live_values(cut)) {
    bytes += value_bytes(value);
  }
  return bytes;
}

}  // namespace braid

#include "parallel/nn/parameter_groups.h"

#include <algorithm>
#include <cmath>

#include "support/checksum.h"
#include "support/error.h"

namespace braid::parallel {
namespace {

// Every block that uses `sibling` uses the new bucket too.
int add_bucket_beside(ModelSpec& spec, int sibling, const std::string& suffix) {
  const int added = spec.bucket_count();
  spec.buckets.push_back({.name = spec.buckets[sibling].name + suffix});
  for (BlockSpec& block : spec.blocks) {
    if (std::ranges::count(block.buckets, sibling) > 0) {
      block.buckets.push_back(added);
    }
  }
  return added;
}

void move_parameters(ModelSpec& spec, int from, int to, bool ParameterSpec::* is_moved) {
  const auto moves = [&](int index) { return spec.parameters[index].*is_moved; };
  std::ranges::copy_if(spec.buckets[from].parameters, std::back_inserter(spec.buckets[to].parameters), moves);
  std::erase_if(spec.buckets[from].parameters, moves);
  for (const int index : spec.buckets[to].parameters) {
    spec.parameters[index].bucket = to;
  }
}

int add_factor(ModelSpec& spec, int bucket, ParameterSpec factor) {
  factor.bucket = bucket;
  factor.is_adapter = true;
  spec.parameters.push_back(std::move(factor));
  return spec.buckets[bucket].parameters.emplace_back(static_cast<int>(spec.parameters.size()) - 1);
}

std::string layer_of(const ParameterSpec& weight) {
  return weight.name.ends_with(".weight") ? weight.name.substr(0, weight.name.rfind('.')) : weight.name;
}

std::optional<TensorSplit> split_if_along(int axis, const ParameterSpec& weight) {
  return weight.split && weight.split->axis == axis ? weight.split : std::nullopt;
}

// A is split where the weight's inputs are, and B where its outputs are.
ParameterSpec factor_a(const ParameterSpec& weight, int64_t rank) {
  const int64_t inputs = weight.shape[1];
  return {.name = layer_of(weight) + ".lora_A",
          .shape = {rank, inputs},
          .initializer = {.bound = 1 / std::sqrt(static_cast<float>(inputs))},
          .split = split_if_along(1, weight)};
}

ParameterSpec factor_b(const ParameterSpec& weight, int64_t rank) {
  return {.name = layer_of(weight) + ".lora_B",
          .shape = {weight.shape[0], rank},
          .split = split_if_along(0, weight)};
}

// What sets a block's costs apart from those of the same block in full training. It is empty if nothing does.
std::string roles_of(const ModelSpec& spec, const BlockSpec& block) {
  std::set<int> parameters;
  for (const int bucket : block.buckets) {
    parameters.insert(spec.buckets[bucket].parameters.begin(), spec.buckets[bucket].parameters.end());
  }
  std::string roles;
  for (const int index : parameters) {
    roles += spec.parameters[index].is_frozen ? 'f' : 't';
    if (const TokenRowsSpec* token_rows = spec.token_rows_of(index)) {
      roles += fmt::format("[{}]", spec.parameters[token_rows->rows.first].shape[0]);
    }
    for (const AdapterSpec& adapter : spec.adapters) {
      if (adapter.weight.first == index) {
        roles += fmt::format("({} {} {})", adapter.weight.count, spec.parameters[adapter.a.first].shape[0],
                             adapter.dropout > 0);
      }
    }
  }
  return roles.find_first_not_of('t') == std::string::npos ? "" : roles;
}

// Profiles are stored by kind, so a kind must mean the same costs in every job.
void distinguish_kinds(ModelSpec& spec) {
  constexpr const char* marker = ", variant ";
  for (BlockSpec& block : spec.blocks) {
    if (const std::string roles = roles_of(spec, block); !roles.empty()) {
      block.kind =
          fmt::format("{}{}{:.8}", block.kind.substr(0, block.kind.find(marker)), marker, checksum_of(roles));
    }
  }
}

}  // namespace

void append_adapters(ModelSpec& spec, const std::vector<ParameterRef>& weights,
                     const AdapterOptions& options) {
  std::map<int, int> buckets;  // By that of the weights.
  for (const ParameterRef weight : weights) {
    const ParameterSpec first = spec.parameters[weight.first];
    if (!buckets.contains(first.bucket)) {
      buckets[first.bucket] = add_bucket_beside(spec, first.bucket, ".lora");
    }
    spec.adapters.push_back({.name = layer_of(first),
                             .weight = weight,
                             .a = {add_factor(spec, buckets[first.bucket], factor_a(first, options.rank))},
                             .scale = options.scale,
                             .dropout = options.dropout});
  }
  for (AdapterSpec& adapter : spec.adapters) {
    adapter.b = {static_cast<int>(spec.parameters.size()), adapter.weight.count};
    for (int part = 0; part < adapter.weight.count; ++part) {
      add_factor(spec, spec.parameters[adapter.a.first].bucket,
                 factor_b(spec.parameters[adapter.weight.first + part], options.rank));
    }
  }
  distinguish_kinds(spec);
}

void append_token_rows(ModelSpec& spec, ParameterRef table, Range ids) {
  const ParameterSpec whole = spec.parameters[table.first];
  const int rows = add_factor(spec, add_bucket_beside(spec, whole.bucket, ".new_rows"),
                              {.name = layer_of(whole) + ".new_rows",
                               .shape = {ids.size(), whole.shape[1]},
                               .initializer = whole.initializer});
  spec.token_rows.push_back({.table = table, .rows = {rows}, .first = ids.begin});
}

void separate_experts(ModelSpec& spec) {
  const auto has_experts = [&](int index) { return spec.parameters[index].has_experts; };
  for (int bucket = spec.bucket_count() - 1; bucket >= 0; --bucket) {
    if (!spec.buckets[bucket].has_experts &&
        std::ranges::any_of(spec.buckets[bucket].parameters, has_experts)) {
      const int added = add_bucket_beside(spec, bucket, ".experts");
      spec.buckets[added].has_experts = true;
      move_parameters(spec, bucket, added, &ParameterSpec::has_experts);
    }
  }
}

void freeze_parameters(ModelSpec& spec, const std::vector<int>& parameters) {
  for (const int index : parameters) {
    spec.parameters[index].is_frozen = true;
  }
  const auto is_frozen = [&](int index) { return spec.parameters[index].is_frozen; };
  for (int bucket = spec.bucket_count() - 1; bucket >= 0; --bucket) {
    const std::vector<int> members = spec.buckets[bucket].parameters;
    spec.buckets[bucket].is_frozen = std::ranges::all_of(members, is_frozen);
    if (spec.buckets[bucket].is_frozen || std::ranges::none_of(members, is_frozen)) {
      continue;
    }
    const int frozen = add_bucket_beside(spec, bucket, ".frozen");
    spec.buckets[frozen].is_frozen = true;
    spec.buckets[frozen].has_experts = spec.buckets[bucket].has_experts;
    move_parameters(spec, bucket, frozen, &ParameterSpec::is_frozen);
  }
  distinguish_kinds(spec);
}

}  // namespace braid::parallel

#include "parallel/nn/micro_batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "kernels/kernels.h"

namespace braid {
namespace {

using at::Tensor;

at::ScalarType field_type(const FieldSpec& field, const ModelSpec& spec) {
  if (!field.is_real) {
    return at::kLong;
  }
  return kernels::scalar_type(field.is_wide ? master_of(spec.precision) : spec.precision);
}

template <class Number>
Tensor tensor_of(const std::vector<Number>& numbers) {
  Tensor tensor = at::empty({std::ssize(numbers)}, c10::CppTypeToScalarType<Number>::value);
  std::ranges::copy(numbers, tensor.data_ptr<Number>());
  return tensor;
}

const std::vector<int64_t>& sequences_in(Stream stream, const Lengths& lengths) {
  return stream == Stream::decoder ? lengths.decoder_sequences : lengths.sequences;
}

// A sample that is not packed is one sequence that fills its fields.
Lengths full_windows(const ModelSpec& spec, int64_t samples) {
  return {.sequences = std::vector(samples, spec.longest_sample()),
          .targets = samples * spec.longest_sample()};
}

// `padding` tokens extend the last sequence, where causal attention hides them from all others.
PackedRow pack_row(const ModelSpec& spec, Stream stream, const std::vector<LoadedSample>& samples,
                   int64_t padding = 0) {
  PackedRow row{.sample_starts = {0}};
  std::vector<int64_t> positions;
  std::vector<int32_t> origins;
  for (const LoadedSample& sample : samples) {
    const Lengths lengths = spec.lengths ? sample.lengths : full_windows(spec, 1);
    int32_t within_sample = 0;
    for (const int64_t length : sequences_in(stream, lengths)) {
      row.sequences.append(length);
      for (int64_t position = 0; position < length; ++position) {
        positions.push_back(position);
        origins.insert(origins.end(), {static_cast<int32_t>(sample.place), within_sample++});
      }
    }
    row.sample_starts.push_back(row.sequences.tokens());
  }
  if (padding > 0) {
    row.sequences.starts.back() += padding;
    row.sequences.longest = std::max(row.sequences.longest, row.sequences[row.sequences.count() - 1].size());
    positions.resize(row.sequences.tokens());
    origins.resize(2 * positions.size());
  }
  row.sequences.device_starts = tensor_of(row.sequences.starts).to(at::kInt);
  row.positions = tensor_of(positions);
  row.origins = tensor_of(origins).view({std::ssize(positions), 2});
  return row;
}

PackedRow part_of_row(const PackedRow& whole, Range tokens) {
  PackedRow part{.positions = whole.positions.slice(0, tokens.begin, tokens.end),
                 .origins = whole.origins.slice(0, tokens.begin, tokens.end)};
  for (int64_t index = 0; index < whole.sequences.count(); ++index) {
    part.sequences.append(intersect(whole.sequences[index], tokens).size());
  }
  for (const int64_t start : whole.sample_starts) {
    part.sample_starts.push_back(std::clamp(start, tokens.begin, tokens.end) - tokens.begin);
  }
  return part;
}

// The targets were shifted when the samples were made, so a part needs nothing of the next.
void keep_context_part(MicroBatch& micro, Packing& packing, Share context) {
  const PackedRow& whole = packing[Stream::whole_input] = std::move(packing[Stream::input]);
  const Range own = split(whole.sequences.tokens(), context);
  packing[Stream::input] = part_of_row(whole, own);
  for (auto& [name, field] : micro.fields) {
    const int64_t padding = whole.sequences.tokens() - field.size(1);
    field = at::constant_pad_nd(field, {0, padding}, name == "targets" ? -1 : 0)
                .slice(1, own.begin, own.end)
                .clone(at::MemoryFormat::Contiguous);
  }
}

void select_targets(Packing& packing, const PackedRow& from, const Tensor& targets) {
  PackedRow& row = packing[Stream::targets];
  const auto* ids = targets.const_data_ptr<int64_t>();
  std::vector<int64_t> places;
  for (int64_t index = 0; index < from.sequences.count(); ++index) {
    for (int64_t place = from.sequences[index].begin; place < from.sequences[index].end; ++place) {
      const bool is_last_chance = places.empty() && place + 1 == from.sequences.tokens();
      if (ids[place] >= 0 || is_last_chance) {
        places.push_back(place);
      }
    }
    row.sequences.append(std::ssize(places) - row.sequences.tokens());
  }
  packing.target_places = tensor_of(places);
  row.origins = from.origins.index_select(0, packing.target_places);
}

PackedRow blank_row(const std::vector<int64_t>& lengths, at::Device device) {
  PackedRow row;
  for (const int64_t length : lengths) {
    row.sequences.append(length);
  }
  row.sample_starts = {0, row.sequences.tokens()};
  row.sequences.device_starts = tensor_of(row.sequences.starts).to(device, at::kInt);
  row.positions = at::zeros({row.sequences.tokens()}, at::device(device).dtype(at::kLong));
  row.origins = at::zeros({row.sequences.tokens(), 2}, at::device(device).dtype(at::kInt));
  return row;
}

Packing blank_packing(Lengths lengths, at::Device device, Share context) {
  const int64_t tokens = lengths.tokens().input;
  lengths.sequences.back() += std::max<int64_t>(0, context.parts - tokens);
  Packing packing{
      .rows = {blank_row(lengths.sequences, device), blank_row(lengths.decoder_sequences, device)}};
  if (context.parts > 1) {
    const PackedRow& whole = packing[Stream::whole_input] = std::move(packing[Stream::input]);
    const Range own = split(whole.sequences.tokens(), context);
    packing[Stream::input] = part_of_row(whole, own);
    lengths.targets = std::clamp<int64_t>(ceil_div(lengths.targets * own.size(), tokens), 1, own.size());
  }
  const auto count = static_cast<int>(lengths.sequences.size());
  std::vector<int64_t> targets(count);
  for (int index = 0; index < count; ++index) {
    targets[index] = split(lengths.targets, {index, count}).size();
  }
  packing[Stream::targets] = blank_row(targets, device);
  packing.target_places = at::arange(lengths.targets, at::device(device).dtype(at::kLong));
  return packing;
}

}  // namespace

Shape MicroBatch::shape_of(const ValueSpec& value) const {
  Shape shape = batched(packing ? 1 : std::ssize(places), value.sample_shape);
  if (packing) {
    shape[1] = (*packing)[value.stream].sequences.tokens();
  }
  return shape;
}

MicroBatch MicroBatch::moved(const std::function<Tensor(const Tensor&)>& move) const {
  MicroBatch copy = *this;
  const auto replace = [&](Tensor& tensor) {
    if (tensor.defined() && tensor.numel() > 0) {
      tensor = move(tensor);
    }
  };
  for (auto& [name, field] : copy.fields) {
    replace(field);
  }
  if (copy.packing) {
    replace(copy.packing->target_places);
    for (PackedRow& row : copy.packing->rows) {
      replace(row.sequences.device_starts);
      replace(row.positions);
      replace(row.origins);
    }
  }
  return copy;
}

MicroBatch collate(const ModelSpec& spec, const std::vector<LoadedSample>& samples, Share context) {
  if (samples.empty()) {
    return {};
  }
  const bool packs = spec.lengths || context.parts > 1;
  MicroBatch micro;
  std::ranges::transform(samples, std::back_inserter(micro.places), &LoadedSample::place);
  for (const auto& [name, field] : spec.fields) {
    const bool is_packed = packs && field.stream;
    std::vector<Tensor> parts;
    parts.reserve(samples.size());
    for (const LoadedSample& sample : samples) {
      parts.push_back(sample.fields.at(name).to(field_type(field, spec)));
    }
    micro.fields[name] = is_packed ? at::cat(parts).unsqueeze(0) : at::stack(parts);
  }
  if (packs) {
    Packing& packing = micro.packing.emplace();
    const int64_t padding = context.parts > 1 ? context.parts - micro.fields.at("tokens").size(1) : 0;
    packing[Stream::input] = pack_row(spec, Stream::input, samples, padding);
    packing[Stream::decoder] = pack_row(spec, Stream::decoder, samples);
    if (context.parts > 1) {
      keep_context_part(micro, packing, context);
    }
    select_targets(packing, packing[spec.blocks.back().stream], micro.fields.at("targets"));
  }
  return micro;
}

MicroBatch blank_micro_batch(const ModelSpec& spec, int64_t samples, const std::optional<Lengths>& lengths,
                             at::Device device, Share context) {
  MicroBatch micro{.places = std::vector<int64_t>(samples)};
  if (lengths || (context.parts > 1 && samples > 0)) {
    micro.packing = blank_packing(lengths ? *lengths : full_windows(spec, samples), device, context);
  }
  for (const auto& [name, field] : spec.fields) {
    const Shape shape =
        field.stream ? micro.shape_of({name, field.shape, *field.stream}) : batched(samples, field.shape);
    micro.fields[name] = at::full(shape, field.blank.value_or(field.shape.empty() ? 1 : 0),
                                  at::device(device).dtype(field_type(field, spec)));
  }
  return micro;
}

MicroBatch padding_micro_batch(const ModelSpec& spec, Share context) {
  std::optional<Lengths> lengths;
  if (spec.lengths || context.parts > 1) {
    const std::vector<int64_t> single_tokens(spec.dpo_beta ? 2 : 1, 1);
    const bool has_decoder = spec.blocks.back().stream == Stream::decoder;
    lengths = {.sequences = single_tokens,
               .decoder_sequences = has_decoder ? single_tokens : std::vector<int64_t>(),
               .targets = std::ssize(single_tokens)};
  }
  MicroBatch micro = blank_micro_batch(spec, 1, lengths, at::kCPU, context);
  micro.is_padding = true;
  return micro;
}

}  // namespace braid

#include "parallel/nn/micro_batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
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

PackedRow pack_row(Stream stream, const std::vector<LoadedSample>& samples) {
  PackedRow row;
  std::vector<int64_t> positions;
  std::vector<int32_t> origins;
  for (const LoadedSample& sample : samples) {
    int32_t within_sample = 0;
    for (const int64_t length : sequences_in(stream, sample.lengths)) {
      row.sequences.append(length);
      for (int64_t position = 0; position < length; ++position) {
        positions.push_back(position);
        origins.insert(origins.end(), {static_cast<int32_t>(sample.place), within_sample++});
      }
    }
  }
  row.sequences.device_starts = tensor_of(row.sequences.starts).to(at::kInt);
  row.positions = tensor_of(positions);
  row.origins = tensor_of(origins).view({std::ssize(positions), 2});
  return row;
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
  row.sequences.device_starts = tensor_of(row.sequences.starts).to(device, at::kInt);
  row.positions = at::zeros({row.sequences.tokens()}, at::device(device).dtype(at::kLong));
  row.origins = at::zeros({row.sequences.tokens(), 2}, at::device(device).dtype(at::kInt));
  return row;
}

Packing blank_packing(const Lengths& lengths, at::Device device) {
  const auto count = static_cast<int>(lengths.sequences.size());
  std::vector<int64_t> targets(count);
  for (int index = 0; index < count; ++index) {
    targets[index] = split(lengths.targets, {index, count}).size();
  }
  return {.rows = {blank_row(lengths.sequences, device), blank_row(lengths.decoder_sequences, device),
                   blank_row(targets, device)},
          .target_places = at::arange(lengths.targets, at::kLong).to(device)};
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

MicroBatch collate(const ModelSpec& spec, const std::vector<LoadedSample>& samples) {
  if (samples.empty()) {
    return {};
  }
  MicroBatch micro;
  std::ranges::transform(samples, std::back_inserter(micro.places), &LoadedSample::place);
  for (const auto& [name, field] : spec.fields) {
    const bool is_packed = spec.lengths && field.stream;
    std::vector<Tensor> parts;
    parts.reserve(samples.size());
    for (const LoadedSample& sample : samples) {
      parts.push_back(sample.fields.at(name).to(field_type(field, spec)));
    }
    micro.fields[name] = is_packed ? at::cat(parts).unsqueeze(0) : at::stack(parts);
  }
  if (spec.lengths) {
    Packing& packing = micro.packing.emplace();
    packing[Stream::input] = pack_row(Stream::input, samples);
    packing[Stream::decoder] = pack_row(Stream::decoder, samples);
    select_targets(packing, packing[spec.blocks.back().stream], micro.fields.at("targets"));
  }
  return micro;
}

MicroBatch blank_micro_batch(const ModelSpec& spec, int64_t samples, const std::optional<Lengths>& lengths,
                             at::Device device) {
  MicroBatch micro{.places = std::vector<int64_t>(samples)};
  if (lengths) {
    micro.packing = blank_packing(*lengths, device);
  }
  for (const auto& [name, field] : spec.fields) {
    const Shape shape =
        field.stream ? micro.shape_of({name, field.shape, *field.stream}) : batched(samples, field.shape);
    micro.fields[name] = at::full(shape, field.blank.value_or(field.shape.empty() ? 1 : 0),
                                  at::device(device).dtype(field_type(field, spec)));
  }
  return micro;
}

}  // namespace braid

// A micro-batch's data. Its samples are either rows of equal length, or packed into one row with no padding.
#pragma once

#include "kernels/sequences.h"
#include "parallel/nn/block.h"
#include "parallel/plan/lengths.h"

namespace braid {

/// Where each token of a packed row comes from.
struct PackedRow {
  kernels::Sequences sequences;
  /// Where each sample's tokens start, and where the last one's end. Any after that are padding.
  std::vector<int64_t> sample_starts;
  at::Tensor positions;  ///< [tokens]: its position within its sequence.
  /// [tokens, 2] of 32-bit integers: its sample in the global batch, and its position within that sample.
  /// Dropout is keyed by these.
  at::Tensor origins;
  /// Layers cache here what depends only on the row, such as its rotary table.
  mutable Values constants;
};

/// The rows of a packed micro-batch, by `Stream`.
struct Packing {
  std::array<PackedRow, stream_count> rows;
  /// Where in the input, or in the decoder's row, each token of `Stream::targets` is. There is at least one,
  /// even if no position has a target.
  at::Tensor target_places;

  const PackedRow& operator[](Stream stream) const { return rows.at(static_cast<size_t>(stream)); }
  PackedRow& operator[](Stream stream) { return rows.at(static_cast<size_t>(stream)); }
};

struct MicroBatch {
  std::vector<int64_t> places;  ///< Its samples' in the global batch. They are consecutive unless packed.
  Values fields;                ///< If it is packed, those that have a `Stream` are [1, tokens].
  std::optional<Packing> packing;
  /// It stands in for an empty one, so that its replica serves the experts that it holds. Nothing of it
  /// counts.
  bool is_padding = false;

  Shape shape_of(const ValueSpec& value) const;
  /// A copy whose tensors are each `move` of this one's.
  MicroBatch moved(const std::function<at::Tensor(const at::Tensor&)>& move) const;
  const Packing* packed() const { return packing ? &*packing : nullptr; }
};

struct LoadedSample {
  int64_t place = 0;  ///< In the global batch.
  Values fields;      ///< For packing, without their padding.
  Lengths lengths;
};

/// On the host. Packed samples may be in any order, and others must be consecutive.
///
/// Under context parallelism it packs any samples, and returns one part of their row. Every sequence is in
/// that part's rows, if only with no tokens. A row with fewer tokens than there are parts is padded first.
MicroBatch collate(const ModelSpec& spec, const std::vector<LoadedSample>& samples, Share context = {});

/// Dummy data for measuring a block: each field is full of its `FieldSpec::blank`. Given `lengths`,
/// it is packed.
MicroBatch blank_micro_batch(const ModelSpec& spec, int64_t samples, const std::optional<Lengths>& lengths,
                             at::Device device, Share context = {});

/// The smallest that the model can run. See `MicroBatch::is_padding`.
MicroBatch padding_micro_batch(const ModelSpec& spec, Share context);

}  // namespace braid

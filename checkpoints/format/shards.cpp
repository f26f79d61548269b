#include "checkpoints/format/shards.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "checkpoints/format/embedded_files.h"
#include "checkpoints/format/shard_writer.h"
#include "support/object_transfer.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

using Entries = std::vector<std::pair<std::string, TensorEntry>>;

// A number whose square overflows is as harmful as one that is not finite.
template <class T>
std::optional<int64_t> first_non_finite(std::span<const T> values) {
  const T limit = std::sqrt(std::numeric_limits<T>::max());
  const auto is_finite = [&](T value) { return std::abs(value) < limit; };
  int non_finite = 0;  // A loop without an early exit vectorises.
  for (const T value : values) {
    non_finite |= is_finite(value) ? 0 : 1;
  }
  if (non_finite == 0) {
    return std::nullopt;
  }
  return std::ranges::find_if_not(values, is_finite) - values.begin();
}

std::optional<int64_t> first_non_finite(const at::Tensor& flat) {
  if (flat.scalar_type() == at::kDouble) {
    return first_non_finite(std::span(flat.const_data_ptr<double>(), flat.numel()));
  }
  const at::Tensor wide = flat.to(at::kFloat);
  return first_non_finite(std::span(wide.const_data_ptr<float>(), wide.numel()));
}

// A rank's own pieces of the frozen weights that are stored, or of the trained ones.
std::vector<parallel::Piece> pieces_to_store(const Manifest& manifest, const parallel::Layout& layout,
                                             int rank, bool are_frozen) {
  const ModelSpec& spec = layout.spec();
  const auto is_stored = [&](const parallel::Piece& piece) {
    return manifest.stored_fields(spec.parameters[piece.parameter].name) > 0;
  };
  std::vector<parallel::Piece> pieces;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    if (spec.buckets[bucket].is_frozen == are_frozen) {
      std::ranges::copy_if(layout.bucket(rank, bucket).owned_pieces, std::back_inserter(pieces), is_stored);
    }
  }
  return pieces;
}

const std::string& name_at(const Entries& entries, int64_t element) {
  auto entry = entries.begin();
  for (; element >= element_count(entry->second.shape); ++entry) {
    element -= element_count(entry->second.shape);
  }
  return entry->first;
}

}  // namespace

std::vector<Manifest::StoredPiece> owned_pieces(const Manifest& manifest, const parallel::Layout& layout,
                                                int rank) {
  std::vector<Manifest::StoredPiece> pieces;
  for (const bool are_frozen : {false, true}) {
    for (const parallel::Piece& piece : pieces_to_store(manifest, layout, rank, are_frozen)) {
      pieces.push_back({layout.spec().parameters[piece.parameter].name, piece.area});
    }
  }
  return pieces;
}

ShardBuffers frozen_buffers(const Manifest& manifest, const parallel::TrainState& state,
                            const parallel::Layout& layout, int rank) {
  ShardBuffers buffers;
  for (const parallel::Piece& piece : pieces_to_store(manifest, layout, rank, /*are_frozen=*/true)) {
    const int bucket = layout.spec().parameters[piece.parameter].bucket;
    buffers.push_back(state.slots.front()[bucket].narrow(0, piece.offset, piece.area.size()));
  }
  return buffers;
}

ShardImage::ShardImage(const Manifest& manifest, const parallel::Layout& layout, int rank,
                       ShardBuffers buffers)
    : buffers_(std::move(buffers)) {
  const Precision working = layout.spec().precision;
  for (const Manifest::StoredPiece& piece : owned_pieces(manifest, layout, rank)) {
    const bool is_frozen = manifest.frozen_source_of(piece.parameter) != nullptr;
    for (const std::string& field :
         std::span(manifest.fields).first(manifest.stored_fields(piece.parameter))) {
      tensors_.emplace_back(piece.tensor_name(field),
                            TensorEntry{is_frozen ? working : master_of(working),
                                        {piece.area.rows.size(), piece.area.columns.size()}});
    }
  }
  Metadata metadata{{"checkpoint", manifest.id}};
  if (manifest.files && rank == layout.plan().working_ranks().front()) {
    add_to_metadata(*manifest.files, metadata);
  }
  header_ = safetensors_header(tensors_, metadata);
  offsets_ = {std::ssize(header_)};
  for (const at::Tensor& run : buffers_) {
    offsets_.push_back(offsets_.back() + static_cast<int64_t>(run.nbytes()));
  }
}

WrittenShard ShardImage::write(const std::optional<fs::path>& path) const {
  const std::unique_ptr<ShardWriter> writer = path ? create_shard(*path, offsets_.back()) : nullptr;
  Checksum unwritten;
  const auto put = [&](std::span<const std::byte> bytes) {
    if (writer) {
      writer->write(bytes);
    } else {
      unwritten.add(bytes);
    }
  };
  put(std::as_bytes(std::span(header_)));

  int64_t elements = 0;
  for (const at::Tensor& run : buffers_) {
    // Each copy from a GPU is waited for, so there are fewer.
    const int64_t at_once = (run.is_cpu() ? 1 : 32) * chunk_bytes / run.element_size();
    for (int64_t start = 0; start < run.numel(); start += at_once) {
      const at::Tensor chunk = run.slice(0, start, start + at_once).cpu();
      if (const auto index = first_non_finite(chunk)) {
        return {.non_finite = name_at(tensors_, elements + *index)};
      }
      put({static_cast<const std::byte*>(chunk.const_data_ptr()), chunk.nbytes()});
      elements += chunk.numel();
    }
  }
  return {offsets_.back(), writer ? writer->finish() : unwritten.text()};
}

void ShardImage::read(int64_t offset, std::span<std::byte> bytes) const {
  const auto fill = [&](const void* source, int64_t skipped, int64_t available) {
    const int64_t count = std::min(available, std::ssize(bytes));
    std::copy_n(static_cast<const std::byte*>(source) + skipped, count, bytes.begin());
    bytes = bytes.subspan(count);
    offset += count;
  };
  if (offset < offsets_.front()) {
    fill(header_.data(), offset, offsets_.front() - offset);
  }
  while (!bytes.empty()) {
    const auto next = std::ranges::upper_bound(offsets_, offset);
    const at::Tensor& run = buffers_.at(next - offsets_.begin() - 1);
    const int64_t start = offset - *std::prev(next);
    const int64_t size = run.element_size();
    const at::Tensor part = run.slice(0, start / size, ceil_div(start + std::ssize(bytes), size)).cpu();
    fill(part.const_data_ptr(), start % size, *next - offset);
  }
}

void check_size(const Reader& file, const Manifest::Shard& shard) {
  if (file.size() == shard.bytes) {
    return;
  }
  throw bad_input("{} is {}: it has {} bytes, but was saved with {}", file.path().string(),
                  file.size() < shard.bytes ? "cut short" : "damaged", format_count(file.size()),
                  format_count(shard.bytes));
}

void check_content(const Reader& file, const Manifest::Shard& shard) {
  Checksum checksum;
  read_in_order(file, [&](std::span<const std::byte> bytes) { checksum.add(bytes); });
  if (checksum.text() != shard.checksum) {
    throw bad_input("{} is damaged: its checksum is wrong", file.path().string());
  }
}

}  // namespace braid::checkpoints

#include "checkpoints/storage/load.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoints/format/block_checksums.h"
#include "checkpoints/format/embedded_files.h"
#include "checkpoints/format/safetensors.h"
#include "checkpoints/format/shards.h"
#include "kernels/cpu/threads.h"
#include "kernels/kernels.h"
#include "parallel/comm/agreement.h"
#include "support/first_error.h"

namespace braid::checkpoints {
namespace {

using at::Tensor;

Range shifted(Range range, int64_t origin) { return {range.begin - origin, range.end - origin}; }

// A part of one field of a stored piece, which one rank holds.
struct LoadChunk {
  int shard = 0;
  const Manifest::StoredPiece* stored = nullptr;
  int field = 0;
  int bucket = 0;
  parallel::Piece held;
  parallel::Rectangle area;

  parallel::Rectangle area_in_matrix() const {
    return {shifted(area.rows, stored->area.rows.begin), shifted(area.columns, stored->area.columns.begin)};
  }
};

std::vector<parallel::Rectangle> in_chunks(const parallel::Rectangle& area) {
  constexpr int64_t most = chunk_bytes / sizeof(float);
  const int64_t rows = std::max<int64_t>(1, most / area.columns.size());
  std::vector<parallel::Rectangle> chunks;
  for (int64_t row = area.rows.begin; row < area.rows.end; row += rows) {
    for (int64_t column = area.columns.begin; column < area.columns.end; column += most) {
      chunks.push_back(intersect(area, {{row, row + rows}, {column, column + most}}));
    }
  }
  return chunks;
}

class Loader {
 public:
  Loader(std::span<parallel::Shards> slots, const parallel::Layout& layout, const CheckpointInfo& found,
         const StorageView& storage)
      : slots_(slots), layout_(layout), found_(found), storage_(storage), group_(storage.group()) {}

  // In round k each rank serves the rank k places after it.
  void run() {
    const int me = group_.rank();
    read_own(chunks_between(me, me));
    for (int shift = 1; shift < group_.size(); ++shift) {
      const int client = (me + shift) % group_.size();
      const int server = (me - shift + group_.size()) % group_.size();
      exchange_chunks(client, chunks_between(me, client), server, chunks_between(server, me));
    }
    with_synced_errors(group_, [&] {
      error_.rethrow();
      check_count();
    });
  }

 private:
  int slots_of(int bucket) const {
    return layout_.spec().buckets[bucket].is_frozen ? 1 : static_cast<int>(slots_.size());
  }

  int server_of(int shard, int client) const {
    const std::vector<int>& sites = found_.holders[shard];
    if (std::ranges::count(sites, storage_.site_of(client)) > 0) {
      return client;
    }
    return storage_.rank_for(sites[client % sites.size()], shard + client / std::ssize(sites));
  }

  // In order of shard.
  std::vector<LoadChunk> chunks_between(int server, int client) const {
    std::vector<LoadChunk> list;
    std::multimap<std::string_view, std::pair<int, parallel::Piece>> wanted;
    for (int shard = 0; shard < std::ssize(found_.holders); ++shard) {
      if (server_of(shard, client) != server) {
        continue;
      }
      if (wanted.empty()) {
        wanted = held_by(client);
      }
      for (const Manifest::StoredPiece& stored : found_.manifest.shards[shard].pieces) {
        for (auto [entry, end] = wanted.equal_range(stored.parameter); entry != end; ++entry) {
          const auto& [bucket, held] = entry->second;
          const parallel::Rectangle common = intersect(stored.area, held.area);
          for (int field = 0; field < slots_of(bucket) && common.size() > 0; ++field) {
            for (const parallel::Rectangle& area : in_chunks(common)) {
              list.push_back({.shard = shard,
                              .stored = &stored,
                              .field = field,
                              .bucket = bucket,
                              .held = held,
                              .area = area});
            }
          }
        }
      }
    }
    return list;
  }

  std::multimap<std::string_view, std::pair<int, parallel::Piece>> held_by(int rank) const {
    std::multimap<std::string_view, std::pair<int, parallel::Piece>> pieces;
    for (int bucket = 0; bucket < layout_.spec().bucket_count(); ++bucket) {
      for (const parallel::Piece& piece : layout_.bucket(rank, bucket).held_pieces) {
        pieces.emplace(layout_.spec().parameters[piece.parameter].name, std::pair(bucket, piece));
      }
    }
    return pieces;
  }

  void read_own(const std::vector<LoadChunk>& list) {
    for (auto first = list.begin(); first != list.end();) {
      const std::span of_one_shard(first,
                                   std::ranges::upper_bound(list, first->shard, {}, &LoadChunk::shard));
      first += std::ssize(of_one_shard);
      error_.attempt([&] {
        const SafetensorsReader& file = open(of_one_shard.front().shard);
        if (is_in_bucket(file.path())) {
          return fetch(file, of_one_shard);
        }
        const bool on_host = std::ranges::all_of(
            of_one_shard, [&](const LoadChunk& chunk) { return slots_[chunk.field][chunk.bucket].is_cpu(); });
        kernels::cpu::on_threads(
            on_host ? kernels::cpu::threads_for(std::ssize(of_one_shard), chunk_bytes) : 1, [&](Share share) {
              for (size_t index = share.index; index < of_one_shard.size(); index += share.parts) {
                read(file, of_one_shard[index], destination_of(of_one_shard[index]));
              }
            });
      });
    }
    for (const LoadChunk& chunk : list) {
      elements_ += chunk.area.size();
    }
  }

  // In the order of the file, so that neighbouring chunks share a request.
  void fetch(const SafetensorsReader& file, std::span<const LoadChunk> chunks) const {
    std::multimap<int64_t, const LoadChunk*> by_offset;
    for (const LoadChunk& chunk : chunks) {
      by_offset.emplace(matrix_of(file, chunk).offset, &chunk);
    }
    for (const auto& [offset, chunk] : by_offset) {
      file.will_read(matrix_of(file, *chunk), chunk->area_in_matrix());
    }
    for (const auto& [offset, chunk] : by_offset) {
      read(file, *chunk, destination_of(*chunk));
    }
  }

  void exchange_chunks(int client, const std::vector<LoadChunk>& outgoing, int server,
                       const std::vector<LoadChunk>& incoming) {
    for (size_t index = 0; index < std::max(outgoing.size(), incoming.size()); ++index) {
      std::vector<parallel::Message> sends;
      std::vector<parallel::Message> receives;
      if (index < outgoing.size()) {
        sends = {{client, buffer_for(outgoing[index])}};
        error_.attempt([&] { read(open(outgoing[index].shard), outgoing[index], sends[0].data); });
      }
      if (index < incoming.size()) {
        receives = {{server, buffer_for(incoming[index])}};
      }
      group_.exchange(sends, receives).wait();
      if (receives.empty()) {
        continue;
      }
      destination_of(incoming[index]).copy_(receives[0].data);
      elements_ += incoming[index].area.size();
    }
  }

  const SafetensorsReader& open(int shard) {
    if (std::exchange(open_shard_, shard) == shard) {
      return *file_;
    }
    file_ = std::make_unique<SafetensorsReader>(
        open_shard(found_.folder_in(storage_), found_.manifest.shards[shard]).reader);
    const auto id = file_->metadata().find("checkpoint");
    if (id == file_->metadata().end() || id->second != found_.manifest.id) {
      throw bad_input("{} belongs to another checkpoint", file_->path().string());
    }
    return *file_;
  }

  const TensorEntry& matrix_of(const SafetensorsReader& file, const LoadChunk& chunk) const {
    const parallel::Rectangle& whole = chunk.stored->area;
    return file.entry(chunk.stored->tensor_name(found_.manifest.fields.at(chunk.field)),
                      {whole.rows.size(), whole.columns.size()});
  }

  void read(const SafetensorsReader& file, const LoadChunk& chunk, const Tensor& out) const {
    const TensorEntry& matrix = matrix_of(file, chunk);
    const bool is_direct = out.is_cpu() && out.scalar_type() == kernels::scalar_type(matrix.type);
    const Tensor staging = is_direct ? out : at::empty(out.sizes(), kernels::scalar_type(matrix.type));
    file.read(matrix, chunk.area_in_matrix(), static_cast<std::byte*>(staging.data_ptr()), staging.stride(0));
    if (!is_direct) {
      out.copy_(staging);
    }
  }

  Tensor destination_of(const LoadChunk& chunk) const {
    return parallel::view_of(slots_[chunk.field][chunk.bucket], chunk.held, chunk.area);
  }

  Tensor buffer_for(const LoadChunk& chunk) const {
    return at::empty({chunk.area.rows.size(), chunk.area.columns.size()},
                     kernels::scalar_type(master_of(layout_.spec().precision)));
  }

  // No two stored pieces overlap, so a count shows that none is missing.
  void check_count() const {
    int64_t held = 0;
    for (const auto& [parameter, entry] : held_by(group_.rank())) {
      held += entry.second.area.size() * slots_of(entry.first);
    }
    if (elements_ == held) {
      return;
    }
    throw bad_input("{} does not hold all of this model", found_.folder_in(storage_).string());
  }

  std::span<parallel::Shards> slots_;
  const parallel::Layout& layout_;
  const CheckpointInfo& found_;
  const StorageView& storage_;
  parallel::Communicator& group_;
  int open_shard_ = -1;
  std::unique_ptr<SafetensorsReader> file_;
  int64_t elements_ = 0;
  FirstError error_;
};

}  // namespace

void load_slots(std::span<parallel::Shards> slots, const parallel::Layout& layout,
                const CheckpointInfo& found, const StorageView& storage) {
  Loader(slots, layout, found, storage).run();
}

FileSet load_files(const CheckpointInfo& found, const StorageView& storage) {
  parallel::Communicator& group = storage.group();
  const int reader = storage.rank_for(found.holders.front().front(), 0);
  const Manifest::Shard& shard = found.manifest.shards.front();
  std::string text;
  with_synced_errors(group, [&] {
    if (group.rank() == reader) {
      text = nlohmann::json(SafetensorsReader(open_shard(found.folder_in(storage), shard).reader).metadata())
                 .dump();
    }
  });
  const auto metadata = nlohmann::json::parse(broadcast_text(group, reader, text)).get<Metadata>();
  return files_in_metadata(metadata, fmt::format("{} of {}", shard.file, found.name));
}

}  // namespace braid::checkpoints

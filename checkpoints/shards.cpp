#include "checkpoints/shards.h"

#include "checkpoints/safetensors.h"
#include "support/error.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

std::string shard_name(int rank) { return fmt::format("shard-{:05}.safetensors", rank); }

std::string tensor_name(const std::string& field, const std::string& parameter, const Rectangle& area) {
  return fmt::format("{}/{}@{},{}", field, parameter, area.rows.begin, area.columns.begin);
}

// A piece that this rank needs, and how much of it has been found.
struct Wanted {
  int bucket;
  Piece piece;
  int64_t found = 0;
};

}  // namespace

void list_shards(Manifest& manifest, const Layout& layout) {
  const ModelSpec& spec = layout.spec();
  for (const ParameterSpec& parameter : spec.parameters) manifest.shapes[parameter.name] = parameter.shape;
  for (const int rank : layout.plan().working_ranks()) {
    Manifest::Shard& shard = manifest.shards.emplace_back();
    shard.file = shard_name(rank);
    for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
      for (const Piece& piece : layout.bucket(rank, bucket).owned_pieces) {
        shard.pieces.push_back({spec.parameters[piece.parameter].name, piece.area});
      }
    }
  }
}

int64_t write_shard(const fs::path& folder, const Manifest& manifest, const Layout& layout, int rank,
                    const TrainState& state) {
  if (!layout.plan().uses(rank)) return 0;
  const ModelSpec& spec = layout.spec();
  std::vector<NamedTensor> tensors;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    for (const Piece& piece : layout.bucket(rank, bucket).owned_pieces) {
      const std::string& parameter = spec.parameters[piece.parameter].name;
      for (size_t field = 0; field < state.fields.size(); ++field) {
        const at::Tensor data = view_of(state.fields[field][bucket], piece, piece.area);
        if (!data.norm().square().isfinite().item<bool>()) {
          throw failure(
              "step {} left non-finite or overflowing values in {} ({}), so it is not saved; earlier "
              "checkpoints are untouched. Lower optimizer.lr",
              state.progress.step, parameter, manifest.fields[field]);
        }
        tensors.push_back({tensor_name(manifest.fields[field], parameter, piece.area), data});
      }
    }
  }
  return write_safetensors(folder / shard_name(rank), tensors, {{"checkpoint", manifest.id}});
}

TrainState read_state(const fs::path& folder, const Manifest& manifest, const Layout& layout, int rank,
                      at::Device device) {
  const ModelSpec& spec = layout.spec();
  std::multimap<std::string, Wanted> wanted;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    for (const Piece& piece : layout.bucket(rank, bucket).held_pieces) {
      wanted.emplace(spec.parameters[piece.parameter].name, Wanted{bucket, piece});
    }
  }

  TrainState state = blank_state(layout, rank, static_cast<int>(manifest.fields.size()) - 1, device);
  state.progress = manifest.progress;
  for (const Manifest::Shard& shard : manifest.shards) {
    std::optional<SafetensorsReader> file;
    for (const auto& [parameter, stored] : shard.pieces) {
      for (auto [entry, end] = wanted.equal_range(parameter); entry != end; ++entry) {
        Wanted& target = entry->second;
        const Rectangle area = intersect(stored, target.piece.area);
        if (area.size() == 0) continue;
        if (!file && file.emplace(folder / shard.file).metadata() !=
                         std::map<std::string, std::string>{{"checkpoint", manifest.id}}) {
          throw bad_input("{} belongs to another checkpoint", (folder / shard.file).string());
        }
        const Rectangle within{
            {area.rows.begin - stored.rows.begin, area.rows.end - stored.rows.begin},
            {area.columns.begin - stored.columns.begin, area.columns.end - stored.columns.begin}};
        for (size_t field = 0; field < state.fields.size(); ++field) {
          file->read(tensor_name(manifest.fields[field], parameter, stored),
                     {stored.rows.size(), stored.columns.size()}, within,
                     view_of(state.fields[field][target.bucket], target.piece, area));
        }
        target.found += area.size();
      }
    }
  }
  for (const auto& [parameter, target] : wanted) {
    if (target.found != target.piece.area.size()) {
      throw bad_input("{} does not hold {} exactly once", folder.string(), parameter);
    }
  }
  return state;
}

}  // namespace braid

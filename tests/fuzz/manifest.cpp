#include "checkpoints/format/manifest.h"

#include <cstdlib>

namespace braid {
namespace {

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

// What the rest of the engine relies on in a manifest that was accepted.
void check(const checkpoints::Manifest& manifest) {
  std::map<std::string, std::vector<parallel::Rectangle>> areas;
  for (const checkpoints::Manifest::Shard& shard : manifest.shards) {
    require(shard.file.starts_with("shard-") && shard.file.find_first_of({'/', '\0'}) == std::string::npos);
    for (const auto& [parameter, area] : shard.pieces) {
      for (const parallel::Rectangle& other : areas[parameter]) {
        require(intersect(area, other).size() == 0);
      }
      areas[parameter].push_back(area);
    }
  }
  for (const auto& [parameter, shape] : manifest.shapes) {
    int64_t elements = 0;
    for (const parallel::Rectangle& area : areas[parameter]) {
      elements += area.size();
    }
    require(elements == (manifest.stored_fields(parameter) > 0 ? element_count(shape) : 0));
  }
  require(manifest.bytes() >= 0 && manifest.progress.step >= 0);
  const std::string text = checkpoints::to_json(manifest);
  require(checkpoints::to_json(checkpoints::parse_manifest(text, "")) == text);
}

void try_to_read(std::string_view text) {
  std::optional<checkpoints::Manifest> manifest;
  try {
    manifest = checkpoints::parse_manifest(text, "");
  } catch (const Error&) {
    return;
  }
  check(*manifest);
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  braid::try_to_read(text);
  // No fuzzer would guess the checksum, so each input is also given the right one.
  if (const size_t comma = text.find(','); comma != std::string_view::npos) {
    braid::try_to_read(braid::checkpoints::with_checksum(text.substr(comma)));
  }
  return 0;
}

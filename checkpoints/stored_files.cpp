#include "checkpoints/stored_files.h"

#include <simdutf.h>

#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"

namespace braid {
namespace {

constexpr std::string_view file_key_prefix = "file/";

}  // namespace

void add_to_metadata(const FileSet& files, Metadata& metadata) {
  for (const auto& [name, content] : files) {
    std::string& coded = metadata[std::string(file_key_prefix) + name];
    coded.resize(simdutf::base64_length_from_binary(content.size()));
    simdutf::binary_to_base64(content.data(), content.size(), coded.data());
  }
}

FileSet load_files(const Found& found, const Storage& storage) {
  Communicator& group = storage.group();
  const int reader = storage.rank_for(found.holders.front().front(), 0);
  const std::string& shard = found.manifest.shards.front().file;
  std::string text;
  together(group, [&] {
    if (group.rank() == reader) {
      text = nlohmann::json(SafetensorsReader(found.folder_in(storage) / shard).metadata()).dump();
    }
  });
  FileSet files;
  for (const auto& [key, coded] :
       nlohmann::json::parse(broadcast_text(group, reader, text)).get<Metadata>()) {
    if (!key.starts_with(file_key_prefix)) continue;
    std::string& content = files[key.substr(file_key_prefix.size())];
    content.resize(simdutf::maximal_binary_length_from_base64(coded.data(), coded.size()));
    const simdutf::result result = simdutf::base64_to_binary(coded.data(), coded.size(), content.data());
    if (result.error != simdutf::SUCCESS) {
      throw AgreedError(ExitStatus::bad_input,
                        fmt::format("{} of {} is damaged: {:?} is not Base64", shard, found.name, key));
    }
    content.resize(result.count);
  }
  return files;
}

}  // namespace braid

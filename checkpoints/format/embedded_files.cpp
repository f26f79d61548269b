#include "checkpoints/format/embedded_files.h"

#include <simdutf.h>

#include "support/error.h"

namespace braid::checkpoints {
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

FileSet files_in_metadata(const Metadata& metadata, const std::string& shard) {
  FileSet files;
  for (const auto& [key, coded] : metadata) {
    if (!key.starts_with(file_key_prefix)) {
      continue;
    }
    std::string& content = files[key.substr(file_key_prefix.size())];
    content.resize(simdutf::maximal_binary_length_from_base64(coded.data(), coded.size()));
    const simdutf::result result = simdutf::base64_to_binary(coded.data(), coded.size(), content.data());
    if (result.error != simdutf::SUCCESS) {
      throw AgreedError(ExitStatus::bad_input, fmt::format("{} is damaged: {:?} is not Base64", shard, key));
    }
    content.resize(result.count);
  }
  return files;
}

}  // namespace braid::checkpoints

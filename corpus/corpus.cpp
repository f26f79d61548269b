#include "corpus/corpus.h"

#include "corpus/cifar.h"
#include "corpus/jsonl.h"
#include "corpus/megatron.h"
#include "corpus/paths.h"
#include "corpus/plain_text.h"
#include "corpus/shards.h"
#include "corpus/token_file.h"
#include "support/error.h"

namespace braid {
namespace {

template <class Open>
auto open_shards(const Paths& files, const Open& open) {
  std::vector<decltype(open(files.front()))> shards;
  shards.reserve(files.size());
  for (const std::filesystem::path& file : files) shards.push_back(open(file));
  return join(std::move(shards));
}

}  // namespace

Corpus open_corpus(const Paths& paths, const CorpusConfig& config, const Recipe& recipe) {
  if (config.format == DataFormat::synthetic || config.format == DataFormat::custom) {
    throw failure("synthetic and custom data have no files to open");
  }
  const Paths files = find_files(paths, config.format);
  const auto bytes = [&](const auto& file) { return open_bytes(file, recipe.vocab); };
  const auto tokens = [&](const auto& file) { return open_token_file(file, config.dtype, recipe.vocab); };
  const auto megatron = [&](const auto& prefix) { return open_megatron(prefix, config.dtype, recipe.vocab); };
  const auto cifar = [&](const auto& file) { return open_cifar(file, config); };

  switch (config.format) {
    case DataFormat::text:
      if (recipe.tokenizer) return open_plain_text(files, recipe);
      return {.tokens = open_shards(files, bytes), .may_have_strays = recipe.vocab < 256};
    case DataFormat::jsonl:
      return open_jsonl(files, config, recipe);
    case DataFormat::tokens:
      return {.tokens = open_shards(files, tokens), .may_have_strays = true};
    case DataFormat::megatron:
      return {.tokens = open_shards(files, megatron), .may_have_strays = true};
    default:
      return {.images = open_shards(files, cifar)};
  }
}

}  // namespace braid

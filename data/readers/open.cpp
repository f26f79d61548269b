#include "data/readers/open.h"

#include <fmt/ranges.h>

#include "data/corpus/cache.h"
#include "data/corpus/checksums.h"
#include "data/corpus/documents.h"
#include "data/corpus/paths.h"
#include "data/corpus/shards.h"
#include "data/corpus/text_stream.h"
#include "data/corpus/token_file.h"
#include "data/readers/cifar.h"
#include "data/readers/megatron.h"
#include "data/readers/plain_text.h"
#include "data/readers/records/open.h"
#include "support/checksum.h"
#include "support/error.h"

namespace braid::data {
namespace {

std::string joint_checksum(const std::vector<std::string>& checksums) {
  return checksum_of(fmt::to_string(fmt::join(checksums, " ")));
}

Corpus with_checksum(Corpus tokenized, const Paths& files, const CorpusRequirements& recipe) {
  const InputFiles inputs(files);
  tokenized.checksum = joint_checksum(file_checksums(inputs, recipe));
  tokenized.modified = inputs.last_modified();
  return tokenized;
}

template <class Open>
Corpus open_mapped(const Paths& names, DataFormat format, const CorpusRequirements& recipe,
                   const Open& open) {
  std::vector<decltype(open(names.front()))> shards;
  Paths paths;
  for (const std::filesystem::path& name : names) {
    shards.push_back(open(name));
    paths.push_back(content_file(name, format));
  }
  const InputFiles files(paths);
  const std::vector<std::string> checksums = file_checksums(files, recipe);
  for (size_t index = 0; index < shards.size(); ++index) {
    shards[index] = guarded(shards[index], {paths[index], files.stamp(index), checksums[index]});
  }
  Corpus corpus{.checksum = joint_checksum(checksums), .modified = files.last_modified()};
  if constexpr (std::is_same_v<decltype(join(shards)), decltype(corpus.images)>) {
    corpus.images = join(std::move(shards));
  } else {
    corpus.tokens = join(std::move(shards));
    corpus.has_unchecked_ids = true;
  }
  return corpus;
}

}  // namespace

Corpus open_corpus(const Paths& paths, const CorpusConfig& config, const CorpusRequirements& recipe) {
  if (!has_files(config.format)) {
    throw failure("synthetic and custom data have no files to open");
  }
  const Paths files = find_files(paths, config.format);
  if (has_records(config.format)) {
    return with_checksum(open_records(files, config, recipe), files, recipe);
  }
  if (recipe.objective == Objective::preference) {
    throw bad_input(
        R"({} has the format "{}", but DPO learns from records with "chosen" and "rejected"; give such records, or remove train.objective)",
        name_of(files), format_name(config.format));
  }
  if (recipe.objective == Objective::classification) {
    throw bad_input(
        R"({} has the format "{}", but a classifier learns from records with a text and a label, as in JSONL, CSV or Parquet)",
        name_of(files), format_name(config.format));
  }
  const auto with_documents = [&](std::shared_ptr<const TokenSource> source) {
    return recipe.finds_documents
               ? with_documents_ended_by(std::move(source),
                                         end_token_of(recipe, "to tell where documents end"))
               : source;
  };
  const auto bytes = [&](const auto& file) {
    const auto source = open_bytes(file, recipe.vocab);
    return recipe.end_token ? with_documents(source) : source;
  };
  const auto tokens = [&](const auto& file) { return open_token_file(file, config.dtype, recipe.vocab); };
  const auto megatron = [&](const auto& prefix) {
    return open_megatron(prefix, config.dtype, recipe.vocab, recipe.finds_documents);
  };
  const auto cifar = [&](const auto& file) { return open_cifar(file, config); };

  switch (config.format) {
    case DataFormat::text: {
      const auto is_plain = [](const auto& file) { return is_plain_utf8(File(file, File::Mode::read)); };
      if (recipe.tokenizer || !std::ranges::all_of(files, is_plain)) {
        return with_checksum(open_plain_text(files, recipe), files, recipe);
      }
      Corpus corpus = open_mapped(files, config.format, recipe, bytes);
      corpus.has_unchecked_ids = recipe.vocab < 256;
      return corpus;
    }
    case DataFormat::tokens: {
      // A document may go on in the next shard.
      Corpus corpus = open_mapped(files, config.format, recipe, tokens);
      corpus.tokens = with_documents(corpus.tokens);
      return corpus;
    }
    case DataFormat::megatron:
      return open_mapped(files, config.format, recipe, megatron);
    default:
      return open_mapped(files, config.format, recipe, cifar);
  }
}

}  // namespace braid::data

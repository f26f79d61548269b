#include "data/readers/records/open.h"

#include "data/corpus/cache.h"
#include "data/corpus/paths.h"
#include "data/corpus/thread_pool.h"
#include "data/readers/records/encoder.h"

namespace braid::data {
namespace {

template <class Converter>
Converter converter_for(const Paths& files, const CorpusConfig& config, const CorpusRequirements& recipe) {
  InstructionForm instructions = InstructionForm::source_and_target;
  if (recipe.objective == Objective::next_token || recipe.objective == Objective::preference) {
    instructions = recipe.tokenizer->chat_template() ? InstructionForm::chat : InstructionForm::one_text;
    if (config.chat_template) {
      instructions = InstructionForm::chat_even_of_pairs;
    }
  }
  std::optional<Converter> converter;
  if (const auto block = read_records(files, config)->next()) {
    block->visit([&](const RecordValue& first) {
      converter.emplace(first, config.fields, instructions);
      return false;
    });
  }
  if (!converter) {
    throw bad_input("{}: there are no records; copy or make it again", name_of(files));
  }
  return *converter;
}

struct EncodedBlock {
  TokenBatch batch;
  int64_t input_bytes = 0;
};

template <class Converter>
Corpus open_converted(const Paths& files, const CorpusConfig& config, const CorpusRequirements& recipe) {
  const auto converter = converter_for<Converter>(files, config, recipe);
  const RecordEncoder encoder(converter.kind(), config, recipe, name_of(files));

  const auto encode = [&](const RecordBlock& block) {
    TokenBatch batch = empty_batch(recipe);
    block.visit([&](const RecordValue& value) {
      encoder.add(converter.convert(value), batch);
      return true;
    });
    return EncodedBlock{std::move(batch), block.input_bytes};
  };
  const auto run = [&](const BatchSink& sink) {
    const auto reader = read_records(files, config);
    map_in_order([&] { return reader->next(); }, encode,
                 [&](const EncodedBlock& block) { sink(block.batch, block.input_bytes); });
  };
  CacheRequest request{files, encoder.options(), run, encoder.marks_documents()};
  request.options.push_back(converter.options());
  request.options.emplace_back(format_name(config.format));

  Corpus corpus{.schema = converter.description(), .chat_template = encoder.template_source()};
  const CacheEntry entry = tokenize_with_cache(request, recipe, corpus.notes);
  corpus.tokens = entry.tokens;
  corpus.examples = entry.examples;
  corpus.tally = entry.tally;
  encoder.report_on(corpus);
  return corpus;
}

}  // namespace

Corpus open_records(const Paths& files, const CorpusConfig& config, CorpusRequirements recipe) {
  if (!recipe.tokenizer) {
    recipe.tokenizer = byte_tokenizer();
  }
  if (recipe.objective == Objective::preference) {
    return open_converted<PreferenceConverter>(files, config, recipe);
  }
  check_field_names(config.fields);
  return open_converted<RecordConverter>(files, config, recipe);
}

}  // namespace braid::data

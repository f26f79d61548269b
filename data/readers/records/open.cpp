#include "data/readers/records/open.h"

#include "data/corpus/cache.h"
#include "data/corpus/paths.h"
#include "data/corpus/thread_pool.h"
#include "data/readers/records/encoder.h"
#include "data/readers/records/labelled_encoder.h"

namespace braid::data {
namespace {

// A corpus's files, which can be read any number of times.
struct RecordFiles {
  const Paths& paths;
  DataFormat format;
  MainColumns columns;

  std::unique_ptr<RecordReader> read() const { return read_records(paths, format, columns); }
};

// It is made from the first record, and the other `arguments`.
template <class Converter, class... Arguments>
Converter converter_for(const RecordFiles& files, const Arguments&... arguments) {
  std::optional<Converter> converter;
  if (const auto block = files.read()->next()) {
    block->visit([&](const RecordValue& first) {
      converter.emplace(first, arguments...);
      return false;
    });
  }
  if (!converter) {
    throw bad_input("{}: there are no records; copy or make it again", name_of(files.paths));
  }
  return *converter;
}

struct EncodedBlock {
  TokenBatch batch;
  int64_t input_bytes = 0;
};

template <class Converter, class Encoder>
Corpus open_encoded(const RecordFiles& files, const Converter& converter, const Encoder& encoder,
                    const CorpusRequirements& recipe, bool has_documents) {
  const auto encode = [&](const RecordBlock& block) {
    TokenBatch batch = empty_batch(recipe);
    block.visit([&](const RecordValue& value) {
      encoder.add(converter.convert(value), batch);
      return true;
    });
    return EncodedBlock{std::move(batch), block.input_bytes};
  };
  const auto run = [&](const BatchSink& sink) {
    const auto reader = files.read();
    map_in_order([&] { return reader->next(); }, encode,
                 [&](const EncodedBlock& block) { sink(block.batch, block.input_bytes); });
  };
  CacheRequest request{files.paths, encoder.options(), run, has_documents};
  request.options.push_back(converter.options());
  request.options.emplace_back(format_name(files.format));

  Corpus corpus{.schema = converter.description()};
  const CacheEntry entry = tokenize_with_cache(request, recipe, corpus.notes);
  corpus.tokens = entry.tokens;
  corpus.examples = entry.examples;
  corpus.tally = entry.tally;
  encoder.report_on(corpus);
  return corpus;
}

InstructionForm instruction_form(const CorpusConfig& config, const CorpusRequirements& recipe) {
  if (recipe.objective != Objective::next_token && recipe.objective != Objective::preference) {
    return InstructionForm::source_and_target;
  }
  if (config.chat_template) {
    return InstructionForm::chat_even_of_pairs;
  }
  return recipe.tokenizer->chat_template() ? InstructionForm::chat : InstructionForm::one_text;
}

template <class Converter>
Corpus open_converted(const Paths& paths, const CorpusConfig& config, const CorpusRequirements& recipe) {
  const RecordFiles files{paths, config.format, main_columns(config.fields)};
  const auto converter = converter_for<Converter>(files, config.fields, instruction_form(config, recipe));
  const RecordEncoder encoder(converter.kind(), config, recipe, name_of(paths));
  Corpus corpus = open_encoded(files, converter, encoder, recipe, encoder.marks_documents());
  corpus.chat_template = encoder.template_source();
  return corpus;
}

Corpus open_labelled(const Paths& paths, const CorpusConfig& config, const CorpusRequirements& recipe) {
  const RecordFiles files{paths, config.format, labelled_text_columns(config.fields)};
  const auto converter = converter_for<LabelledTextConverter>(
      files, config.fields, ClassLabels(recipe.classes, recipe.class_names));
  const LabelledTextEncoder encoder(converter.has_pairs(), config.overlong, recipe, name_of(paths));
  return open_encoded(files, converter, encoder, recipe, /*has_documents=*/false);
}

}  // namespace

Corpus open_records(const Paths& files, const CorpusConfig& config, CorpusRequirements recipe) {
  if (!recipe.tokenizer) {
    recipe.tokenizer = byte_tokenizer();
  }
  if (recipe.objective == Objective::preference) {
    return open_converted<PreferenceConverter>(files, config, recipe);
  }
  if (recipe.objective == Objective::classification) {
    return open_labelled(files, config, recipe);
  }
  check_field_names(config.fields);
  return open_converted<RecordConverter>(files, config, recipe);
}

}  // namespace braid::data

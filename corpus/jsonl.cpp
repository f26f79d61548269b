#include "corpus/jsonl.h"

#include "corpus/cache.h"
#include "corpus/examples.h"
#include "corpus/mistyped.h"
#include "corpus/paths.h"
#include "corpus/workers.h"

namespace braid {
namespace {

RecordKind kind_in(const Paths& files, const FieldNames& fields) {
  const auto named = kind_named_by(fields);
  BlockReader reader(files);
  while (const auto block = reader.next()) {
    const std::vector<Line> lines = block->lines();
    if (!lines.empty()) return named ? *named : kind_of(lines.front());
  }
  throw bad_input("{}: there are only blank lines, and no records; copy or make it again", name_of(files));
}

struct EncodedBlock {
  TokenBatch batch;
  int64_t input_bytes = 0;
};

}  // namespace

Corpus open_jsonl(const Paths& files, const CorpusConfig& config, Recipe recipe) {
  if (!recipe.tokenizer) recipe.tokenizer = byte_tokenizer();
  for (const std::filesystem::path& file : files) {
    refuse_if_suspect(File(file, File::Mode::read), DataFormat::jsonl);
  }
  const RecordKind kind = kind_in(files, config.fields);
  const RecordEncoder encoder(kind, config, recipe, name_of(files));

  const auto encode = [&](const LineBlock& block) {
    TokenBatch batch = empty_batch(recipe);
    for (const Line& line : block.lines()) {
      const JsonRecord record = parse_record(line, kind, config.fields);
      try {
        encoder.add(record, batch);
      } catch (const Error& error) {
        throw Error(error.status(), fmt::format("{}: {}", line.place(), error.what()));
      }
    }
    return EncodedBlock{std::move(batch), std::ssize(block.text)};
  };
  Preparation preparation{files, encoder.options(), [&](const BatchSink& sink) {
                            BlockReader reader(files);
                            map_in_order(
                                [&] { return reader.next(); }, encode,
                                [&](const EncodedBlock& block) { sink(block.batch, block.input_bytes); });
                          }};
  for (const std::string& name : field_names(kind, config.fields)) preparation.options.push_back(name);

  std::vector<std::string> notes;
  const Entry entry = cached(preparation, recipe, notes);
  for (const std::string& note : encoder.notes_on(entry)) notes.push_back(note);
  return {.tokens = entry.tokens, .examples = entry.examples, .notes = std::move(notes)};
}

}  // namespace braid

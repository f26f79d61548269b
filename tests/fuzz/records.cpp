#include "../data/readers/fuzzing.h"
#include "data/readers/records/encoder.h"
#include "data/readers/records/labelled_encoder.h"

namespace braid {
namespace {

void try_as_preference(const data::RecordValue& value) {
  const data::PreferenceConverter converter(value, {}, data::InstructionForm::chat);
  const bool is_chat = converter.kind() == data::RecordKind::chat;
  const data::CorpusRequirements recipe{data::Objective::preference, 256, is_chat ? 80 : 8, 0,
                                        data::byte_tokenizer()};
  const data::CorpusConfig config{.chat_template = is_chat ? std::optional("chatml") : std::nullopt};
  data::TokenBatch batch{.id_bytes = 2};
  data::RecordEncoder(converter.kind(), config, recipe, "input").add(converter.convert(value), batch);
  if (std::ssize(batch.ends) + 2 * (batch.tally.lost_target + batch.tally.had_no_target) != 2) {
    std::abort();
  }
}

void try_as_labelled(const data::RecordValue& value) {
  const data::LabelledTextConverter converter(value, {}, data::ClassLabels(3, {"no", "yes", "Yes"}));
  const data::CorpusRequirements recipe{data::Objective::classification, 256, 7, 0, data::byte_tokenizer()};
  const data::LabelledText record = converter.convert(value);
  data::TokenBatch batch{.id_bytes = 2};
  data::LabelledTextEncoder(converter.has_pairs(), data::Overlong::cut, recipe, "input").add(record, batch);
  if (record.label < 0 || record.label >= 3 || batch.tally.tokens > recipe.sequence) {
    std::abort();
  }
}

// The cache is left out, as its syncs would take nearly all of the time.
bool try_to_encode(const data::RecordValue& value) {
  for (const data::Objective objective :
       {data::Objective::next_token, data::Objective::masked_tokens, data::Objective::source_to_target}) {
    allow_bad_input([&] {
      const data::RecordConverter converter(value, {},
                                            objective == data::Objective::next_token
                                                ? data::InstructionForm::chat
                                                : data::InstructionForm::one_text);
      const bool is_chat = converter.kind() == data::RecordKind::chat;
      const data::CorpusRequirements recipe{objective, 256, is_chat ? 80 : 8, 4, data::byte_tokenizer()};
      const data::CorpusConfig config{.chat_template = is_chat ? std::optional("chatml") : std::nullopt,
                                      .pack = false};
      data::TokenBatch batch{.id_bytes = 2};
      data::RecordEncoder(converter.kind(), config, recipe, "input").add(converter.convert(value), batch);
      const data::CorpusStats tally = data::tally_from(data::serialized(batch.tally));
      if (std::ssize(batch.ends) + tally.lost_target + tally.had_no_target != 1) {
        std::abort();
      }
    });
  }
  allow_bad_input([&] { try_as_preference(value); });
  allow_bad_input([&] { try_as_labelled(value); });
  return true;
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string content(reinterpret_cast<const char*>(data), size);
  for (const data::DataFormat format : {data::DataFormat::jsonl, data::DataFormat::csv}) {
    allow_bad_input([&] {
      const auto reader =
          data::read_records({fuzzed_file("records", content)}, format, data::main_columns({}));
      while (const auto block = reader->next()) {
        block->visit(try_to_encode);
      }
    });
  }
  return 0;
}

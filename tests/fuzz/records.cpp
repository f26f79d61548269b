#include "../data/readers/fuzzing.h"
#include "data/readers/records/encoder.h"

namespace braid {
namespace {

// The cache is left out, as its syncs would take nearly all of the time.
bool try_to_encode(const RecordValue& value) {
  for (const Objective objective :
       {Objective::next_token, Objective::masked_tokens, Objective::source_to_target}) {
    allow_bad_input([&] {
      const RecordConverter converter(
          value, {}, objective == Objective::next_token ? InstructionForm::chat : InstructionForm::one_text);
      const bool is_chat = converter.kind() == RecordKind::chat;
      const CorpusRequirements recipe{objective, 256, is_chat ? 80 : 8, 4, byte_tokenizer()};
      const CorpusConfig config{.chat_template = is_chat ? std::optional("chatml") : std::nullopt,
                                .pack = false};
      TokenBatch batch{.id_bytes = 2};
      RecordEncoder(converter.kind(), config, recipe, "input").add(converter.convert(value), batch);
      const Tally tally = tally_from(serialized(batch.tally));
      if (std::ssize(batch.example_ends) + tally.lost_target + tally.had_no_target != 1) {
        std::abort();
      }
    });
  }
  return true;
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string content(reinterpret_cast<const char*>(data), size);
  for (const DataFormat format : {DataFormat::jsonl, DataFormat::csv}) {
    allow_bad_input([&] {
      const auto reader = read_records({fuzzed_file("records", content)}, {.format = format});
      while (const auto block = reader->next()) {
        block->visit(try_to_encode);
      }
    });
  }
  return 0;
}

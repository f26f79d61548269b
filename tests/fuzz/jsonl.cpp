#include "../corpus/fuzzing.h"
#include "corpus/examples.h"

namespace braid {
namespace {

// The cache is left out, as its syncs would take nearly all of the time.
void try_to_encode(const Line& line) {
  const RecordKind kind = kind_of(line);
  const JsonRecord record = parse_record(line, kind, {});
  for (const Objective objective :
       {Objective::next_token, Objective::masked_tokens, Objective::source_to_target}) {
    const Recipe recipe{objective, 256, kind == RecordKind::chat ? 80 : 8, 4, byte_tokenizer()};
    allow_bad_input([&] {
      TokenBatch batch{.id_bytes = 2};
      RecordEncoder(kind, {.chat_template = "chatml", .pack = false}, recipe, "input").add(record, batch);
      const Tally& tally = batch.tally;
      if (std::ssize(batch.example_ends) + tally.lost_target + tally.had_no_target != 1) std::abort();
    });
  }
}

}  // namespace
}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace braid;
  const std::string content(reinterpret_cast<const char*>(data), size);
  allow_bad_input([&] {
    BlockReader reader({fuzzed_file("records.jsonl", content)});
    while (const auto block = reader.next()) {
      for (const Line& line : block->lines()) allow_bad_input([&] { try_to_encode(line); });
    }
  });
  return 0;
}

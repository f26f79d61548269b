#include "data/chat/token_locator.h"

#include <algorithm>

namespace braid::data::text {
namespace {

constexpr size_t margin_bytes = 64;

}  // namespace

TokenLocator::Place TokenLocator::within_margins(size_t offset) const {
  const Extent margins{character_start(text_, offset - std::min(offset, margin_bytes)),
                       character_start(text_, std::min(text_.size(), offset + margin_bytes))};
  const std::vector<Token> around = encode(margins.begin, margins.end);
  const std::vector<Token> before = encode(margins.begin, offset);
  const std::vector<Token> after = encode(offset, margins.end);
  // Either side may be tokenized differently without the other, as a run of spaces is.
  size_t count = shared_start(around, before);
  size_t across = before.size() - count;
  if (across > 0 && after.size() <= around.size() &&
      std::equal(after.rbegin(), after.rend(), around.rbegin())) {
    count = around.size() - after.size();
    across = 0;
  }
  return {.offset = offset,
          .margins = margins,
          .tokens_before = count,
          .other_tokens = around.size() - count,
          .tokens_across = std::min<size_t>(across, 1)};
}

TokenLocator::Place TokenLocator::find(size_t offset) {
  if (offset == text_.size()) {
    return {.index = tokens_.size()};
  }
  Place place = within_margins(offset);
  const std::vector<Token> stretch =
      offset >= last_.offset ? encode(last_.margins.begin, place.margins.end) : std::vector<Token>();
  const size_t outside = last_.tokens_before + place.other_tokens;
  const auto between = std::span(stretch).subspan(std::min(stretch.size(), last_.tokens_before));
  const size_t count = stretch.size() - outside;
  if (stretch.size() >= outside && shared_start(between, tokens_.subspan(last_.index)) >= count) {
    place.index = last_.index + count;
  } else {
    // The margins were too narrow for the tokenizer's context.
    place.index = shared_start(tokens_, encode(0, offset));
  }
  last_ = place;
  return place;
}

Extent TokenLocator::covering(Extent bytes) {
  const size_t begin = find(bytes.begin).index;
  const Place end = find(bytes.end);
  return {begin, std::clamp(end.index + end.tokens_across, begin, tokens_.size())};
}

}  // namespace braid::data::text

#include "cli/saved_model/generator.h"

#include "cli/saved_model/text_printer.h"
#include "data/chat/chat.h"
#include "data/tokenizers/characters/utf8.h"
#include "models/families.h"

namespace braid::cli {
namespace {

using at::Tensor;

data::Token draw_token(const Tensor& logits, const SampleOptions& options, RandomKey key) {
  if (options.temperature == 0) {
    return static_cast<data::Token>(logits.argmax().item<int64_t>());
  }
  const int64_t count = options.top_k > 0 ? std::min(options.top_k, logits.numel()) : logits.numel();
  const auto [best, tokens] = logits.to(at::kDouble).topk(count);
  const Tensor cumulative = best.sub(best[0]).div(std::max(options.temperature, 1e-9)).softmax(0).cumsum(0);
  const auto position =
      cumulative.le(std::ldexp(static_cast<double>(key.bits() >> 11U), -53)).sum().item<int64_t>();
  return static_cast<data::Token>(tokens[std::min(position, count - 1)].item<int64_t>());
}

}  // namespace

Generator::Generator(const models::ModelConfig& config, TextConventions conventions, SampleOptions options)
    : config_(config),
      task_(models::task_of(config)),
      conventions_(std::move(conventions)),
      options_(std::move(options)) {
  if (task_ == Task::next_token) {
    prompt_ = text_to_continue();
  } else {
    prompt_ = task_ == Task::masked_tokens ? masked_text() : source_text();
  }
}

void Generator::run(Predictor& predictor) const {
  if (task_ == Task::next_token) {
    generate(predictor, prompt_, conventions_.chat_template ? prompt_.size() : 0);
  } else if (task_ == Task::masked_tokens) {
    fill_masks(predictor);
  } else {
    constexpr data::Token decoder_start = 0;
    predictor.encode(prompt_);
    generate(predictor, {decoder_start}, 1);
  }
}

Tokens Generator::encode(Tokens prefix, std::string_view text, const Tokens& suffix) const {
  Tokens tokens = std::move(prefix);
  std::ranges::copy(conventions_.tokenizer->encode(text), std::back_inserter(tokens));
  tokens.insert(tokens.end(), suffix.begin(), suffix.end());
  if (std::ranges::all_of(tokens, [&](data::Token token) { return token < config_.vocab; })) {
    return tokens;
  }
  throw bad_input("the prompt has tokens outside the model's vocabulary of {}; check the tokenizer",
                  config_.vocab);
}

Tokens Generator::text_to_continue() const {
  Tokens tokens;
  if (const std::optional<std::string>& source = conventions_.chat_template) {
    data::text::require_utf8(options_.prompt, "the prompt");
    const data::ChatTemplate chat(*source, "the chat template", conventions_.tokenizer, conventions_.date);
    tokens = encode({}, chat.render({{{"user", options_.prompt}}}, /*add_generation_prompt=*/true), {});
  } else {
    tokens = encode(specials().prefix, options_.prompt, {});
  }
  if (!tokens.empty()) {
    return tokens;
  }
  const std::vector<int64_t>& stops = conventions_.stop_tokens;
  const int64_t start =
      specials().begin.value_or(static_cast<data::Token>(stops.empty() ? 0 : stops.front()));
  if (!Range{0, config_.vocab}.contains(start)) {
    throw bad_input("the start token {} is outside the model's vocabulary of {}; give a --prompt", start,
                    config_.vocab);
  }
  return {static_cast<data::Token>(start)};
}

Tokens Generator::source_text() const {
  Tokens tokens = encode(specials().prefix, options_.prompt, specials().suffix);
  if (tokens.empty()) {
    throw bad_input("this model answers a source text; give one with --prompt");
  }
  return tokens;
}

Tokens Generator::masked_text() const {
  // [MASK] serves for any model, as some mask tokens cannot be typed.
  constexpr std::string_view blank = "[MASK]";
  const auto mask = static_cast<data::Token>(conventions_.mask_token.value_or(-1));
  Tokens tokens = specials().prefix;
  std::string_view rest = options_.prompt;
  for (size_t at = rest.find(blank); at != std::string::npos && conventions_.mask_token;
       at = rest.find(blank)) {
    tokens = encode(tokens, rest.substr(0, at), {mask});
    rest.remove_prefix(at + blank.size());
  }
  tokens = encode(tokens, rest, specials().suffix);
  std::ranges::replace(tokens, specials().mask.value_or(mask), mask);
  if (std::ranges::count(tokens, mask) == 0) {
    throw bad_input("this model guesses masked tokens; put {} in the --prompt", blank);
  }
  if (const int64_t limit = std::max(config_.positions, config_.sequence); std::ssize(tokens) > limit) {
    throw bad_input("the prompt has {} tokens, but the model takes {}; shorten it", tokens.size(), limit);
  }
  return tokens;
}

// A vocabulary may be padded with tokens that have no text.
Tensor Generator::known_logits(const Tensor& logits) const {
  return logits.slice(-1, 0, conventions_.tokenizer->size());
}

void Generator::generate(Predictor& predictor, Tokens tokens, size_t first_shown) const {
  TextPrinter printer(*conventions_.tokenizer);
  for (int64_t count = 0; count < options_.tokens; ++count) {
    printer.update(std::span(tokens).subspan(first_shown));
    const data::Token token = draw_token(known_logits(predictor.next_logits(tokens)), options_,
                                         RandomKey(options_.seed).with("sample").with(count));
    if (std::ranges::count(conventions_.stop_tokens, token) > 0) {
      break;
    }
    tokens.push_back(token);
  }
  printer.finish(std::span(tokens).subspan(first_shown));
}

void Generator::fill_masks(const Predictor& predictor) const {
  const Tensor logits = known_logits(predictor.masked_logits(prompt_));
  Tokens tokens = prompt_;
  for (int64_t position = 0; position < std::ssize(tokens); ++position) {
    if (tokens[position] == conventions_.mask_token) {
      tokens[position] = static_cast<data::Token>(logits[position].argmax().item<int64_t>());
    }
  }
  TextPrinter(*conventions_.tokenizer).finish(tokens);
}

}  // namespace braid::cli

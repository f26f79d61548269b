#include <ATen/ops/tensor.h>

#include <numeric>

#include "cli/saved_model/saved_model.h"
#include "data/chat/chat.h"
#include "data/tokenizers/characters/utf8.h"
#include "models/families.h"
#include "models/hugging_face/config.h"
#include "parallel/comm/agreement.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/parameters.h"
#include "support/files.h"
#include "support/heartbeat.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

using at::Tensor;
using Tokens = std::vector<data::Token>;

Tensor as_row(std::span<const data::Token> tokens) {
  return at::tensor(at::IntArrayRef(std::vector<int64_t>(tokens.begin(), tokens.end()))).unsqueeze(0);
}

// Runs an unsharded model on the CPU. It has no key/value cache, so each token costs a pass over all before
// it.
class Sampler {
 public:
  Sampler(const SavedModel& saved, std::vector<Tensor> weights, const SampleOptions& options)
      : model_(saved.model()),
        config_(models::completed(saved.config())),
        options_(options),
        tokenizer_(saved.tokenizer()),
        parameters_(model_.spec(), {}) {
    if (!tokenizer_) {
      throw bad_input("the job had no tokenizer to read and write text with; name one with --tokenizer");
    }
    std::vector<int64_t> configured = models::end_tokens_in(saved.files().generation_config().value_or("{}"));
    if (configured.empty()) {
      configured = models::end_tokens_in(saved.files().config().value_or("{}"));
    }
    stop_tokens_ = saved.stop_tokens(configured, tokenizer_);
    if (specials().end && !saved.setting("data.end_token")) {
      stop_tokens_.push_back(specials().end.value_or(0));
    }
    const auto mask = saved.setting("data.mask_token");
    mask_ = mask ? parse_integer(*mask) : std::optional<int64_t>(specials().mask);
    const ModelSpec& spec = model_.spec();
    for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
      parameters_.buffers(bucket).weights =
          weights.back().new_empty({parallel::bucket_elements(spec, bucket, {})});
      for (const parallel::Piece& piece : parallel::bucket_pieces(spec, bucket, {})) {
        parameters_.weight({piece.parameter}).copy_(std::exchange(weights[piece.parameter], {}));
      }
    }
    if (!options.is_chat) {
      return;
    }
    const auto source = saved.chat_template(*tokenizer_);
    if (!source) {
      throw bad_input("--chat needs a chat template, but neither the job nor its tokenizer had one");
    }
    data::text::require_utf8(options.prompt, "the prompt");
    const data::ChatTemplate chat_template(*source, "the chat template", tokenizer_, saved.date());
    options_.prompt = chat_template.render({{{"user", options.prompt}}}, /*add_generation_prompt=*/true);
  }

  void continue_text() const {
    Tokens tokens = encode(options_.is_chat ? Tokens() : specials().prefix, options_.prompt, {});
    if (tokens.empty()) {
      tokens = {specials().begin.value_or(
          static_cast<data::Token>(stop_tokens_.empty() ? 0 : stop_tokens_.front()))};
    }
    const int64_t max_context = config_.positions > 0 ? config_.positions : config_.sequence;
    generate(tokens, options_.is_chat ? tokens.size() : 0, [&](std::span<const data::Token> so_far) {
      return logits({{"tokens", as_row(so_far.last(std::min<size_t>(so_far.size(), max_context)))}},
                    /*only_last=*/true);
    });
  }

  void answer() const {
    const Tokens source = encode(specials().prefix, options_.prompt, specials().suffix);
    if (source.empty()) {
      throw bad_input("this model answers a source text; give one with --prompt");
    }
    generate({0}, 1, [&](std::span<const data::Token> so_far) {
      return logits({{"tokens", as_row(source)},
                     {"length", at::tensor({std::ssize(source)})},
                     {"target_tokens", as_row(so_far)}},
                    /*only_last=*/true);
    });
  }

  void fill_masks() const {
    // [MASK] serves for any model, as some mask tokens cannot be typed.
    constexpr std::string_view blank = "[MASK]";
    const auto mask = static_cast<data::Token>(mask_.value_or(-1));
    Tokens tokens = specials().prefix;
    std::string_view rest = options_.prompt;
    for (size_t at = rest.find(blank); at != std::string::npos && mask_; at = rest.find(blank)) {
      tokens = encode(tokens, rest.substr(0, at), {mask});
      rest.remove_prefix(at + blank.size());
    }
    tokens = encode(tokens, rest, specials().suffix);
    std::ranges::replace(tokens, specials().mask.value_or(mask), mask);
    if (std::ranges::count(tokens, mask) == 0) {
      throw bad_input("this model guesses masked tokens; put {} in the --prompt", blank);
    }
    if (std::ssize(tokens) > std::max(config_.positions, config_.sequence)) {
      throw bad_input("the prompt has {} tokens, but the model takes {}; shorten it", tokens.size(),
                      std::max(config_.positions, config_.sequence));
    }
    const Tensor all = logits({{"tokens", as_row(tokens)}, {"length", at::tensor({std::ssize(tokens)})}},
                              /*only_last=*/false);
    for (int64_t position = 0; position < std::ssize(tokens); ++position) {
      if (tokens[position] == mask_) {
        tokens[position] = static_cast<data::Token>(all[position].argmax().item<int64_t>());
      }
    }
    print_generated(data::text::repair_utf8(tokenizer_->decode(tokens, false)) + "\n");
  }

 private:
  const data::SpecialTokens& specials() const { return tokenizer_->specials(); }

  Tokens encode(Tokens tokens, std::string_view text, const Tokens& suffix) const {
    std::ranges::copy(tokenizer_->encode(text), std::back_inserter(tokens));
    tokens.insert(tokens.end(), suffix.begin(), suffix.end());
    if (std::ranges::all_of(tokens, [&](data::Token token) { return token < config_.vocab; })) {
      return tokens;
    }
    throw bad_input("the prompt has tokens outside the model's vocabulary of {}; check the tokenizer",
                    config_.vocab);
  }

  // [positions, tokens]
  Tensor logits(Values fields, bool only_last) const {
    Tensor result;
    const Context context{
        .kernels = &model_.kernels(), .parameters = &parameters_, .fields = &fields, .logits = &result};
    Values values;
    const int head = model_.spec().block_count() - 1;
    for (int block = 0; block < head; ++block) {
      BlockGraph::run(model_.block(block), values, context);
    }
    Tensor targets = fields.contains("target_tokens") ? fields.at("target_tokens") : fields.at("tokens");
    if (only_last && models::family_named(config_.family).is_transformer()) {
      values["hidden"] = values["hidden"].slice(1, -1);
      targets = targets.slice(1, -1);
    }
    fields["targets"] = targets.contiguous();
    BlockGraph::run(model_.block(head), values, context);
    if (!result.defined()) {
      throw bad_input("the model does not end in one of Braid's losses, so it gives no logits");
    }
    mark_progress();
    return result[0].slice(1, 0, tokenizer_->size());
  }

  data::Token sample_token(const Tensor& scores, RandomKey key) const {
    const int64_t count = options_.temperature == 0 ? 1
                          : options_.top_k > 0      ? std::min(options_.top_k, scores.numel())
                                                    : scores.numel();
    const auto [best, tokens] = scores.to(at::kDouble).topk(count);
    const Tensor cumulative =
        best.sub(best[0]).div(std::max(options_.temperature, 1e-9)).softmax(0).cumsum(0);
    const auto position =
        cumulative.le(std::ldexp(static_cast<double>(key.bits() >> 11U), -53)).sum().item<int64_t>();
    return static_cast<data::Token>(tokens[std::min(position, count - 1)].item<int64_t>());
  }

  // Prints the text from token `first` on as it grows. A character may take several tokens.
  void generate(Tokens tokens, size_t first,
                const std::function<Tensor(std::span<const data::Token>)>& next_logits) const {
    size_t printed = 0;
    const auto show = [&](bool is_last) {
      const std::string text =
          data::text::repair_utf8(tokenizer_->decode(std::span(tokens).subspan(first), false));
      if (text.size() <= printed || (!is_last && text.ends_with("\uFFFD"))) {
        return;
      }
      print_generated(text.substr(std::exchange(printed, text.size())));
    };
    for (int64_t count = 0; count < options_.tokens; ++count) {
      show(/*is_last=*/false);
      const data::Token token =
          sample_token(next_logits(tokens)[-1], RandomKey(options_.seed).with("sample").with(count));
      if (std::ranges::count(stop_tokens_, token) > 0) {
        break;
      }
      tokens.push_back(token);
    }
    show(/*is_last=*/true);
    print("\n");
  }

  const Model& model_;
  models::ModelConfig config_;
  SampleOptions options_;
  std::shared_ptr<const data::Tokenizer> tokenizer_;
  std::vector<int64_t> stop_tokens_;
  std::optional<int64_t> mask_;
  Parameters parameters_;
};

}  // namespace

void sample(const ModelChoice& choice, const SampleOptions& options, parallel::Communicator& world) {
  const SavedModel saved(choice, world);
  const Task task = models::family_named(saved.config().family).task;
  if (!is_text(task) || (options.is_chat && task != Task::next_token)) {
    throw AgreedError(ExitStatus::bad_input,
                      fmt::format("{} holds a {} model, which cannot {}", choice.checkpoints.string(),
                                  saved.config().family, is_text(task) ? "chat" : "write text"));
  }
  std::vector<int> parameters(saved.model().spec().parameters.size());
  std::iota(parameters.begin(), parameters.end(), 0);
  std::vector<Tensor> weights = saved.read(parameters);
  on_first_rank(world, [&] {
    const Sampler sampler(saved, std::move(weights), options);
    if (task == Task::next_token) {
      sampler.continue_text();
    } else if (task == Task::masked_tokens) {
      sampler.fill_masks();
    } else {
      sampler.answer();
    }
  });
}

}  // namespace braid::cli

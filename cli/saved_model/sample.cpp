// Finds the model that `braid sample` names, and hands its weights and its tokenizer to a `Generator`.
#include <ATen/ops/empty.h>

#include <numeric>

#include "cli/saved_model/generator.h"
#include "cli/saved_model/model_folder.h"
#include "cli/saved_model/saved_model.h"
#include "data/chat/chat.h"
#include "models/families.h"
#include "models/hugging_face/config.h"
#include "parallel/comm/agreement.h"
#include "support/text.h"

namespace braid::cli {
namespace {

void require_suitable_family(const models::ModelConfig& config, const ModelChoice& choice,
                             const SampleOptions& options) {
  const Task task = models::task_of(config);
  if (!is_text(task) || (options.is_chat && task != Task::next_token)) {
    throw bad_input("{} holds a {} model, which cannot {}", choice.checkpoints.string(),
                    models::model_name(config), is_text(task) ? "chat" : "write text");
  }
}

TextConventions conventions_of(const SavedModel& saved, bool is_chat) {
  TextConventions text{.tokenizer = saved.tokenizer(), .date = saved.date()};
  if (!text.tokenizer) {
    throw bad_input("the job had no tokenizer to read and write text with; name one with --tokenizer");
  }
  const data::SpecialTokens& specials = text.tokenizer->specials();
  std::vector<int64_t> configured = models::end_tokens_in(saved.files().generation_config().value_or("{}"));
  if (configured.empty()) {
    configured = models::end_tokens_in(saved.files().config().value_or("{}"));
  }
  text.stop_tokens = saved.stop_tokens(configured, text.tokenizer);
  if (specials.end && !saved.setting("data.end_token")) {
    text.stop_tokens.push_back(*specials.end);
  }
  const auto mask = saved.setting("data.mask_token");
  text.mask_token = mask ? parse_integer(*mask) : std::optional<int64_t>(specials.mask);
  if (!is_chat) {
    return text;
  }
  text.chat_template = saved.chat_template(*text.tokenizer);
  if (!text.chat_template) {
    throw bad_input("--chat needs a chat template, but neither the job nor its tokenizer had one");
  }
  return text;
}

TextConventions conventions_of(const ModelFolder& folder, bool is_chat) {
  TextConventions text{.tokenizer = folder.tokenizer(), .date = data::todays_date()};
  text.stop_tokens = folder.stop_tokens(*text.tokenizer);
  text.mask_token = text.tokenizer->specials().mask;
  if (!is_chat) {
    return text;
  }
  text.chat_template = folder.chat_template(*text.tokenizer);
  if (!text.chat_template) {
    throw bad_input(
        "--chat needs a chat template, but the model's tokenizer has none; name one with --chat-template");
  }
  // An adapter may have taught its base to chat, and has no config in which to say how an answer ends.
  if (folder.has_adapter()) {
    const data::ChatTemplate chat(*text.chat_template, "the chat template", text.tokenizer, text.date);
    std::ranges::copy(chat.usual_stop_tokens(), std::back_inserter(text.stop_tokens));
  }
  return text;
}

// Each parameter is freed as soon as it is in its bucket.
parallel::Shards into_buckets(std::vector<at::Tensor> parameters, const ModelSpec& spec) {
  parallel::Shards buckets;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    const at::Tensor& flat = buckets.emplace_back(
        at::empty({parallel::bucket_elements(spec, bucket, {})}, kernels::scalar_type(spec.precision)));
    for (const parallel::Piece& piece : parallel::bucket_pieces(spec, bucket, {})) {
      flat.narrow(0, piece.offset, piece.area.size())
          .copy_(std::exchange(parameters[piece.parameter], {}).flatten());
    }
  }
  return buckets;
}

void sample_checkpoint(const ModelChoice& choice, const SampleOptions& options,
                       parallel::Communicator& world) {
  const SavedModel saved(choice, world);
  const models::ModelConfig config = models::completed(saved.config());
  std::unique_ptr<Generator> generator;
  on_first_rank(world, [&] {
    require_suitable_family(config, choice, options);
    generator = std::make_unique<Generator>(config, conventions_of(saved, options.is_chat), options);
  });
  const ModelSpec& spec = saved.model().spec();
  std::vector<int> parameters(spec.parameters.size());
  std::iota(parameters.begin(), parameters.end(), 0);
  std::vector<at::Tensor> weights = saved.read(parameters);
  on_first_rank(world, [&] {
    Predictor predictor(saved.model(), config, into_buckets(std::move(weights), spec));
    generator->run(predictor);
  });
}

void sample_folder(const ModelChoice& choice, const SampleOptions& options) {
  const ModelFolder folder(choice);
  models::ModelConfig config = folder.config();
  require_suitable_family(config, choice, options);
  const Generator generator(config, conventions_of(folder, options.is_chat), options);
  // No job has set a length, and LongRoPE chooses its factors by it.
  config.sequence = std::max(std::min(config.sequence, generator.max_length()), min_context(config));
  const std::unique_ptr<Model> model = models::build_model(config, Precision::fp32);
  Predictor predictor(*model, config, folder.load(model->spec()));
  generator.run(predictor);
}

}  // namespace

void sample(const ModelChoice& choice, const SampleOptions& options, parallel::Communicator& world) {
  if (is_model_folder(choice, world)) {
    on_first_rank(world, [&] { sample_folder(choice, options); });
  } else {
    sample_checkpoint(choice, options, world);
  }
}

}  // namespace braid::cli

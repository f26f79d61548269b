// braid sample
#include "cli/commands.h"
#include "cli/flags.h"

namespace braid::cli {

Command sample_command(CLI::App& command) {
  const auto model = std::make_shared<ModelChoice>();
  const auto options = std::make_shared<SampleOptions>();
  add_model_choice(command, *model);
  command.get_option("dir")->description(
      "A folder of checkpoints or one of them, a Hugging Face folder or Hub name, or a PEFT adapter");
  command.get_option("--base")->description(
      "An adapter's base model, or the one that holds a checkpoint's frozen weights if it has moved");
  command.add_option("--prompt", options->prompt, "The text to continue, to answer, or whose masks to fill");
  command.add_flag("--chat", options->is_chat, "Put the prompt in the chat template, as the user's message");
  command.add_option("--tokens", options->tokens, "The most tokens to generate")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--temperature", options->temperature, "0 always takes the most likely token")
      ->check(CLI::Range(0.0, 100.0))
      ->capture_default_str();
  command.add_option("--top-k", options->top_k, "Choose among the N most likely tokens; 0 for all")
      ->check(CLI::Range(0, 1 << 24))
      ->capture_default_str();
  command.add_option("--seed", options->seed, "The random seed")->capture_default_str();
  command.footer("Example: braid sample runs/job/checkpoints --prompt \"Once upon a time\"");
  return [model, options](const Words& words) {
    return run_on_checkpoints(words, [&](parallel::Communicator& world) { sample(*model, *options, world); });
  };
}

}  // namespace braid::cli

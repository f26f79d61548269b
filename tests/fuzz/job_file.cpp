#include <algorithm>
#include <cstdlib>

#include "models/families.h"
#include "runtime/config/job.h"
#include "runtime/config/toml.h"
#include "text/tokenizer.h"

// The real families need LibTorch, and tokenizers have a target of their own.
namespace braid {

std::vector<std::string> family_names() { return {"gpt2", "llama", "bert", "t5", "wideresnet"}; }

const Family& family_named(std::string_view name) {
  static const std::vector<Family> all = {
      {"gpt2", Task::next_token},
      {"llama", Task::next_token, {"rope_theta", "rope_factor", "window"}},
      {"bert", Task::masked_tokens, {"token_types"}},
      {"t5", Task::source_to_target, {"max_distance", "target_sequence"}},
      {"wideresnet", Task::images}};
  const auto found = std::ranges::find(all, name, &Family::name);
  if (found == all.end()) throw bad_input("there is no such family");
  return *found;
}

ModelConfig completed(ModelConfig config) {
  if (config.kv_heads == 0) config.kv_heads = config.heads;
  return config;
}

std::shared_ptr<const Tokenizer> open_tokenizer(const std::filesystem::path& /*path*/) {
  throw bad_input("there is no such tokenizer");
}

}  // namespace braid

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    braid::Settings settings = braid::parse_toml({reinterpret_cast<const char*>(data), size}, "job.toml");
    // These name files that would be read.
    std::erase_if(settings, [](const auto& setting) {
      return setting.first == "model.from" || setting.first.ends_with(".chat_template");
    });
    const braid::Job job = braid::job_from(settings, "job.toml");
    if (job.train.batch < 1 || job.train.steps.has_value() == job.train.epochs.has_value()) std::abort();
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) std::abort();
  }
  return 0;
}

// The jobs of the equality suite: small, and of sizes that divide unevenly.
#pragma once

#include "helpers.h"

namespace braid::runtime {

// Reads JSONL as bytes. The answers, and the sources, are of unequal lengths, and some are cut.
inline config::Job with_records(config::Job job, const std::string& name,
                                const std::vector<std::string>& fields,
                                const std::function<int64_t(RandomKey)>& length = {}) {
  static const Scratch scratch;
  std::string lines;
  for (int record = 0; record < 43; ++record) {
    for (const std::string& field : fields) {
      const RandomKey key = RandomKey(record).with(field);
      std::string text(length ? length(key) : 1 + key.below(fields.size() == 1 ? 14 : 8), ' ');
      for (size_t at = 0; at < text.size(); ++at) {
        text[at] = static_cast<char>('a' + key.word(at) % 26);
      }
      lines += fmt::format(R"({}"{}": "{}")", field == fields.front() ? "{" : ", ", field, text);
    }
    lines += "}\n";
  }
  job.model.vocab = 257;
  job.data.cache = scratch / "cache";
  const auto path = std::filesystem::exists(scratch / name) ? scratch / name : scratch.write(name, lines);
  job.data.sources[0] = {.corpus = {.format = data::DataFormat::jsonl, .pack = false},
                         .train = {path},
                         .validation_fraction = 0.32};
  return job;
}

// Every family, tied and untied, and every kind of data.
inline const std::vector<config::Job>& varied_jobs() {
  static const std::vector<config::Job> jobs = [] {
    const std::vector<std::string> pair{"prompt", "completion"};
    config::Job mix = with_records(awkward_job("llama", /*tied=*/true), "pairs", pair);
    mix.data.sources.push_back({.validation_fraction = 0.5, .samples = 5, .weight = 0.7});
    mix.data.sources.push_back({.samples = 17, .weight = 0.4});
    config::Job basic = awkward_job("wideresnet");
    basic.model = wideresnet_model(10, 1, {.dropout = 0.15, .classes = 5, .image_size = 5, .norm_group = 2});
    return std::vector{awkward_job("gpt2"),
                       awkward_job("mistral", /*tied=*/false),
                       with_records(awkward_job("gpt_neo"), "pairs", pair),
                       awkward_job("opt", /*tied=*/false),
                       with_records(awkward_job("bert"), "texts", {"text"}),
                       awkward_job("wideresnet"),
                       awkward_job("t5"),
                       mix,
                       awkward_job("roberta", /*tied=*/false),
                       with_records(awkward_job("gemma2"), "pairs", pair),
                       awkward_job("gemma3_text"),
                       awkward_job("granite", /*tied=*/false),
                       with_records(awkward_job("t5", /*tied=*/false), "pairs", pair),
                       basic};
  }();
  return jobs;
}

inline config::Job varied_job(int index) { return varied_jobs()[index % varied_jobs().size()]; }

inline config::Job with_frozen(config::Job job, std::vector<std::string> patterns) {
  job.model.freeze = std::move(patterns);
  job.train.clip = 1e-3;  // Few parameters give a small gradient.
  return job;
}

inline config::Job with_lora(config::Job job, models::LoraTargets targets = models::all_linear) {
  job.model.lora = {.rank = 3, .alpha = 5, .dropout = 0.2, .targets = std::move(targets)};
  return with_frozen(std::move(job), {});
}

// Their rows lie in the parts of several tensor ranks.
inline config::Job with_new_tokens(config::Job job) {
  const int64_t vocab = job.model.vocab;
  job.model.new_tokens = {.texts = std::vector<std::string>(vocab / 2, "new"), .first_id = vocab / 4};
  return job;
}

// The first layers, a tied embedding, the head and scattered parameters are frozen, or all but adapters.
inline const std::vector<config::Job>& fine_tuning_jobs() {
  const std::vector<std::string> pair{"prompt", "completion"};
  static const std::vector<config::Job> jobs{
      with_frozen(awkward_job("gpt2"), {"embedding.*", "layer.[012].*"}),
      with_lora(awkward_job("mistral", /*tied=*/false)),
      with_frozen(with_records(awkward_job("gpt_neo"), "pairs", pair),
                  {"layer.[13].*", "*.bias", "*.mlp.down.*"}),
      with_new_tokens(with_lora(with_records(awkward_job("bert"), "texts", {"text"}))),
      with_frozen(awkward_job("wideresnet"), {"stem.*", "stage.0.0.*", "head.*"}),
      with_lora(with_records(awkward_job("t5", /*tied=*/false), "pairs", pair)),
      with_frozen(awkward_job("opt", /*tied=*/false), {"head.*", "layer.4.*"}),
      with_lora(with_records(awkward_job("llama"), "pairs", pair),
                std::string(R"(.*layers\.[24]\..*(v|down)_proj)")),
      with_frozen(awkward_job("t5"), {"embedding.*", "encoder.*", "decoder.0.*"}),
      with_new_tokens(with_lora(awkward_job("gpt2"))),
      with_frozen(with_records(awkward_job("llama"), "pairs", pair), {"embedding.*", "layer.*"}),
      with_frozen(with_lora(awkward_job("opt", /*tied=*/false)), {"*.lora_A"}),
      with_new_tokens(with_frozen(awkward_job("t5", /*tied=*/false), {"*"}))};
  return jobs;
}

inline config::Job fine_tuning_job(int index) {
  return fine_tuning_jobs()[index % fine_tuning_jobs().size()];
}

// Most texts have a few bytes, and one in six has dozens, so that a batch may need more micro-batches than
// planned.
inline config::Job with_unequal_records(config::Job job, const std::vector<std::string>& fields) {
  job = with_records(std::move(job), "unequal " + fields.back(), fields, [](RandomKey key) {
    return key.with("long").below(6) == 0 ? 30 + key.below(30) : 1 + key.below(4);
  });
  job.model.sequence = 64;
  job.model.target_sequence *= 6;
  job.train.clip = std::min(job.train.clip, 0.02);
  return job;
}

inline config::Job with_isolated_documents(config::Job job) {
  job = with_unequal_records(std::move(job), {"text"});
  job.model.sequence = 13;
  job.data.sources[0].corpus.pack = job.data.isolates_documents = true;
  return job;
}

inline config::Job with_dpo(config::Job job) {
  job = with_unequal_records(std::move(job), {"prompt", "chosen", "rejected"});
  job.train.objective = config::TrainingObjective::dpo;
  job.train.dpo_beta = 0.7;
  return job;
}

inline const std::vector<config::Job>& packed_jobs() {
  const std::vector<std::string> pair{"prompt", "completion"};
  static const std::vector<config::Job> jobs{
      with_dpo(awkward_job("llama")),
      with_unequal_records(awkward_job("t5"), pair),
      with_lora(with_unequal_records(awkward_job("mistral"), pair)),
      with_isolated_documents(awkward_job("gpt2")),
      with_new_tokens(with_lora(with_dpo(awkward_job("opt", /*tied=*/false)))),
      with_lora(with_unequal_records(awkward_job("roberta"), {"text"})),
      with_frozen(with_dpo(awkward_job("gpt2")), {"embedding.*", "layer.0.*"})};
  return jobs;
}

}  // namespace braid::runtime

// DeepSpeed's batch is micro-batch x gradient accumulation steps x replicas. Braid's is one global batch
// size, on any number of ranks.
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "config/deepspeed/elastic.h"
#include "config/deepspeed/sections.h"
#include "models/common/imported_family.h"
#include "models/families.h"
#include "support/text.h"

namespace braid::config::deepspeed {
namespace {

constexpr const char* total_key = "train_batch_size";
constexpr const char* micro_key = "train_micro_batch_size_per_gpu";
constexpr const char* accumulation_key = "gradient_accumulation_steps";

// A degree may be pinned by a number, or by a list with an entry for each part.
std::optional<int64_t> pinned_degree(const ConfigTranslator& translator, const char* key,
                                     const char* list_key) {
  const Setting* list = translator.in_job(list_key);
  const auto* parts = list != nullptr ? std::get_if<std::vector<double>>(&list->value) : nullptr;
  return parts != nullptr && !parts->empty() ? std::ssize(*parts) : translator.job_count(key);
}

int64_t ranks_per_replica(ConfigTranslator& translator) {
  const Setting* list = translator.in_job("parallel.stage_tensor");
  if (const auto* degrees = list != nullptr ? std::get_if<std::vector<double>>(&list->value) : nullptr) {
    const double sum = std::accumulate(degrees->begin(), degrees->end(), 0.0);
    return Bounds{1, INT32_MAX}.contains(sum) ? static_cast<int64_t>(sum) : 1;
  }
  return translator.job_count("parallel.tensor").value_or(1) *
         pinned_degree(translator, "parallel.pipeline", "parallel.stage_blocks").value_or(1);
}

int64_t replicas_on(int ranks, ConfigTranslator& translator) {
  const int64_t context = translator.job_count("parallel.context")
                              .value_or(translator.integer("sequence_parallel_size", 1).value_or(1));
  const int64_t replicas = ranks / ranks_per_replica(translator) / context;
  return pinned_degree(translator, "parallel.data", "parallel.replica_batches")
      .value_or(std::max<int64_t>(1, replicas));
}

bool has_batch_norm(const ConfigTranslator& translator) {
  if (const auto folder = translator.job_path("model.from"); folder && models::is_imported_folder(*folder)) {
    return models::has_batch_norm(models::open_imported(*folder)->graph);
  }
  std::string name = translator.job_word("model.family");
  for (const auto& [preset, model] : models::presets()) {
    if (name.empty() && preset == translator.job_word("model.preset")) {
      name = model.family;
    }
  }
  return std::ranges::count(models::family_names(), name) > 0 &&
         models::family_named(name).find_key("norm_group") != nullptr;
}

// A micro-batch that shrinks as ranks join must not split BatchNorm's groups.
void put_derived_micro_batch(ConfigTranslator& translator, int64_t size, const char* cause) {
  const int64_t group = translator.job_count("model.norm_group")
                            .value_or(has_batch_norm(translator) ? models::ModelConfig().norm_group : 1);
  translator.put("parallel.micro_batch", std::max(size, group), cause);
}

std::vector<int64_t> read_micro_batches(ConfigTranslator& translator) {
  const std::string key = "elasticity.micro_batch_sizes";
  const std::vector<double> given =
      translator.numbers(key, {1, largest_batch}).value_or(std::vector<double>());
  std::vector<int64_t> sizes(given.begin(), given.end());
  if (sizes.empty() || !std::ranges::equal(sizes, given)) {
    throw translator.reject(key, "elasticity needs a list of whole numbers there");
  }
  return sizes;
}

Elasticity read_elasticity(ConfigTranslator& translator) {
  Elasticity rules{.micro_batches = read_micro_batches(translator)};
  const std::string limit_key = "elasticity.max_train_batch_size";
  rules.max_batch = translator.integer(limit_key, 1, largest_batch).value_or(0);
  if (rules.max_batch == 0) {
    throw translator.reject(limit_key, "elasticity needs a number there");
  }
  rules.min_devices = translator.integer("elasticity.min_gpus", 1).value_or(rules.min_devices);
  rules.max_devices = translator.integer("elasticity.max_gpus", 1).value_or(rules.max_devices);
  if (rules.min_devices > rules.max_devices) {
    throw translator.reject("elasticity.min_gpus",
                            fmt::format("it must not exceed max_gpus, which is {}", rules.max_devices));
  }
  rules.prefers_larger = translator.flag("elasticity.prefer_larger_batch").value_or(true);
  if (translator.number("elasticity.min_time", non_negative) > 0) {
    translator.notes.push_back(translator.subject("elasticity.min_time") +
                               " is not applied, as a node joins at the next step");
  }

  const double version = translator.number("elasticity.version", non_negative).value_or(0.2);
  if (version != 0.1 && version != 0.2) {
    throw translator.reject("elasticity.version", "it must be 0.1 or 0.2");
  }
  const std::string group_key = "elasticity.model_parallel_size";
  const int64_t group = translator.integer(group_key, 1).value_or(1);
  if (version == 0.1 && group > 1) {
    throw translator.reject(group_key, "that needs version 0.2");
  }
  if (version == 0.2) {
    rules.devices_per_node = translator.integer("elasticity.num_gpus_per_node", 1).value_or(1);
  }
  if (rules.devices_per_node % group != 0) {
    throw translator.reject(
        group_key, fmt::format("it must divide num_gpus_per_node, which is {}", rules.devices_per_node));
  }
  rules.replicas_per_node = rules.devices_per_node / group;
  if (const int64_t largest = std::ranges::max(rules.micro_batches);
      largest * rules.replicas_per_node > rules.max_batch) {
    throw translator.reject(limit_key, fmt::format("a micro-batch of {} on {} needs more", largest,
                                                   counted(rules.replicas_per_node, "replica")));
  }
  return rules;
}

void translate_elasticity(ConfigTranslator& translator, const StartupInfo& startup_info) {
  const bool ignores_others = translator.flag("elasticity.ignore_non_elastic_batch_info") == true;
  for (const char* key : {total_key, micro_key, accumulation_key}) {
    if (!translator.has(key) || ignores_others) {
      continue;
    }
    throw translator.reject(
        key,
        "elasticity chooses the batch sizes; remove it, or set elasticity.ignore_non_elastic_batch_info");
  }
  const Elasticity rules = read_elasticity(translator);
  const ElasticBatch batch = elastic_batch(rules);
  translator.put("train.batch", batch.samples, "elasticity.max_train_batch_size");
  if (translator.is_given("train.batch")) {
    return;
  }
  translator.notes.push_back(fmt::format(
      "elasticity makes the global batch {}, on any number of ranks{}", batch.samples,
      batch.replica_counts.empty()
          ? ""
          : fmt::format(". It is whole micro-batches on {}", fmt::join(batch.replica_counts, ", "))));

  const int64_t replicas = replicas_on(startup_info.ranks, translator);
  int64_t micro = 0;
  for (const int64_t size : rules.micro_batches) {
    if (batch.samples % (size * replicas) == 0) {
      micro = std::max(micro, size);
    }
  }
  if (micro > 0) {
    put_derived_micro_batch(translator, micro, "elasticity.micro_batch_sizes");
  }
}

struct BatchSizes {
  std::optional<int64_t> total;
  std::optional<int64_t> micro;
  std::optional<int64_t> accumulation;

  int64_t per_replica() const { return micro.value_or(1) * accumulation.value_or(1); }

  std::string factors() const {
    std::vector<std::string> named;
    if (micro) {
      named.push_back(fmt::format("{} {}", micro_key, *micro));
    }
    if (accumulation) {
      named.push_back(fmt::format("{} {}", accumulation_key, *accumulation));
    }
    return fmt::to_string(fmt::join(named, " x "));
  }
};

// DeepSpeed's own rule holds at a first start on replicas that divide the total. On any others, Braid's
// shares are uneven, and a micro-batch is an upper bound.
void check_sizes(const ConfigTranslator& translator, const BatchSizes& sizes, int64_t replicas,
                 bool may_change) {
  const int64_t total = sizes.total.value_or(0);
  const bool has_all = sizes.micro && sizes.accumulation;
  if (has_all && total % sizes.per_replica() != 0) {
    throw translator.reject(
        total_key,
        fmt::format("that contradicts {}, which is {} for each replica; change or remove one of the three",
                    sizes.factors(), sizes.per_replica()));
  }
  const int64_t share = total / replicas;
  if (may_change || total % replicas != 0 ||
      (has_all ? share == sizes.per_replica() : share % sizes.per_replica() == 0)) {
    return;
  }
  throw translator.reject(
      total_key,
      fmt::format(
          "that contradicts {} x {}, which is {}; {}remove {}, which leaves the result as it is",
          sizes.factors(), counted(replicas, "replica"), sizes.per_replica() * replicas,
          has_all ? fmt::format("start ranks for {}, or ", counted(total / sizes.per_replica(), "replica"))
                  : "",
          sizes.accumulation ? accumulation_key : micro_key));
}

void derive_global_batch(ConfigTranslator& translator, const BatchSizes& sizes,
                         const StartupInfo& startup_info) {
  const int64_t replicas = replicas_on(startup_info.first_ranks, translator);
  const int64_t total =
      startup_info.saved_batch.value_or(std::min(sizes.per_replica(), largest_batch + 1) * replicas);
  translator.put("train.batch", total, micro_key);
  if (translator.is_given("train.batch")) {
    return;
  }
  translator.notes.push_back(
      startup_info.saved_batch
          ? fmt::format("the global batch stays {}, as in the checkpoint", total)
          : fmt::format(
                "the global batch is {}: {} x {} at the first start. It stays so on any number of ranks",
                total, sizes.factors(), counted(replicas, "replica")));
}

}  // namespace

void translate_batch(ConfigTranslator& translator, const StartupInfo& startup_info) {
  if (translator.integer("sequence_parallel_size", 1) > 1) {
    translator.notes.push_back(
        translator.subject("sequence_parallel_size") +
        " counts towards the batch size, but splits no sequence; parallel.context does");
  }
  if (translator.flag("elasticity.enabled") == true) {
    return translate_elasticity(translator, startup_info);
  }
  BatchSizes sizes;
  sizes.total = translator.integer(total_key, 1, largest_batch);
  sizes.micro = translator.integer(micro_key, 1, largest_batch);
  sizes.accumulation = translator.integer(accumulation_key, 1, largest_batch);
  const int64_t replicas = replicas_on(startup_info.ranks, translator);
  const bool has_auto =
      !sizes.accumulation && (translator.is_auto(total_key) || translator.is_auto(accumulation_key));
  if (!sizes.total && !sizes.micro && sizes.accumulation && translator.in_job("train.batch") == nullptr) {
    sizes.micro = translator.job_count("parallel.micro_batch");
  }
  if (sizes.total) {
    check_sizes(translator, sizes, replicas, startup_info.may_change || translator.is_given("train.batch"));
    translator.put("train.batch", sizes.total, total_key);
  } else if (sizes.micro && (!has_auto || translator.in_job("train.batch") == nullptr)) {
    derive_global_batch(translator, sizes, startup_info);
  } else if (translator.in_job("train.batch") == nullptr) {
    throw translator.reject(
        total_key, fmt::format("the job has no train.batch either; give one of them, or {}", micro_key));
  }

  translator.put("parallel.micro_batch", sizes.micro, micro_key);
  const std::optional<int64_t> total = translator.job_count("train.batch");
  if (!sizes.micro && sizes.accumulation && total) {
    put_derived_micro_batch(translator, ceil_div(*total, *sizes.accumulation * replicas), accumulation_key);
  }
}

}  // namespace braid::config::deepspeed

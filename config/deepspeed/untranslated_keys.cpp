// DeepSpeed's keys that are not translated: each is refused, noted as not applied, or warned of as unknown.
#include <fmt/ranges.h>

#include "config/deepspeed/sections.h"
#include "config/schema/unknown_keys.h"
#include "support/text.h"

namespace braid::config::deepspeed {
namespace {

// DeepSpeed's keys, by section. A known key that is never read is a performance hint. The contents of a key
// that is not listed as a section are treated as that key is.
const std::initializer_list<std::pair<std::string_view, const char*>> sections = {
    {"",
     "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping "
     "steps_per_print wall_clock_breakdown sequence_parallel_size data_parallel_size "
     "managed_gradient_accumulation prescale_gradients gradient_predivide_factor gradient_allreduce_op "
     "sparse_gradients disable_allgather allgather_size fp32_allreduce communication_data_type "
     "seq_parallel_communication_data_type data_types graph_harvesting dump_state log_level memory_breakdown "
     "vocabulary_size dataloader_drop_last zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
     "use_data_before_expert_parallelism aio autotuning compile timers hybrid_engine nebula datastates "
     "tensorboard wandb comet csv_monitor flops_profiler comms_logger sparse_attention "
     "progressive_layer_drop curriculum_learning data_efficiency compression_training quantize_training "
     "weight_quantization eigenvalue expert_parallel"},
    {"optimizer", "type legacy_fusion"},
    {"optimizer.params",
     "lr betas eps weight_decay momentum nesterov dampening maximize adam_w_mode torch_adam bias_correction "
     "amsgrad min_coeff max_coeff eps_inside_sqrt max_grad_norm set_grad_none fused foreach capturable "
     "fp32_optimizer_states"},
    {"scheduler", "type"},
    {"scheduler.params",
     "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type warmup_min_ratio cos_min_ratio "
     "total_num_steps last_batch_iteration cycle_min_lr cycle_max_lr cycle_first_step_size "
     "cycle_second_step_size cycle_first_stair_count cycle_second_stair_count decay_step_size decay_lr_rate "
     "cycle_momentum cycle_min_mom cycle_max_mom decay_mom_rate"},
    {"fp16",
     "enabled loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis "
     "min_loss_scale auto_cast fp16_master_weights_and_grads"},
    {"bf16",
     "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"},
    {"bfloat16", "enabled immediate_grad_update check_grad_overflow"},
    {"amp", "enabled opt_level"},
    {"torch_autocast", "enabled dtype lower_precision_safe_modules"},
    {"zero_optimization",
     "stage cpu_offload cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory contiguous_gradients "
     "reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
     "allgather_bucket_size overlap_comm load_from_fp32_weights elastic_checkpoint sub_group_size "
     "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
     "max_reuse_distance gather_16bit_weights_on_model_save stage3_prefetch_bucket_size "
     "stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_max_live_parameters "
     "stage3_max_reuse_distance stage3_gather_16bit_weights_on_model_save "
     "stage3_gather_fp16_weights_on_model_save stage3_module_granularity_threshold "
     "stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential ignore_unused_parameters "
     "legacy_stage1 round_robin_gradients zero_hpz_partition_size zero_quantized_weights "
     "zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param mics_shard_size "
     "mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint "
     "override_module_apply log_trace_cache_warnings enable_sanity_checks "
     "save_muon_momentum_buffer_in_memory leaf_module zenflow"},
    {"zero_optimization.offload_optimizer",
     "device nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init ratio super_offload "
     "cpuadam_cores_perc"},
    {"zero_optimization.offload_param", "device nvme_path buffer_count buffer_size max_in_cpu pin_memory"},
    {"activation_checkpointing",
     "enabled partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints "
     "synchronize_checkpoint_boundary profile"},
    {"tensor_parallel",
     "enabled autotp_size tp_size dtype tp_overlap_comm partition_config preset_model keep_module_on_host "
     "kernel_inject"},
    {"tensor_parallel.tp", "tp_size tp_grain_size"},
    {"pipeline",
     "stages activation_checkpoint_interval partition seed_layers pipe_partitioned grad_partitioned "
     "use_reentrant"},
    {"checkpoint",
     "use_node_local_storage tag_validation load_universal parallel_write checkpoint_serialization writer"},
    {"elasticity",
     "enabled micro_batch_sizes max_train_batch_size min_gpus max_gpus min_time version prefer_larger_batch "
     "ignore_non_elastic_batch_info num_gpus_per_node model_parallel_size"}};

// Features, each with the text to print if it is enabled.
using Features = std::initializer_list<std::pair<const char*, const char*>>;

constexpr Features refused = {{"sparse_attention", "sparse attention"},
                              {"progressive_layer_drop", "progressive layer drop"},
                              {"curriculum_learning", "curriculum learning"},
                              {"data_efficiency", "curriculum learning or token dropping"},
                              {"compression_training", "compression"},
                              {"quantize_training", "quantised training"},
                              {"weight_quantization", "quantised weights"},
                              {"eigenvalue", "quantised training"},
                              {"expert_parallel", "DeepSpeed's expert layers"},
                              {"zero_optimization.zero_quantized_weights", "quantised transfers"},
                              {"zero_optimization.zero_quantized_gradients", "quantised transfers"},
                              {"zero_optimization.zenflow", "delayed updates"}};

constexpr const char* keeps_fp32 = "Braid keeps master weights, gradients and moments in fp32";
constexpr const char* writes_metrics = "Braid writes metrics.jsonl and tensorboard/ in output.dir";
constexpr const char* traces = "output.trace_step shows where a step's time goes";

constexpr Features not_applied = {{"tensorboard", writes_metrics},
                                  {"wandb", writes_metrics},
                                  {"comet", writes_metrics},
                                  {"csv_monitor", writes_metrics},
                                  {"flops_profiler", traces},
                                  {"comms_logger", traces},
                                  {"fp16.fp16_master_weights_and_grads", keeps_fp32},
                                  {"bf16.bf16_master_weights_and_grads", keeps_fp32},
                                  {"bf16.bf16_optimizer_states", keeps_fp32},
                                  {"checkpoint.load_universal", "Braid reads no checkpoint of DeepSpeed's"}};

// A section is on if any `enabled` in it is. One with none is on by being there, except for those that
// DeepSpeed leaves off.
bool is_on(ConfigTranslator& translator, const std::string& key) {
  if (!translator.has_section(key)) {
    return translator.flag(key) == true;
  }
  for (const auto& [inner, setting] : translator.config()) {
    if (inner.starts_with(key + ".") && inner.ends_with(".enabled") && translator.flag(inner) == true) {
      return true;
    }
  }
  const bool needs_no_flag =
      key == "sparse_attention" || key == "weight_quantization" || key.ends_with("zenflow");
  return needs_no_flag && !translator.has(key + ".enabled");
}

bool is_section(const std::string& key) {
  return std::ranges::any_of(sections, [&](const auto& section) { return section.first == key; });
}

std::set<std::string> known_keys() {
  std::set<std::string> known;
  for (const auto& [section, names] : sections) {
    if (!section.empty()) {
      known.emplace(section);
    }
    for (const std::string& name : split_at(names, " ")) {
      known.insert(section.empty() ? name : fmt::format("{}.{}", section, name));
    }
  }
  return known;
}

// A leading dot puts the top-level keys in one table, as `nearest_key` expects.
std::string nearest_known(const std::string& key, const std::set<std::string>& known) {
  std::set<std::string> rooted;
  for (const std::string& other : known) {
    rooted.insert("." + other);
  }
  return nearest_key("." + key, rooted).substr(1);
}

}  // namespace

void refuse_unsupported(ConfigTranslator& translator) {
  for (const auto& [name, keys] : sections) {
    const std::string section(name);
    if (!translator.has(section) || translator.has_section(section) || section == "zero_optimization") {
      continue;
    }
    throw translator.reject(section, "it must be a section, in braces");
  }
  for (const auto& [key, feature] : refused) {
    if (!is_on(translator, key)) {
      continue;
    }
    throw bad_input(
        "{} is turned on, but Braid does not have {}, and ignoring it would change the result; remove it",
        translator.subject(key), feature);
  }
  if (translator.word("gradient_allreduce_op") == "sum") {
    throw translator.reject("gradient_allreduce_op",
                            "a sum makes the result depend on the number of ranks; remove it");
  }
}

void warn_of_unknown_keys(ConfigTranslator& translator) {
  constexpr size_t max_warnings = 50;
  constexpr size_t longest_key = 200;
  const std::set<std::string> known = known_keys();
  size_t unknown = 0;
  for (const auto& [key, setting] : translator.config()) {
    const size_t dot = key.rfind('.', key.find('"'));
    const bool is_listed = is_section(dot == std::string::npos ? "" : key.substr(0, dot));
    if (!is_listed || known.contains(key) || ++unknown > max_warnings) {
      continue;
    }
    translator.warnings.push_back(fmt::format("{}: unknown key {} is ignored; did you mean {}?",
                                              setting.origin, key,
                                              nearest_known(key.substr(0, longest_key), known)));
  }
  if (unknown > max_warnings) {
    translator.warnings.push_back(fmt::format("{} more are unknown", unknown - max_warnings));
  }
}

void report_untranslated_keys(ConfigTranslator& translator) {
  std::set<std::string> hints = known_keys();
  for (const auto& [key, reason] : not_applied) {
    if (!is_on(translator, key)) {
      continue;
    }
    translator.notes.push_back(fmt::format("{} is not applied; {}", translator.subject(key), reason));
    hints.erase(key);
  }
  std::erase_if(hints, [&](const std::string& key) {
    return !translator.config().contains(key) || is_section(key) || translator.was_read(key);
  });
  if (!hints.empty()) {
    translator.notes.push_back(
        fmt::format("Braid has no need of these hints to DeepSpeed: {}", fmt::join(hints, ", ")));
  }
}

}  // namespace braid::config::deepspeed

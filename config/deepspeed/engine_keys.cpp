// How a step is run: precision, parallelism, checkpoints and printing.
#include "config/deepspeed/sections.h"

namespace braid::config::deepspeed {
namespace {

using namespace std::string_literals;

void translate_loss_scale(ConfigTranslator& translator) {
  const auto fixed = translator.number("fp16.loss_scale", {0, largest_loss_scale});
  if (fixed > 0) {
    translator.put("train.loss_scale", fixed, "fp16.loss_scale");
    translator.put("train.loss_scale_window", int64_t{0}, "fp16.loss_scale");
    return;
  }
  if (const auto power = translator.integer("fp16.initial_scale_power", 0, 59)) {
    translator.put("train.loss_scale", int64_t{1} << *power, "fp16.initial_scale_power");
  }
  translator.put("train.loss_scale_window", translator.integer("fp16.loss_scale_window", 1),
                 "fp16.loss_scale_window");
}

void translate_autocast(ConfigTranslator& translator) {
  const std::string type = translator.word("torch_autocast.dtype").value_or("float16");
  if (type.ends_with("bfloat16") || type == "bf16") {
    return translator.put("train.precision", "bf16"s, "torch_autocast.dtype");
  }
  if (!type.ends_with("float16") && !type.ends_with("half") && type != "fp16") {
    throw translator.reject("torch_autocast.dtype", R"(it must be "bfloat16" or "float16")");
  }
  translator.put("train.precision", "fp16"s, "torch_autocast.dtype");
}

// Returns "cpu", "nvme" or "none", from the section or from the older flag.
std::optional<std::string> offload_device(ConfigTranslator& translator, const std::string& key,
                                          const std::string& old_flag) {
  const std::optional<bool> is_on = translator.flag(old_flag);
  auto device = translator.word(key);
  if (device && device != "cpu" && device != "nvme" && device != "none") {
    throw translator.reject(key, R"(it must be "cpu", "nvme" or "none")");
  }
  if (is_on && (*is_on || !device)) {
    return *is_on ? "cpu" : "none";
  }
  return device;
}

void translate_offload(ConfigTranslator& translator) {
  const auto cause = [&](const std::string& key, const std::string& old_flag) {
    return translator.has(key) ? key : old_flag;
  };
  const std::string optimizer = "zero_optimization.offload_optimizer.device";
  const std::string old_optimizer = "zero_optimization.cpu_offload";
  if (const auto device = offload_device(translator, optimizer, old_optimizer); device == "nvme") {
    translator.notes.push_back(translator.subject(optimizer) +
                               " is not applied, as Braid does not offload to NVMe. The "
                               "planner may use host memory instead");
  } else if (device) {
    translator.put("parallel.offload", device == "cpu", cause(optimizer, old_optimizer));
  }

  const std::string weights = "zero_optimization.offload_param.device";
  const std::string old_weights = translator.has("zero_optimization.cpu_offload_params")
                                      ? "zero_optimization.cpu_offload_params"
                                      : "zero_optimization.cpu_offload_param";
  if (offload_device(translator, weights, old_weights).value_or("none") != "none") {
    translator.notes.push_back(
        translator.subject(cause(weights, old_weights)) +
        " is not applied, as Braid offloads parameters neither to the host nor to NVMe");
  }
}

// DeepSpeed's section only configures activation checkpointing, which the model's code then turns on. A
// section that enables nothing is ignored.
void translate_recompute(ConfigTranslator& translator) {
  for (const char* name :
       {"enabled", "partition_activations", "cpu_checkpointing", "contiguous_memory_optimization"}) {
    const std::string key = "activation_checkpointing."s + name;
    if (translator.flag(key) == true) {
      translator.put("parallel.recompute", 1.0, key);
    }
  }
  for (const char* key :
       {"activation_checkpointing.number_checkpoints", "pipeline.activation_checkpoint_interval"}) {
    if (translator.integer(key, 0) > 0) {
      translator.put("parallel.recompute", 1.0, key);
    }
  }
}

}  // namespace

void translate_precision(ConfigTranslator& translator) {
  translator.put("train.clip", translator.number("gradient_clipping", non_negative), "gradient_clipping");

  const std::string bf16_key = translator.has_section("bf16") ? "bf16.enabled" : "bfloat16.enabled";
  const std::optional<bool> bf16 = translator.flag(bf16_key);
  const std::optional<bool> fp16 = translator.flag("fp16.enabled");
  const std::string job_precision = translator.job_word("train.precision");
  if (bf16 == true && fp16 == true) {
    throw translator.reject(bf16_key, "fp16.enabled is too; choose one of them");
  }
  if (bf16 == true) {
    translator.put("train.precision", "bf16"s, bf16_key);
  } else if (fp16 == true ||
             (translator.flag("amp.enabled") == true && translator.word("amp.opt_level") != "o0")) {
    translator.put("train.precision", "fp16"s, fp16 == true ? "fp16.enabled" : "amp.enabled");
  } else if (translator.flag("torch_autocast.enabled") == true) {
    translate_autocast(translator);
  } else if (fp16 == false && job_precision == "fp16") {
    translator.put("train.precision", "fp32"s, "fp16.enabled");
  } else if ((bf16 == false && (job_precision == "bf16" || job_precision == "auto")) ||
             (translator.in_job("train.precision") == nullptr && !translator.is_auto(bf16_key))) {
    translator.put("train.precision", "fp32"s, bf16_key);
  }
  if (fp16 == true || translator.is_auto("fp16.enabled")) {
    translate_loss_scale(translator);
  }
}

void translate_parallelism(ConfigTranslator& translator) {
  if (translator.has_section("zero_optimization")) {
    translator.put("parallel.zero", translator.integer("zero_optimization.stage", 0, 3),
                   "zero_optimization.stage");
  } else if (const auto is_on = translator.flag("zero_optimization")) {
    translator.put("parallel.zero", int64_t{*is_on ? 1 : 0}, "zero_optimization");
  }
  for (const char* key :
       {"tensor_parallel.tp.tp_size", "tensor_parallel.tp_size", "tensor_parallel.autotp_size"}) {
    if (const auto size = translator.integer(key, 0, parallel::rank_limit);
        size > 0 && translator.flag("tensor_parallel.enabled") != false) {
      translator.put("parallel.tensor", size, key);
    }
  }
  translator.put("parallel.pipeline", translator.integer("pipeline.stages", 1, parallel::rank_limit),
                 "pipeline.stages");
  translate_offload(translator);
  translate_recompute(translator);
}

void translate_checkpoints(ConfigTranslator& translator) {
  if (const auto is_local = translator.flag("checkpoint.use_node_local_storage")) {
    translator.put("checkpoint.storage", *is_local ? "node-local"s : "shared"s,
                   "checkpoint.use_node_local_storage");
  }
}

void translate_printing(ConfigTranslator& translator) {
  // Hugging Face's trainer writes Infinity for "never".
  if (const auto steps = translator.number("steps_per_print", {0, std::numeric_limits<double>::infinity()})) {
    translator.put("output.print_every", static_cast<int64_t>(std::min<double>(*steps, INT32_MAX)),
                   "steps_per_print");
  }
  translator.put("output.breakdown", translator.flag("wall_clock_breakdown"), "wall_clock_breakdown");
}

}  // namespace braid::config::deepspeed

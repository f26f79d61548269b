#include "config/schema/other_tools.h"

#include <algorithm>

#include "support/text.h"

namespace braid::config {

const std::vector<OtherToolsNames>& names_in_other_tools() {
  static const std::vector<OtherToolsNames> table = {
      {.hugging_face = {"model_name_or_path"}, .key = "model.from"},
      {.hugging_face = {"num_hidden_layers"}, .megatron = {"num_layers"}, .key = "model.layers"},
      {.hugging_face = {"hidden_size"}, .megatron = {"hidden_size"}, .key = "model.hidden"},
      {.hugging_face = {"intermediate_size"}, .megatron = {"ffn_hidden_size"}, .key = "model.mlp"},
      {.hugging_face = {"num_attention_heads"}, .megatron = {"num_attention_heads"}, .key = "model.heads"},
      {.hugging_face = {"num_key_value_heads"}, .megatron = {"num_query_groups"}, .key = "model.kv_heads"},
      {.hugging_face = {"max_position_embeddings"},
       .megatron = {"max_position_embeddings"},
       .key = "model.positions"},
      {.hugging_face = {"vocab_size"}, .megatron = {"vocab_size"}, .key = "model.vocab"},
      {.hugging_face = {"max_length", "max_seq_length"}, .megatron = {"seq_length"}, .key = "model.sequence"},
      {.hugging_face = {"use_peft"}, .hint = "A [lora] table turns LoRA on."},
      {.hugging_face = {"r", "lora_r", "lora_rank"}, .key = "lora.rank"},
      {.hugging_face = {"lora_alpha"}, .key = "lora.alpha"},
      {.hugging_face = {"lora_dropout"}, .key = "lora.dropout"},
      {.hugging_face = {"use_rslora"}, .key = "lora.rslora"},
      {.hugging_face = {"target_modules", "lora_target_modules"}, .key = "lora.targets"},
      {.hugging_face = {"layers_to_transform", "exclude_modules"},
       .key = "lora.targets",
       .hint = "A regular expression there can choose layers."},
      {.hugging_face = {"task_type", "lora_task_type"}, .hint = "The model's family decides the task."},
      {.hugging_face = {"lora_modules_to_save"}, .key = "lora.modules_to_save"},
      {.hugging_face = {"bias", "use_dora"},
       .hint = "Braid trains only plain LoRA adapters on linear layers."},
      {.hugging_face = {"load_in_4bit", "load_in_8bit"}, .hint = "Braid has no quantization."},
      {.hugging_face = {"loss_type"},
       .key = "train.objective",
       .hint = "DPO's loss is always the sigmoid one."},
      {.hugging_face = {"ref_model", "precompute_ref_log_probs"},
       .hint = "DPO's reference is the model that the job starts from."},
      {.hugging_face = {"max_prompt_length"},
       .key = "model.sequence",
       .hint = "It limits the prompt and the answer together."},
      {.hugging_face = {"dataset_name"},
       .megatron = {"data_path"},
       .key = "data.train",
       .hint = "It names files, not a dataset on the Hub."},
      {.megatron = {"split"},
       .key = "data.validation",
       .hint = "It is the fraction held out, or other files."},
      {.megatron = {"tokenizer_model"}, .key = "data.tokenizer"},
      {.hugging_face = {"dataset_text_field"}, .key = "data.text_field"},
      {.hugging_face = {"chat_template_path"}, .key = "data.chat_template"},
      {.hugging_face = {"packing"}, .key = "data.pack", .hint = "It packs documents, not pairs or chats."},
      {.hugging_face = {"assistant_only_loss", "completion_only_loss"},
       .hint = "The loss on pairs and chats is always on the answers alone."},
      {.hugging_face = {"dataloader_num_workers"},
       .megatron = {"num_workers"},
       .hint = "Each rank prefetches its own samples."},
      {.hugging_face = {"per_device_eval_batch_size"},
       .hint = "Evaluation uses the batch sizes of training."},
      {.hugging_face = {"max_steps"}, .megatron = {"train_iters"}, .key = "train.steps"},
      {.hugging_face = {"num_train_epochs"}, .key = "train.epochs"},
      {.megatron = {"global_batch_size"}, .key = "train.batch"},
      {.hugging_face = {"per_device_train_batch_size"},
       .key = "train.batch",
       .hint = "It is the global batch, over all ranks and gradient accumulation steps; parallel.micro_batch "
               "limits what a rank runs at once."},
      {.hugging_face = {"gradient_accumulation_steps"},
       .key = "train.batch",
       .hint = "It is the global batch, and gradient accumulation follows from it."},
      {.megatron = {"micro_batch_size"}, .key = "parallel.micro_batch"},
      {.hugging_face = {"bf16", "fp16"},
       .megatron = {"bf16", "fp16"},
       .key = "train.precision",
       .hint = R"(Set it to "bf16" or "fp16".)"},
      {.megatron = {"initial_loss_scale"}, .key = "train.loss_scale"},
      {.hugging_face = {"use_cpu"}, .key = "train.device", .hint = R"(Set it to "cpu".)"},
      {.hugging_face = {"max_grad_norm"}, .megatron = {"clip_grad"}, .key = "train.clip"},
      {.hugging_face = {"eval_steps", "eval_strategy"},
       .megatron = {"eval_interval"},
       .key = "train.eval_every",
       .hint = "It is a number of steps."},
      {.megatron = {"eval_iters"}, .key = "train.eval_samples", .hint = "It counts samples, not batches."},
      {.hugging_face = {"optim"}, .key = "optimizer.type"},
      {.hugging_face = {"learning_rate"}, .key = "optimizer.lr"},
      {.hugging_face = {"adam_beta1", "adam_beta2"},
       .megatron = {"adam_beta1", "adam_beta2"},
       .key = "optimizer.betas",
       .hint = "It holds both, as in [0.9, 0.95]."},
      {.hugging_face = {"adam_epsilon"}, .megatron = {"adam_eps"}, .key = "optimizer.eps"},
      {.hugging_face = {"lr_scheduler_type"}, .megatron = {"lr_decay_style"}, .key = "lr_schedule.type"},
      {.megatron = {"lr_warmup_iters"}, .key = "lr_schedule.warmup_steps"},
      {.megatron = {"lr_warmup_fraction"}, .key = "lr_schedule.warmup_ratio"},
      {.megatron = {"lr_decay_iters"}, .key = "lr_schedule.decay_steps"},
      {.megatron = {"tensor_model_parallel_size"}, .key = "parallel.tensor"},
      {.megatron = {"pipeline_model_parallel_size"}, .key = "parallel.pipeline"},
      {.hugging_face = {"fsdp"},
       .megatron = {"use_distributed_optimizer"},
       .key = "parallel.zero",
       .hint = "Stage 1 shards the optimizer's state, and stage 3 the gradients and weights too."},
      {.hugging_face = {"gradient_checkpointing"},
       .megatron = {"recompute_granularity"},
       .key = "parallel.recompute",
       .hint = "It is the fraction of layers with activation checkpointing, so 1 means all."},
      {.hugging_face = {"deepspeed"}, .hint = "Pass the config with --deepspeed-config."},
      {.hugging_face = {"output_dir"}, .key = "output.dir"},
      {.hugging_face = {"logging_steps"}, .megatron = {"log_interval"}, .key = "output.print_every"},
      {.hugging_face = {"report_to", "logging_dir"},
       .megatron = {"tensorboard_dir"},
       .hint = "Metrics always go to metrics.jsonl and tensorboard/ in output.dir."},
      {.megatron = {"save"}, .key = "checkpoint.dir"},
      {.hugging_face = {"save_steps", "save_strategy"},
       .megatron = {"save_interval"},
       .key = "checkpoint.every",
       .hint = R"(It is a number of steps, a time such as "10m", or "auto".)"},
      {.hugging_face = {"save_total_limit"}, .key = "checkpoint.keep"},
      {.hugging_face = {"load_best_model_at_end"},
       .key = "checkpoint.keep_best",
       .hint = "It keeps the best checkpoint, but does not load it."},
      {.hugging_face = {"resume_from_checkpoint"},
       .megatron = {"load"},
       .hint = "A job resumes from its own checkpoints automatically, and model.weights starts from another "
               "job's."},
  };
  return table;
}

const OtherToolsNames* find_in_other_tools(std::string name) {
  name = lower_case(name.erase(0, name.find_first_not_of('-')));
  std::ranges::replace(name, '-', '_');
  for (const OtherToolsNames& row : names_in_other_tools()) {
    if (std::ranges::count(row.hugging_face, name) + std::ranges::count(row.megatron, name) > 0) {
      return &row;
    }
  }
  return nullptr;
}

}  // namespace braid::config

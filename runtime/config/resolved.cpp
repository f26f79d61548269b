#include "runtime/config/resolved.h"

#include <fmt/ranges.h>

namespace braid {
namespace {

struct Table {
  template <class Value>
  void put(const char* key, const Value& value) const {
    all[fmt::format("{}.{}", name, key)] = fmt::to_string(value);
  }

  void put(const char* key, const std::filesystem::path& path) const {
    if (!path.empty()) put(key, std::filesystem::absolute(path).lexically_normal().string());
  }

  template <class Value>
  void put(const char* key, const std::optional<Value>& value) const {
    if (value) put(key, *value);
  }

  std::map<std::string, std::string>& all;
  const char* name;
};

void add(const Table& table, const ModelConfig& model) {
  table.put("family", model.family);
  table.put("layers", model.layers);
  table.put("hidden", model.hidden);
  table.put("heads", model.heads);
  table.put("kv_heads", model.kv_heads);
  table.put("mlp", model.mlp);
  table.put("vocab", model.vocab);
  table.put("sequence", model.sequence);
  table.put("dropout", model.dropout);
  table.put("tie_embeddings", model.tie_embeddings);
  table.put("norm_eps", model.norm_eps);
  table.put("rope_theta", model.rope_theta);
}

void add(const Table& table, const DataConfig& data) {
  table.put("format", data_format_names.at(static_cast<size_t>(data.format)));
  table.put("train", data.train);
  table.put("validation", data.validation_fraction);
  table.put("validation", data.validation_file);
  table.put("dtype", data.dtype);
  table.put("shuffle", data.shuffle);
  table.put("samples", data.samples);
}

void add(const Table& table, const TrainConfig& train) {
  table.put("steps", train.steps);
  table.put("epochs", train.epochs);
  table.put("batch", train.batch);
  table.put("seed", train.seed);
  table.put("device", device_names.at(static_cast<size_t>(train.device)));
  table.put("clip", train.clip);
  table.put("eval_every", train.eval_every);
  table.put("eval_samples", train.eval_samples);
  table.put("loss_scale", train.loss_scale);
  table.put("loss_scale_window", train.loss_scale_window);
}

void add(const Table& table, const OptimizerConfig& optimizer) {
  table.put("type", optimizer_names.at(static_cast<size_t>(optimizer.type)));
  table.put("lr", optimizer.lr);
  table.put("betas", optimizer.betas);
  table.put("eps", optimizer.eps);
  table.put("weight_decay", optimizer.weight_decay);
  table.put("momentum", optimizer.momentum);
}

void add(const Table& table, const ScheduleConfig& schedule) {
  table.put("type", lr_schedule_names.at(static_cast<size_t>(schedule.type)));
  table.put("warmup_steps", schedule.warmup_steps);
  table.put("decay_steps", schedule.decay_steps);
  table.put("min_lr", schedule.min_lr);
}

void add(const Table& table, const CheckpointConfig& checkpoint) {
  table.put("dir", checkpoint.dir);
  table.put("every", checkpoint.every);
  if (checkpoint.every_seconds) table.put("every", fmt::format("{}s", *checkpoint.every_seconds));
  table.put("keep", checkpoint.keep);
  table.put("keep_every", checkpoint.keep_every);
  table.put("background", checkpoint.in_background);
  if (checkpoint.grace_seconds) table.put("grace", fmt::format("{}s", *checkpoint.grace_seconds));
  table.put("storage", checkpoint.is_node_local ? "node-local" : "shared");
  table.put("replicas", checkpoint.replicas);
  table.put("shared_dir", checkpoint.shared_dir);
  table.put("shared_every", checkpoint.shared_every);
}

}  // namespace

std::map<std::string, std::string> resolved_settings(const Job& job, Precision precision) {
  std::map<std::string, std::string> all;
  add({all, "model"}, job.model);
  add({all, "data"}, job.data);
  add({all, "train"}, job.train);
  add({all, "optimizer"}, job.optimizer);
  add({all, "lr_schedule"}, job.lr_schedule);
  if (job.checkpoint) add({all, "checkpoint"}, *job.checkpoint);
  Table{all, "model"}.put("weights", job.initial_weights);
  Table{all, "train"}.put("precision", name_of(precision));
  Table{all, "output"}.put("dir", job.output_dir);
  Table{all, "output"}.put("trace_step", job.trace_step);
  for (const auto& [key, text] : job.settings) {
    const bool is_in_switch = key.starts_with("switch.") && key.rfind('.') != key.find('.');
    if (key.starts_with("parallel.") || is_in_switch) all[key] = text;
  }
  return all;
}

}  // namespace braid

#include "config/resolved.h"

#include <fmt/ranges.h>

#include "config/model_table.h"
#include "config/options_table.h"

namespace braid {
namespace {

struct Table {
  template <class Value>
  void put(const char* key, const Value& value) const {
    all[fmt::format("{}.{}", name, key)] = fmt::to_string(value);
  }

  void put(const char* key, const std::filesystem::path& path) const {
    if (!path.empty()) {
      put(key, std::filesystem::absolute(path).lexically_normal().string());
    }
  }

  void put(const char* key, const Paths& paths) const {
    std::vector<std::string> names;
    for (const auto& path : paths) {
      names.push_back(std::filesystem::absolute(path).lexically_normal());
    }
    if (!paths.empty()) {
      put(key, fmt::join(names, ", "));
    }
  }

  template <class Value>
  void put(const char* key, const std::optional<Value>& value) const {
    if (value) {
      put(key, *value);
    }
  }

  // For keys that older checkpoints lack, which are not to seem changed.
  template <class Value>
  void put_if(bool is_used, const char* key, const Value& value) const {
    if (is_used) {
      put(key, value);
    }
  }

  std::map<std::string, std::string>& all;
  std::string name;
};

void add(const Table& table, const SourceConfig& source) {
  const CorpusConfig& corpus = source.corpus;
  const bool is_custom = corpus.format == DataFormat::custom;
  table.put("format", is_custom ? source.custom_format : format_name(corpus.format));
  table.put("train", source.train);
  table.put("validation", source.validation_fraction);
  table.put("validation", source.validation);
  table.put("dtype", corpus.dtype);
  table.put("samples", source.samples);
  table.all.merge(option_settings(source.options, table.name + "."));
}

void add(const Table& table, const DataConfig& data) {
  table.put("shuffle", data.shuffle);
  table.put("tokenizer", data.tokenizer);
  for (const SourceConfig& source : data.sources) {
    if (source.corpus.chat_template) {
      table.put("chat_template", source.corpus.chat_template);
    }
  }
  if (data.sources.size() == 1) {
    return add(table, data.sources.front());
  }
  for (size_t index = 0; index < data.sources.size(); ++index) {
    const Table part{table.all, fmt::format("data.mix.{}", index + 1)};
    add(part, data.sources[index]);
    part.put("weight", data.sources[index].weight);
  }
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
  table.put_if(optimizer.nesterov, "nesterov", true);
  table.put_if(optimizer.decays_all, "decay", "all");
  table.put_if(!optimizer.bias_correction, "bias_correction", false);
  table.put_if(optimizer.type == OptimizerType::lamb, "trust_bounds", optimizer.trust_bounds);
}

void add(const Table& table, const ScheduleConfig& schedule) {
  table.put("type", lr_schedule_names.at(static_cast<size_t>(schedule.type)));
  table.put("warmup_steps", schedule.warmup_steps);
  table.put("decay_steps", schedule.decay_steps);
  table.put("min_lr", schedule.min_lr);
  table.put_if(schedule.warmup_shape == WarmupShape::log, "warmup_shape", "log");
  table.put_if(schedule.start_lr > 0, "start_lr", schedule.start_lr);
  table.put("first_lr", schedule.first_lr);
  table.put_if(schedule.delay_steps > 0, "delay_steps", schedule.delay_steps);
  table.put("decay_start", schedule.decay_start);
  table.put_if(schedule.stairs[0] + schedule.stairs[1] > 0, "stairs", schedule.stairs);
  table.put_if(schedule.tail_rate > 0, "tail_rate", schedule.tail_rate);
  table.put("beta1", schedule.beta1);
  table.put_if(schedule.beta1_tail_rate > 0, "beta1_tail_rate", schedule.beta1_tail_rate);
  table.put_if(schedule.counts_updates, "counts", "updates");
}

void add(const Table& table, const CheckpointConfig& checkpoint) {
  table.put("dir", checkpoint.dir);
  table.put("every", checkpoint.every);
  if (checkpoint.every_seconds) {
    table.put("every", fmt::format("{}s", *checkpoint.every_seconds));
  }
  table.put_if(checkpoint.is_automatic, "every", "auto");
  table.put("keep", checkpoint.keep);
  table.put("keep_every", checkpoint.keep_every);
  table.put_if(!checkpoint.keep_best, "keep_best", false);
  table.put("background", checkpoint.in_background);
  if (checkpoint.grace_seconds) {
    table.put("grace", fmt::format("{}s", *checkpoint.grace_seconds));
  }
  table.put("storage", storage_names.at(static_cast<size_t>(checkpoint.storage)));
  table.put("replicas", checkpoint.replicas);
  table.put("shared_dir", checkpoint.shared_dir);
  table.put("shared_every", checkpoint.shared_every);
}

}  // namespace

std::map<std::string, std::string> resolved_settings(const Job& job, Precision precision) {
  std::map<std::string, std::string> all = model_settings(job.model);
  add({all, "data"}, job.data);
  add({all, "train"}, job.train);
  add({all, "optimizer"}, job.optimizer);
  add({all, "lr_schedule"}, job.lr_schedule);
  if (job.checkpoint) {
    add({all, "checkpoint"}, *job.checkpoint);
  }
  Table{all, "model"}.put("from", job.model_folder);
  Table{all, "model"}.put("weights", job.initial_weights);
  Table{all, "train"}.put("precision", name_of(precision));
  Table{all, "output"}.put("dir", job.output_dir);
  Table{all, "output"}.put("trace_step", job.trace_step);
  Table{all, "output"}.put_if(job.print_every > 0, "print_every", job.print_every);
  Table{all, "output"}.put_if(job.prints_breakdown, "breakdown", true);
  for (const auto& [key, text] : job.settings) {
    const bool is_in_switch = key.starts_with("switch.") && key.rfind('.') != key.find('.');
    if (key.starts_with("parallel.") || is_in_switch) {
      all[key] = text;
    }
    if (key.starts_with("data.") && text != "a table" && text != "a path") {
      all.try_emplace(key, text);
    }
  }
  return all;
}

}  // namespace braid

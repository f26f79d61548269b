// A job's [train], [optimizer] and [lr_schedule] tables, which docs/job-file.md explains.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "parallel/progress.h"
#include "support/precision.h"

namespace braid::config {

enum class DeviceChoice { automatic, cpu, cuda };

/// What a job minimizes: the model's own loss, or that of direct preference optimization.
enum class TrainingObjective { automatic, dpo };

/// Keeps the scale finite in fp32, even if no gradient ever overflows.
inline constexpr double largest_loss_scale = 1e18;

inline constexpr int64_t largest_batch = 1 << 24;

struct TrainConfig {
  std::optional<int64_t> steps;  ///< Exactly one of these two is set.
  std::optional<double> epochs;
  int64_t batch = 1;
  uint64_t seed = 0;
  std::optional<Precision> precision;  ///< Empty for "auto".
  double clip = 1;                     ///< Zero turns clipping off.
  int64_t eval_every = 0;              ///< Zero evaluates only at the end.
  std::optional<int64_t> eval_samples;
  DeviceChoice device = DeviceChoice::automatic;
  double loss_scale = 65536;         ///< The initial loss scale for fp16.
  int64_t loss_scale_window = 1000;  ///< Steps without overflow until it doubles. Zero fixes it.
  TrainingObjective objective = TrainingObjective::automatic;
  double dpo_beta = 0.1;

  bool is_dpo() const { return objective == TrainingObjective::dpo; }
  std::optional<double> beta_if_dpo() const { return is_dpo() ? std::optional(dpo_beta) : std::nullopt; }
};

enum class OptimizerType { adamw, adam, sgd, lamb };

struct OptimizerConfig {
  OptimizerType type = OptimizerType::adamw;
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  bool decays_all = false;  ///< Biases and norms too, and not only matrices.
  bool bias_correction = true;
  std::array<double, 2> trust_bounds = {0.01, 10};
};

enum class ScheduleType { constant, linear, cosine };
enum class WarmupShape { linear, log };

struct ScheduleConfig {
  ScheduleType type = ScheduleType::constant;
  int64_t warmup_steps = 0;
  std::optional<double> warmup_ratio;  ///< Of the job's length, in place of those.
  std::optional<int64_t> decay_steps;  ///< The job's length, if empty.
  double min_lr = 0;

  WarmupShape warmup_shape = WarmupShape::linear;
  double start_lr = 0;
  std::optional<double> first_lr;
  int64_t delay_steps = 0;
  std::optional<int64_t> decay_start;  ///< The end of the warm-up, if empty.
  std::array<int64_t, 2> stairs{};     ///< On the way up, and down. Zero is smooth.
  double tail_rate = 0;
  std::optional<std::array<double, 2>> beta1;  ///< At the lowest rate, and at the peak.
  double beta1_tail_rate = 0;
  bool counts_updates = false;  ///< Steps skipped for an fp16 overflow do not advance it.
};

/// The length of a job whose data has `samples` samples, and that has come as far as `progress`.
int64_t step_count(const TrainConfig& train, int64_t samples, const parallel::Progress& progress);

}  // namespace braid::config

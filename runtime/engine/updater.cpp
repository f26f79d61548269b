#include "runtime/engine/updater.h"

#include <ATen/ops/zeros.h>

namespace braid::runtime {
namespace {

// A piece's elements in its bucket's shards, at most `longest` at a time.
std::vector<Range> runs_in(const parallel::Piece& piece, int64_t longest) {
  std::vector<Range> runs;
  const int64_t end = piece.offset + piece.area.size();
  for (int64_t at = piece.offset; at < end; at = runs.back().end) {
    runs.push_back({at, at + std::min(longest, end - at)});
  }
  return runs;
}

}  // namespace

Updater::Updater(const config::OptimizerConfig& optimizer, int64_t batch, const parallel::Layout& layout,
                 const parallel::TrainState& state, const Buffers& buffers, const kernels::Device& device)
    : optimizer_(optimizer),
      batch_(batch),
      layout_(layout),
      state_(state),
      buffers_(buffers),
      device_(device),
      kernels_(device.kernels(layout.spec().precision)),
      is_offloaded_(layout.plan().offload && device.is_gpu()) {}

kernels::UpdateTarget Updater::target_of(int bucket, Range run) const {
  const auto part = [&](const at::Tensor& flat) {
    return flat.defined() ? flat.slice(0, run.begin, run.end) : flat;
  };
  kernels::UpdateTarget target{.master = part(state_.slots.front()[bucket]),
                               .gradient = part(buffers_.gradients()[bucket]),
                               .working = part(buffers_.working_copy(bucket))};
  for (size_t field = 1; field < state_.slots.size(); ++field) {
    target.moments.push_back(part(state_.slots[field][bucket]));
  }
  return target;
}

kernels::UpdateTarget Updater::on_device(kernels::UpdateTarget target) const {
  for (at::Tensor& moment : target.moments) {
    moment = moment.to(device_.id(), moment.scalar_type(), /*non_blocking=*/true);
  }
  return target;
}

at::Tensor Updater::owned_trust_squares(const Update& update) const {
  constexpr int64_t cached_run = 1 << 16;
  const ModelSpec& spec = layout_.spec();
  at::Tensor sums = at::zeros({2 * std::ssize(spec.parameters)}, at::device(device_.id()).dtype(at::kDouble));
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    for (const parallel::Piece& piece : buffers_.layout_of(bucket).owned_pieces) {
      const ParameterSpec& parameter = spec.parameters[piece.parameter];
      if (parameter.is_statistic || parameter.is_frozen) {
        continue;
      }
      const kernels::UpdateRule<double> rule = update_rule(optimizer_, update, parameter);
      for (const Range run : runs_in(piece, device_.is_gpu() ? parallel::offload_run : cached_run)) {
        const kernels::UpdateTarget now = on_device(target_of(bucket, run));
        const at::Tensor gradient = now.gradient.mul(rule.gradient_scale);
        const at::Tensor second =
            now.moments[1].mul(rule.keep_second).addcmul_(gradient, gradient, rule.add_second);
        const at::Tensor direction = gradient.mul_(rule.add_first)
                                         .add_(now.moments[0], rule.keep_first)
                                         .div_(second.sqrt_().add_(rule.epsilon))
                                         .add_(now.master, weight_decay_of(optimizer_, parameter));
        kernels_.add_squares(sums[2 * int64_t{piece.parameter}], now.master);
        kernels_.add_squares(sums[2 * int64_t{piece.parameter} + 1], direction);
      }
    }
  }
  return sums;
}

void Updater::apply(const Update& update) {
  timer_ = device_.start_timer();
  std::function<void()> finish_download = [] {};
  for (int bucket = 0; bucket < layout_.spec().bucket_count(); ++bucket) {
    if (layout_.spec().buckets[bucket].is_frozen) {
      continue;
    }
    for (const parallel::Piece& piece : buffers_.layout_of(bucket).held_pieces) {
      const ParameterSpec& parameter = layout_.spec().parameters[piece.parameter];
      const kernels::UpdateRule<double> rule = update_rule(
          optimizer_, update, parameter, update.trust.empty() ? 1 : update.trust[piece.parameter]);
      for (const Range run : runs_in(piece, is_offloaded_ ? parallel::offload_run / 2 : piece.area.size())) {
        const kernels::UpdateTarget kept = target_of(bucket, run);
        if (parameter.is_statistic) {
          update_statistic(kept, parameter.momentum);
          continue;
        }
        const kernels::UpdateTarget target = on_device(kept);
        kernels_.update(target, rule);
        if (!is_offloaded_) {
          continue;
        }
        // The last run's moments have gone back while this one's came.
        std::exchange(finish_download, device_.start_download(target.moments, kept.moments))();
      }
    }
  }
  finish_download();
  timer_->stop();
  if (is_offloaded_) {
    timer_->seconds();  // A save may read the moments as soon as this returns.
  }
}

void Updater::update_statistic(const kernels::UpdateTarget& target, double momentum) const {
  const auto groups = static_cast<double>(ceil_div(batch_, layout_.spec().sample_group));
  target.master.mul_(1 - momentum).add_(target.gradient, momentum / groups);
  if (target.working.defined()) {
    target.working.copy_(target.master);
  }
}

}  // namespace braid::runtime

#include "runtime/engine.h"

#include <cmath>

#include "kernels/cpu/memory_pool.h"
#include "parallel/comm/agreement.h"
#include "support/error.h"
#include "support/machine.h"
#include "support/stopwatch.h"

namespace braid {
namespace {

void require_finite(double value, const char* subject, int64_t step) {
  if (std::isfinite(value)) return;
  throw Diverged(
      fmt::format("the {} is non-finite ({}) at step {}, so training has stopped, and nothing more is saved. "
                  "Lower optimizer.lr, or lengthen lr_schedule.warmup_steps",
                  subject, std::isnan(value) ? "NaN" : "infinite", step));
}

}  // namespace

Engine::Engine(const Model& model, const Job& job, Layout layout, TrainState state, Communicator& world)
    : job_(job),
      world_(world),
      kernels_(kernels_for(model.spec().precision)),
      layout_(std::move(layout)),
      state_(std::move(state)),
      buffers_(layout_, world.rank(), state_.weights()),
      executor_(model, layout_, buffers_, world),
      training_(compile(layout_, layout_.plan().micro_batch_count(job.train.batch), Purpose::train)),
      evaluation_(compile(layout_, training_.micro_batches, Purpose::evaluate)) {}

StepResult Engine::step(const Dataset& data, double lr) {
  const Stopwatch whole_step;
  Progress& progress = state_.progress;
  StepResult result{.step = progress.step + 1, .lr = lr, .samples = job_.train.batch};
  const Range positions{progress.cursors[0], progress.cursors[0] + result.samples};
  const Batch batch{&data, samples_at(positions, data.size(), job_.data.shuffle, progress.seed),
                    RandomKey(progress.seed).with("dropout").with(result.step)};
  result.targets = batch.target_count();

  const double loss = executor_.run(training_, batch);
  const std::vector<double> sums = sum_of(world_, {loss, owned_squared_norm()});
  result.loss = sums[0] / static_cast<double>(result.targets);
  result.grad_norm = std::sqrt(sums[1]);
  require_finite(result.loss, "loss", result.step);
  require_finite(result.grad_norm, "gradient's norm", result.step);

  const Stopwatch updating;
  const int64_t elements = apply({lr, clip_factor(result.grad_norm, job_.train.clip), ++progress.updates});
  progress.step = result.step;
  progress.cursors[0] = positions.end;

  const std::vector<double> largest =
      largest_of(world_, {whole_step.seconds(), static_cast<double>(peak_resident_bytes()),
                          updating.seconds(), static_cast<double>(elements)});
  result.seconds = largest[0];
  result.peak_bytes = static_cast<int64_t>(largest[1]);
  result.update_seconds_per_element = largest[2] / largest[3];
  return result;
}

double Engine::evaluate(const Dataset& data) {
  double loss = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < data.size(); first += job_.train.batch) {
    const Range positions{first, std::min(first + job_.train.batch, data.size())};
    const Batch batch{&data, samples_at(positions, data.size(), /*shuffle=*/false, 0), {}};
    loss += executor_.run(evaluation_, batch);
    targets += batch.target_count();
  }
  const double mean = sum_of(world_, {loss})[0] / static_cast<double>(targets);
  require_finite(mean, "validation loss", state_.progress.step);
  return mean;
}

double Engine::owned_squared_norm() const {
  double sum = 0;
  for (int bucket = 0; bucket < layout_.spec().bucket_count(); ++bucket) {
    for (const Piece& piece : buffers_.layout_of(bucket).owned_pieces) {
      sum += kernels_.sum_of_squares(gradients()[bucket].narrow(0, piece.offset, piece.area.size()));
    }
  }
  return sum;
}

int64_t Engine::apply(const Update& update) {
  constexpr int64_t longest_run = 1 << 20;  // Bounds the temporaries of the plain kernels.
  int64_t elements = 0;
  for (int bucket = 0; bucket < layout_.spec().bucket_count(); ++bucket) {
    for (const Piece& piece : buffers_.layout_of(bucket).held_pieces) {
      const auto rule =
          update_rule(job_.optimizer, update, layout_.spec().parameters[piece.parameter].decays());
      const int64_t end = piece.offset + piece.area.size();
      for (int64_t start = piece.offset; start < end; start += longest_run) {
        const auto run = [&](const at::Tensor& flat) {
          return flat.defined() ? flat.slice(0, start, std::min(start + longest_run, end)) : flat;
        };
        UpdateTarget target{.master = run(state_.weights()[bucket]),
                            .gradient = run(gradients()[bucket]),
                            .working = run(buffers_.working_copy(bucket))};
        for (size_t field = 1; field < state_.fields.size(); ++field) {
          target.moments.push_back(run(state_.fields[field][bucket]));
        }
        kernels_.update(target, rule);
      }
      elements += piece.area.size();
    }
  }
  return elements;
}

TrainState Engine::retire(std::unique_ptr<Engine> engine) {
  TrainState state = std::move(engine->state_);
  engine.reset();
  for (at::Tensor& master : state.weights()) {
    // A master that lay inside the working weights would keep all of them alive.
    if (master.defined() && master.nbytes() < master.storage().nbytes()) master = master.clone();
  }
  memory_pool::trim();
  return state;
}

}  // namespace braid

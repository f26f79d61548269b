#include "data/data_loader.h"

#include <fmt/ranges.h>

#include <span>

#include "parallel/plan/balance.h"
#include "support/error.h"

namespace braid::data {

namespace {

void require_within(Range allowed, const at::Tensor& field, const std::string& name, const Draw& draw) {
  const at::Tensor dense = field.to(at::kLong).contiguous();
  for (const int64_t value : std::span(dense.const_data_ptr<int64_t>(), dense.numel())) {
    if (allowed.contains(value)) {
      continue;
    }
    throw bad_input("{} has {} in the field \"{}\", but the model's ids there go from 0 to {}",
                    draw.data->describe_sample(draw.index), value, name, allowed.end - 1);
  }
}

// The copies are short, so that a large `sequence` takes no memory.
void remove_padding(LoadedSample& sample, const ModelSpec& spec) {
  const TokenCounts tokens = sample.lengths.tokens();
  for (const auto& [name, field] : spec.fields) {
    if (spec.lengths && field.stream) {
      at::Tensor& values = sample.fields.at(name);
      values = values.narrow(0, 0, field.stream == Stream::decoder ? tokens.decoder : tokens.input).clone();
    }
  }
}

Values checked_sample(Values sample, const Draw& draw, const ModelSpec& spec) {
  for (const auto& [name, field] : spec.fields) {
    const at::Tensor& given = sample[name];
    if (!given.defined()) {
      throw bad_input("the model reads the field \"{}\", but {} has none", name,
                      draw.data->describe_sample(draw.index));
    }
    // A packed sample's sequences may be longer together than one may be.
    const bool has_shape =
        spec.lengths && field.stream ? given.dim() == 1 : given.sizes() == at::IntArrayRef(field.shape);
    if (has_shape && given.is_floating_point() == field.is_real) {
      if (!field.is_real) {
        require_within(field.allowed, given, name, draw);
      }
      continue;
    }
    const auto kind = [](bool is_real) { return is_real ? "real numbers" : "integers"; };
    throw bad_input("the model reads the field \"{}\" as {} of shape {}, but {} has {} of shape {}", name,
                    kind(field.is_real), field.shape, draw.data->describe_sample(draw.index),
                    kind(given.is_floating_point()), given.sizes().vec());
  }
  return sample;
}

// Loads the samples at some places of a batch in order, many at once, whatever the size of a micro-batch.
class SampleStream {
 public:
  SampleStream(const std::vector<Draw>& draws, const std::vector<parallel::Samples>& micro_batches) {
    for (const parallel::Samples& places : micro_batches) {
      for (const int64_t place : places) {
        draws_.push_back(draws[place]);
      }
    }
  }

  Values next() {
    if (taken_ % at_once == 0) {
      loaded_ = load_all(std::span(draws_).subspan(taken_, std::min(at_once, draws_.size() - taken_)));
    }
    return std::move(loaded_[taken_++ % at_once]);
  }

 private:
  static constexpr size_t at_once = 64;  // They are still padded, so more might take much memory.

  std::vector<Draw> draws_;
  std::vector<Values> loaded_;
  size_t taken_ = 0;
};

}  // namespace

Values load_sample(const Draw& draw, const ModelSpec& spec) {
  return checked_sample(draw.data->load(draw.index, draw.key), draw, spec);
}

Batch DataLoader::load(const std::vector<Draw>& draws) const {
  const parallel::Plan& plan = layout_.plan();
  const ModelSpec& spec = layout_.spec();
  Batch batch{.samples = std::ssize(draws)};
  const std::vector<Lengths> lengths = lengths_of_all(draws);
  for (size_t place = 0; place < draws.size(); ++place) {
    const Draw& draw = draws[place];
    const Lengths& own = lengths[place];
    // Counting a sample's targets may mean building it, so that is not done twice.
    batch.targets +=
        own.sequences.empty() || spec.dpo_beta ? draw.data->target_count(draw.index, draw.key) : own.targets;
    batch.input_tokens += own.tokens().total();
  }
  const parallel::Assignment assignment =
      spec.lengths ? parallel::assign_by_cost(plan, batch_, *spec.lengths, lengths)
                   : parallel::assign_by_count(plan, batch.samples, plan.micro_batch_count(batch_));
  batch.work = assignment.work;
  if (!plan.uses(rank_)) {
    batch.micro_batches.resize(assignment.micro_batch_count());
    return batch;
  }
  const parallel::Mesh& mesh = layout_.mesh();
  const parallel::MeshCoordinate own = mesh.place_of(rank_);
  const Share context = mesh.share(parallel::Axis::context, own);
  const std::vector<parallel::Samples>& micro_batches =
      assignment.samples[mesh.share(parallel::Axis::data, own).index];
  SampleStream stream(draws, micro_batches);
  for (const parallel::Samples& places : micro_batches) {
    std::vector<LoadedSample> samples;
    for (const int64_t place : places) {
      samples.push_back({place, checked_sample(stream.next(), draws[place], spec), lengths[place]});
      remove_padding(samples.back(), spec);
    }
    batch.micro_batches.push_back(samples.empty() && plan.expert > 1 ? padding_micro_batch(spec, context)
                                                                     : collate(spec, samples, context));
  }
  return batch;
}

Batch DataLoader::take(const std::vector<Draw>& draws) {
  return next_.valid() && draws == next_draws_ ? next_.get() : load(draws);
}

void DataLoader::prefetch(const std::vector<Draw>& draws) {
  next_draws_ = draws;
  next_ = std::async(std::launch::async, &DataLoader::load, this, draws);
}

}  // namespace braid::data

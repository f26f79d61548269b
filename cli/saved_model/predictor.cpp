#include "cli/saved_model/predictor.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include "kernels/cpu/decoding.h"
#include "models/families.h"
#include "models/imported/imported_model.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/micro_batch.h"
#include "support/heartbeat.h"

namespace braid::cli {
namespace {

using at::Tensor;

Tensor as_row(std::span<const data::Token> tokens) {
  return at::tensor(at::IntArrayRef(std::vector<int64_t>(tokens.begin(), tokens.end()))).unsqueeze(0);
}

// A row with some positions of one sequence, up to its last. Only that one goes through the output layer.
Packing packing_of(const ModelSpec& spec, Range positions, int64_t source_length) {
  Lengths lengths{.sequences = {positions.size()}, .targets = 1};
  if (source_length > 0) {
    lengths.decoder_sequences = std::exchange(lengths.sequences, {source_length});
  }
  Packing packing = blank_micro_batch(spec, 1, lengths, at::kCPU).packing.value_or(Packing());
  PackedRow& row = packing[spec.blocks.back().stream];
  row.positions = at::arange(positions.begin, positions.end, at::kLong);
  row.sequences.longest = positions.end;  // Rotary tables and relative biases must reach that far.
  packing.target_places.fill_(positions.size() - 1);
  return packing;
}

}  // namespace

int64_t min_context(const models::ModelConfig& config) {
  return config.imported ? config.imported->graph.min_positions : 1;
}

Predictor::Predictor(const Model& model, const models::ModelConfig& config, const parallel::Shards& weights)
    : model_(model),
      parameters_(model.spec(), {}),
      can_cache_(models::can_pack(config)),
      min_context_(min_context(config)),
      max_context_(config.positions > 0 ? config.positions : config.sequence),
      pad_token_(static_cast<data::Token>(std::max<int64_t>(0, config.pad_token))) {
  for (int bucket = 0; bucket < model.spec().bucket_count(); ++bucket) {
    parameters_.buffers(bucket).weights = weights[bucket];
  }
}

Tensor Predictor::masked_logits(const Tokens& tokens) const { return unpacked_logits(tokens); }

void Predictor::encode(const Tokens& source) {
  source_ = source;
  const Values fields = fields_for({});
  while (can_cache_ && model_.spec().blocks[encoder_blocks_].stream == Stream::input) {
    BlockGraph::run(model_.block(encoder_blocks_++), encoded_, context_for(fields));
    mark_progress();
  }
}

Tensor Predictor::next_logits(std::span<const data::Token> tokens) {
  const bool is_cut = source_.empty() && std::ssize(tokens) > max_context_;
  if (is_cut) {
    tokens = tokens.last(max_context_);
    cache_ = {};
  }
  if (!can_cache_) {
    return unpacked_logits(tokens)[-1];
  }
  if (is_cut) {
    return packed_logits(tokens, 0, nullptr);
  }
  return packed_logits(tokens, std::exchange(cached_positions_, std::ssize(tokens)), &cache_);
}

// The head needs targets, though nothing reads its loss.
Values Predictor::fields_for(std::span<const data::Token> tokens) const {
  const Tensor row = as_row(tokens);
  if (source_.empty()) {
    return {{"tokens", row}, {"targets", row}};
  }
  return {{"tokens", as_row(source_)},
          {"length", at::tensor({std::ssize(source_)})},
          {"target_tokens", row},
          {"targets", row}};
}

Context Predictor::context_for(const Values& fields) const {
  return {.kernels = &model_.kernels(), .parameters = &parameters_, .fields = &fields};
}

Tensor Predictor::unpacked_logits(std::span<const data::Token> tokens) const {
  Tokens padded(tokens.begin(), tokens.end());
  padded.resize(std::max(std::ssize(tokens), min_context_), pad_token_);
  Values fields = fields_for(padded);
  fields.try_emplace("length", at::tensor({std::ssize(tokens)}));
  return run_from(0, {}, context_for(fields)).narrow(0, 0, std::ssize(tokens));
}

// It runs the positions from `first` on. The cache has those before.
Tensor Predictor::packed_logits(std::span<const data::Token> tokens, int64_t first, KeyValueCache* cache) {
  const Range positions{first, std::ssize(tokens)};
  const Values fields = fields_for(tokens.subspan(first));
  const Packing packing = packing_of(model_.spec(), positions, std::ssize(source_));
  Context context = context_for(fields);
  context.packing = &packing;
  context.cache = cache;
  context.constants = &constants_;
  if (positions.size() == 1) {
    context.kernels = &kernels::cpu_decoding_kernels(model_.spec().precision);
  }
  return run_from(encoder_blocks_, encoded_, context)[0];
}

Tensor Predictor::run_from(int first_block, Values values, Context context) const {
  Tensor logits;
  context.logits = &logits;
  for (int block = first_block; block < model_.spec().block_count(); ++block) {
    context.stream = model_.spec().blocks[block].stream;
    BlockGraph::run(model_.block(block), values, context);
    mark_progress();
  }
  if (!logits.defined()) {
    throw bad_input("the model does not end in one of Braid's losses, so it gives no logits");
  }
  // An imported model may have flattened them.
  return logits.reshape({-1, logits.size(-1)});
}

}  // namespace braid::cli

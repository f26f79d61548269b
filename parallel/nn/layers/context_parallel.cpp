#include "parallel/nn/layers/context_parallel.h"

#include <ATen/ops/cat.h>

#include "parallel/comm/all_to_all.h"
#include "parallel/nn/layer_support.h"

namespace braid {
namespace {

using at::Tensor;

// The columns that one rank gets of a row: some runs, which it keeps side by side.
using ColumnRuns = std::vector<Range>;

int64_t width_of(const ColumnRuns& runs) {
  int64_t width = 0;
  for (const Range run : runs) {
    width += run.size();
  }
  return width;
}

// Moves a matrix between two forms: this rank's rows of all columns, and all rows of this rank's columns.
class RowColumnExchange {
 public:
  RowColumnExchange(std::vector<ColumnRuns> by_rank, int64_t width, const Context& context)
      : by_rank_(std::move(by_rank)),
        width_(width),
        rows_((*context.packing)[Stream::whole_input].sequences.tokens()),
        own_(context.context_part),
        group_(context.context_group) {}

  Shape shape_by_rows() const { return {1, split(rows_, own_).size(), width_}; }
  Shape shape_by_columns() const { return {1, rows_, width_of(by_rank_[own_.index])}; }

  Tensor to_columns(const Tensor& x) const {
    std::vector<Tensor> outgoing;
    for (const ColumnRuns& runs : by_rank_) {
      std::vector<Tensor> parts;
      for (const Range run : runs) {
        parts.push_back(x.slice(2, run.begin, run.end));
      }
      outgoing.push_back(at::cat(parts, 2).contiguous());
    }
    Tensor y = x.new_empty(shape_by_columns());
    all_to_all(*group_, outgoing, rows_by_rank(y)).wait();
    return y;
  }

  // A column that several ranks have becomes their sum.
  Tensor to_rows(const Tensor& y) const {
    Tensor x = y.new_empty(shape_by_rows());
    std::vector<Tensor> incoming;
    incoming.reserve(by_rank_.size());
    for (const ColumnRuns& runs : by_rank_) {
      incoming.push_back(y.new_empty({1, x.size(1), width_of(runs)}));
    }
    all_to_all(*group_, rows_by_rank(y), incoming).wait();
    for (size_t rank = 0; rank < by_rank_.size(); ++rank) {
      int64_t first = 0;
      for (size_t index = 0; index < by_rank_[rank].size(); ++index) {
        const Range run = by_rank_[rank][index];
        const Tensor target = x.slice(2, run.begin, run.end);
        const Tensor part = incoming[rank].narrow(2, std::exchange(first, first + run.size()), run.size());
        if (rank > 0 && by_rank_[rank - 1][index] == run) {
          target.add_(part);
        } else {
          target.copy_(part);
        }
      }
    }
    return x;
  }

 private:
  std::vector<Tensor> rows_by_rank(const Tensor& y) const {
    std::vector<Tensor> parts;
    for (int rank = 0; rank < own_.parts; ++rank) {
      const Range rows = split(rows_, {rank, own_.parts});
      parts.push_back(y.slice(1, rows.begin, rows.end));
    }
    return parts;
  }

  std::vector<ColumnRuns> by_rank_;
  int64_t width_;
  int64_t rows_;
  Share own_;
  parallel::Communicator* group_;
};

// Either pass packs or unpacks a copy of the larger form.
Tensor record_exchange(const Tensor& x, const Shape& output, CostTracer& trace) {
  const int64_t bytes = std::max(trace.bytes(x.sizes().vec()), trace.bytes(output));
  const Collective exchange{CollectiveKind::all_to_all, bytes, parallel::Axis::context};
  trace.record_collectives(exchange, exchange);
  return trace.record({.inputs = {x}, .output = output, .scratch_bytes = bytes});
}

Tensor gather_sequences(const Tensor& x, const RowColumnExchange& exchange, const Context& context) {
  if (context.trace != nullptr) {
    return record_exchange(x, exchange.shape_by_columns(), *context.trace);
  }
  return with_backward({x}, exchange.to_columns(operand(x)),
                       [exchange](const Tensor& dy) { return std::vector{exchange.to_rows(dy)}; });
}

Tensor scatter_sequences(const Tensor& y, const RowColumnExchange& exchange, const Context& context) {
  if (context.trace != nullptr) {
    return record_exchange(y, exchange.shape_by_rows(), *context.trace);
  }
  return with_backward({y}, exchange.to_rows(operand(y)),
                       [exchange](const Tensor& dx) { return std::vector{exchange.to_columns(dx)}; });
}

}  // namespace

ContextHeads context_heads(LocalHeads heads, Share context) {
  const int64_t group = heads.queries.size() / heads.kv_heads;
  if (heads.kv_heads >= context.parts) {
    const Range keys = split(heads.kv_heads, context);
    return {.queries = {keys.begin * group, keys.end * group}, .keys = keys};
  }
  const auto first_rank_of = [&](int64_t key) {
    return static_cast<int>(key * context.parts / heads.kv_heads);
  };
  const int64_t key = ((context.index + 1) * heads.kv_heads - 1) / context.parts;
  const Range own =
      split(group, {context.index - first_rank_of(key), first_rank_of(key + 1) - first_rank_of(key)});
  return {.queries = {key * group + own.begin, key * group + own.end},
          .keys = {key, own.empty() ? key : key + 1}};
}

Tensor attend_across_context(const Tensor& qkv, LocalHeads heads, int64_t head_size,
                             const WholeAttention& attend_whole, const Context& context) {
  const int64_t query_count = heads.queries.size();
  const auto columns = [&](int64_t first, Range some) {
    return Range{(first + some.begin) * head_size, (first + some.end) * head_size};
  };
  std::vector<ColumnRuns> inputs;
  std::vector<ColumnRuns> outputs;
  for (int rank = 0; rank < context.context_part.parts; ++rank) {
    const auto [queries, keys] = context_heads(heads, {rank, context.context_part.parts});
    inputs.push_back(
        {columns(0, queries), columns(query_count, keys), columns(query_count + heads.kv_heads, keys)});
    outputs.push_back({columns(0, queries)});
  }
  Tensor x = gather_sequences(qkv, {std::move(inputs), qkv.size(2), context}, context);
  // A rank without heads passes on an empty tensor, and so still joins both all-to-alls in backward.
  if (const auto [queries, keys] = context_heads(heads, context.context_part); !queries.empty()) {
    Context whole = context.in_stream(Stream::whole_input);
    whole.context_part = {};
    const Range own{heads.queries.begin + queries.begin, heads.queries.begin + queries.end};
    x = attend_whole(x, {.queries = own, .kv_heads = keys.size()}, whole);
  }
  return scatter_sequences(x, {std::move(outputs), query_count * head_size, context}, context);
}

}  // namespace braid

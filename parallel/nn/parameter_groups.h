// Prepares a finished model's spec for fine-tuning: adds adapters and token rows, and freezes parameters.
#pragma once

#include "parallel/nn/model.h"

namespace braid::parallel {

/// Appends an adapter's parameters for each of `weights`, which must be in ascending order. No earlier
/// parameter's index changes. The adapters of a bucket's weights lie in a new bucket, whose A matrices are
/// consecutive, so that those of q, k and v can be multiplied at once.
void append_adapters(ModelSpec& spec, const std::vector<ParameterRef>& weights,
                     const AdapterOptions& options);

/// Appends a parameter, in a bucket of its own, for the rows `ids` of a table that will be frozen.
void append_token_rows(ModelSpec& spec, ParameterRef table, Range ids);

/// Marks the parameters as frozen, and splits each bucket that then has both roles in two.
void freeze_parameters(ModelSpec& spec, const std::vector<int>& parameters);

/// Moves the experts of each bucket that also has other parameters to a bucket of their own.
void separate_experts(ModelSpec& spec);

}  // namespace braid::parallel

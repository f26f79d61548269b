// The first values of the rows that train in a frozen table of tokens.
#pragma once

#include "parallel/train_state.h"

namespace braid::runtime {

/// Copies them from their table, which must have been loaded. Collective.
void start_from_table(const TokenRowsSpec& token_rows, parallel::Shards& weights,
                      const parallel::Layout& layout, parallel::Communicator& world);

}  // namespace braid::runtime

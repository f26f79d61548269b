// The parts of a config, in the order in which they are translated.
#pragma once

#include "config/deepspeed/translator.h"
#include "config/job.h"

namespace braid::deepspeed {

void warn_of_unknown_keys(Ledger& ledger);
/// Throws for a feature that Braid lacks, and that would change the result.
void refuse_unsupported(Ledger& ledger);

void translate_precision(Ledger& ledger);
void translate_parallelism(Ledger& ledger);
void translate_optimizer(Ledger& ledger);
void translate_scheduler(Ledger& ledger);
void translate_batch(Ledger& ledger, const Outset& outset);
void translate_checkpoints(Ledger& ledger);
void translate_printing(Ledger& ledger);

/// Says what has become of every known key that none of those has read.
void account_for_the_rest(Ledger& ledger);

}  // namespace braid::deepspeed

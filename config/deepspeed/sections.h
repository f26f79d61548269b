// The parts of a config, in the order in which they are translated.
#pragma once

#include "config/deepspeed/translator.h"
#include "config/schema/job.h"

namespace braid::config::deepspeed {

void warn_of_unknown_keys(ConfigTranslator& translator);
/// Throws for a feature that Braid lacks, and that would change the result.
void refuse_unsupported(ConfigTranslator& translator);

void translate_precision(ConfigTranslator& translator);
void translate_parallelism(ConfigTranslator& translator);
void translate_optimizer(ConfigTranslator& translator);
void translate_scheduler(ConfigTranslator& translator);
void translate_batch(ConfigTranslator& translator, const StartupInfo& startup_info);
void translate_checkpoints(ConfigTranslator& translator);
void translate_printing(ConfigTranslator& translator);

/// Adds a note for the known keys that none of the functions above has read.
void report_untranslated_keys(ConfigTranslator& translator);

}  // namespace braid::config::deepspeed

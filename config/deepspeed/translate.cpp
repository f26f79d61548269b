#include "config/deepspeed/translate.h"

#include "config/deepspeed/hjson.h"
#include "config/deepspeed/sections.h"
#include "config/schema/unknown_keys.h"
#include "config/toml/toml.h"

namespace braid::config::deepspeed {
namespace {

// `remover` names the source that removed the keys that `after` lacks.
void note_overrides(std::vector<std::string>& notes, const Settings& before, const Settings& after,
                    const std::string& remover) {
  for (const auto& [key, old] : before) {
    if (old.is_table()) {
      continue;
    }
    const auto now = after.find(key);
    if (now == after.end()) {
      notes.push_back(
          fmt::format("{} overrides {}: {} is unset, not {}", remover, old.origin, key, old.text));
    } else if (toml_text(now->second.value) != toml_text(old.value)) {
      notes.push_back(fmt::format("{} overrides {}: {} is {}, not {}", now->second.origin, old.origin, key,
                                  now->second.text, old.text));
    }
  }
}

void translate_all(ConfigTranslator& translator, const StartupInfo& startup_info) {
  warn_of_unknown_keys(translator);
  try {
    refuse_unsupported(translator);
    translate_precision(translator);
    translate_parallelism(translator);
    translate_optimizer(translator);
    translate_scheduler(translator);
    translate_batch(translator, startup_info);
    translate_checkpoints(translator);
    translate_printing(translator);
    report_untranslated_keys(translator);
  } catch (const Error& error) {
    // A misspelt key may be the cause.
    std::string message = error.what();
    for (const std::string& warning : translator.warnings) {
      message += "\n  " + warning;
    }
    throw Error(error.status(), message);
  }
}

}  // namespace

Translation translate(const JobSources& sources, const StartupInfo& startup_info) {
  const Settings written = parse_toml(sources.job_text, sources.job_file);
  Translation translation{.settings = written};
  if (!sources.config_file) {
    apply_assignments(translation.settings, sources.assignments);
    return translation;
  }
  const std::string source = sources.config_file->string();
  Settings given;
  apply_assignments(given, sources.assignments);
  ConfigTranslator translator(parse_hjson(sources.config_text, source), source, written, sources.job_file,
                              given);
  translate_all(translator, startup_info);

  translation.settings = translator.job();
  apply_assignments(translation.settings, sources.assignments);
  note_overrides(translation.notes, written, translator.job(), source);
  note_overrides(translation.notes, translator.job(), translation.settings, "--set");
  translation.notes.insert(translation.notes.end(), translator.notes.begin(), translator.notes.end());
  translation.warnings = translator.warnings;
  return translation;
}

}  // namespace braid::config::deepspeed

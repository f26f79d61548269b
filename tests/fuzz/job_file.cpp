#include <cstdlib>

#include "config/schema/job.h"
#include "config/toml/toml.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    braid::config::Settings settings =
        braid::config::parse_toml({reinterpret_cast<const char*>(data), size}, "job.toml");
    // These name files that would be read, as does data that has no format.
    settings.try_emplace("data.format", braid::config::Setting{std::string("text")});
    std::erase_if(settings, [](const auto& setting) {
      return setting.first.ends_with(".from") || setting.first.ends_with(".chat_template");
    });
    const braid::config::Job job = braid::config::job_from(settings, "job.toml");
    if (job.train.batch < 1 || job.train.steps.has_value() == job.train.epochs.has_value()) {
      std::abort();
    }
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) {
      std::abort();
    }
  }
  return 0;
}

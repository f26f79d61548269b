// The state that the parts of a DeepSpeed config share while they are translated.
#pragma once

#include <set>

#include "config/toml/settings.h"

namespace braid::config::deepspeed {

/// A DeepSpeed config as it is translated: which of its keys have been read, and the job's settings so
/// far. Keys are dotted on both sides.
class ConfigTranslator {
 public:
  /// `given` are the keys that --set will put over the result.
  ConfigTranslator(Settings config, std::string source, Settings job, std::filesystem::path job_file,
                   Settings given)
      : config_(std::move(config)),
        source_(std::move(source)),
        job_(std::move(job)),
        job_file_(std::move(job_file)),
        given_(std::move(given)) {}

  // The config's side. Each reader returns nothing for a key that is absent, null or "auto". A value of the
  // wrong type or out of range is bad input.

  bool has(const std::string& key) const;
  bool has_section(const std::string& key) const;
  bool is_auto(const std::string& key) const;
  std::optional<bool> flag(const std::string& key);
  std::optional<int64_t> integer(const std::string& key, int64_t least, int64_t most = INT32_MAX);
  /// A list of equal numbers is accepted, as DeepSpeed takes one for each group of parameters.
  std::optional<double> number(const std::string& key, const Bounds& bounds);
  std::optional<std::vector<double>> numbers(const std::string& key, const Bounds& bounds);
  /// In lower case.
  std::optional<std::string> word(const std::string& key);

  /// "ds_config.json:14: fp16.loss_scale"
  std::string subject(const std::string& key) const;
  /// "ds_config.json:14: fp16.loss_scale is -1, but ..."
  Error reject(const std::string& key, const std::string& but) const;

  const Settings& config() const { return config_; }
  bool was_read(const std::string& key) const { return read_.contains(key); }

  // The job's side. `cause` is the config's key that a value comes from.

  void put(const std::string& job_key, const Setting::Value& value, const std::string& cause);
  template <class Value>
  void put(const std::string& job_key, const std::optional<Value>& value, const std::string& cause) {
    if (value) {
      put(job_key, Setting::Value(*value), cause);
    }
  }
  void remove(const std::string& job_key) { job_.erase(job_key); }

  /// The value in effect so far, with --set taking precedence. Null if there is none.
  const Setting* in_job(const std::string& job_key) const;
  std::optional<double> job_number(const std::string& job_key) const;
  std::optional<int64_t> job_count(const std::string& job_key) const;
  /// In lower case. Empty if there is none.
  std::string job_word(const std::string& job_key) const;
  std::optional<std::filesystem::path> job_path(const std::string& job_key) const;
  bool is_given(const std::string& job_key) const { return given_.contains(job_key); }
  const Settings& job() const { return job_; }

  std::vector<std::string> notes;
  std::vector<std::string> warnings;

 private:
  const Setting* read(const std::string& key);
  std::string origin_of(std::string key) const;

  Settings config_;
  std::string source_;
  Settings job_;
  std::filesystem::path job_file_;
  Settings given_;
  std::set<std::string> read_;
};

}  // namespace braid::config::deepspeed

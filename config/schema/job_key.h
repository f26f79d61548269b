// What an entry of the job schema consists of, and how a table of entries is read and recorded. The entries
// themselves are in schema.cpp and data_table.cpp.
#pragma once

#include <fmt/ranges.h>

#include <array>
#include <functional>

#include "config/toml/settings.h"

namespace braid::config {

/// What happens if a key differs between a job and the checkpoint that it resumes.
enum class ResumeRule {
  refused,
  needs_allow_data,   ///< Refused without `--allow-change data`.
  needs_allow_seed,   ///< Refused without `--allow-change seed`.
  needs_allow_batch,  ///< Refused without `--allow-change batch`.
  branches,           ///< Accepted. It changes what a step computes, so the run branches there.
  no_effect,          ///< Accepted. It does not change what a step computes.
};

/// When a checkpoint's manifest records a key. A key that has no value is never recorded.
enum class InManifest {
  unless_default,  ///< The right choice for a new key, as older checkpoints then do not seem to differ.
  always,
  as_given,  ///< If the job sets it, in the job's own spelling.
  never,
};

// The types of value. `read` gives nothing for an absent key and throws bad input for an invalid one. `text`
// gives the manifest's spelling.

struct PlainValue {
  template <class Value>
  static std::optional<std::string> text(const Value& value) {
    return fmt::to_string(value);
  }
  template <class Value>
  static std::optional<std::string> text(const std::optional<Value>& value) {
    return value ? text(*value) : std::nullopt;
  }
};

struct FlagValue : PlainValue {
  static auto read(const Section& section, const std::string& key) { return section.flag(key); }
};

struct IntegerValue : PlainValue {
  explicit IntegerValue(int64_t minimum, int64_t maximum = INT32_MAX) : min(minimum), max(maximum) {}
  auto read(const Section& section, const std::string& key) const { return section.integer(key, min, max); }

  int64_t min;
  int64_t max;
};

struct NumberValue : PlainValue {
  explicit NumberValue(Bounds accepted) : bounds(accepted) {}
  auto read(const Section& section, const std::string& key) const { return section.number(key, bounds); }

  Bounds bounds;
};

struct NumberPairValue : PlainValue {
  NumberPairValue(Bounds accepted, const char* for_messages) : bounds(accepted), example(for_messages) {}
  std::optional<std::array<double, 2>> read(const Section& section, const std::string& key) const;

  Bounds bounds;
  const char* example;
};

struct TextValue : PlainValue {
  static auto read(const Section& section, const std::string& key) { return section.text(key); }
};

/// Relative to the job file. The manifest has it absolute.
struct PathValue {
  static auto read(const Section& section, const std::string& key) { return section.path(key); }
  static std::optional<std::string> text(const std::optional<std::filesystem::path>& path);
};

/// One of several names, each paired with the value that it stands for.
template <class Value>
struct ChoiceValue {
  ChoiceValue(std::initializer_list<std::pair<std::string, Value>> pairs) : choices(pairs) {}

  std::optional<Value> read(const Section& section, const std::string& key) const {
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto& choice : choices) {
      names.push_back(choice.first);
    }
    const std::optional<std::string> chosen = section.choice(key, names);
    for (const auto& [name, value] : choices) {
      if (name == chosen) {
        return std::optional<Value>(std::in_place, value);
      }
    }
    return std::nullopt;
  }

  std::optional<std::string> text(const Value& given) const {
    for (const auto& [name, value] : choices) {
      if (value == given) {
        return name;
      }
    }
    return std::nullopt;
  }

  std::vector<std::pair<std::string, Value>> choices;
};

/// Ties a key to the part of a `Config` that it sets.
template <class Config>
struct KeyBinding {
  using Reader = std::function<void(const Section&, const std::string& key, Config&)>;
  using Printer = std::function<std::optional<std::string>(const Config&)>;

  /// `member` is a pointer to a member, or a function that returns a reference to one. Its initialiser is the
  /// key's default. `type` is one of the types of value above.
  template <class Member, class Type>
    requires std::invocable<Member, Config&>
  KeyBinding(Member member, const Type& type)
      : read([member, type](const Section& section, const std::string& key, Config& config) {
          auto& target = std::invoke(member, config);
          using Target = std::remove_reference_t<decltype(target)>;
          const auto value = type.read(section, key);
          if (!value) {
            return;
          }
          if constexpr (std::is_arithmetic_v<Target>) {
            target = static_cast<Target>(*value);
          } else if constexpr (std::is_same_v<const Target, decltype(value)>) {
            target = value;
          } else {
            target = *value;
          }
        }),
        text([member, type](const Config& config) { return type.text(std::invoke(member, config)); }),
        is_default([member](const Config& config) {
          const Config defaults{};
          return std::invoke(member, config) == std::invoke(member, defaults);
        }) {}

  /// For a key that sets several members, or whose form depends on other keys. The reader is called for an
  /// absent key too.
  KeyBinding(Reader reader, const Printer& printer)
      : read(std::move(reader)),
        text(printer),
        is_default([printer](const Config& config) { return printer(config) == printer(Config()); }) {}

  Reader read;
  Printer text;
  std::function<bool(const Config&)> is_default;
};

/// Nodes may keep their files in different places, so ranks do not compare paths.
enum class PathKind {
  not_a_path,
  path,            ///< Ranks compare only whether it is set.
  path_or_number,  ///< A number is compared as any other value.
  per_node,        ///< Ranks do not compare it at all.
};

/// One entry of the schema.
template <class Config>
struct JobKey {
  std::string name;
  KeyBinding<Config> value;
  std::string help;  ///< One line. The key's row in docs/job-file.md starts with it.
  /// How the manual states a default that the member's initialiser does not give.
  std::optional<std::string> default_note;
  bool is_required = false;
  PathKind path = PathKind::not_a_path;
  InManifest manifest = InManifest::unless_default;
  bool (*is_recorded)(const Config&) = nullptr;  ///< A further condition for the manifest.
  ResumeRule resume = ResumeRule::refused;
};

/// The keys of one table, in the order in which they are read.
template <class Config>
using JobKeys = std::vector<JobKey<Config>>;

/// What an entry says, without the type of its table.
struct JobKeyInfo {
  std::string help;
  std::string default_text;  ///< As the manual states it.
  PathKind path = PathKind::not_a_path;
  InManifest manifest = InManifest::unless_default;
  ResumeRule resume = ResumeRule::refused;
};

/// By dotted key.
using JobSchema = std::map<std::string, JobKeyInfo>;

template <class Config>
void add_to_schema(JobSchema& schema, const std::string& table, const JobKeys<Config>& keys) {
  for (const JobKey<Config>& key : keys) {
    const std::string initial = key.is_required ? "required" : key.value.text(Config()).value_or("none");
    schema[table + "." + key.name] = {.help = key.help,
                                      .default_text = key.default_note.value_or(initial),
                                      .path = key.path,
                                      .manifest = key.manifest,
                                      .resume = key.resume};
  }
}

/// Sets the members whose keys the section has, and leaves the others alone.
template <class Config>
void read_keys(const Section& section, const JobKeys<Config>& keys, Config& config) {
  for (const JobKey<Config>& key : keys) {
    if (key.is_required) {
      section.require(key.name);
    }
    key.value.read(section, key.name, config);
  }
}

/// Adds what a manifest records of `config`, apart from the keys that it records as given.
template <class Config>
void record_keys(SettingTexts& texts, const std::string& table, const JobKeys<Config>& keys,
                 const Config& config) {
  for (const JobKey<Config>& key : keys) {
    const bool is_due = key.manifest == InManifest::always ||
                        (key.manifest == InManifest::unless_default && !key.value.is_default(config));
    const std::optional<std::string> text = key.value.text(config);
    if (text && is_due && (key.is_recorded == nullptr || key.is_recorded(config))) {
      texts[table + "." + key.name] = *text;
    }
  }
}

}  // namespace braid::config

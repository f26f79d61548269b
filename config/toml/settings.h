// Values as the user gave them, and a reader that checks their types and limits.
#pragma once

#include <algorithm>
#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "support/error.h"

namespace braid::config {

/// One value as the user gave it, before it is checked.
struct Setting {
  struct Table {};
  struct Other {};
  using Value = std::variant<bool, int64_t, double, std::string, std::vector<double>,
                             std::vector<std::string>, Table, Other>;

  static Setting table(std::string origin) { return {Table{}, "a table", std::move(origin)}; }
  bool is_table() const { return std::holds_alternative<Table>(value); }
  /// Empty unless it is an integer or a real number.
  std::optional<double> number() const;

  Value value;
  std::string text;    ///< The value, for messages.
  std::string origin;  ///< "job.toml:14", or "--set".
};

/// A job's values by dotted key, from whatever sources. The tables of an array count from 1: "switch.1.zero".
using Settings = std::map<std::string, Setting>;

/// Values as text, by dotted key: the form in which manifests store a job, and ranks compare it.
using SettingTexts = std::map<std::string, std::string>;

inline constexpr double largest_number = std::numeric_limits<double>::max();
inline constexpr double smallest_positive = std::numeric_limits<double>::min();

/// The numbers that a key accepts.
struct Bounds {
  double least = 0;
  double most = 0;

  bool contains(double value) const { return least <= value && value <= most; }
  /// "from 0 to 1". It is derived from the bounds, so it always agrees with them.
  std::string wording() const;
};

inline constexpr Bounds non_negative{0, largest_number};
inline constexpr Bounds positive{smallest_positive, largest_number};
inline constexpr Bounds below_one{0, 0.999999999999};

/// As in .02 and 2., which Python reads and TOML does not.
bool has_bare_point(std::string_view number);

/// Reads the keys of one table. A value of the wrong type or out of range is bad input.
class Section {
 public:
  /// `file` is the job file, which paths are relative to.
  Section(const Settings& settings, std::string name, std::filesystem::path file)
      : settings_(&settings), name_(std::move(name)), file_(std::move(file)) {}

  bool exists() const { return settings_->contains(name_); }
  bool has(const std::string& key) const { return find(key) != nullptr; }
  bool has_string(const std::string& key) const;
  bool has_strings(const std::string& key) const;

  std::optional<bool> flag(const std::string& key) const;
  std::optional<int64_t> integer(const std::string& key, int64_t least, int64_t most = INT32_MAX) const;
  std::optional<double> number(const std::string& key, const Bounds& bounds) const;
  std::optional<std::vector<double>> numbers(const std::string& key, const Bounds& bounds) const;
  std::optional<std::string> text(const std::string& key) const;
  /// One, or a list of them. Empty if the key is absent. `example` is for messages.
  std::vector<std::string> texts(const std::string& key, const std::string& example) const;
  std::optional<std::string> choice(const std::string& key, const std::vector<std::string>& choices) const;
  std::optional<std::filesystem::path> path(const std::string& key) const;
  /// One, or a list of them. Empty if the key is absent.
  std::vector<std::filesystem::path> paths(const std::string& key) const;
  std::optional<int64_t> bytes(const std::string& key) const;
  /// In seconds.
  std::optional<double> duration(const std::string& key) const;
  /// In bytes a second.
  std::optional<double> rate(const std::string& key) const;

  /// The `names` are in the order of the enumeration's values. Prefer `ChoiceValue`, which pairs them.
  template <class Enum, class Names>
  std::optional<Enum> choice_of(const std::string& key, const Names& names) const {
    const std::vector<std::string> choices(names.begin(), names.end());
    const auto chosen = choice(key, choices);
    if (!chosen) {
      return std::nullopt;
    }
    return static_cast<Enum>(std::ranges::find(choices, *chosen) - choices.begin());
  }

  template <class Number>
  std::optional<std::vector<Number>> integers(const std::string& key, int64_t least) const {
    const auto given = numbers(key, {static_cast<double>(least), 1 << 24});
    if (!given) {
      return std::nullopt;
    }
    std::vector<Number> integers(given->begin(), given->end());
    if (!std::ranges::equal(integers, *given)) {
      throw reject(key, "it must be whole numbers");
    }
    return integers;
  }

  /// For keys that ask for something that would not happen. Those that merely tune an unused choice, as betas
  /// under SGD, are accepted, so that one --set can change the choice.
  void refuse_unless(bool applies, const std::string& key, const std::string& where) const;

  /// Throws bad input if the key is absent.
  void require(const std::string& key) const;

  template <class T>
  T required(const std::string& key, const std::optional<T>& value) const {
    if (!value) {
      throw missing(key);
    }
    return *value;
  }

  /// "job.toml:14: parallel.tensor"
  std::string subject(const std::string& key) const;
  /// "job.toml:14: parallel.tensor is 5, but ..."
  Error reject(const std::string& key, const std::string& but) const;

 private:
  std::string spelling_advice(const std::string& key) const;
  Error missing(const std::string& key) const;
  const Setting* find(const std::string& key) const;
  std::string label() const { return name_.substr(0, name_.rfind('.')); }
  std::filesystem::path resolve(const std::string& key, const std::string& path) const;
  std::filesystem::path bucket_path(const std::string& key, const std::string& url) const;
  template <class T>
  std::optional<T> exactly(const std::string& key, const std::string& rule) const;

  const Settings* settings_;
  std::string name_;
  std::filesystem::path file_;
};

}  // namespace braid::config

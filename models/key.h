// The declaration of one key of [model]. Parsing, defaults, checkpoint manifests, the checks on a resume and
// the profile cache all read it.
#pragma once

#include <concepts>
#include <functional>
#include <limits>
#include <variant>
#include <vector>

#include "models/config.h"

namespace braid::models {

/// The first alternative stands for no value.
using ModelValue = std::variant<std::monostate, bool, int64_t, double, std::string, std::filesystem::path,
                                std::vector<int64_t>, std::vector<double>>;

/// Where a `ModelConfig` stores a key. The key counts as not set while the field has its initial value, so
/// that must be either the key's default or a value outside its limits.
class ModelField {
 public:
  /// A member of `ModelConfig`, or of the struct that holds a family's own keys.
  template <class Owner, class Type>
  ModelField(Type Owner::* member)
      : read_([member](const ModelConfig& config) { return to_value(owner<Owner>(config).*member); }),
        write_([member](ModelConfig& config, const ModelValue& value) {
          from_value(value, owner<Owner>(config).*member);
        }) {}
  /// An entry of `ModelConfig::options`.
  explicit ModelField(const std::string& option);

  ModelValue get(const ModelConfig& config) const { return read_(config); }
  /// The value must have the field's type.
  void set(ModelConfig& config, const ModelValue& value) const { write_(config, value); }
  bool is_set(const ModelConfig& config) const { return get(config) != get({}); }
  void clear(ModelConfig& config) const { set(config, get({})); }

 private:
  template <class Owner, class Config>
  static decltype(auto) owner(Config& config) {
    if constexpr (std::is_same_v<Owner, ModelConfig>) {
      return config;
    } else {
      return config.template own<Owner>();
    }
  }

  template <class Type>
  static ModelValue to_value(const Type& field) {
    return field;
  }
  template <class Type>
  static ModelValue to_value(const std::optional<Type>& field) {
    return field ? ModelValue(*field) : ModelValue();
  }

  template <class Type>
  static void from_value(const ModelValue& value, Type& field) {
    field = std::get<Type>(value);
  }
  template <class Type>
  static void from_value(const ModelValue& value, std::optional<Type>& field) {
    field = std::holds_alternative<std::monostate>(value) ? std::optional<Type>() : std::get<Type>(value);
  }

  std::function<ModelValue(const ModelConfig&)> read_;
  std::function<void(ModelConfig&, const ModelValue&)> write_;
};

/// A key's default: none, a constant, or a function of the keys that are declared before it.
class ModelDefault {
 public:
  ModelDefault() = default;
  ModelDefault(const ModelValue& constant) : compute_([constant](const ModelConfig&) { return constant; }) {}
  ModelDefault(bool constant) : ModelDefault(ModelValue(constant)) {}
  ModelDefault(int constant) : ModelDefault(ModelValue(int64_t{constant})) {}
  ModelDefault(double constant) : ModelDefault(ModelValue(constant)) {}
  ModelDefault(const char* constant) : ModelDefault(ModelValue(std::string(constant))) {}
  template <std::invocable<const ModelConfig&> Function>
  ModelDefault(Function function) : compute_(std::move(function)) {}

  explicit operator bool() const { return compute_ != nullptr; }
  ModelValue value_for(const ModelConfig& config) const { return compute_(config); }

 private:
  std::function<ModelValue(const ModelConfig&)> compute_;
};

/// Whether a job that resumes a checkpoint, or starts from its weights, may give a key another value.
enum class OnResume {
  fixed,            ///< No: the weights would mean something else.
  fixed_by_shapes,  ///< It shows in the parameters' shapes, which are compared anyway.
  may_change,
};

/// What a block's speed depends on, and so when a cached or stored profile no longer applies.
enum class ProfileEffect { value, zero_or_not, none };

struct ModelKey {
  struct Integer {
    int64_t min = 1;
    int64_t max = 1 << 24;  ///< This keeps every product of sizes within 64 bits.
  };
  struct Real {
    double min = std::numeric_limits<double>::min();  ///< Any number above zero.
    double max = std::numeric_limits<double>::max();
  };
  struct Flag {};
  struct Choice {
    std::vector<std::string> names;
  };
  struct IntegerList {
    int64_t min = 1;
  };
  struct RealList {};  ///< Of numbers above zero.
  struct Text {};
  struct Path {};

  std::string name;
  ModelField field;
  std::variant<Integer, Real, Flag, Choice, IntegerList, RealList, Text, Path> type;
  ModelDefault default_value;  ///< Without one, the field keeps its initial value.
  bool is_required = false;
  bool is_always_saved = false;  ///< Otherwise a manifest leaves it out where it has its default.
  OnResume on_resume = OnResume::fixed;
  ProfileEffect profile = ProfileEffect::value;
  std::string help;
};

}  // namespace braid::models

// The table of a plan's fields, and the constraints that a user can put on them.
//
// To add a field, give `Plan` and `PlanConstraints` a member each, and add an entry in plan_fields.cpp. The
// job file's [parallel] and [[switch]] tables, the plan's JSON, its one-line summary and the merging of
// constraints all follow from that entry.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "parallel/plan/plan.h"

namespace braid::parallel {

/// For an interleaved schedule whose `virtual_stages` is not pinned.
inline constexpr int default_virtual_stages = 2;

/// The fields of a plan that the user has pinned. The planner chooses the rest.
struct PlanConstraints {
  std::optional<int> data;
  std::optional<int> tensor;
  std::optional<int> pipeline;
  std::optional<int> zero;
  std::optional<int64_t> micro_batch;
  std::optional<double> recompute;
  std::optional<std::vector<int>> stage_blocks;
  std::optional<std::vector<int>> stage_recompute;
  std::optional<std::vector<int64_t>> replica_batches;
  std::optional<RankPlacement> placement;
  std::optional<std::vector<Range>> rank_order;
  std::optional<int64_t> memory_limit;  ///< For each rank's whole process.
  std::optional<bool> offload;
  std::optional<Schedule> schedule;
  std::optional<int> virtual_stages;  ///< Only with an interleaved schedule.
  std::optional<int> zero_group;
  std::optional<bool> sequence_parallel;
  std::optional<bool> selective_recompute;
  std::optional<std::vector<int>> stage_tensor;  ///< Without it, `tensor` pins every stage's degree.
  std::optional<int> context;
  std::optional<int> expert;

  /// For messages, each key as the user wrote it: "tensor" gives "job.toml:14: parallel.tensor".
  std::map<std::string, std::string> subjects;

  /// Constraints that allow only `plan`.
  static PlanConstraints exactly(const Plan& plan);

  /// These constraints, with what they leave open inherited from `earlier`. See `OnSwitch`.
  PlanConstraints over(const PlanConstraints& earlier) const;

  std::string subject(const std::string& key) const;
  /// Whether any field that divides the work is pinned.
  bool constrains() const;

  /// Sets a plan's options to their pinned values, and turns the others off.
  void set_options(Plan& plan) const;
  /// Makes each stage of a plan recompute its count of layers. A pinned fraction is kept as it was written.
  void set_recompute(Plan& plan, const std::vector<int>& counts) const;
};

/// Where a field of type `Value` is stored.
template <class Value>
struct FieldMembers {
  std::optional<Value> PlanConstraints::* constraint;
  Value Plan::* value;  ///< Null for a key that limits plans without being a part of one.
};

/// Whether a [[switch]] that does not name a field inherits its earlier constraint.
enum class OnSwitch {
  inherited,
  inherited_with_degrees,  ///< Only if the switch names no degree.
  is_degree,               ///< The same, and the field is itself a degree.
};

/// A field's part of `to_string(plan)`.
struct FieldSummary {
  int position = 0;                            ///< Parts are joined in this order.
  std::string (*text)(const Plan&) = nullptr;  ///< With its leading separator. Empty if not worth showing.
};

struct PlanField {
  const char* name;  ///< The key in the job file and in JSON.
  std::variant<FieldMembers<bool>, FieldMembers<int>, FieldMembers<int64_t>, FieldMembers<double>,
               FieldMembers<std::vector<int>>, FieldMembers<std::vector<int64_t>>,
               FieldMembers<std::vector<Range>>, FieldMembers<Schedule>, FieldMembers<RankPlacement>>
      members;
  int least = 0;  ///< Of a number, or of each number in a list.
  int most = INT32_MAX;
  bool is_byte_size = false;  ///< It is written with a unit, as in "2GiB".
  OnSwitch on_switch = OnSwitch::inherited;
  bool is_always_written = false;  ///< Otherwise JSON has it only if it differs from the default.
  bool is_option = false;          ///< The first search leaves it at the default, unless it is pinned.
  bool divides_work = true;        ///< False if it only says what memory may be used.
  FieldSummary summary;
  const char* help;
};

/// Every key of [parallel], in the order in which JSON has them.
const std::vector<PlanField>& plan_fields();

/// Calls `visit(field, members)` for each field, with the `FieldMembers` of its own type.
template <class Visit>
void for_each_plan_field(const Visit& visit) {
  for (const PlanField& field : plan_fields()) {
    std::visit([&](const auto& members) { visit(field, members); }, field.members);
  }
}

/// How the job file and JSON spell the values of a field that is an enumeration.
constexpr const auto& value_names(Schedule /*type*/) { return schedule_names; }
constexpr const auto& value_names(RankPlacement /*type*/) { return placement_names; }

}  // namespace braid::parallel

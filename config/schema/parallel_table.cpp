#include "config/schema/parallel_table.h"

namespace braid::config {
namespace {

std::vector<Range> read_ranks(const Section& section, const std::string& key) {
  auto runs = parallel::parse_ranks(section.has_string(key) ? section.text(key).value_or("") : "");
  if (!runs) {
    throw section.reject(key, R"(it must name ranks, each once, in quotes, such as "4-7,0-3")");
  }
  return std::move(*runs);
}

template <class Value>
std::optional<Value> read_plan_field(const Section& section, const parallel::PlanField& field) {
  if constexpr (std::is_same_v<Value, bool>) {
    return section.flag(field.name);
  } else if constexpr (std::is_enum_v<Value>) {
    return section.choice_of<Value>(field.name, parallel::value_names(Value()));
  } else if constexpr (std::is_integral_v<Value>) {
    const std::optional<int64_t> value =
        field.is_byte_size ? section.bytes(field.name) : section.integer(field.name, field.least, field.most);
    return value ? std::optional(static_cast<Value>(*value)) : std::nullopt;
  } else if constexpr (std::is_floating_point_v<Value>) {
    return section.number(field.name, {static_cast<double>(field.least), static_cast<double>(field.most)});
  } else if constexpr (std::is_same_v<Value, std::vector<Range>>) {
    return read_ranks(section, field.name);
  } else {
    return section.integers<typename Value::value_type>(field.name, field.least);
  }
}

}  // namespace

parallel::PlanConstraints read_constraints(const Section& section) {
  parallel::PlanConstraints constraints;
  parallel::for_each_plan_field(
      [&]<class Value>(const parallel::PlanField& field, const parallel::FieldMembers<Value>& members) {
        if (section.has(field.name)) {
          constraints.*members.constraint = read_plan_field<Value>(section, field);
          constraints.subjects[field.name] = section.subject(field.name);
        }
      });
  if (constraints.virtual_stages) {
    if (constraints.schedule.value_or(parallel::Schedule::interleaved) != parallel::Schedule::interleaved) {
      throw section.reject("virtual_stages",
                           R"(only schedule = "interleaved" has them; remove one of the two)");
    }
    constraints.schedule = parallel::Schedule::interleaved;
  }
  if (constraints.zero_group == 1) {
    throw section.reject("zero_group", "one replica has nothing to shard; use zero = 0");
  }
  return constraints;
}

std::vector<Switch> read_switches(const Settings& settings, const std::filesystem::path& file) {
  std::vector<Switch> switches;
  while (true) {
    const Section section(settings, fmt::format("switch.{}", switches.size() + 1), file);
    if (!section.exists()) {
      return switches;
    }
    const int64_t after_step = section.required("after_step", section.integer("after_step", 1));
    if (!switches.empty() && after_step <= switches.back().after_step) {
      throw section.reject("after_step", fmt::format("it must come after the previous switch's {}",
                                                     switches.back().after_step));
    }
    switches.push_back({after_step, read_constraints(section)});
  }
}

}  // namespace braid::config

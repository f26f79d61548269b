#include "config/parallel_table.h"

#include "config/keys.h"

namespace braid {
namespace {

std::optional<std::vector<Range>> read_ranks(const Section& section) {
  if (!section.has("ranks")) {
    return std::nullopt;
  }
  auto runs = parse_ranks(section.has_string("ranks") ? section.text("ranks").value_or("") : "");
  if (!runs) {
    throw section.reject("ranks", R"(it must name ranks, each once, in quotes, such as "4-7,0-3")");
  }
  return runs;
}

}  // namespace

PlanConstraints read_constraints(const Section& section) {
  const auto small = [&](const std::string& key, int least, int most) -> std::optional<int> {
    const auto value = section.integer(key, least, most);
    return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
  };
  PlanConstraints constraints{.data = small("data", 1, rank_limit),
                              .tensor = small("tensor", 1, rank_limit),
                              .pipeline = small("pipeline", 1, rank_limit),
                              .zero = small("zero", 0, 3),
                              .micro_batch = section.integer("micro_batch", 1),
                              .recompute = section.number("recompute", {0, 1}),
                              .stage_blocks = section.whole_numbers<int>("stage_blocks", 1),
                              .stage_recompute = section.whole_numbers<int>("stage_recompute", 0),
                              .replica_batches = section.whole_numbers<int64_t>("replica_batches", 0),
                              .placement = section.choice_of<RankPlacement>("placement", placement_names),
                              .rank_order = read_ranks(section),
                              .memory_limit = section.bytes("memory_limit"),
                              .offload = section.flag("offload"),
                              .schedule = section.choice_of<Schedule>("schedule", schedule_names),
                              .virtual_stages = small("virtual_stages", 2, 64),
                              .zero_group = small("zero_group", 0, rank_limit),
                              .sequence_parallel = section.flag("sequence_parallel"),
                              .selective_recompute = section.flag("selective_recompute")};
  if (constraints.virtual_stages) {
    if (constraints.schedule.value_or(Schedule::interleaved) != Schedule::interleaved) {
      throw section.reject("virtual_stages",
                           R"(only schedule = "interleaved" has them; remove one of the two)");
    }
    constraints.schedule = Schedule::interleaved;
  }
  if (constraints.zero_group == 1) {
    throw section.reject("zero_group", "one replica has nothing to shard; use zero = 0");
  }
  for (const std::string& key : job_keys().at("parallel")) {
    if (section.has(key)) {
      constraints.subjects[key] = section.subject(key);
    }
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

}  // namespace braid

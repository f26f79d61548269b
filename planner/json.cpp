#include "planner/json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "parallel/plan/plan_fields.h"
#include "support/error.h"

namespace braid::planner {
namespace {

// Limits that only a damaged profile exceeds.
constexpr double least_positive_value = 1e-30;
constexpr double largest_value = 1e18;
constexpr double largest_logarithm = 50;
constexpr double most_measured_samples = 1 << 24;

constexpr int profile_format = 1;
constexpr std::array collective_names = {"all_reduce", "reduce_scatter", "all_gather", "exchange",
                                         "all_to_all"};
constexpr std::array rate_keys = {
    std::pair("flops", &Rates::flops), std::pair("attention_flops", &Rates::attention_flops),
    std::pair("memory_bytes", &Rates::memory_bytes), std::pair("update_bytes", &Rates::update_bytes),
    std::pair("kernel_seconds", &Rates::kernel_seconds)};
constexpr std::array overhead_keys = {std::pair("launch_seconds", &Rates::launch_seconds),
                                      std::pair("interference", &Rates::interference)};

template <class Number = double>
Number within(const Json& json, const char* key, double least = least_positive_value,
              double most = largest_value) {
  const double value = json.at(key);
  if (value < least || value > most) {
    throw std::range_error(fmt::format("{} is {}", key, value));
  }
  return json.at(key);
}

template <class Value>
Json field_to_json(const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    return parallel::value_names(value).at(static_cast<size_t>(value));
  } else if constexpr (std::is_same_v<Value, std::vector<Range>>) {
    return parallel::format_ranks(value);
  } else {
    return value;
  }
}

template <class Value>
Value field_from_json(const Json& json) {
  if constexpr (std::is_enum_v<Value>) {
    const auto& names = parallel::value_names(Value());
    return static_cast<Value>(std::ranges::find(names, json.get<std::string>()) - names.begin());
  } else if constexpr (std::is_same_v<Value, std::vector<Range>>) {
    return parallel::parse_ranks(json.get<std::string>()).value_or(Value());
  } else {
    return json.get<Value>();
  }
}

Json link_json(const LinkSpeed& link) {
  return {{"latency", link.latency}, {"bytes_per_second", link.bytes_per_second}};
}
LinkSpeed link_from(const Json& json) {
  return {within(json, "latency", 0), within(json, "bytes_per_second")};
}

Json device_json(const DeviceProfile& device) {
  Json json{{"name", device.name},
            {"memory_bytes", device.memory_bytes},
            {"process_bytes", device.process_bytes},
            {"reserve_bytes", device.reserve_bytes},
            {"threads", device.threads},
            {"slowdown", device.slowdown},
            {"blocks", Json::array()}};
  for (const auto& [key, rate] : rate_keys) {
    json["rates"][key] = device.rates.*rate;
  }
  for (const auto& [key, rate] : overhead_keys) {
    json["rates"][key] = device.rates.*rate;
  }
  json["rates"]["host_bytes"] = device.rates.host_bytes;
  if (device.spare_host_bytes) {
    json["spare_host_bytes"] = *device.spare_host_bytes;
  }
  for (const auto& [kind, measurements] : device.blocks) {
    for (const auto& [shape, seconds] : measurements) {
      json["blocks"].push_back({{"kind", kind},
                                {"samples", shape.samples},
                                {"tensor", shape.tensor.parts},
                                {"forward", seconds.forward},
                                {"backward", seconds.backward}});
    }
  }
  return json;
}

DeviceProfile device_from(const Json& json) {
  DeviceProfile device{.name = json.at("name"),
                       .memory_bytes = within<int64_t>(json, "memory_bytes"),
                       .process_bytes = within<int64_t>(json, "process_bytes", 0),
                       .reserve_bytes = within<int64_t>(json, "reserve_bytes", 0),
                       .threads = within<int>(json, "threads", 0, parallel::rank_limit),
                       .slowdown = within(json, "slowdown")};
  for (const auto& [key, rate] : rate_keys) {
    device.rates.*rate = within(json.at("rates"), key);
  }
  for (const auto& [key, rate] : overhead_keys) {
    device.rates.*rate = within(json.at("rates"), key, 0);
  }
  if (json.at("rates").contains("host_bytes")) {
    device.rates.host_bytes = within(json.at("rates"), "host_bytes");
  }
  if (json.contains("spare_host_bytes")) {
    device.spare_host_bytes = within<int64_t>(json, "spare_host_bytes", 0);
  }
  for (const Json& block : json.at("blocks")) {
    device.blocks[block.at("kind")].push_back({{within<int64_t>(block, "samples", 1, most_measured_samples),
                                                {0, within<int>(block, "tensor", 1, parallel::rank_limit)}},
                                               {within(block, "forward", 0), within(block, "backward", 0)}});
  }
  return device;
}

Profile profile_from(const Json& json) {
  Profile profile;
  const auto last = [](const auto& list) { return static_cast<double>(list.size()) - 1; };
  for (const Json& machine : json.at("machines")) {
    profile.cores.push_back(within(machine, "cores"));
  }
  for (const Json& device : json.at("devices")) {
    profile.devices.push_back(device_from(device));
  }
  for (const Json& links : json.value("zone_links", Json::array())) {
    if (links.size() != json.at("zone_links").size()) {
      throw std::range_error("a zone lacks some links");
    }
    profile.zone_links.emplace_back();
    for (const Json& link : links) {
      profile.zone_links.back().push_back({link_from(link)});
    }
  }
  for (const Json& node : json.at("nodes")) {
    profile.nodes.push_back(
        {link_from(node.at("inside")), link_from(node.at("network")),
         within<int>(node, "machine", 0,
                     profile.cores.empty() ? parallel::rank_limit : last(profile.cores))});
    profile.nodes.back().name = node.value("name", "");
    profile.nodes.back().zone =
        profile.zone_links.empty() ? 0 : within<int>(node, "zone", 0, last(profile.zone_links));
  }
  for (const Json& rank : json.at("ranks")) {
    profile.ranks.push_back({within<int>(rank, "device", 0, last(profile.devices)),
                             within<int>(rank, "node", 0, last(profile.nodes))});
  }
  if (profile.ranks.empty()) {
    throw std::range_error("it has no ranks");
  }
  for (const Json& route : json.at("collectives")) {
    const auto kind =
        std::ranges::find(collective_names, route.at("kind").get<std::string>()) - collective_names.begin();
    if (kind == std::ssize(collective_names)) {
      throw std::range_error("a collective's kind is " + route.at("kind").dump());
    }
    profile.collectives[{static_cast<CollectiveKind>(kind), route.at("size"), route.at("leaves_node"),
                         route.value("leaves_zone", false)}] = {within(route, "latency"),
                                                                within(route, "transfer")};
  }
  return profile;
}

Json model_json(const StepTimeModel::State& state) {
  return {{"terms", state.names},
          {"means", state.means},
          {"covariance", state.covariance},
          {"step_variance", state.step_variance}};
}

StepTimeModel model_from(const Json& json) {
  StepTimeModel::State state{
      .names = json.at("terms"),
      .means = json.at("means"),
      .covariance = json.at("covariance"),
      .step_variance = within(json, "step_variance", least_positive_value, largest_logarithm)};
  const auto is_sound = [&](const std::vector<double>& row) {
    return row.size() == state.names.size() &&
           std::ranges::all_of(row, [](double value) { return std::abs(value) <= largest_logarithm; });
  };
  if (state.names.empty() || state.covariance.size() != state.names.size() || !is_sound(state.means) ||
      !std::ranges::all_of(state.covariance, is_sound)) {
    throw std::range_error("its corrections are incomplete or out of range");
  }
  return StepTimeModel(std::move(state));
}

}  // namespace

Json to_json(const parallel::Plan& plan) {
  const parallel::Plan defaults;
  Json json;
  parallel::for_each_plan_field([&](const parallel::PlanField& field, const auto& members) {
    if (members.value != nullptr &&
        (field.is_always_written || plan.*members.value != defaults.*members.value)) {
      json[field.name] = field_to_json(plan.*members.value);
    }
  });
  return json;
}

parallel::Plan plan_from(const Json& json, const ModelSpec& spec) {
  parallel::Plan plan{.sample_group = spec.sample_group};
  parallel::for_each_plan_field(
      [&]<class Value>(const parallel::PlanField& field, const parallel::FieldMembers<Value>& members) {
        if (members.value != nullptr && (field.is_always_written || json.contains(field.name))) {
          plan.*members.value = field_from_json<Value>(json.at(field.name));
        }
      });
  return plan;
}

Json to_json(const Candidate& candidate) {
  const MemoryUse& use = candidate.memory;
  Json json{{"plan", to_json(candidate.plan)},
            {"devices", candidate.plan.ranks()},
            {"nodes", candidate.nodes},
            {"step_seconds", candidate.seconds()},
            {"peak_bytes", use.total()},
            {"fullness", candidate.fullest.fullness()},
            {"bytes",
             {{"weights", use.weights},
              {"gradients", use.gradients},
              {"optimizer", use.optimizer},
              {"activations", use.activations},
              {"buffers", use.buffers},
              {"process", use.process}}}};
  if (candidate.traffic.bytes > 0) {
    json["zone_bytes"] = std::llround(candidate.traffic.bytes);
    json["zone_cost"] = candidate.traffic.cost;
  }
  if (candidate.plan.offload) {
    json["offloaded_bytes"] = use.offloaded;
  }
  for (size_t part = 0; part < TimeUse::names.size(); ++part) {
    json["seconds"][TimeUse::names[part]] = candidate.time.parts[part];
  }
  return json;
}

std::string to_text(const StoredProfile& stored) {
  const Profile& profile = stored.profile;
  Json json{{"format", profile_format}, {"subject", stored.subject}, {"step", stored.step}};
  for (const char* list : {"machines", "devices", "nodes", "ranks", "collectives"}) {
    json[list] = Json::array();
  }
  for (const double cores : profile.cores) {
    json["machines"].push_back({{"cores", cores}});
  }
  for (const DeviceProfile& device : profile.devices) {
    json["devices"].push_back(device_json(device));
  }
  for (const NodeProfile& node : profile.nodes) {
    json["nodes"].push_back({{"inside", link_json(node.inside)},
                             {"network", link_json(node.network)},
                             {"machine", node.machine},
                             {"zone", node.zone},
                             {"name", node.name}});
  }
  for (const std::vector<ZoneLink>& links : profile.zone_links) {
    Json& row = json["zone_links"].emplace_back();
    for (const ZoneLink& link : links) {
      row.push_back(link_json(link.speed));
    }
  }
  for (const auto& [device, node] : profile.ranks) {
    json["ranks"].push_back({{"device", device}, {"node", node}});
  }
  for (const auto& [route, correction] : profile.collectives) {
    json["collectives"].push_back({{"kind", collective_names.at(static_cast<size_t>(route.kind))},
                                   {"size", route.size},
                                   {"leaves_node", route.leaves_node},
                                   {"leaves_zone", route.leaves_zone},
                                   {"latency", correction.latency},
                                   {"transfer", correction.transfer}});
  }
  if (stored.model) {
    json["corrections"] = model_json(stored.model->state());
  }
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

StoredProfile parse_profile(const std::string& text, const std::string& source) {
  try {
    const Json json = Json::parse(text);
    if (json.at("format") != profile_format) {
      throw std::range_error("its format is " + json.at("format").dump());
    }
    return {.subject = json.at("subject"),
            .profile = profile_from(json),
            .step = json.contains("step") ? within<int64_t>(json, "step", 0) : 0,
            .model = json.contains("corrections") ? std::optional(model_from(json.at("corrections")))
                                                  : std::nullopt};
  } catch (const std::exception& error) {
    throw bad_input(
        "{} is not a profile that this Braid can read ({}); give the profile.json from a run's output folder",
        source, error.what());
  }
}

}  // namespace braid::planner

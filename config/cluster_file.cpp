#include "config/cluster_file.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "config/schema/unknown_keys.h"
#include "config/toml/toml.h"
#include "parallel/plan/plan.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::config {
namespace {

constexpr int most_ranks = 1 << 16;
constexpr size_t most_zones = 64;
constexpr double most_latency_seconds = 10;
constexpr double tera = 1e12;

void check_cluster_keys(const Settings& settings) {
  std::set<std::string> known{"nodes", "links"};
  for (const char* key : {"device", "count", "devices", "network", "link", "host_memory", "price_per_hour",
                          "memory", "tflops", "fp32_tflops", "memory_bandwidth", "bf16", "zone"}) {
    known.insert(std::string("nodes.") + key);
  }
  for (const planner::ConstantKey& key : planner::constant_keys) {
    known.insert(std::string("nodes.") + key.name);
  }
  for (const char* key : {"zones", "bandwidth", "latency", "price_per_gb"}) {
    known.insert(std::string("links.") + key);
  }
  for (const auto& [full_key, setting] : settings) {
    std::vector<std::string> parts = split_at(full_key, ".");
    if ((parts.front() == "nodes" || parts.front() == "links") && parts.size() > 1) {
      if (!parse_integer(parts[1])) {
        throw bad_input("{0}: {1} are a list; write [[{1}]], with two brackets",
                        settings.at(parts.front()).origin, parts.front());
      }
      parts.erase(parts.begin() + 1);
    }
    const std::string key = fmt::to_string(fmt::join(parts, "."));
    if (!known.contains(key)) {
      throw bad_input("{}: unknown key {} in a cluster file; did you mean {}?", setting.origin, key,
                      nearest_key(key, known));
    }
  }
}

Error unknown_device(const Section& section, const std::string& name) {
  std::vector<std::string> names;
  std::vector<std::string> variants;
  for (const planner::DeviceDataSheet& device : planner::device_catalog()) {
    names.push_back(device.name);
    if (plain_name(split_at(device.name, "-").front()) == plain_name(name)) {
      variants.push_back(device.name);
    }
  }
  if (variants.empty()) {
    variants = {nearest_name(name, names)};
  }
  return section.reject("device",
                        fmt::format("the catalogue has none of that name; did you mean \"{}\"? It has {}. "
                                    "For another, give its memory, tflops and memory_bandwidth",
                                    fmt::join(variants, "\" or \""), fmt::join(names, ", ")));
}

planner::DeviceDataSheet read_device(const Section& section) {
  constexpr Bounds speeds{1e-3, 1e6};
  const bool has_figures = section.has("memory") && section.has("tflops") && section.has("memory_bandwidth");
  const std::string name = has_figures ? section.text("device").value_or("device")
                                       : section.required("device", section.text("device"));
  const planner::DeviceDataSheet* known = planner::find_device(name);
  if (known == nullptr && !has_figures) {
    throw unknown_device(section, name);
  }
  planner::DeviceDataSheet device =
      known != nullptr ? *known
                       : planner::DeviceDataSheet{.name = name, .link_bandwidth = planner::pcie4_bandwidth};
  device.memory_bytes = section.bytes("memory").value_or(device.memory_bytes);
  if (const auto tflops = section.number("tflops", speeds)) {
    device.narrow_flops = *tflops * tera;
  }
  if (known == nullptr) {
    device.fp32_flops = device.narrow_flops / 4;
  }
  if (const auto tflops = section.number("fp32_tflops", speeds)) {
    device.fp32_flops = *tflops * tera;
  }
  device.memory_bandwidth = section.rate("memory_bandwidth").value_or(device.memory_bandwidth);
  device.link_bandwidth = section.rate("link").value_or(device.link_bandwidth);
  device.has_bf16 = section.flag("bf16").value_or(device.has_bf16);
  return device;
}

planner::NodeGroup read_group(const Section& section) {
  planner::NodeGroup group{
      .device = read_device(section),
      .count = static_cast<int>(section.integer("count", 1, most_ranks).value_or(1)),
      .devices = static_cast<int>(section.required("devices", section.integer("devices", 1, 1024))),
      .network = section.rate("network"),
      .host_memory = section.bytes("host_memory"),
      .price_per_hour = section.number("price_per_hour", {0, 1e12}),
      .zone = section.text("zone").value_or("")};
  for (const auto& [name, constant, is_efficiency] : planner::constant_keys) {
    const Bounds bounds = is_efficiency ? Bounds{1e-6, 1e3} : Bounds{0, 1e6};
    group.constants.*constant = section.number(name, bounds).value_or(group.constants.*constant);
  }
  return group;
}

// The names of the nodes' zones. Either all nodes have one, or none.
std::vector<std::string> zones_of(const planner::Cluster& cluster, const Settings& settings,
                                  const std::filesystem::path& file) {
  std::vector<std::string> zones;
  for (const planner::NodeGroup& group : cluster.groups) {
    if (!group.zone.empty() && std::ranges::count(zones, group.zone) == 0) {
      zones.push_back(group.zone);
    }
    if (zones.size() > most_zones) {
      throw bad_input("{} has more than {} zones, which is the most that the planner takes", file.string(),
                      most_zones);
    }
  }
  const auto without = std::ranges::find(cluster.groups, "", &planner::NodeGroup::zone);
  if (!zones.empty() && without != cluster.groups.end()) {
    throw bad_input("{}: these nodes have no zone, but others do; give one to all [[nodes]], or to none",
                    settings.at(fmt::format("nodes.{}", without - cluster.groups.begin() + 1)).origin);
  }
  return zones;
}

std::optional<double> read_latency(const Section& section) {
  if (!section.has("latency")) {
    return std::nullopt;
  }
  const auto seconds =
      parse_duration(section.has_string("latency") ? section.text("latency").value_or("") : "");
  if (!seconds || *seconds > most_latency_seconds) {
    throw section.reject(
        "latency",
        fmt::format(R"(it must be a time of at most {} s with its unit, such as "30ms" or "500us")",
                    most_latency_seconds));
  }
  return seconds;
}

planner::ClusterLink read_link(const Section& section, const std::vector<std::string>& zones) {
  section.require("zones");
  const std::vector<std::string> ends = section.texts("zones", R"(["a", "b"])");
  if (ends.size() != 2 || ends[0] == ends[1]) {
    throw section.reject("zones", R"(a link joins two different zones, such as ["a", "b"])");
  }
  for (const std::string& end : ends) {
    if (std::ranges::count(zones, end) > 0) {
      continue;
    }
    std::vector<std::string> others = zones;
    std::erase_if(others, [&](const std::string& zone) { return std::ranges::count(ends, zone) > 0; });
    const std::string advice = others.empty() ? "give it to some, or remove the link"
                                              : fmt::format("did you mean {:?}?", nearest_name(end, others));
    throw section.reject("zones", fmt::format("no [[nodes]] have the zone {:?}; {}", end, advice));
  }
  return {.zones = {ends[0], ends[1]},
          .bandwidth = section.required("bandwidth", section.rate("bandwidth")),
          .latency_seconds = read_latency(section),
          .price_per_gb = section.number("price_per_gb", {0, 1e12}).value_or(0)};
}

std::vector<planner::ClusterLink> read_links(const Settings& settings, const std::filesystem::path& file,
                                             const std::vector<std::string>& zones) {
  std::vector<planner::ClusterLink> links;
  std::set<std::set<std::string>> joined;
  while (true) {
    const Section section(settings, fmt::format("links.{}", links.size() + 1), file);
    if (!section.exists()) {
      break;
    }
    const planner::ClusterLink& link = links.emplace_back(read_link(section, zones));
    if (!joined.insert({link.zones[0], link.zones[1]}).second) {
      throw section.reject("zones", "an earlier link joins them, and it serves both directions; remove one");
    }
  }
  for (const std::string& first : zones) {
    for (const std::string& second : zones) {
      if (first != second && !joined.contains({first, second})) {
        throw bad_input(
            "{} has no link between two of its zones; add [[links]], with zones = [{:?}, {:?}] and "
            "bandwidth under it",
            file.string(), first, second);
      }
    }
  }
  return links;
}

std::string in_quotes(const std::string& name) { return nlohmann::json(name).dump(); }

std::string rate_text(double bytes_per_second) { return fmt::format("\"{}GB/s\"", bytes_per_second / 1e9); }

}  // namespace

planner::Cluster read_cluster(const std::filesystem::path& file, bool is_network_measured) {
  return cluster_from(read_toml(file), file, is_network_measured);
}

planner::Cluster cluster_from(const Settings& settings, const std::filesystem::path& file,
                              bool is_network_measured) {
  check_cluster_keys(settings);
  planner::Cluster cluster;
  std::vector<planner::NodeGroup>& groups = cluster.groups;
  const auto section = [&](size_t index) {
    return Section(settings, fmt::format("nodes.{}", index + 1), file);
  };
  int64_t nodes = 0;
  int64_t ranks = 0;
  while (section(groups.size()).exists()) {
    const planner::NodeGroup& group = groups.emplace_back(read_group(section(groups.size())));
    nodes += group.count;
    ranks += int64_t{group.count} * group.devices;
  }
  if (groups.empty()) {
    throw bad_input("{} has no nodes; add [[nodes]], with device, count, devices and network under it",
                    file.string());
  }
  if (ranks > most_ranks) {
    throw bad_input("{} has {} devices, but the planner takes at most {}", file.string(), ranks, most_ranks);
  }
  for (size_t index = 0; index < groups.size() && nodes > 1 && !is_network_measured; ++index) {
    section(index).required("network", groups[index].network);
  }
  cluster.links = read_links(settings, file, zones_of(cluster, settings, file));
  return cluster;
}

std::string cluster_text(const planner::Cluster& cluster) {
  std::string text;
  const auto put = [&](const char* key, const auto& value) { text += fmt::format("{} = {}\n", key, value); };
  for (const planner::NodeGroup& group : cluster.groups) {
    const planner::DeviceDataSheet& device = group.device;
    const planner::DeviceDataSheet* known = planner::find_device(device.name);
    const auto differs = [&](auto figure) { return known == nullptr || known->*figure != device.*figure; };
    text += "\n[[nodes]]\n";
    put("device", in_quotes(device.name));
    put("count", group.count);
    put("devices", group.devices);
    if (!group.zone.empty()) {
      put("zone", in_quotes(group.zone));
    }
    if (group.network) {
      put("network", rate_text(*group.network));
    }
    if (group.host_memory) {
      put("host_memory", fmt::format("\"{}B\"", *group.host_memory));
    }
    if (group.price_per_hour) {
      put("price_per_hour", *group.price_per_hour);
    }
    if (differs(&planner::DeviceDataSheet::link_bandwidth)) {
      put("link", rate_text(device.link_bandwidth));
    }
    if (differs(&planner::DeviceDataSheet::memory_bytes)) {
      put("memory", fmt::format("\"{}B\"", device.memory_bytes));
    }
    if (differs(&planner::DeviceDataSheet::narrow_flops)) {
      put("tflops", device.narrow_flops / tera);
    }
    if (differs(&planner::DeviceDataSheet::fp32_flops)) {
      put("fp32_tflops", device.fp32_flops / tera);
    }
    if (differs(&planner::DeviceDataSheet::memory_bandwidth)) {
      put("memory_bandwidth", rate_text(device.memory_bandwidth));
    }
    if (differs(&planner::DeviceDataSheet::has_bf16)) {
      put("bf16", device.has_bf16);
    }
    for (const planner::ConstantKey& key : planner::constant_keys) {
      put(key.name, fmt::format("{:.4g}", group.constants.*key.value));
    }
  }
  for (const planner::ClusterLink& link : cluster.links) {
    text += "\n[[links]]\n";
    put("zones", fmt::format("[{}, {}]", in_quotes(link.zones[0]), in_quotes(link.zones[1])));
    put("bandwidth", rate_text(link.bandwidth));
    if (link.latency_seconds) {
      put("latency", fmt::format("\"{:.6g}ms\"", *link.latency_seconds * 1e3));
    }
    put("price_per_gb", link.price_per_gb);
  }
  return text;
}

}  // namespace braid::config

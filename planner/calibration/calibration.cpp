#include "planner/calibration/calibration.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "planner/calibration/fit.h"
#include "planner/cost/simulator.h"

namespace braid {
namespace {

// Attention that is not fused writes its scores, reads and writes them for the softmax and again for dropout,
// and reads them once more.
constexpr double usual_score_passes = 6;

// One unknown: the logarithm of a factor on some constants.
struct Factor {
  std::vector<double Constants::*> constants;
  Unknown unknown;
  std::optional<int> group;  // It applies to all, if empty.
};

// Efficiencies are known fairly well against each other, so most of any error goes to a factor on them all.
std::vector<Factor> factors_for(const std::set<int>& groups, bool has_fp32_runs) {
  const std::vector products{&Constants::matmul_efficiency, &Constants::attention_efficiency};
  const std::vector device{&Constants::matmul_efficiency, &Constants::attention_efficiency,
                           &Constants::memory_efficiency};
  std::vector<Factor> factors{{device, {.spread = 0.5}}};
  // Other frameworks may run fp32 on tensor cores, several times as fast.
  if (has_fp32_runs) {
    factors.push_back({products, {.start = 1, .spread = 3}});
  }
  for (const auto& [name, constant] : constant_keys) {
    Factor& factor = factors.emplace_back(
        Factor{{constant}, {.spread = std::string_view(name).ends_with("efficiency") ? 0.15 : 0.7}});
    // Whether attention was fused, and whether transfers overlapped, is not known at all.
    if (constant == &Constants::score_passes || constant == &Constants::interference) {
      factor.unknown.spread = 3;
    }
    if (constant == &Constants::link_efficiency || constant == &Constants::network_efficiency) {
      factor.unknown.spread = 0.35;
    }
    if (constant == &Constants::attention_efficiency) {
      factor.unknown.spread = 0.4;
    }
    // A host that keeps ahead of its GPU leaves no slope to follow, so the fit starts from one that does not.
    if (constant == &Constants::launch_microseconds) {
      factor.unknown.start = 1;
    }
  }
  for (const int group : groups.size() > 1 ? groups : std::set<int>()) {
    factors.push_back({products, {.spread = 0.3}, group});
    factors.push_back({{&Constants::attention_efficiency}, {.spread = 0.4}, group});
    factors.push_back({{&Constants::memory_efficiency}, {.spread = 0.3}, group});
    factors.push_back({{&Constants::link_efficiency}, {.spread = 0.8}, group});
  }
  return factors;
}

// Rises with `value`, and stays close to it until it nears the ceiling.
double held_under(double value, double ceiling) {
  return value / std::pow(1 + std::pow(value / ceiling, 12), 1.0 / 12);
}

// No device beats its data sheet.
void keep_physical(NodeGroup& group, bool has_fp32_runs) {
  const double products =
      has_fp32_runs ? std::max(1.0, group.device.narrow_flops / group.device.fp32_flops) : 1;
  Constants& constants = group.constants;
  constants.matmul_efficiency = held_under(constants.matmul_efficiency, products);
  constants.attention_efficiency = held_under(constants.attention_efficiency, products);
  constants.interference = held_under(constants.interference, 1);
  constants.memory_efficiency = held_under(constants.memory_efficiency, 1);
}

}  // namespace

double predicted_seconds(const Cluster& cluster, const MeasuredRun& run) {
  Cluster used;
  for (size_t node = 0; node < run.nodes.size(); ++node) {
    if (node == 0 || run.nodes[node] != run.nodes[node - 1]) {
      NodeGroup& group = used.emplace_back(cluster[run.nodes[node]]);
      group.count = 0;
      group.devices = run.devices;
      group.host_memory.reset();
    }
    ++used.back().count;
  }
  const ModelSpec& spec = run.workload->spec();
  const Profile profile = profile_of(used, spec.precision);
  return step_time(*run.workload, profile, PlanTopology(profile, run.plan), Layout(spec, run.plan)).total();
}

Cluster calibrated(const Cluster& cluster, const std::vector<MeasuredRun>& runs) {
  std::set<int> groups;
  for (const MeasuredRun& run : runs) {
    groups.insert(run.nodes.begin(), run.nodes.end());
  }
  const bool has_fp32_runs = std::ranges::any_of(
      runs, [](const MeasuredRun& run) { return run.spec->precision == Precision::fp32; });
  const std::vector<Factor> factors = factors_for(groups, has_fp32_runs);

  // A device with no runs of its own still gets what the others' have shown of the software.
  const auto scaled = [&](const std::vector<double>& values) {
    Cluster trial = cluster;
    for (int group = 0; group < std::ssize(trial); ++group) {
      Constants& constants = trial[group].constants;
      if (constants.score_passes == 0) {
        constants.score_passes = usual_score_passes;
      }
      for (size_t index = 0; index < factors.size(); ++index) {
        if (factors[index].group.value_or(group) != group) {
          continue;
        }
        for (const auto constant : factors[index].constants) {
          constants.*constant *= std::exp(values[index]);
        }
      }
      keep_physical(trial[group], has_fp32_runs);
    }
    return trial;
  };
  const Residuals residuals = [&](const std::vector<double>& values) {
    const Cluster trial = scaled(values);
    std::vector<double> errors;
    errors.reserve(runs.size());
    for (const MeasuredRun& run : runs) {
      errors.push_back(predicted_seconds(trial, run) / run.seconds - 1);
    }
    return errors;
  };
  std::vector<Unknown> unknowns(factors.size());
  std::ranges::transform(factors, unknowns.begin(), &Factor::unknown);
  return scaled(fit_robustly(residuals, unknowns).values);
}

}  // namespace braid

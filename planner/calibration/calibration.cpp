#include "planner/calibration/calibration.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "planner/calibration/fit.h"
#include "planner/cost/simulator.h"

namespace braid::planner {
namespace {

// Attention that is not fused writes its scores, reads and writes them for the softmax and again for dropout,
// and reads them once more.
constexpr double usual_score_passes = 6;

// One unknown: the logarithm of a factor on some constants.
struct Factor {
  std::vector<double CostConstants::*> constants;
  Unknown unknown;
  std::optional<int> group;  // It applies to all, if empty.
};

// The priors. A spread is how far the logarithm of a factor may plausibly be from zero.
constexpr Unknown whole_device_prior{.spread = 0.5};
constexpr Unknown efficiency_prior{.spread = 0.15};
constexpr Unknown attention_prior{.spread = 0.4};
constexpr Unknown link_prior{.spread = 0.35};
constexpr Unknown overhead_prior{.spread = 0.7};
// A host that keeps ahead of its GPU leaves no slope to follow, so the fit starts from one that does not.
constexpr Unknown launch_prior{.start = 1, .spread = overhead_prior.spread};
// Whether attention was fused, and whether transfers overlapped, is not known at all.
constexpr Unknown uninformed_prior{.spread = 3};
// Other frameworks may run fp32 on tensor cores, several times as fast.
constexpr Unknown tf32_prior{.start = 1, .spread = uninformed_prior.spread};
// How far one group of nodes may differ from the others.
constexpr Unknown group_efficiency_prior{.spread = 0.3};
constexpr Unknown group_link_prior{.spread = 0.8};

Unknown prior_of(const ConstantKey& key) {
  if (key.value == &CostConstants::score_passes || key.value == &CostConstants::interference) {
    return uninformed_prior;
  }
  if (key.value == &CostConstants::link_efficiency || key.value == &CostConstants::network_efficiency) {
    return link_prior;
  }
  if (key.value == &CostConstants::attention_efficiency) {
    return attention_prior;
  }
  if (key.value == &CostConstants::launch_microseconds) {
    return launch_prior;
  }
  return key.is_efficiency ? efficiency_prior : overhead_prior;
}

// Efficiencies are known fairly well against each other, so most of any error goes to a factor on them all.
std::vector<Factor> factors_for(const std::set<int>& groups, bool has_fp32_runs) {
  const std::vector products{&CostConstants::matmul_efficiency, &CostConstants::attention_efficiency};
  const std::vector device{&CostConstants::matmul_efficiency, &CostConstants::attention_efficiency,
                           &CostConstants::memory_efficiency};
  std::vector<Factor> factors{{device, whole_device_prior}};
  if (has_fp32_runs) {
    factors.push_back({products, tf32_prior});
  }
  for (const ConstantKey& key : constant_keys) {
    factors.push_back({{key.value}, prior_of(key)});
  }
  for (const int group : groups.size() > 1 ? groups : std::set<int>()) {
    factors.push_back({products, group_efficiency_prior, group});
    factors.push_back({{&CostConstants::attention_efficiency}, attention_prior, group});
    factors.push_back({{&CostConstants::memory_efficiency}, group_efficiency_prior, group});
    factors.push_back({{&CostConstants::link_efficiency}, group_link_prior, group});
  }
  return factors;
}

// Rises with `value`, and stays close to it until it nears the ceiling.
double soft_clamp(double value, double ceiling) {
  constexpr double sharpness = 12;
  return value / std::pow(1 + std::pow(value / ceiling, sharpness), 1 / sharpness);
}

// No device beats its data sheet.
void keep_physical(NodeGroup& group, bool has_fp32_runs) {
  const double products =
      has_fp32_runs ? std::max(1.0, group.device.narrow_flops / group.device.fp32_flops) : 1;
  CostConstants& constants = group.constants;
  constants.matmul_efficiency = soft_clamp(constants.matmul_efficiency, products);
  constants.attention_efficiency = soft_clamp(constants.attention_efficiency, products);
  constants.interference = soft_clamp(constants.interference, 1);
  constants.memory_efficiency = soft_clamp(constants.memory_efficiency, 1);
}

}  // namespace

double predicted_seconds(const Cluster& cluster, const MeasuredRun& run) {
  Cluster used{.links = cluster.links};
  for (size_t node = 0; node < run.nodes.size(); ++node) {
    if (node == 0 || run.nodes[node] != run.nodes[node - 1]) {
      NodeGroup& group = used.groups.emplace_back(cluster.groups[run.nodes[node]]);
      group.count = 0;
      group.devices = run.devices;
      group.host_memory.reset();
    }
    ++used.groups.back().count;
  }
  const ModelSpec& spec = run.workload->spec();
  const Profile profile = profile_of(used, spec.precision);
  return step_time(*run.workload, profile, PlanTopology(profile, run.plan), parallel::Layout(spec, run.plan))
      .total();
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
    for (int group = 0; group < std::ssize(trial.groups); ++group) {
      CostConstants& constants = trial.groups[group].constants;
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
      keep_physical(trial.groups[group], has_fp32_runs);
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

}  // namespace braid::planner

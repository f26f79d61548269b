#include "planner/planner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "support/text.h"
#include "support/units.h"

namespace braid::planner {
namespace {

// When nothing fits, the error suggests up to this many times the ranks, and this many in all.
constexpr int most_times_to_suggest = 64;
constexpr int most_ranks_to_suggest = 8192;

// It also suggests one part in this many more memory than the plan needs, so that the rounded figure is
// enough. A larger GPU needs a larger margin, as its driver and NCCL also take more.
constexpr int64_t limit_margin_divisor = 200;
constexpr int64_t larger_gpu_margin_divisor = 12;

// A plan that needs a ZeRO stage above this is short of memory, and might gain from offloading.
constexpr int highest_cheap_zero_stage = 2;

// On a large cluster, as a part of the effort for plans with one tensor degree.
constexpr double stage_degrees_effort = 0.35;

// For each context degree, as a part of the effort for plans without one.
constexpr double context_effort = 0.35;

// Keeps the best `count` of both lists. Of two that are equal, the one already found comes first.
void add_ranked(std::vector<Candidate>& found, std::vector<Candidate> more, const Goal& goal, size_t count) {
  std::ranges::move(more, std::back_inserter(found));
  std::ranges::stable_sort(found, {}, [&](const Candidate& candidate) { return goal.score(candidate); });
  found.resize(std::min(found.size(), count));
}

// The same machines, repeated `times` times.
Profile multiplied(const Profile& profile, int times) {
  Profile larger = profile;
  for (int copy = 1; copy < times; ++copy) {
    for (Profile::Rank rank : profile.ranks) {
      rank.node += static_cast<int>(larger.nodes.size());
      larger.ranks.push_back(rank);
    }
    larger.nodes.insert(larger.nodes.end(), profile.nodes.begin(), profile.nodes.end());
  }
  return larger;
}

// A plan that idles some of a job's ranks must say which work, or it could not be pinned on the same job.
void list_ranks_explicitly(parallel::Plan& plan) {
  if (plan.rank_order.empty()) {
    plan.rank_order = {{0, plan.ranks()}};
  }
}

// Context parallelism divides only the activations.
bool lacks_room_for_activations(const Candidate& candidate) {
  const MemoryUse& use = candidate.fullest;
  return !use.fits() && use.total() - use.activations <= use.limit;
}

}  // namespace

Planner::Planner(const Workload& workload, Profile profile, parallel::PlanConstraints constraints, Mode mode,
                 Goal goal)
    : workload_(&workload),
      profile_(std::move(profile)),
      constraints_(std::move(constraints)),
      mode_(mode),
      goal_(goal) {
  check_constraints(workload.spec(), workload.batch(), constraints_);
  for (DeviceProfile& device : profile_.devices) {
    const int64_t limit = constraints_.memory_limit.value_or(device.memory_bytes);
    device.memory_bytes =
        (mode == Mode::advise ? limit : std::min(limit, device.memory_bytes)) - device.reserve_bytes;
    device.memory_bytes = std::max<int64_t>(1, device.memory_bytes);
  }
  if (!profile_.is_of_gpus() || workload.moments() == 0) {
    constraints_.offload = false;
  }
  resolve_ranks();
}

void Planner::resolve_ranks() {
  const int all = profile_.rank_count();
  const std::string holder = mode_ == Mode::run ? "the job" : "the cluster";
  if (!constraints_.rank_order) {
    if (mode_ == Mode::run) {
      ranks_ = all;
    }
    if (degrees().empty()) {
      throw no_degrees_error(workload_->spec(), constraints_, all, holder);
    }
    return;
  }
  std::vector<Range>& order = *constraints_.rank_order;
  const std::vector<int> named = parallel::Plan{.rank_order = order}.working_ranks();
  ranks_ = static_cast<int>(named.size());
  if (named.back() >= all && ranks_ != all) {
    throw bad_input("{} names rank {}, but {} has {}; start {} or just the {} that it names",
                    constraints_.subject("ranks"), named.back(), holder, counted(all, "rank"),
                    named.back() + 1, named.size());
  }
  // A job that has just the ranks that a plan advised numbers them afresh.
  std::vector<int> ranks;
  for (const Range run : order) {
    for (int64_t rank = run.begin; rank < run.end; ++rank) {
      ranks.push_back(static_cast<int>(std::ranges::lower_bound(named, rank) - named.begin()));
    }
  }
  if (ranks_ == all) {
    order = parallel::runs_of(ranks);
  }
  if (possible_degrees(workload_->spec(), constraints_, *ranks_).empty()) {
    throw no_degrees_error(workload_->spec(), constraints_, *ranks_, constraints_.subject("ranks"));
  }
}

bool Planner::has_choice() const {
  const SearchSpace choices = space(ranks_);
  if (choices.is_one_plan()) {
    return false;
  }
  // One rank with a pinned micro-batch has only to recompute as little as it can.
  return profile_.rank_count() > 1 || choices.micro_batches({}).size() > 1;
}

// This planner with the optimizer offloaded, if the constraints allow that, and the hosts are known to have
// some room.
std::optional<Planner> Planner::offloading() const {
  const auto has_room = [](const DeviceProfile& device) { return device.spare_host_bytes > 0; };
  if (constraints_.offload.has_value() || !std::ranges::all_of(profile_.devices, has_room) ||
      (mode_ == Mode::advise && space(ranks_).is_one_plan())) {
    return std::nullopt;
  }
  Planner other = *this;
  other.constraints_.offload = true;
  return other;
}

// This planner at each context degree that the constraints leave open.
std::vector<Planner> Planner::dividing_sequences(std::optional<int> ranks, bool if_nothing_fits) const {
  std::vector<Planner> planners;
  for (const int degree : context_degrees(workload_->spec(), constraints_,
                                          ranks.value_or(profile_.rank_count()), if_nothing_fits)) {
    planners.push_back(*this);
    planners.back().constraints_.context = degree;
    planners.back().tries_stage_degrees_ = false;
  }
  const bool pins_the_rest = constraints_.zero && constraints_.micro_batch && constraints_.recompute;
  if (pins_the_rest && space(ranks).is_one_plan()) {
    planners.clear();
  }
  return planners;
}

// Each context degree has a search of its own. They end with the first that does not improve on the last.
std::vector<Candidate> Planner::search_contexts(std::optional<int> ranks, size_t count, double effort,
                                                bool if_nothing_fits) const {
  std::vector<Candidate> found;
  for (const Planner& other : dividing_sequences(ranks, if_nothing_fits)) {
    add_ranked(found, other.search_within_constraints(ranks, count, context_effort * effort), goal_, count);
    if (!found.empty() && found.front().plan.context != other.constraints_.context) {
      break;
    }
  }
  return found;
}

// Only one thread may use a workload, so the search has a copy. Unless it `is_long`, it runs when awaited.
std::future<std::vector<Candidate>> Planner::start_search(
    bool is_long, std::function<std::vector<Candidate>(const Planner&)> search) const {
  if (!is_long) {
    return std::async(std::launch::deferred, std::move(search), std::cref(*this));
  }
  return std::async(std::launch::async,
                    [planner = *this, workload = *workload_, search = std::move(search)]() mutable {
                      planner.workload_ = &workload;
                      planner.listener_ = nullptr;
                      return search(planner);
                    });
}

std::vector<Candidate> Planner::search_any_context(std::optional<int> ranks, size_t count,
                                                   double effort) const {
  auto divided =
      start_search(!dividing_sequences(ranks, /*if_nothing_fits=*/false).empty(), [=](const Planner& own) {
        return own.search_contexts(ranks, count, effort, /*if_nothing_fits=*/false);
      });
  std::vector<Candidate> found = search_within_constraints(ranks, count, effort);
  add_ranked(found, divided.get(), goal_, count);
  if (!found.empty() || dividing_sequences(ranks, /*if_nothing_fits=*/true).empty()) {
    return found;
  }
  const std::optional<Candidate> smallest = lowest_memory_on(ranks);
  return smallest && smallest->fits() ? search_contexts(ranks, count, effort, /*if_nothing_fits=*/true)
                                      : found;
}

std::optional<Candidate> Planner::lowest_memory_on(std::optional<int> ranks) const {
  std::optional<Candidate> smallest = lowest_memory_with_options(problem(space(ranks)));
  if (!smallest || !lacks_room_for_activations(*smallest)) {
    return smallest;
  }
  for (const Planner& other : dividing_sequences(ranks, /*if_nothing_fits=*/true)) {
    const std::optional<Candidate> divided = lowest_memory_with_options(other.problem(other.space(ranks)));
    if (divided && divided->fullest.fullness() < smallest->fullest.fullness()) {
      smallest = divided;
    }
    if (smallest->fits()) {
      break;
    }
  }
  return smallest;
}

bool Planner::could_fit_unconstrained(const Profile& profile) const {
  Planner free = *this;
  free.profile_ = profile;
  free.constraints_ = {};
  const std::optional<Candidate> smallest = free.lowest_memory_on(std::nullopt);
  return smallest && smallest->fits();
}

// Offloading only adds time, unless the memory that it frees can be put to use.
std::vector<Candidate> Planner::search_on(std::optional<int> ranks, size_t count, double effort) const {
  std::vector<Candidate> found = search_any_context(ranks, count, effort);
  const bool has_ample_memory =
      !found.empty() && found.front().plan.recompute <= constraints_.recompute.value_or(0) &&
      found.front().plan.effective_zero() <= constraints_.zero.value_or(highest_cheap_zero_stage);
  const std::optional<Planner> other = has_ample_memory ? std::nullopt : offloading();
  if (!other) {
    return found;
  }
  add_ranked(found, other->search_any_context(ranks, count, effort), goal_, count);
  return found;
}

std::vector<Candidate> Planner::search_within_constraints(std::optional<int> ranks, size_t count,
                                                          double effort) const {
  const SearchSpace choices = space(ranks);
  const Problem uniform = problem(choices, effort);
  std::future<std::vector<Candidate>> unequal;
  if (tries_stage_degrees_ && !choices.degrees().empty() &&
      !choices.degrees().back().plan.stage_tensor.empty()) {
    const bool is_large = profile_.rank_count() > most_ranks_for_any_stage_degrees;
    unequal = start_search(is_large, [=](const Planner& own) {
      const SearchSpace own_choices = own.space(ranks);
      Problem staged = own.problem(own_choices, effort * (is_large ? stage_degrees_effort : 1));
      staged.stages = Problem::Stages::of_unequal_degrees;
      return with_options(staged, best_plans(staged, count), count);
    });
  }
  std::vector<Candidate> found = with_options(uniform, best_plans(uniform, count), count);
  if (unequal.valid()) {
    add_ranked(found, unequal.get(), goal_, count);
  }
  if (!found.empty()) {
    return found;
  }
  std::optional<Candidate> smallest = lowest_memory_with_options(uniform);
  if (smallest && !tries_stage_degrees_ && !smallest->plan.stage_tensor.empty()) {
    smallest.reset();
  }
  return smallest && smallest->fits() ? std::vector{*smallest} : found;
}

std::vector<Candidate> Planner::search(size_t count, double effort) const {
  std::vector<Candidate> found = search_on(ranks_, count, effort);
  if (!found.empty() || mode_ == Mode::advise || constraints_.rank_order) {
    return found;
  }
  // Nothing fits on all the ranks, so leave as few idle as possible.
  const Candidate nearest = lowest_memory();
  for (int ranks = profile_.rank_count() - 1; nearest.fits() && found.empty() && ranks > 0; --ranks) {
    found = search_on(ranks, count, effort);
  }
  for (Candidate& candidate : found) {
    list_ranks_explicitly(candidate.plan);
  }
  return found.empty() && nearest.fits() ? std::vector{nearest} : found;
}

std::vector<Candidate> Planner::candidates(size_t count) const {
  std::vector<Candidate> found = search(count);
  if (found.empty()) {
    throw nothing_fits();
  }
  return found;
}

Candidate Planner::lowest_memory() const {
  std::optional<Candidate> smallest = lowest_memory_on(ranks_);
  if (!smallest) {
    throw failure("the constraints allow no parallel degrees");
  }
  if (const std::optional<Planner> other = smallest->fits() ? std::nullopt : offloading()) {
    Candidate offloaded = other->lowest_memory();
    if (offloaded.fits()) {
      return offloaded;
    }
  }
  if (smallest->fits() || !ranks_ || constraints_.rank_order || !has_choice()) {
    return *smallest;
  }
  std::optional<Candidate> on_fewer = lowest_memory_on(std::nullopt);
  if (!on_fewer || !on_fewer->fits()) {
    return *smallest;
  }
  list_ranks_explicitly(on_fewer->plan);
  return *on_fewer;
}

Planner Planner::without_stage_degrees() const {
  Planner uniform = *this;
  uniform.tries_stage_degrees_ = false;
  return uniform;
}

Planner Planner::with_memory_fraction(double fraction) const {
  Planner tighter = *this;
  for (DeviceProfile& device : tighter.profile_.devices) {
    const auto room = static_cast<double>(device.memory_bytes - device.process_bytes);
    device.memory_bytes = std::max<int64_t>(1, device.process_bytes + static_cast<int64_t>(fraction * room));
  }
  return tighter;
}

std::optional<Planner> Planner::with_constraints(const parallel::PlanConstraints& constraints) const {
  Planner other = *this;
  other.constraints_ = constraints;
  other.constraints_.offload = constraints_.offload;
  if (mode_ == Mode::advise) {
    other.ranks_.reset();
  }
  if (other.degrees().empty()) {
    return std::nullopt;
  }
  return other;
}

Error Planner::nothing_fits() const {
  const Candidate nearest = lowest_memory();
  MemoryUse use = nearest.fullest;
  if (use.offloaded > use.host_limit) {
    return {ExitStatus::no_plan_fits,
            fmt::format("no plan fits in the hosts' memory: {} is on, so a rank must keep {} there, but has "
                        "{} to spare.\n"
                        "  What would help: more host memory; or more ranks; or not offloading.",
                        constraints_.subject("offload"), format_bytes(use.offloaded),
                        format_bytes(use.host_limit))};
  }
  use.process += profile_.devices.front().reserve_bytes;
  use.limit += profile_.devices.front().reserve_bytes;
  const int64_t wanted = use.total() + use.total() / (mode_ == Mode::advise && !constraints_.memory_limit
                                                          ? larger_gpu_margin_divisor
                                                          : limit_margin_divisor);
  std::vector<std::string> helps{fmt::format("{} of memory for each rank", format_bytes(wanted))};
  if (constraints_.constrains() && could_fit_unconstrained(profile_)) {
    helps.emplace_back("leaving [parallel] to the planner");
  }
  for (int times = 2;
       times <= most_times_to_suggest && times * profile_.rank_count() <= most_ranks_to_suggest; times *= 2) {
    if (!could_fit_unconstrained(multiplied(profile_, times))) {
      continue;
    }
    if (helps.size() == 1) {
      helps.push_back(fmt::format("{} like these{}", counted(int64_t{times} * profile_.rank_count(), "rank"),
                                  constraints_.constrains() ? ", with [parallel] left to the planner" : ""));
    }
    break;
  }
  if (!constraints_.offload.has_value() && !offloading()) {
    Planner offloaded = *this;
    offloaded.constraints_.offload = true;
    if (offloaded.lowest_memory().fits()) {
      helps.emplace_back("parallel.offload = true, if the hosts have the memory");
    }
  }
  if (use.process < use.limit) {
    const bool has_sequence = workload_->spec().can_pack();
    if (has_sequence && use.activations > use.total() - use.limit) {
      helps.emplace_back("a shorter model.sequence");
    } else if (has_sequence && use.process + use.activations > use.limit) {
      helps.emplace_back("a smaller model with a shorter model.sequence");
    } else {
      helps.emplace_back("a smaller model");
    }
  }
  const std::string source = constraints_.memory_limit.value_or(INT64_MAX) <= use.limit
                                 ? constraints_.subject("memory_limit")
                             : mode_ == Mode::run ? "its share of the node; see parallel.memory_limit"
                                                  : "all that its device has";
  return {ExitStatus::no_plan_fits,
          fmt::format(
              "no plan fits in memory on {}: a rank may use {} ({}), and the lowest-memory plan needs {}, "
              "which is {} short.\n  That plan is {}.\n  It takes: {}.\n  What would help: {}.",
              counted(profile_.rank_count(), "rank"), format_bytes(use.limit), source,
              format_bytes(use.total()), format_bytes(use.total() - use.limit), to_string(nearest.plan),
              to_string(use), fmt::join(helps, "; or "))};
}

}  // namespace braid::planner

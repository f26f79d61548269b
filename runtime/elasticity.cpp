#include "runtime/elasticity.h"

#include <fmt/ranges.h>

#include "config/job_inputs.h"
#include "data/datasets/job_data.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "parallel/nn/model.h"
#include "runtime/startup.h"
#include "support/checksum.h"
#include "support/machine.h"
#include "support/object_store.h"
#include "support/text.h"

namespace braid::runtime {
namespace {

void require_constraints_hold(const ModelSpec& spec, const parallel::PlanConstraints& constraints,
                              const std::vector<int>& rank_counts) {
  for (const int ranks : rank_counts) {
    if (constraints.rank_order ? std::ranges::max(*constraints.rank_order, {}, &Range::end).end <= ranks
                               : !planner::possible_degrees(spec, constraints, ranks).empty()) {
      continue;
    }
    const std::string holder = "between --min-nodes and --max-nodes, the job sometimes";
    if (!constraints.rank_order) {
      throw planner::no_degrees_error(spec, constraints, ranks, holder);
    }
    throw bad_input("{} names ranks that are not there, as {} has {}; leave it out",
                    constraints.subject("ranks"), holder, counted(ranks, "rank"));
  }
}

}  // namespace

void require_elastic(const config::Job& job, const std::vector<int>& rank_counts) {
  if (!job.checkpoint) {
    throw bad_input(
        "a job whose nodes come and go carries on from its checkpoints, but checkpoint.enabled is false; "
        "leave it out");
  }
  const auto model = models::build_model(job.model, Precision::fp32);
  parallel::PlanConstraints constraints = job.parallel;
  planner::check_constraints(model->spec(), job.train.batch, constraints);
  require_constraints_hold(model->spec(), constraints, rank_counts);
  for (const config::Switch& later : job.switches) {
    constraints = later.constraints.over(constraints);
    require_constraints_hold(model->spec(), constraints, rank_counts);
  }
}

std::map<std::string, std::string> identity_of(const config::Job& job,
                                               const checkpoints::StartOptions& start) {
  std::map<std::string, std::string> identity = job.settings;
  // The ranks look for ids outside the vocabulary between them, once they have met.
  const data::JobData data = data::open_data(config::datasets_config(job), {0, INT32_MAX}, start.data_files);
  std::string& content = identity["the content of data.train"];
  for (const data::Mix::Source& source : data.train.sources) {
    content += (content.empty() ? "" : " and ") + data::describe(*source.data);
  }
  std::string sums;
  for (const data::SourceSummary& summary : data.summaries) {
    sums += summary.checksum;
  }
  if (!sums.empty()) {
    identity["the checksum of data.train"] = checksum_of(sums);
  }
  if (!data.validation.empty()) {
    identity["the validation data"] = data.describe_validation();
  }
  identity["--allow-change"] = fmt::to_string(start.allowed_changes);
  return identity;
}

void drain_nodes(const config::Job& job, const checkpoints::StartOptions& start,
                 parallel::Communicator& world) {
  if (!job.checkpoint) {
    return;
  }
  const Generation& generation = start.generation;
  const std::vector<std::string> nodes = gather_text(world, node_name());
  std::unique_ptr<Reporter> reporter;  // It only reports the upload.
  const auto report = [&](const checkpoints::CheckpointEvent& event) {
    if (reporter) {
      reporter->checkpoint_listener()(event);
    }
  };
  checkpoints::CheckpointManager manager(*job.checkpoint, generation, nodes, world, report, [&] {
    if (reporter) {
      reporter->save_history();
    }
  });
  manager.select_run(run_evidence(job, nodes, world), start);
  const bool has_staying_node = std::ranges::any_of(nodes, [&](const std::string& node) {
    return std::ranges::count(generation.leaving_nodes, node) == 0;
  });
  if (has_staying_node) {
    manager.drain_nodes(generation.leaving_nodes);
  }
  if (!generation.uploads) {
    return;
  }

  // A node that stays has the state, and new nodes cannot join it until the handover ends.
  const WaitingOutOutages within_grace(has_staying_node ? 0 : job.checkpoint->grace_seconds.value_or(0));
  const RunFilter run{manager.run().id, !manager.run().adopted.empty()};
  with_synced_errors(world, [&] {
    reporter = std::make_unique<Reporter>(job.output_dir, world.rank() == 0);
    reporter->keep_history_in(job.checkpoint->bucket().value_or(""), run, /*restores=*/false);
  });
  reporter->begin_run(run, world);
  const std::optional<std::string> cause = manager.upload_from_disks(generation.saved_step);
  reporter->replicate();
  on_first_rank(world, [&] { reporter->try_to_save_history(); });
  if (cause && !has_staying_node) {
    throw AgreedError(ExitStatus::failed, *cause);
  }
  if (cause) {
    reporter->emit(Warning{*cause});
  }
}

}  // namespace braid::runtime

#include "planner/cost/zone_traffic.h"

#include "parallel/plan/program.h"

namespace braid::planner {
namespace {

// Of one replica class's activations in an action, for all its samples of a step.
ZoneTraffic activation_traffic(const Workload& workload, const PlanTopology& topology,
                               const parallel::Plan& plan, int replica_class, int stage,
                               const parallel::Action& action) {
  const PlanTopology::StageSlot& slot = topology.slot(replica_class, stage);
  const int64_t share = topology.share_of(replica_class, plan, workload.batch());
  ZoneTraffic traffic;
  for (const parallel::PipelineTransfer& p2p : action.p2p_transfers) {
    if (p2p.outgoing) {
      const int lanes = std::min(plan.tensor_of(stage), plan.tensor_of(p2p.peer_stage));
      traffic += (p2p.gradient ? slot.backward : slot.forward).crossings *
                 (static_cast<double>(share * workload.live_bytes(p2p.cut)) / lanes / plan.context);
    }
  }
  if (!parallel::runs_block(action.op)) {
    return traffic;
  }
  const BlockDescription& block =
      workload.describe(plan.block_shape(stage, 1))[workload.kind_of(action.block)];
  for (const Collective& collective :
       action.op == parallel::Op::backward ? block.backward_collectives : block.forward_collectives) {
    const GroupLinks& links = topology.tensor_group(replica_class, stage).links_along(collective.axis);
    const double bytes =
        ring_trips(collective.kind, links.size) * static_cast<double>(share * collective.bytes);
    // The links between replicas are those of the whole stage.
    if (collective.axis == parallel::Axis::tensor) {
      traffic += slot.tensor_crossings * bytes;
    } else if (replica_class == 0) {
      traffic += links.crossings * bytes;
    }
  }
  return traffic;
}

// Of weights and gradients, in a step of this many micro-batches.
ZoneTraffic bucket_traffic(const PlanTopology& topology, const parallel::Layout& layout, int micro_batches) {
  const parallel::Program program = parallel::compile(layout, micro_batches, parallel::Purpose::train);
  ZoneTraffic traffic;
  for (int stage = 0; stage < layout.plan().pipeline; ++stage) {
    for (const parallel::Action& action : program.stages[stage].actions) {
      const bool is_counted_earlier = action.op == parallel::Op::reduce_tied_gradients &&
                                      stage != layout.stages_of(action.bucket).front();
      if (parallel::starts_transfer(action.op) && action.op != parallel::Op::exchange &&
          !is_counted_earlier) {
        const GroupLinks& links = topology.links_for(layout, action, stage);
        const Collective collective = largest_bucket_collective(layout, stage, action);
        traffic += links.crossings *
                   (ring_trips(collective.kind, links.size) * static_cast<double>(collective.bytes));
      }
    }
  }
  return traffic;
}

}  // namespace

ZoneTraffic zone_traffic(const Workload& workload, const PlanTopology& topology,
                         const parallel::Layout& layout) {
  if (!topology.spans_zones) {
    return {};
  }
  const parallel::Plan& plan = layout.plan();
  // Each micro-batch after the first adds about the same.
  const int more = plan.micro_batch_count(workload.batch()) - 1;
  ZoneTraffic traffic = bucket_traffic(topology, layout, 1) * (1 - more);
  traffic += bucket_traffic(topology, layout, 2) * more;

  const parallel::Program program = parallel::compile(layout, 1, parallel::Purpose::train);
  for (int replica_class = 0; replica_class < topology.replica_class_count(); ++replica_class) {
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      for (const parallel::Action& action : program.stages[stage].actions) {
        traffic += activation_traffic(workload, topology, plan, replica_class, stage, action);
      }
    }
  }
  return traffic;
}

}  // namespace braid::planner

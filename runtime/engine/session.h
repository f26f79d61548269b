#pragma once

#include "config/schema/job.h"
#include "data/datasets/job_data.h"
#include "parallel/nn/model.h"
#include "runtime/engine/references.h"
#include "runtime/engine/resources.h"
#include "support/affinity.h"

namespace braid::runtime {

/// What a rank sets up once, and keeps for as long as it trains.
struct Session {
  parallel::Communicator& world() const { return *placement.world; }

  config::Job job;
  checkpoints::StartOptions start;
  DeviceAssignment placement;
  Resources resources;
  std::optional<Pin> affinity;
  std::unique_ptr<Model> model;
  data::JobData data;
  std::shared_ptr<References> references =
      std::make_shared<References>();  ///< For DPO. They grow as it runs.
};

}  // namespace braid::runtime

#include "cli/verify/verify.h"

#include <random>

#include "cli/verify/comparison.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "parallel/nn/model.h"
#include "parallel/plan/verifier.h"
#include "runtime/startup.h"
#include "support/error.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::cli {
namespace {

class Verification {
 public:
  Verification(config::Job job, const VerifyOptions& options, parallel::Communicator& world)
      : job_(std::move(job)), options_(options), world_(world) {
    // So few samples that the steps cross an epoch's end, and a validation that ends in a short batch.
    for (data::SourceConfig& source : job_.data.sources) {
      source.samples = std::min(source.samples.value_or(INT64_MAX),
                                job_.train.batch * options.steps / 2 / std::ssize(job_.data.sources) + 1);
    }
    job_.train.eval_samples = std::min(job_.train.eval_samples.value_or(INT64_MAX), job_.train.batch + 1);
    job_.train.eval_every = 2;
    with_synced_errors(world, [&] { model_ = models::build_model(job_.model, Precision::fp64); });
    scratch_ = job_.output_dir /
               ask_first_rank(world, [] { return fmt::format("verify-{:08x}", std::random_device()()); });
  }

  void check_fp64() {
    say("In fp64, losses, gradients and final weights must equal one rank's to 1e-9.\n");
    job_.train.precision = Precision::fp64;
    const Record expected = run_on_one_rank(job_, options_.steps, world_);
    for (int index = 0; index < options_.trials; ++index) {
      const Record record = run(trial("fp64", index));
      if (world_.rank() != 0) {
        continue;
      }
      const Differences differences = compare(model_->spec(), expected, record);
      judge(differences.largest() <= 1e-9 && record.exact_handovers == record.handovers,
            to_string(differences));
    }
  }

  void check_fp32() {
    say("In fp32, on the tuned kernels, the first step's gradients must equal one rank's to 1e-4.\n");
    job_.train.precision = Precision::fp32;
    const Record expected = run_on_one_rank(job_, 1, world_);
    for (int index = 0; index < options_.trials; ++index) {
      const Record record = run({{trial("fp32", index).front().plan, 1, false}});
      if (world_.rank() != 0) {
        continue;
      }
      const double difference = compare(model_->spec(), expected, record).gradient;
      judge(difference <= 1e-4, fmt::format("gradients {:.0e}", difference));
    }
  }

  void check_narrow(Precision precision) {
    say(fmt::format("In {}, a switch and a resume must leave the state the same, bit for bit.\n",
                    name_of(precision)));
    job_.train.precision = precision;
    const Record record = run(trial("narrow", 0));
    judge(record.exact_handovers == record.handovers,
          fmt::format("{} of {} did", record.exact_handovers, record.handovers));
  }

  void conclude() {
    on_first_rank(world_, [&] {
      if (failures_ > 0) {
        throw failure("the result depends on the plan in {}; please report this",
                      counted(failures_, "trial"));
      }
    });
    say("Verified: the result does not depend on the plan.\n");
  }

 private:
  Trial trial(const char* name, int index) const {
    return random_trial(model_->spec(), world_.size(), world_.size(), job_.train.batch, options_.steps,
                        RandomKey(options_.seed).with(name).with(index));
  }

  Record run(const Trial& trial) {
    say(to_string(trial));
    for (const Leg& leg : trial) {
      const parallel::Layout layout(model_->spec(), leg.plan);
      if (world_.rank() == 0) {
        parallel::verify_program(
            layout,
            parallel::compile(layout, leg.plan.micro_batch_count(job_.train.batch), parallel::Purpose::train),
            job_.train.batch);
      }
    }
    return run_trial(job_, trial, scratch_, world_);
  }

  void judge(bool passed, const std::string& detail) {
    failures_ += passed ? 0 : 1;
    say(fmt::format("    {}: {}\n", passed ? "ok" : "FAILED", detail));
  }

  void say(const std::string& text) const {
    if (world_.rank() == 0) {
      print(text);
    }
  }

  config::Job job_;
  VerifyOptions options_;
  parallel::Communicator& world_;
  std::unique_ptr<Model> model_;
  std::filesystem::path scratch_;
  int failures_ = 0;
};

}  // namespace

void verify(config::Job job, const VerifyOptions& options, parallel::Communicator& world) {
  runtime::keep_output_private(job, world);  // Its trials save checkpoints.
  const Precision fastest =
      runtime::claim_resources(runtime::place_ranks(job.train.device, world)).fastest_precision;
  const bool in_fp16 = fastest == Precision::fp16 || job.train.precision == Precision::fp16;
  const Precision narrow = in_fp16 ? Precision::fp16 : Precision::bf16;
  Verification verification(std::move(job), options, world);
  verification.check_fp64();
  verification.check_fp32();
  verification.check_narrow(narrow);
  verification.conclude();
}

}  // namespace braid::cli

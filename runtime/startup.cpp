#include "runtime/startup.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "config/job_inputs.h"
#include "config/schema/resolved.h"
#include "data/chat/chat.h"
#include "models/families.h"
#include "models/imported/imported_model.h"
#include "models/imported/summary.h"
#include "parallel/comm/agreement.h"
#include "runtime/optimizer/optimizer.h"
#include "support/checksum.h"
#include "support/privacy.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

// Each rank has read its own node's copy of the job and the data.
void require_ranks_agree(const Session& session, const std::string& mine, const char* subject) {
  const std::vector<std::string> all = gather_text(session.world(), checksum_of(mine));
  const auto odd =
      std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all.front(); });
  if (odd == all.end()) {
    return;
  }
  const auto rank = odd - all.begin();
  throw AgreedError(ExitStatus::bad_input,
                    fmt::format("rank {} on {} has {} than rank 0; give every node the same", rank,
                                session.resources.nodes[rank], subject));
}

std::unique_ptr<checkpoints::CheckpointManager> open_checkpoints(const Session& session, Reporter& reporter) {
  const checkpoints::StartOptions& start = session.start;
  if (session.job.checkpoint) {
    return std::make_unique<checkpoints::CheckpointManager>(
        *session.job.checkpoint, start.generation, session.resources.nodes, session.world(),
        reporter.checkpoint_listener(), [&] { reporter.save_history(); });
  }
  if (start.step || start.run) {
    throw AgreedError(ExitStatus::bad_input,
                      fmt::format("{} needs checkpoints, but checkpoint.enabled is false",
                                  start.step ? "--resume-from" : "--run"));
  }
  return nullptr;
}

// A new machine has no metrics of its own that would tell it. Collective.
void require_nothing_was_saved(const checkpoints::CheckpointConfig& config, parallel::Communicator& world) {
  const std::optional<std::filesystem::path> bucket = config.bucket();
  if (!bucket) {
    return;
  }
  on_first_rank(world, [&] {
    if (const int64_t step =
            last_step_in_bucket_history(*bucket, *bucket == config.dir ? "checkpoint" : "upload");
        step > 0) {
      throw bad_input(
          "the history in {} says that step {} was saved, but there is no checkpoint there.\n  Put back what "
          "is missing. To train from step 0, add --restart.",
          bucket->string(), step);
    }
  });
}

EarlierRun find_earlier_run(const Session& session, checkpoints::CheckpointManager* checkpoints,
                            parallel::Communicator& host, Reporter& reporter) {
  const config::Job& job = session.job;
  const checkpoints::StartOptions& start = session.start;
  checkpoints::RunEvidence evidence;
  if (checkpoints != nullptr || start.generation.job_has_begun) {
    evidence = run_evidence(job, session.resources.nodes, session.world());
  }
  if (checkpoints != nullptr) {
    checkpoints->select_run(evidence, start);
  }
  EarlierRun earlier{.run = checkpoints != nullptr ? checkpoints->run()
                                                   : checkpoints::new_run(start.generation, session.world()),
                     .step_of_any_run = evidence.logged.steps.front().step};
  const bool is_adopted = !earlier.run.adopted.empty();
  if (const auto bucket = job.checkpoint ? job.checkpoint->bucket() : std::nullopt) {
    // In a recovery, any node that has trained has all of the history.
    const bool restores =
        !start.generation.job_has_begun ||
        std::ranges::count(evidence.logged.steps, earlier.run.id, &checkpoints::LoggedStep::run) == 0;
    with_synced_errors(session.world(),
                       [&] { reporter.keep_history_in(*bucket, {earlier.run.id, is_adopted}, restores); });
  }
  reporter.begin_run({earlier.run.id, is_adopted}, host);  // While the memory that this takes is still free.
  if (start.restarts) {
    return earlier;
  }
  const checkpoints::LoggedProgress own =
      progress_of_run({earlier.run.id, is_adopted || !start.generation.job_has_begun}, evidence.logged,
                      job.output_dir, session.resources.nodes, session.world());
  earlier.trained_step = own.steps.front().step;
  if (checkpoints != nullptr) {
    earlier.resume =
        checkpoints::find_resume_point(*checkpoints, start, own.saves.front().step, job.output_dir);
    if (earlier.resume.manifest() == nullptr && earlier.trained_step == 0 &&
        !start.generation.job_has_begun) {
      require_nothing_was_saved(checkpoints->config(), session.world());
    }
  }
  return earlier;
}

// A DeepSpeed config's batch sizes depend on the ranks, and on the checkpoint that is resumed.
config::ResolvedJob resolve_job(const config::JobFile& file, const Session& session,
                                const checkpoints::Manifest* saved) {
  const checkpoints::StartOptions& start = session.start;
  const int ranks = session.world().size();
  config::StartupInfo info{
      .ranks = ranks,
      .first_ranks = start.generation.first_ranks > 0 ? start.generation.first_ranks : ranks,
      .may_change = saved != nullptr || start.is_elastic};
  if (saved != nullptr && saved->job.contains("train.batch") && !start.allows("batch")) {
    info.saved_batch = parse_integer(saved->job.at("train.batch"));
  }
  config::ResolvedJob resolved;
  with_synced_errors(session.world(), [&] { resolved = file.resolve(info); });
  return resolved;
}

void report_remarks(const config::ResolvedJob& resolved, const Session& session, Reporter& reporter) {
  for (const std::string& warning : resolved.warnings) {
    reporter.emit(Warning{warning});
  }
  for (const std::string& note : resolved.notes) {
    reporter.emit(Note{note});
  }
  std::vector folders{session.job.output_dir};
  if (session.job.checkpoint && !is_in_bucket(session.job.checkpoint->dir)) {
    folders.push_back(session.job.checkpoint->dir);
  }
  for (const std::string& warning : health_warnings(session.placement, session.resources, folders)) {
    reporter.emit(Warning{warning});
  }
}

Precision choose_precision(const Session& session, const checkpoints::Manifest* saved) {
  const std::optional<Precision>& asked = session.job.train.precision;
  const Precision fastest = session.resources.fastest_precision;
  const kernels::Device& device = *session.placement.device;
  Precision precision = models::needs_fp32(session.job.model) ? Precision::fp32 : fastest;
  for (const Precision earlier : all_precisions) {
    if (saved != nullptr && saved->precision == name_of(earlier)) {
      precision = earlier;
    }
  }
  precision = asked.value_or(precision);
  if (device.supports(precision)) {
    return precision;
  }
  throw bad_input(R"({} {}, which the {} lacks; set train.precision = "{}")",
                  asked ? "train.precision is" : "the checkpoint was trained in", name_of(precision),
                  device.name(), name_of(fastest));
}

// The part of a manifest that is the same in all of a run's saves.
checkpoints::Manifest describe_job(const config::Job& job, const ModelSpec& spec, const data::JobData& data) {
  checkpoints::Manifest manifest{.data_files = data.file_lists,
                                 .readers = checkpoints::readers_version,
                                 .precision = std::string(name_of(spec.precision)),
                                 .job = config::resolved_settings(job, spec.precision),
                                 .fields = slot_names(job.optimizer)};
  for (const data::Mix::Source& source : data.train.sources) {
    const std::string name =
        data.train.sources.size() > 1 ? fmt::format("mix.{}", manifest.sources.size() + 1) : "train";
    manifest.sources.push_back({name, source.data->size(), source.data->fingerprint(),
                                data.summaries.at(manifest.sources.size()).checksum});
  }
  if (data.tokenizer) {
    manifest.job["data.tokenizer_checksum"] = data.tokenizer->fingerprint();
  }
  for (const ParameterSpec& parameter : spec.parameters) {
    manifest.shapes[parameter.name] = parameter.shape;
  }
  return manifest;
}

std::shared_ptr<FileSet> files_to_carry(const Session& session, const models::ModelFiles& inherited,
                                        Reporter& reporter) {
  const config::Job& job = session.job;
  models::ModelFiles files = models::ModelFiles::of(config::datasets_config(job), session.data, inherited);
  if (job.model.imported && !files.try_add(*job.model.imported)) {
    reporter.emit(
        Note{fmt::format("the graph and the constants in {} are too large for checkpoints to carry, so keep "
                         "that folder to export or sample them",
                         job.model.imported->origin)});
  }
  return std::make_shared<FileSet>(files.all());
}

void require_trained_parameters(const models::ModelConfig& config, const ModelSpec& spec) {
  if (config.imported && spec.trained_parameter_count() == 0) {
    throw bad_input(
        "every parameter of {} was exported with requires_grad = False, which leaves nothing to train; "
        "export "
        "it again with some that have a gradient, or add a [lora] table",
        models::model_name(config));
  }
}

void freeze_all(Model& model) {
  std::vector<int> parameters(model.spec().parameters.size());
  std::iota(parameters.begin(), parameters.end(), 0);
  model.freeze(parameters);
}

}  // namespace

std::shared_ptr<Session> place_job(const config::Job& job, const checkpoints::StartOptions& start,
                                   parallel::Communicator& host) {
  auto session = std::make_shared<Session>();
  session->job = job;
  session->start = start;
  session->placement = place_ranks(job.train.device, host);
  session->resources = claim_resources(session->placement);
  require_ranks_agree(*session,
                      fmt::format("{} {} {} {} {}", job.settings, start.step.value_or(-1), start.restarts,
                                  start.run.value_or(""), start.allowed_changes),
                      "another job file or other flags");
  return session;
}

checkpoints::Manifest open_model_and_data(Session& session, const checkpoints::Manifest* saved,
                                          parallel::Purpose purpose) {
  parallel::Communicator& world = session.world();
  const bool keeps_files = saved != nullptr && !saved->data_files.empty() && !session.start.allows("data");
  FileLists pinned = keeps_files ? saved->data_files : session.start.data_files;
  pinned.try_emplace(pinned_date, 1, broadcast_text(world, 0, data::todays_date()));
  checkpoints::Manifest description;
  with_synced_errors(world, [&] {
    session.model = models::build_model(session.job.model, choose_precision(session, saved));
    if (purpose == parallel::Purpose::evaluate) {
      freeze_all(*session.model);
    } else {
      require_trained_parameters(session.job.model, session.model->spec());
    }
    session.model->place_on(*session.placement.device);
    const auto open = purpose == parallel::Purpose::train ? data::open_data : data::open_evaluation_data;
    session.data = open(config::datasets_config(session.job), {world.rank(), world.size()}, pinned);
    config::pack_samples(*session.model, session.job, session.data);
    description = describe_job(session.job, session.model->spec(), session.data);
    data::load_sample({session.data.train.sources.front().data.get()}, session.model->spec());
  });
  // Only now, as one rank may have had to tokenize for all.
  if (!session.resources.own_cores.empty()) {
    session.affinity.emplace(session.resources.own_cores);
  }
  std::string identity;
  for (const checkpoints::Manifest::Source& source : description.sources) {
    identity += fmt::format("{} {} {} ", source.samples, source.fingerprint, source.checksum);
  }
  for (const auto& part : session.data.validation) {
    identity += fmt::format("{} ", part->size());
  }
  require_ranks_agree(session, identity, "another job file or other data");
  return description;
}

// Only some nodes may hold the weights that the job starts from, so the strictest decides.
void keep_output_private(const config::Job& job, parallel::Communicator& world) {
  const double withheld = largest_of(world, {static_cast<double>(config::withheld_from_output(job))}).front();
  withhold_from_new_files(static_cast<std::filesystem::perms>(static_cast<unsigned>(withheld)));
}

Startup start_up(const config::JobFile& file, const checkpoints::StartOptions& start,
                 parallel::Communicator& host, Reporter& reporter) {
  const std::shared_ptr<Session> session = place_job(file.provisional(), start, host);
  Startup startup{.session = session, .checkpoints = open_checkpoints(*session, reporter)};
  const EarlierRun earlier = find_earlier_run(*session, startup.checkpoints.get(), host, reporter);
  const checkpoints::Manifest* saved = earlier.resume.manifest();
  startup.is_first_start = saved == nullptr && earlier.trained_step == 0;

  const config::ResolvedJob resolved = resolve_job(file, *session, saved);
  session->job = resolved.job;
  startup.loader = std::make_unique<StateLoader>(*session, earlier, startup.checkpoints.get(), reporter);
  if (!start.generation.job_has_begun) {
    report_remarks(resolved, *session, reporter);
  }

  checkpoints::Manifest& manifest = startup.base_manifest =
      open_model_and_data(*session, saved, parallel::Purpose::train);
  with_synced_errors(session->world(), [&] { startup.loader->check(manifest); });
  if (session->job.model_folder) {
    require_ranks_agree(*session, startup.loader->pretrained_fingerprint(), "other weights in model.from");
  }
  if (startup.checkpoints) {
    with_synced_errors(session->world(), [&] {
      manifest.files = files_to_carry(*session, startup.loader->inherited_files(), reporter);
      startup.validation_data = checksum_of(session->data.describe_validation());
    });
    startup.loader->describe_base(manifest);
    manifest.number = saved != nullptr ? saved->number : 0;
  }
  return startup;
}

checkpoints::RunEvidence run_evidence(const config::Job& job, const std::vector<std::string>& nodes,
                                      parallel::Communicator& world) {
  const auto settings = config::resolved_settings(job, Precision::fp32);
  return {.settings = checkpoints::settings_digest(settings),
          .output_dir = settings.contains("output.dir") ? settings.at("output.dir") : "",
          .logged = read_logged_progress(job.output_dir, nodes, world)};
}

AutotuneConfig autotune_config(const config::Job& job, const Model& model, bool is_recovery,
                               bool is_resumed) {
  return {.constraints = job.parallel,
          .switches = job.switches,
          .batch = job.train.batch,
          .optimizer_moments = moment_count(job.optimizer),
          .profile_subject = profile_subject(job.model, model.spec().precision, model.spec().lengths.get()),
          .profile_cache = job.profile_cache,
          .earlier_profile =
              is_recovery || is_resumed ? std::optional(job.output_dir / profile_file) : std::nullopt,
          .wants_snapshot = job.checkpoint && job.checkpoint->wants_snapshot(model.device().is_gpu()),
          .is_recovery = is_recovery};
}

void announce(const Session& session, int64_t steps, Reporter& reporter) {
  const config::Job& job = session.job;
  const Resources& resources = session.resources;
  const kernels::Device& device = *session.placement.device;
  const int ranks = session.world().size();
  const std::set nodes(resources.nodes.begin(), resources.nodes.end());
  if (const Generation& generation = session.start.generation;
      generation.number > 1 || !generation.lineage.empty()) {
    reporter.emit(GenerationStarted{
        .number = generation.number, .reason = generation.reason, .nodes = nodes, .ranks = ranks});
  }
  reporter.emit(TrainingStarted{.family = models::model_name(job.model),
                                .parameters = session.model->spec().parameter_count(),
                                .trained_parameters = session.model->spec().trained_parameter_count(),
                                .precision = session.model->spec().precision,
                                .steps = steps,
                                .batch = job.train.batch,
                                .ranks = ranks,
                                .nodes = static_cast<int>(nodes.size()),
                                .threads = resources.threads,
                                .gpu = device.is_gpu() ? std::optional(device.name()) : std::nullopt,
                                .counts_tokens = models::task_of(job.model) == Task::next_token,
                                .has_fixed_loss_scale = job.train.loss_scale_window == 0,
                                .print_every = job.print_every,
                                .prints_candidates = job.prints_candidates});
  if (job.model.imported) {
    for (const std::string& sentence : models::parallelism_summary(job.model.imported->graph)) {
      reporter.emit(Note{sentence});
    }
  }
  if (models::needs_fp32(job.model) && session.model->spec().precision == Precision::bf16) {
    reporter.emit(Warning{R"(this model's loss changes markedly in bf16; set train.precision = "fp32")"});
  } else if (models::needs_fp32(job.model) && !job.train.precision) {
    reporter.emit(Note{"the default precision is fp32, as this model's loss changes markedly in bf16"});
  }
  if (!session.placement.why_no_gpu.empty()) {
    reporter.emit(Note{"training on CPUs, as " + session.placement.why_no_gpu});
  }
  if (job.parallel.offload == true && !device.is_gpu()) {
    reporter.emit(Note{"on CPUs the optimizer is in host memory already, so offloading changes nothing"});
  }
  if (resources.unbound_cores > 0 && !device.is_gpu()) {
    reporter.emit(Note{
        fmt::format("the ranks are bound so as to leave {} idle. Under mpirun, --bind-to none uses them all",
                    counted(resources.unbound_cores, "core"))});
  }
  if (const int64_t least = std::ranges::min(resources.memory_bytes); job.parallel.memory_limit > least) {
    reporter.emit(Note{fmt::format(
        "parallel.memory_limit is more than a rank's share of its machine, so that share of {} applies",
        format_bytes(least))});
  }
  for (const std::string& note : session.data.notes) {
    reporter.emit(Note{note});
  }
  for (const std::string& warning : session.data.warnings) {
    reporter.emit(Warning{warning});
  }
}

}  // namespace braid::runtime

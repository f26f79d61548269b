#include "runtime/resume/reference_model.h"

#include <set>
#include <span>

#include "parallel/comm/agreement.h"
#include "runtime/engine/engine.h"
#include "support/heartbeat.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

// The pairs that the rest of a run uses, and whose references are not known, each once.
class MissingPairs {
 public:
  MissingPairs(const Session& session, const StartingPoint& point) : known_(*session.references) {
    const config::Job& job = session.job;
    const data::Mix& train = session.data.train;
    std::vector<int64_t> cursors = point.progress.cursors;
    for (int64_t step = point.progress.step; step < point.steps && std::ssize(seen_) < train.size(); ++step) {
      add(train.draw(cursors, job.train.batch, job.data.shuffle, point.progress.seed));
    }
    for (const auto& part : session.data.validation) {
      for (int64_t index = 0; index < part->size(); ++index) {
        add({{part.get(), index}});
      }
    }
  }

  const std::vector<data::Draw>& draws() const { return missing_; }

 private:
  void add(const std::vector<data::Draw>& draws) {
    for (const data::Draw& draw : draws) {
      if (seen_.emplace(draw.data, draw.index).second && !known_.has(draw)) {
        missing_.push_back(draw);
      }
    }
    if (known_.size() + std::ssize(missing_) > References::most_saved_pairs) {
      throw AgreedError(
          ExitStatus::bad_input,
          fmt::format(
              "the job uses over {} preference pairs, which is the most whose reference log-probabilities a "
              "checkpoint holds; use fewer, or add a [lora] table, with which there is no limit",
              format_count(References::most_saved_pairs)));
    }
  }

  const References& known_;
  std::set<std::pair<const Dataset*, int64_t>> seen_;
  std::vector<data::Draw> missing_;
};

AgreedError lost_reference(const std::string& cause) {
  return {ExitStatus::bad_input,
          "the checkpoint has not seen some of the pairs, so DPO needs the weights that it started from as "
          "their reference, but " +
              cause};
}

parallel::TrainState starting_weights(const Session& session, checkpoints::Manifest description,
                                      const parallel::Layout& layout) {
  const std::string& earlier = session.references->model();
  Reporter silent;
  std::optional<StateLoader> loader;
  try {
    loader.emplace(session, EarlierRun(), nullptr, silent);
    with_synced_errors(session.world(), [&] { loader->check(description); });
    loader->describe_base(description);
  } catch (const AgreedError& error) {
    if (earlier.empty()) {
      throw;
    }
    throw lost_reference(error.what());
  }
  const std::string identity = description.base_weights.empty()
                                   ? fmt::format("seed {}", session.job.train.seed)
                                   : description.base_weights;
  if (!earlier.empty() && identity != earlier) {
    throw lost_reference(
        "the job would now start from others. Restore model.from, model.weights or train.seed; if "
        "model.weights is a folder that has gained checkpoints since, name the earlier one in it");
  }
  session.references->set_model(identity);
  return loader->read_state(layout);
}

void compute_with_progress(Engine& engine, std::span<const data::Draw> pairs, int64_t batch,
                           Reporter& reporter) {
  constexpr double seconds_between_notes = 30;
  reporter.emit(
      Note{"computing the reference model's log-probabilities for " + counted(std::ssize(pairs), "pair")});
  mark_phase("computing DPO's references");
  Stopwatch since_note;
  for (int64_t done = 0; done < std::ssize(pairs); done += batch) {
    if (since_note.seconds() > seconds_between_notes) {
      reporter.emit(Note{fmt::format("{}% of the references are computed", 100 * done / std::ssize(pairs))});
      since_note = {};
    }
    engine.compute_references(
        {pairs.begin() + done, pairs.begin() + std::min(done + batch, std::ssize(pairs))});
  }
}

}  // namespace

void complete_references(const Session& session, const StartingPoint& point,
                         const checkpoints::Manifest& description, const parallel::Layout& layout,
                         Reporter& reporter) {
  const MissingPairs missing(session, point);
  if (missing.draws().empty()) {
    return;
  }
  const config::Job& job = session.job;
  parallel::TrainState state = starting_weights(session, description, layout);
  const EngineConfig config{.train = job.train,
                            .optimizer = job.optimizer,
                            .references = session.references.get(),
                            .is_reference = true};
  auto engine = std::make_unique<Engine>(*session.model, config, layout, state,
                                         PlanGroups(layout, session.world()), session.world());
  compute_with_progress(*engine, missing.draws(), job.train.batch, reporter);
  Engine::retire(std::move(engine), state);
}

void prepare_references(const Session& session, const StateLoader& loader, const parallel::Layout& layout,
                        checkpoints::Manifest& manifest, Reporter& reporter) {
  if (!session.job.train.is_dpo() || session.job.model.lora) {
    return;
  }
  session.references->restore(loader.resumed_files());
  // A fingerprint covers only a part of a large dataset, so it might not show what has changed.
  if (session.start.allows("data")) {
    session.references->forget_pairs();
  }
  complete_references(session, loader.starting_point(), manifest, layout, reporter);
  if (manifest.files) {
    FileSet files = session.references->files();
    files.insert(manifest.files->begin(), manifest.files->end());
    manifest.files = std::make_shared<FileSet>(std::move(files));
  }
}

}  // namespace braid::runtime

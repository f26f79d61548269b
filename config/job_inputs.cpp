#include "config/job_inputs.h"

#include "checkpoints/format/manifest.h"
#include "data/datasets/file_lists.h"
#include "data/datasets/length_survey.h"
#include "models/families.h"
#include "models/hugging_face/peft_config.h"
#include "models/imported/imported_model.h"
#include "parallel/nn/model.h"
#include "support/files.h"
#include "support/first_error.h"
#include "support/privacy.h"

namespace braid::config {
namespace {

Shape image_shape(const models::ModelConfig& model) {
  if (!model.imported) {
    return {3, model.image_size, model.image_size};
  }
  const std::vector<models::GraphField>& fields = model.imported->graph.fields;
  const auto images = std::ranges::find(fields, "images", &models::GraphField::name);
  return images != fields.end() ? images->shape : Shape();
}

std::vector<std::string> field_names(const models::ModelConfig& model) {
  std::vector<std::string> names;
  if (model.imported) {
    std::ranges::transform(model.imported->graph.fields, std::back_inserter(names),
                           &models::GraphField::name);
  }
  return names;
}

}  // namespace

data::DatasetsConfig datasets_config(const Job& job) {
  const models::ModelConfig model = models::completed(job.model);
  return {.data = job.data,
          .model = {.task = models::task_of(model),
                    .vocab = model.vocab,
                    .sequence = model.sequence,
                    .target_sequence = model.target_sequence,
                    .pad_token = model.pad_token,
                    .classes = model.classes,
                    .class_names = model.imported ? model.imported->graph.labels : std::vector<std::string>(),
                    .image = image_shape(model),
                    .options = model.options,
                    .field_names = field_names(model)},
          .is_pretrained = job.model_folder || job.initial_weights,
          .model_folder = job.model_folder,
          .seed = job.train.seed,
          .eval_samples = job.train.eval_samples,
          .has_pairs = job.train.is_dpo()};
}

void pack_samples(Model& model, const Job& job, const data::JobData& data) {
  if (!model.spec().can_pack()) {
    return;
  }
  if (const auto lengths = data::survey_lengths(data)) {
    model.pack_samples(*lengths, job.train.beta_if_dpo());
  } else if (job.data.isolates_documents) {
    throw bad_input(
        "data.isolate_documents is true, but a custom data format does not give its samples' lengths; remove "
        "it");
  }
}

FileLists pinned_inputs(const Job& job, const FileLists& pinned) {
  FileLists lists = data::list_data_files(job.data, pinned);
  if (job.hub_model) {
    lists[pinned_model] = {job.hub_model->pinned_name()};
  }
  return lists;
}

std::filesystem::perms withheld_from_output(const Job& job) {
  data::Paths sources = data::content_files(job.data);
  // A bucket is not asked, so that an outage changes nothing.
  if (job.model_folder && is_in_bucket(*job.model_folder)) {
    sources.push_back(*job.model_folder);
  } else if (job.model_folder) {
    const std::filesystem::path& folder = *job.model_folder;
    FirstError().attempt([&] {
      for (const std::string& name : names_in(folder)) {
        if (name.ends_with(".safetensors")) {
          sources.push_back(folder / name);
        }
      }
    });
  }
  if (job.adapter_folder) {
    sources.push_back(*job.adapter_folder / models::adapter_weights_file);
  }
  if (job.initial_weights && is_in_bucket(*job.initial_weights)) {
    sources.push_back(*job.initial_weights);
  } else if (job.initial_weights) {
    const std::filesystem::path& folder = *job.initial_weights;
    sources.push_back(folder / checkpoints::manifest_name);
    FirstError().attempt([&] {
      for (const std::string& name : names_in(folder)) {
        sources.push_back(folder / name / checkpoints::manifest_name);
      }
    });
  }
  std::filesystem::perms withheld = withheld_permissions(sources, job.output_dir);
  if (!job.checkpoint) {
    return withheld;
  }
  withheld |= withheld_permissions(sources, job.checkpoint->dir);
  if (job.checkpoint->shared_dir) {
    withheld |= withheld_permissions(sources, *job.checkpoint->shared_dir);
  }
  return withheld;
}

}  // namespace braid::config

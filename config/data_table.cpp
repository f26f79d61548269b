#include "config/data_table.h"

#include "config/options_table.h"
#include "data/corpus/formats.h"
#include "data/datasets/formats.h"
#include "data/tokenizers/tokenizer.h"
#include "models/families.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/machine.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

constexpr std::array field_keys = {std::pair("text_field", &FieldNames::text),
                                   std::pair("prompt_field", &FieldNames::prompt),
                                   std::pair("completion_field", &FieldNames::completion),
                                   std::pair("messages_field", &FieldNames::messages),
                                   std::pair("role_field", &FieldNames::role),
                                   std::pair("content_field", &FieldNames::content)};

constexpr const char* formats_with_records =
    R"(format = "jsonl", "json", "csv", "tsv", "parquet" or "arrow")";

bool has_images(DataFormat format) { return format == DataFormat::cifar10 || format == DataFormat::cifar100; }

// A program's own format takes the place of Braid's of that name.
void read_format(const Section& section, const ModelConfig& model, SourceConfig& source) {
  std::vector<std::string> names(data_format_names.begin(), data_format_names.end());
  for (const CustomData& format : custom_formats()) {
    names.push_back(format.name);
  }
  const std::optional<std::string> name = section.choice("format", names);
  if (const auto custom = std::ranges::find(custom_formats(), name, &CustomData::name);
      custom != custom_formats().end()) {
    source.corpus.format = DataFormat::custom;
    source.custom_format = custom->name;
    source.options = read_options(section, custom->options);
    return;
  }
  const bool can_be_detected = section.has("train") && is_text(family_named(model.family).task);
  const DataFormat format = source.corpus.format =
      !name && can_be_detected
          ? detect_format(section.paths("train"), section.has("dtype"))
          : section.required("format", section.choice_of<DataFormat>("format", data_format_names));
  const Task task = family_named(model.family).task;
  if (task == Task::custom) {
    throw section.reject("format",
                         fmt::format("the {} model needs a format of its program's own", model.family));
  }
  if (format != DataFormat::synthetic && has_images(format) == is_text(task)) {
    throw section.reject(
        "format",
        fmt::format("the {} model needs {}", model.family,
                    is_text(task) ? "text or tokens" : R"(images: "cifar10", "cifar100" or "synthetic")"));
  }
}

// What a corpus takes from [data] need not suit it, but what it says itself must.
void refuse_strays(const Section& own, const SourceConfig& source) {
  const DataFormat format = source.corpus.format;
  own.refuse_unless(format == DataFormat::tokens || format == DataFormat::synthetic ||
                        source.options.values.contains("dtype"),
                    "dtype", R"(format = "tokens")");
  if (format == DataFormat::synthetic) {
    return;
  }
  for (const CustomData& custom : custom_formats()) {
    for (const auto& [key, value] : custom.options.values) {
      own.refuse_unless(source.options.values.contains(key), key,
                        fmt::format("format = \"{}\"", custom.name));
    }
  }
  for (const auto& [key, field] : field_keys) {
    own.refuse_unless(has_records(format), key, formats_with_records);
  }
  for (const char* key : {"chat_template", "pack", "overlong"}) {
    own.refuse_unless(has_records(format), key, formats_with_records);
  }
  own.refuse_unless(format == DataFormat::cifar100, "labels", R"(format = "cifar100")");
}

SourceConfig read_source(const Section& section, const ModelConfig& model) {
  SourceConfig source{.samples = section.integer("samples", 1),
                      .weight = section.number("weight", {1e-12, 1e18})};
  read_format(section, model, source);
  CorpusConfig& corpus = source.corpus;
  corpus.dtype = section.choice("dtype", {"uint8", "uint16", "uint32", "int32", "int64"});
  for (const auto& [key, field] : field_keys) {
    corpus.fields.*field = section.text(key);
  }
  corpus.chat_template = section.text("chat_template");
  if (corpus.chat_template && corpus.chat_template != "chatml" && corpus.chat_template != "tokenizer") {
    const fs::path file = section.required("chat_template", section.path("chat_template"));
    if (is_absent(file)) {
      throw section.reject("chat_template",
                           R"(there is no such file; name a Jinja file, "chatml" or "tokenizer")");
    }
    corpus.chat_template = read_text_file(file);
  }
  corpus.pack = section.flag("pack").value_or(corpus.pack);
  corpus.overlong = section.choice_of<Overlong>("overlong", overlong_names).value_or(corpus.overlong);
  corpus.coarse_labels = section.choice("labels", {"fine", "coarse"}) == "coarse";

  const bool has_files = corpus.format != DataFormat::synthetic;
  if (has_files) {
    source.train = section.paths("train");
  }
  if (has_files && corpus.format != DataFormat::custom && source.train.empty()) {
    section.required("train", section.path("train"));
  }
  if (has_files && (section.has_string("validation") || section.has_strings("validation"))) {
    source.validation = section.paths("validation");
  } else {
    source.validation_fraction = section.number("validation", below_one).value_or(0);
  }
  return source;
}

std::vector<SourceConfig> read_mix(const Settings& settings, const fs::path& file, const ModelConfig& model) {
  const Section shared(settings, "data", file);
  if (shared.has("train") || shared.has_string("validation") || shared.has_strings("validation")) {
    throw shared.reject(shared.has("train") ? "train" : "validation",
                        "the job has a mix; move it to one of the [[data.mix]] tables");
  }
  std::vector<SourceConfig> sources;
  while (true) {
    const std::string name = fmt::format("data.mix.{}", sources.size() + 1);
    if (!settings.contains(name)) {
      break;
    }
    Settings merged{{name, settings.at(name)}};
    for (const std::string& key : source_keys()) {
      const std::string own = fmt::format("{}.{}", name, key);
      const auto setting = settings.find(settings.contains(own) ? own : "data." + key);
      if (setting != settings.end()) {
        merged.emplace(own, setting->second);
      }
    }
    refuse_strays({settings, name, file}, sources.emplace_back(read_source({merged, name, file}, model)));
  }
  if (std::ranges::any_of(sources, [](const SourceConfig& source) { return source.weight.has_value(); })) {
    for (SourceConfig& source : sources) {
      source.weight = source.weight.value_or(1);
    }
  }
  if (sources.empty()) {
    throw shared.reject("mix", "it must be a list of tables; write [[data.mix]] above each corpus");
  }
  return sources;
}

}  // namespace

std::vector<std::string> source_keys() {
  std::vector<std::string> keys{"format", "train",         "validation", "dtype",    "samples",
                                "weight", "chat_template", "pack",       "overlong", "labels"};
  for (const auto& [key, field] : field_keys) {
    keys.emplace_back(key);
  }
  for (const CustomData& format : custom_formats()) {
    for (const auto& [key, value] : format.options.values) {
      keys.push_back(key);
    }
  }
  return keys;
}

std::vector<std::string> shared_data_keys() {
  return {"mix",       "shuffle",     "tokenizer", "end_token", "mask_token",
          "mask_rate", "span_length", "augment",   "cache"};
}

std::optional<fs::path> tokenizer_of(const Settings& settings, const fs::path& file) {
  const Section data(settings, "data", file);
  if (auto path = data.path("tokenizer")) {
    if (data.text("tokenizer") == "bytes") {
      return std::nullopt;
    }
    if (!is_absent(*path)) {
      return path;
    }
    throw data.reject(
        "tokenizer",
        fmt::format("{} is not there. Name a Hugging Face folder, a tokenizer.json or a SentencePiece model",
                    path->string()));
  }
  auto folder = Section(settings, "model", file).path("from");
  const auto is_there = [&](const char* name) { return folder && !is_absent(*folder / name); };
  return std::ranges::any_of(tokenizer_file_names, is_there) || is_there("tokenizer_config.json")
             ? folder
             : std::nullopt;
}

DataConfig read_data(const Settings& settings, const fs::path& file, const Job& job) {
  const Section section(settings, "data", file);
  const Task task = family_named(job.model.family).task;
  const int64_t last_id = std::max<int64_t>(0, job.model.vocab - 1);
  DataConfig data;
  data.shuffle = section.flag("shuffle").value_or(data.shuffle);
  data.tokenizer = tokenizer_of(settings, file);
  data.end_token = section.integer("end_token", 0, last_id);
  data.mask_token = section.integer("mask_token", 0, last_id);
  data.mask_rate = section.number("mask_rate", {1e-6, 0.9}).value_or(data.mask_rate);
  data.span_length = section.number("span_length", {1, 1e6}).value_or(data.span_length);
  data.augment = section.flag("augment").value_or(data.augment);
  data.cache = section.path("cache").value_or(user_cache("data").value_or(job.output_dir / "cache"));
  section.refuse_unless(task == Task::masked_tokens, "mask_token", "BERT and RoBERTa");
  section.refuse_unless(task == Task::masked_tokens || task == Task::source_to_target, "mask_rate",
                        "BERT, RoBERTa and T5");
  section.refuse_unless(task == Task::source_to_target, "span_length", "T5");
  section.refuse_unless(task == Task::images, "augment", "images");
  section.refuse_unless(is_text(task), "tokenizer", "text models");
  section.refuse_unless(false, "weight", "a corpus of a [[data.mix]]");
  if (section.has("mix")) {
    data.sources = read_mix(settings, file, job.model);
  } else {
    data.sources = {read_source(section, job.model)};
    refuse_strays(section, data.sources.front());
  }
  return data;
}

}  // namespace braid

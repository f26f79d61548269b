#include "config/schema/data_table.h"

#include "config/schema/options_table.h"
#include "data/corpus/detect_format.h"
#include "data/corpus/downloads.h"
#include "data/datasets/custom_formats.h"
#include "data/tokenizers/tokenizer.h"
#include "models/families.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::config {
namespace {

namespace fs = std::filesystem;

constexpr const char* formats_with_records =
    R"(format = "jsonl", "json", "csv", "tsv", "parquet" or "arrow")";

bool has_images(data::DataFormat format) {
  return format == data::DataFormat::cifar10 || format == data::DataFormat::cifar100;
}

template <class Value>
auto in_corpus(Value data::CorpusConfig::* member) {
  return [member](auto& source) -> auto& { return source.corpus.*member; };
}

auto in_fields(std::optional<std::string> data::FieldNames::* member) {
  return [member](auto& source) -> auto& { return source.corpus.fields.*member; };
}

std::optional<std::string> paths_text(const data::Paths& paths) {
  if (paths.empty()) {
    return std::nullopt;
  }
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const fs::path& path : paths) {
    names.push_back(PathValue::text(path).value_or(""));
  }
  return fmt::to_string(fmt::join(names, ", "));
}

struct TokenizerValue {
  static auto read(const Section& section, const std::string& /*key*/) { return named_tokenizer(section); }
  static auto text(const std::optional<fs::path>& path) { return PathValue::text(path); }
};

struct TokenTypeValue : PlainValue {
  static auto read(const Section& section, const std::string& key) {
    return section.choice(key, {"uint8", "uint16", "uint32", "int32", "int64"});
  }
};

// One of two names, or a file, which stands for its content.
struct ChatTemplateValue : PlainValue {
  static std::optional<std::string> read(const Section& section, const std::string& key) {
    auto name = section.text(key);
    if (!name || name == "chatml" || name == "tokenizer") {
      return name;
    }
    const fs::path file = section.required(key, section.path(key));
    if (is_absent(file)) {
      throw section.reject(key, R"(there is no such file; name a Jinja file, "chatml" or "tokenizer")");
    }
    return read_text_file(file);
  }
};

// A bare name is left for the PATH, as a shell does.
struct InterpreterValue : PlainValue {
  static std::optional<std::string> read(const Section& section, const std::string& key) {
    const auto path = section.path(key);
    const auto name = section.text(key);
    return path && name && name->find('/') != std::string::npos ? fs::absolute(*path).string() : name;
  }
};

bool is_python(const data::SourceConfig& source) { return source.corpus.format == data::DataFormat::python; }

// Python says whether the parts are valid names, when it looks for them.
bool names_python_object(const fs::path& path) {
  const std::vector<std::string> parts = split_at(path.filename().string(), ":");
  return parts.size() == 2 && std::ranges::none_of(parts, [](const std::string& part) {
           return part.empty() || part.starts_with('.') || part.ends_with('.');
         });
}

// Those in a bucket are downloaded.
data::Paths local_paths(const Section& section, const std::string& key, bool takes_folders = false) {
  data::Paths paths = section.paths(key);
  for (fs::path& path : paths) {
    path = data::local_data(path, takes_folders);
  }
  return paths;
}

data::Paths dataset_paths(const Section& section, const std::string& key, const data::SourceConfig& source) {
  if (!is_python(source)) {
    return local_paths(section, key, /*takes_folders=*/source.corpus.format == data::DataFormat::custom);
  }
  data::Paths paths = section.paths(key);
  if (std::ranges::any_of(paths, is_in_bucket)) {
    throw section.reject(key, "a Python dataset's module must be local; it may read a bucket itself");
  }
  if (paths.size() != 1) {
    throw section.reject(key, "it must name one Python dataset; give each a [[data.mix]] table");
  }
  if (!names_python_object(paths.front()) ||
      paths.front().filename().string().find(".py:") != std::string::npos) {
    throw section.reject(
        key,
        R"(it must be "module:name", such as "my_data:train_set" for a dataset or function in my_data.py)");
  }
  return paths;
}

// Empty if the format suits the task.
std::optional<std::string> needed_data(Task task, data::DataFormat format) {
  if (format == data::DataFormat::synthetic) {
    return std::nullopt;
  }
  if (task == Task::text_classes && !data::has_records(format)) {
    return fmt::format("records with a text and a label: {}", formats_with_records);
  }
  if (has_images(format) == reads_text(task)) {
    return reads_text(task) ? "text or tokens" : R"(images: "cifar10", "cifar100", "python" or "synthetic")";
  }
  return std::nullopt;
}

// A custom format overrides a built-in one of the same name.
void read_format(const Section& section, const models::ModelConfig& model, data::SourceConfig& source) {
  std::vector<std::string> names(data::data_format_names.begin(), data::data_format_names.end());
  for (const CustomData& format : data::custom_formats()) {
    names.push_back(format.name);
  }
  const std::optional<std::string> name = section.choice("format", names);
  if (const auto custom = std::ranges::find(data::custom_formats(), name, &CustomData::name);
      custom != data::custom_formats().end()) {
    source.corpus.format = data::DataFormat::custom;
    source.custom_format = custom->name;
    source.options = read_options(section, custom->options);
    return;
  }
  const bool can_be_detected = section.has("train") && reads_text(models::task_of(model));
  const data::DataFormat format = source.corpus.format =
      !name && can_be_detected ? data::detect_format(local_paths(section, "train"), section.has("dtype"))
                               : section.required("format", section.choice_of<data::DataFormat>(
                                                                "format", data::data_format_names));
  if (is_python(source)) {
    return;
  }
  const Task task = models::task_of(model);
  if (task == Task::custom) {
    throw section.reject("format", fmt::format("the {} model needs {}", models::model_name(model),
                                               model.imported ? R"(a Python dataset; set format = "python")"
                                                              : "a format of its program's own"));
  }
  if (const auto needed = needed_data(task, format)) {
    throw section.reject("format", fmt::format("the {} model needs {}", models::model_name(model), *needed));
  }
}

std::string format_text(const data::SourceConfig& source) {
  return source.corpus.format == data::DataFormat::custom ? source.custom_format
                                                          : data::format_name(source.corpus.format);
}

void read_training_files(const Section& section, const std::string& key, data::SourceConfig& source) {
  if (source.corpus.format == data::DataFormat::synthetic) {
    return;
  }
  if (source.corpus.format != data::DataFormat::custom) {
    section.require(key);
  }
  source.train = dataset_paths(section, key, source);
}

void read_validation(const Section& section, const std::string& key, data::SourceConfig& source) {
  if (source.corpus.format != data::DataFormat::synthetic &&
      (section.has_string(key) || section.has_strings(key))) {
    source.validation = dataset_paths(section, key, source);
  } else {
    source.validation_fraction = section.number(key, below_one).value_or(0);
  }
}

std::string validation_text(const data::SourceConfig& source) {
  return paths_text(source.validation).value_or(fmt::to_string(source.validation_fraction));
}

}  // namespace

JobKeys<data::DataConfig> data_keys(const models::ModelConfig& model) {
  const IntegerValue token_id(0, std::max<int64_t>(0, model.vocab - 1));
  return {
      {.name = "shuffle",
       .value = {&data::DataConfig::shuffle, FlagValue()},
       .help = "Shuffle the samples in each epoch",
       .manifest = InManifest::always,
       .resume = ResumeRule::needs_allow_data},
      {.name = "tokenizer",
       .value = {&data::DataConfig::tokenizer, TokenizerValue()},
       .help = "A tokenizer file or folder",
       .default_note = "that of model.from, or bytes",
       .path = PathKind::path,
       .resume = ResumeRule::no_effect},
      {.name = "end_token",
       .value = {&data::DataConfig::end_token, token_id},
       .help = "The id of the end-of-text (EOS) token",
       .default_note = "the tokenizer's",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "mask_token",
       .value = {&data::DataConfig::mask_token, token_id},
       .help = "The id of the mask token",
       .default_note = "the tokenizer's",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "mask_rate",
       .value = {&data::DataConfig::mask_rate, NumberValue({1e-6, 0.9})},
       .help = "The share of tokens masked for BERT, RoBERTa and T5",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "span_length",
       .value = {&data::DataConfig::span_length, NumberValue({1, 1e6})},
       .help = "The mean length of T5's masked spans",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "isolate_documents",
       .value = {&data::DataConfig::isolates_documents, FlagValue()},
       .help = "In packed text, attention and positions restart at each document",
       .resume = ResumeRule::branches},
      {.name = "augment",
       .value = {&data::DataConfig::augment, FlagValue()},
       .help = "Randomly crop and flip training images",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "cache",
       .value = {&data::DataConfig::cache, PathValue()},
       .help = "The folder for tokenized text",
       .default_note = "~/.cache/braid/data",
       .path = PathKind::per_node,
       .manifest = InManifest::never,
       .resume = ResumeRule::no_effect},
      {.name = "workers",
       .value = {[](auto& config) -> auto& { return config.python.workers; }, IntegerValue(1, 256)},
       .help = "The processes that load each Python dataset, on each rank",
       .path = PathKind::per_node,
       .manifest = InManifest::never,
       .resume = ResumeRule::no_effect},
      {.name = "python",
       .value = {[](auto& config) -> auto& { return config.python.interpreter; }, InterpreterValue()},
       .help = "The interpreter for Python datasets",
       .default_note = "found",
       .path = PathKind::per_node,
       .manifest = InManifest::never,
       .resume = ResumeRule::no_effect},
  };
}

// A resume also compares the samples themselves, and needs `--allow-change data` if any key has changed them.
JobKeys<data::SourceConfig> source_keys(const models::ModelConfig& model) {
  return {
      {.name = "samples",
       .value = {&data::SourceConfig::samples, IntegerValue(1)},
       .help = "Train on only the first N samples",
       .default_note = "all; 4096 if synthetic",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "weight",
       .value = {&data::SourceConfig::weight, NumberValue({1e-12, 1e18})},
       .help = "A corpus's share of a mix",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "format",
       .value = {[&model](const Section& section, const std::string& /*key*/, data::SourceConfig& source) {
                   read_format(section, model, source);
                 },
                 format_text},
       .help = "The file format",
       .default_note = "detected",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "dtype",
       .value = {in_corpus(&data::CorpusConfig::dtype), TokenTypeValue()},
       .help = "The integer type of a token file without llm.c's header",
       .default_note = "from the header",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "text_field",
       .value = {in_fields(&data::FieldNames::text), TextValue()},
       .help = "The field that holds a document",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "text_pair_field",
       .value = {in_fields(&data::FieldNames::text_pair), TextValue()},
       .help = "The field that holds a classifier's second text",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "label_field",
       .value = {in_fields(&data::FieldNames::label), TextValue()},
       .help = "The field that holds a text's class",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "prompt_field",
       .value = {in_fields(&data::FieldNames::prompt), TextValue()},
       .help = "The field that holds a prompt",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "completion_field",
       .value = {in_fields(&data::FieldNames::completion), TextValue()},
       .help = "The field that holds a completion",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "messages_field",
       .value = {in_fields(&data::FieldNames::messages), TextValue()},
       .help = "The field that holds a chat's messages",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "role_field",
       .value = {in_fields(&data::FieldNames::role), TextValue()},
       .help = "The field that holds a message's role",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "content_field",
       .value = {in_fields(&data::FieldNames::content), TextValue()},
       .help = "The field that holds a message's content",
       .default_note = "detected",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "chat_template",
       .value = {in_corpus(&data::CorpusConfig::chat_template), ChatTemplateValue()},
       .help = "The chat template",
       .default_note = "the tokenizer's",
       .path = PathKind::path,
       .manifest = InManifest::never,  // `record_data` records one for the whole job.
       .resume = ResumeRule::no_effect},
      {.name = "pack",
       .value = {in_corpus(&data::CorpusConfig::pack), FlagValue()},
       .help = "Pack documents end to end into samples",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "overlong",
       .value = {in_corpus(&data::CorpusConfig::overlong),
                 ChoiceValue<data::Overlong>{{"cut", data::Overlong::cut}, {"drop", data::Overlong::drop}}},
       .help = "Truncate a sample that is too long",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "labels",
       .value = {in_corpus(&data::CorpusConfig::coarse_labels),
                 ChoiceValue<bool>{{"fine", false}, {"coarse", true}}},
       .help = "CIFAR-100's label set",
       .manifest = InManifest::as_given,
       .resume = ResumeRule::branches},
      {.name = "train",
       .value = {read_training_files,
                 [](const data::SourceConfig& source) { return paths_text(source.train); }},
       .help = "The training files",
       .default_note = "required",
       .path = PathKind::path,
       .resume = ResumeRule::no_effect},
      {.name = "validation",
       .value = {read_validation, validation_text},
       .help = "Validation files, or the fraction held out at the end of train",
       .path = PathKind::path_or_number,
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
  };
}

std::vector<std::string> source_key_names() {
  const models::ModelConfig any_model;
  std::vector<std::string> names;
  for (const JobKey<data::SourceConfig>& key : source_keys(any_model)) {
    names.push_back(key.name);
  }
  for (const CustomData& format : data::custom_formats()) {
    for (const auto& [key, value] : format.options.values) {
      names.push_back(key);
    }
  }
  return names;
}

namespace {

// `own` has only the keys in the corpus's own table. Those that it inherits from [data] need not apply to it.
void refuse_keys_of_other_formats(const Section& own, const data::SourceConfig& source) {
  const data::DataFormat format = source.corpus.format;
  own.refuse_unless(format == data::DataFormat::tokens || format == data::DataFormat::synthetic ||
                        source.options.values.contains("dtype"),
                    "dtype", R"(format = "tokens")");
  if (format == data::DataFormat::synthetic) {
    return;
  }
  for (const CustomData& custom : data::custom_formats()) {
    for (const auto& [key, value] : custom.options.values) {
      own.refuse_unless(source.options.values.contains(key), key,
                        fmt::format("format = \"{}\"", custom.name));
    }
  }
  for (const char* key :
       {"text_field", "text_pair_field", "label_field", "prompt_field", "completion_field", "messages_field",
        "role_field", "content_field", "chat_template", "pack", "overlong"}) {
    own.refuse_unless(data::has_records(format), key, formats_with_records);
  }
  own.refuse_unless(format == data::DataFormat::cifar100, "labels", R"(format = "cifar100")");
}

void refuse_record_keys_of_other_tasks(const Section& section, Task task) {
  for (const char* key : {"text_pair_field", "label_field"}) {
    section.refuse_unless(task == Task::text_classes, key, "sequence classification");
  }
  for (const char* key : {"prompt_field", "completion_field", "messages_field", "role_field", "content_field",
                          "chat_template", "pack", "end_token"}) {
    section.refuse_unless(task != Task::text_classes, key, "language models");
  }
}

void refuse_keys_of_other_tasks(const Section& section, Task task) {
  section.refuse_unless(task == Task::masked_tokens, "mask_token", "BERT and RoBERTa");
  section.refuse_unless(task == Task::masked_tokens || task == Task::source_to_target, "mask_rate",
                        "BERT, RoBERTa and T5");
  section.refuse_unless(task == Task::source_to_target, "span_length", "T5");
  section.refuse_unless(task == Task::images, "augment", "images");
  section.refuse_unless(reads_text(task), "tokenizer", "text models");
}

data::SourceConfig read_source(const Section& section, const models::ModelConfig& model) {
  refuse_record_keys_of_other_tasks(section, models::task_of(model));
  data::SourceConfig source;
  read_keys(section, source_keys(model), source);
  return source;
}

std::vector<data::SourceConfig> read_mix(const Settings& settings, const fs::path& file,
                                         const models::ModelConfig& model) {
  const Section shared(settings, "data", file);
  if (shared.has("train") || shared.has_string("validation") || shared.has_strings("validation")) {
    throw shared.reject(shared.has("train") ? "train" : "validation",
                        "the job has a mix; move it to one of the [[data.mix]] tables");
  }
  std::vector<data::SourceConfig> sources;
  while (true) {
    const std::string name = fmt::format("data.mix.{}", sources.size() + 1);
    if (!settings.contains(name)) {
      break;
    }
    Settings merged{{name, settings.at(name)}};
    for (const std::string& key : source_key_names()) {
      const std::string own = fmt::format("{}.{}", name, key);
      const auto setting = settings.find(settings.contains(own) ? own : "data." + key);
      if (setting != settings.end()) {
        merged.emplace(own, setting->second);
      }
    }
    refuse_keys_of_other_formats({settings, name, file},
                                 sources.emplace_back(read_source({merged, name, file}, model)));
  }
  if (std::ranges::any_of(sources,
                          [](const data::SourceConfig& source) { return source.weight.has_value(); })) {
    for (data::SourceConfig& source : sources) {
      source.weight = source.weight.value_or(1);
    }
  }
  if (sources.empty()) {
    throw shared.reject("mix", "it must be a list of tables; write [[data.mix]] above each corpus");
  }
  return sources;
}

bool has_tokenizer(const fs::path& folder) {
  const auto has = [&](const char* name) { return !is_absent(folder / name); };
  return std::ranges::any_of(data::tokenizer_file_names, has) || has("tokenizer_config.json");
}

}  // namespace

std::optional<fs::path> named_tokenizer(const Section& data) {
  auto path = data.path("tokenizer");
  if (!path || data.text("tokenizer") == "bytes") {
    return std::nullopt;
  }
  if (is_absent(*path)) {
    throw data.reject(
        "tokenizer",
        fmt::format("{} is not there. Name a Hugging Face folder, a tokenizer.json or a SentencePiece model",
                    path->string()));
  }
  return path;
}

std::optional<fs::path> tokenizer_of(const Section& data, const Job& job) {
  const bool is_models = !data.has("tokenizer") && job.model_folder && has_tokenizer(*job.model_folder);
  return is_models ? job.model_folder : named_tokenizer(data);
}

data::DataConfig read_data(const Settings& settings, const fs::path& file, const Job& job) {
  const Section section(settings, "data", file);
  data::DataConfig data{.tokenizer = tokenizer_of(section, job),
                        .is_tokenizer_given = section.has("tokenizer"),
                        .new_tokens = job.model.new_tokens,
                        .cache = user_cache("data").value_or(job.output_dir / "cache")};
  read_keys(section, data_keys(job.model), data);
  if (is_in_bucket(data.cache)) {
    throw section.reject("cache", "it must be a local folder, as its files are mapped into memory");
  }
  refuse_keys_of_other_tasks(section, models::task_of(job.model));
  section.refuse_unless(!data.isolates_documents ||
                            (models::can_pack(job.model) && models::task_of(job.model) == Task::next_token),
                        "isolate_documents", "a causal language model whose samples can be packed");
  section.refuse_unless(false, "weight", "a corpus of a [[data.mix]]");
  if (section.has("mix")) {
    data.sources = read_mix(settings, file, job.model);
  } else {
    data.sources = {read_source(section, job.model)};
    refuse_keys_of_other_formats(section, data.sources.front());
  }
  for (const char* key :
       {"augment", "mask_token", "mask_rate", "span_length", "end_token", "isolate_documents"}) {
    section.refuse_unless(!std::ranges::all_of(data.sources, is_python), key,
                          "formats other than Python datasets");
  }
  return data;
}

void record_data(SettingTexts& texts, const Job& job) {
  record_keys(texts, "data", data_keys(job.model), job.data);
  const bool is_mix = job.data.sources.size() > 1;
  for (size_t index = 0; index < job.data.sources.size(); ++index) {
    data::SourceConfig source = job.data.sources[index];
    if (!is_mix) {
      source.weight.reset();
    }
    const std::string table = is_mix ? fmt::format("data.mix.{}", index + 1) : "data";
    record_keys(texts, table, source_keys(job.model), source);
    texts.merge(option_settings(source.options, table + "."));
    if (source.corpus.chat_template) {
      texts["data.chat_template"] = *source.corpus.chat_template;
    }
  }
  texts.insert(job.data_as_given.begin(), job.data_as_given.end());
}

}  // namespace braid::config

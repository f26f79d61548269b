#include "data/datasets/job_data.h"

#include <fmt/ranges.h>

#include <cmath>

#include "data/corpus/detect_format.h"
#include "data/corpus/downloads.h"
#include "data/datasets/custom_formats.h"
#include "data/datasets/file_lists.h"
#include "data/datasets/images.h"
#include "data/datasets/python_dataset.h"
#include "data/datasets/text.h"
#include "data/datasets/text_classes.h"
#include "data/readers/open.h"
#include "support/checksum.h"
#include "support/error.h"
#include "support/first_error.h"
#include "support/heartbeat.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::data {
namespace {

constexpr int64_t default_synthetic_samples = 4096;

class Subset final : public Dataset {
 public:
  Subset(std::unique_ptr<Dataset> whole, Range samples) : whole_(std::move(whole)), samples_(samples) {}

  int64_t size() const override { return samples_.size(); }
  Values load(int64_t index, RandomKey key) const override {
    return whole_->load(samples_.begin + index, key);
  }
  int64_t target_count(int64_t index, RandomKey key) const override {
    return whole_->target_count(samples_.begin + index, key);
  }
  Lengths lengths(int64_t index, RandomKey key) const override {
    return whole_->lengths(samples_.begin + index, key);
  }
  std::optional<LengthLimits> length_limits() const override { return whole_->length_limits(); }
  std::string fingerprint() const override {
    return checksum_of(fmt::format("{} {}", whole_->fingerprint(), samples_.begin));
  }
  std::vector<Values> load_all(const std::vector<SampleUse>& samples) const override {
    return whole_->load_all(within_whole(samples));
  }
  std::vector<Lengths> lengths_of_all(const std::vector<SampleUse>& samples) const override {
    return whole_->lengths_of_all(within_whole(samples));
  }
  std::string describe_sample(int64_t index) const override {
    return whole_->describe_sample(samples_.begin + index);
  }

 private:
  std::vector<SampleUse> within_whole(std::vector<SampleUse> samples) const {
    for (SampleUse& sample : samples) {
      sample.index += samples_.begin;
    }
    return samples;
  }

  std::unique_ptr<Dataset> whole_;
  Range samples_;
};

// The part of some files that a job trains on, or validates on.
struct Part {
  const Paths& paths;
  bool is_for_training = true;
  double held_out = 0;  // The fraction at the end of these files that is for validation.
  std::optional<int64_t> most;

  Range of(int64_t size) const {
    const auto cut = static_cast<int64_t>(static_cast<double>(size) * (1 - held_out));
    return is_for_training ? Range{0, cut} : Range{held_out > 0 ? cut : 0, size};
  }

  std::string files_or(const std::string& other) const {
    return paths.empty() ? other
                         : original_path(paths.front()).string() + (paths.size() > 1 ? " and the rest" : "");
  }

  std::string subject() const {
    std::string names = files_or("the data");
    return held_out == 0
               ? names
               : fmt::format("the {} part of {}", is_for_training ? "training" : "validation", names);
  }

  const char* remedy() const {
    return held_out > 0 && !is_for_training ? "raise data.validation" : "give more data";
  }
};

bool validates(const SourceConfig& source) {
  return !source.validation.empty() || source.validation_fraction > 0;
}

bool needs_tokenizer(const SourceConfig& source, Task task) {
  const DataFormat format = source.corpus.format;
  if (format == DataFormat::tokens || format == DataFormat::megatron) {
    return task != Task::next_token;
  }
  return has_text(format);
}

class DataOpener {
 public:
  DataOpener(const DatasetsConfig& config, Share share, const FileLists& pinned)
      : config_(config), share_(share), task_(config.model.task), lister_(config.data, pinned) {
    const bool is_needed = std::ranges::any_of(config.data.sources, [&](const auto& source) {
      // Only its end token shows where a token file's documents start.
      return needs_tokenizer(source, task_) ||
             (config.data.isolates_documents && source.corpus.format == DataFormat::tokens);
    });
    if (!config.data.new_tokens.empty() && !config.data.tokenizer) {
      throw bad_input("the model has added tokens, but the job has no tokenizer; set data.tokenizer");
    }
    if (is_needed && config.data.tokenizer) {
      tokenizer_ = open_tokenizer(*config.data.tokenizer, config.data.new_tokens);
    }
    data_.tokenizer = tokenizer_;
    if (config.model_folder && config.data.tokenizer && config.data.tokenizer != config.model_folder) {
      // The folder may have none, or one that is not supported.
      std::shared_ptr<const Tokenizer> own;
      FirstError().attempt([&] { own = open_tokenizer(*config.model_folder); });
      if (own) {
        require_models_tokenizer(config.data, *own, "model.from");
      }
    }
    if (is_needed && !tokenizer_ && !config.data.is_tokenizer_given) {
      check_missing_tokenizer();
    }
  }

  JobData open_all() && {
    const std::vector<SourceConfig>& sources = config_.data.sources;
    Share turn{0, static_cast<int>(std::ranges::count_if(sources, validates))};
    for (const SourceConfig& source : sources) {
      opened_.clear();
      data_.train.sources.push_back(
          {open(source, {source.train, true, source.validation_fraction, source.samples}), source.weight});
      data_.summaries.push_back(summary_of(source, *data_.train.sources.back().data));
      if (validates(source)) {
        add_validation(source, evaluated_part(source, turn));
        ++turn.index;
      }
    }
    data_.file_lists = lister_.lists();
    return std::move(data_);
  }

  JobData open_for_evaluation() && {
    const auto is_evaluated = [&](const SourceConfig& source) {
      return validates(source) || !has_validation_data(config_.data);
    };
    Share turn{0, static_cast<int>(std::ranges::count_if(config_.data.sources, is_evaluated))};
    for (const SourceConfig& source : config_.data.sources) {
      if (!is_evaluated(source)) {
        continue;
      }
      opened_.clear();
      const Part part = evaluated_part(source, turn);
      data_.train.sources.push_back({open(source, part)});
      data_.summaries.emplace_back();
      add_validation(source, part);
      ++turn.index;
    }
    return std::move(data_);
  }

 private:
  // The evaluated corpora divide `train.eval_samples` among them, and this one has that `turn`.
  Part evaluated_part(const SourceConfig& source, Share turn) const {
    std::optional<int64_t> most = config_.eval_samples;
    if (most) {
      most = std::max<int64_t>(1, split(*most, turn).size());
    }
    if (!validates(source)) {
      return {source.train, true, 0,
              most && (!source.samples || most < source.samples) ? most : source.samples};
    }
    return {source.validation.empty() ? source.train : source.validation, false, source.validation_fraction,
            most};
  }

  void add_validation(const SourceConfig& source, const Part& part) {
    data_.validation.push_back(open(source, part));
    data_.validation_names.push_back(
        {.number = &source - config_.data.sources.data() + 1,
         .files = part.files_or(source.custom_format.empty() ? "synthetic" : source.custom_format)});
  }

  // A fingerprint is of the samples, and so outlasts a change of line ends or of sharding. It is enough where
  // it covers them all.
  SourceSummary summary_of(const SourceConfig& source, const Dataset& data) const {
    if (opened_.empty()) {
      return {};
    }
    const Corpus& corpus = opened_.at(&source.train);
    const bool is_covered =
        corpus.tokens ? corpus.tokens->size() <= fingerprint_tokens : fingerprint_covers(data);
    const bool has_answers = corpus.examples && corpus.tally.answer_tokens < corpus.tally.tokens;
    return {.checksum = is_covered ? "" : corpus.checksum,
            .modified = corpus.modified,
            .depends_on_readers =
                has_answers || corpus.tally.had_own_frame > 0 || lister_.has_left_out_validation(),
            .schema = corpus.schema,
            .chat_template = corpus.chat_template,
            .tally = corpus.tally};
  }

  void check_missing_tokenizer() {
    if (std::ranges::none_of(config_.data.sources, &SourceConfig::has_text) ||
        config_.model.vocab <= largest_byte_vocab) {
      return;
    }
    const char* way_out = R"(set data.tokenizer, to "bytes" if that is what you mean)";
    if (config_.is_pretrained) {
      throw bad_input("the model was trained on {} tokens, but the job has no tokenizer; {}",
                      config_.model.vocab, way_out);
    }
    data_.notes.push_back(
        fmt::format("the text is read as bytes, though model.vocab is {}; {}", config_.model.vocab, way_out));
  }

  std::unique_ptr<Dataset> open(const SourceConfig& source, const Part& part) {
    if (config_.has_pairs && !has_files(source.corpus.format)) {
      throw bad_input(
          R"(train.objective is "dpo", but {} has no preference pairs; give records with "chosen" and "rejected")",
          part.subject());
    }
    if (source.corpus.format == DataFormat::synthetic) {
      return synthetic(source, part);
    }
    if (source.corpus.format == DataFormat::custom) {
      const auto format = std::ranges::find(custom_formats(), source.custom_format, &CustomData::name);
      return take(format->open({part.paths, part.is_for_training, source.options, config_.model.options}),
                  part);
    }
    if (source.corpus.format == DataFormat::python) {
      return take(python_samples(part.paths.front()), part);
    }
    const Corpus& corpus = corpus_of(source, part.paths);
    if (task_ == Task::text_classes) {
      std::unique_ptr<Dataset> samples = take(labelled_samples(corpus.examples, rules(source)), part);
      warn_of_one_class(corpus, part, samples->size());
      return samples;
    }
    if (corpus.examples) {
      return take(example_samples(corpus.examples, rules(source)), part);
    }
    if (corpus.tokens) {
      return window_samples(corpus.tokens, part.of(corpus.tokens->size()), rules(source), part.most,
                            part.subject(), part.remedy());
    }
    if (corpus.images->classes() > config_.model.classes ||
        config_.model.image != Shape{3, Images::side, Images::side}) {
      throw bad_input(
          "{} has {} classes of {} pixels a side, in colour, but the model has {} classes of the shape {}; "
          "set model.classes and model.image_size to those, or export an imported model with such a sample",
          part.subject(), corpus.images->classes(), Images::side, config_.model.classes, config_.model.image);
    }
    return take(image_samples(corpus.images, part.is_for_training && config_.data.augment), part);
  }

  // Files are often sorted by label, and a part is their start or their end.
  void warn_of_one_class(const Corpus& corpus, const Part& part, int64_t samples) {
    constexpr int64_t beyond_chance = 16;
    const int64_t first = part.of(corpus.examples->size()).begin;
    const auto label = only_label(*corpus.examples, {first, first + samples});
    if (!label || samples < beyond_chance || corpus.tally.labels.size() == 1) {
      return;
    }
    data_.warnings.push_back(
        fmt::format("all {} that are used of {} have the label {}, so it seems to be sorted by label; "
                    "shuffle its records",
                    counted(samples, "sample"), part.subject(), *label));
  }

  static std::unique_ptr<Dataset> take(std::unique_ptr<Dataset> whole, const Part& part) {
    Range samples = part.of(whole ? whole->size() : 0);
    if (samples.empty()) {
      throw bad_input("{} has no samples; {}", part.subject(), part.remedy());
    }
    samples.end = samples.begin + std::min(samples.size(), part.most.value_or(INT64_MAX));
    return std::make_unique<Subset>(std::move(whole), samples);
  }

  std::unique_ptr<Dataset> python_samples(const std::filesystem::path& name) {
    std::optional<WaitNotice> notice;
    if (share_.index == 0) {
      notice.emplace([&] { return fmt::format("the Python dataset {} to open", name.filename().string()); });
    }
    return open_python_dataset(name, config_.model, config_.data.python, data_.notes);
  }

  std::unique_ptr<Dataset> synthetic(const SourceConfig& source, const Part& part) const {
    int64_t samples = source.samples.value_or(default_synthetic_samples);
    if (!part.is_for_training) {
      samples = static_cast<int64_t>(std::ceil(static_cast<double>(samples) * part.held_out));
    }
    samples = std::min(samples, part.most.value_or(INT64_MAX));
    RandomKey key = RandomKey(config_.seed).with(part.is_for_training ? "synthetic" : "synthetic validation");
    if (const int64_t number = &source - config_.data.sources.data(); number > 0) {
      key = key.with("source").with(number);
    }
    if (is_text(task_)) {
      return synthetic_text(samples, rules(source), key);
    }
    if (task_ == Task::text_classes) {
      return synthetic_labelled_samples(samples, rules(source), config_.model.classes, key);
    }
    return synthetic_images(samples, config_.model.image, config_.model.classes, key);
  }

  const Corpus& corpus_of(const SourceConfig& source, const Paths& paths) {
    const auto [entry, is_new] = opened_.try_emplace(&paths);
    if (!is_new) {
      return entry->second;
    }
    const Corpus& corpus = entry->second =
        open_corpus(lister_.expand(source, paths, data_.notes), source.corpus,
                    {objective(), config_.model.vocab, config_.model.sequence, config_.model.target_sequence,
                     tokenizer_, config_.data.end_token, config_.data.cache, share_.index == 0,
                     has_records(source.corpus.format) ? lister_.date() : "", config_.data.isolates_documents,
                     config_.model.classes, config_.model.class_names});
    data_.warnings.insert(data_.warnings.end(), corpus.warnings.begin(), corpus.warnings.end());
    data_.notes.insert(data_.notes.end(), corpus.notes.begin(), corpus.notes.end());
    const DataFormat named = format_by_name(paths.front()).value_or(DataFormat::text);
    if (source.corpus.format == DataFormat::text && has_records(named)) {
      data_.notes.push_back(
          fmt::format(R"({} is read as plain text, braces and all; for its records, set format = "{}")",
                      paths.front().string(), format_name(named)));
    }
    if (!corpus.has_unchecked_ids) {
      return corpus;
    }
    std::vector<int64_t> tokens(1 << 16);
    const Range mine = split(std::min<int64_t>(corpus.tokens->size(), 1 << 30), share_);
    for (int64_t start = mine.begin; start < mine.end; start += std::ssize(tokens)) {
      corpus.tokens->read(start, std::span(tokens).first(std::min(std::ssize(tokens), mine.end - start)));
      mark_progress();
    }
    return corpus;
  }

  Objective objective() const {
    if (config_.has_pairs) {
      return Objective::preference;
    }
    if (task_ == Task::text_classes) {
      return Objective::classification;
    }
    return task_ == Task::masked_tokens      ? Objective::masked_tokens
           : task_ == Task::source_to_target ? Objective::source_to_target
                                             : Objective::next_token;
  }

  TextRules rules(const SourceConfig& source) const {
    const SampleShape& model = config_.model;
    TextRules rules{objective(), model.vocab, model.sequence, model.target_sequence};
    rules.mask_rate = config_.data.mask_rate;
    rules.span_length = config_.data.span_length;
    rules.isolates_documents = config_.data.isolates_documents;
    SpecialTokens& specials = rules.specials;
    const DataFormat format = source.corpus.format;
    const bool is_bytes = !tokenizer_ && has_text(format);
    if (const auto tokenizer = is_bytes ? byte_tokenizer() : tokenizer_;
        tokenizer && format != DataFormat::synthetic) {
      specials = tokenizer->specials();
      rules.ordinary_tokens = tokenizer->size();
    }
    if (format == DataFormat::synthetic) {
      specials.mask = model.vocab - 1;
    }
    if (config_.data.mask_token) {
      specials.mask = *config_.data.mask_token;
    }
    if (config_.data.end_token) {
      specials.end = *config_.data.end_token;
    }
    if (model.pad_token >= 0) {
      specials.pad = model.pad_token;
    }
    if (specials.pad >= model.vocab) {
      specials.pad = 0;
    }
    if (task_ != Task::next_token && rules.ordinary_tokens > model.vocab) {
      throw bad_input("model.vocab is {}, but the tokenizer has {} tokens; raise it", model.vocab,
                      rules.ordinary_tokens);
    }
    return rules;
  }

  const DatasetsConfig& config_;
  Share share_;
  Task task_;
  FileLister lister_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::map<const Paths*, Corpus> opened_;  // Of the source at hand.
  JobData data_;
};

}  // namespace

JobData open_data(const DatasetsConfig& config, Share share, const FileLists& pinned) {
  return DataOpener(config, share, pinned).open_all();
}

JobData open_evaluation_data(const DatasetsConfig& config, Share share, const FileLists& pinned) {
  DatasetsConfig plain = config;
  plain.data.augment = false;
  return DataOpener(plain, share, pinned).open_for_evaluation();
}

bool has_validation_data(const DataConfig& data) { return std::ranges::any_of(data.sources, validates); }

void require_models_tokenizer(const DataConfig& data, const Tokenizer& own, const char* key) {
  if (!data.tokenizer) {
    return;
  }
  const auto difference = difference_between(own, *open_tokenizer(*data.tokenizer, data.new_tokens));
  if (!difference) {
    return;
  }
  throw bad_input(
      "data.tokenizer is {}, which is not the tokenizer of {}: {}. Use the model's own, to which tokens may "
      "be added",
      data.tokenizer->string(), key, *difference);
}

std::string describe(const Dataset& data) {
  return fmt::format("{} with fingerprint {:.12}", counted(data.size(), "sample"), data.fingerprint());
}

std::string JobData::describe_validation() const {
  std::vector<std::string> parts;
  parts.reserve(validation.size());
  for (const auto& part : validation) {
    parts.push_back(describe(*part));
  }
  return fmt::to_string(fmt::join(parts, " and "));
}

}  // namespace braid::data

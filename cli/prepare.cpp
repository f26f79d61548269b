// braid prepare: opens and checks a job's data, which fills the cache, and says what it holds.
#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/job_arguments.h"
#include "config/job_inputs.h"
#include "data/chat/chat.h"
#include "data/data_loader.h"
#include "data/datasets/job_data.h"
#include "models/families.h"
#include "parallel/nn/model.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

struct PrepareOptions {
  std::optional<int64_t> shown;  // It prints this many samples instead, exactly as the model will get them.
  bool decodes = false;
};

template <class Number>
std::string as_json(const at::Tensor& field) {
  if (field.dim() == 0) {
    return fmt::to_string(field.item<Number>());
  }
  if (field.dim() == 1) {
    return fmt::to_string(std::span(field.const_data_ptr<Number>(), field.numel()));
  }
  std::vector<std::string> rows;
  for (const at::Tensor& row : field.unbind()) {
    rows.push_back(as_json<Number>(row));
  }
  return fmt::format("[{}]", fmt::join(rows, ", "));
}

std::string sample_json(const Values& sample, const ModelSpec& spec) {
  std::vector<std::string> members;
  for (const auto& [name, field] : spec.fields) {
    const at::Tensor values = sample.at(name).to(field.is_real ? at::kDouble : at::kLong).contiguous();
    members.push_back(
        fmt::format("{:?}: {}", name, field.is_real ? as_json<double>(values) : as_json<int64_t>(values)));
  }
  return fmt::format("{{{}}}", fmt::join(members, ", "));
}

// A preference pair's two answers by their names, or any other sample without one.
std::vector<std::pair<std::string, Values>> sides_of(const data::Draw& draw, const ModelSpec& spec) {
  const Values sample = data::load_sample(draw, spec);
  if (!spec.dpo_beta) {
    return {{"", sample}};
  }
  const int64_t border = draw.data->lengths(draw.index, draw.key).sequences.front();
  Values chosen;
  Values rejected;
  for (const auto& [name, field] : sample) {
    chosen[name] = field.slice(0, 0, border);
    rejected[name] = field.slice(0, border);
  }
  return {{"chosen", chosen}, {"rejected", rejected}};
}

void show(const data::Draw& draw, const ModelSpec& spec) {
  std::vector<std::string> sides;
  for (const auto& [name, fields] : sides_of(draw, spec)) {
    sides.push_back((name.empty() ? "" : fmt::format("{:?}: ", name)) + sample_json(fields, spec));
  }
  print(sides.size() == 1 ? sides.front() + "\n" : fmt::format("{{{}}}\n", fmt::join(sides, ", ")));
}

std::vector<data::Token> ids_in(const at::Tensor& field) {
  const std::span ids(field.const_data_ptr<int64_t>(), field.numel());
  return {ids.begin(), ids.end()};
}

// The inputs and the targets as one text. Padding has no targets, so it ends at the last.
data::MaskedTokens joined(const Values& sample, Task task) {
  const std::vector<data::Token> inputs = ids_in(sample.at("tokens"));
  std::vector<data::Token> targets = ids_in(sample.at("targets"));
  data::MaskedTokens text;
  if (task == Task::next_token) {
    text.tokens = {inputs.front()};
  }
  if (task == Task::source_to_target) {
    text.tokens.assign(inputs.begin(), inputs.begin() + sample.at("length").item<int64_t>());
  }
  text.loss_mask.resize(text.tokens.size());
  if (task == Task::masked_tokens) {
    targets.resize(sample.at("length").item<int64_t>());
  } else {
    while (!targets.empty() && targets.back() < 0) {
      targets.pop_back();
    }
  }
  for (size_t at = 0; at < targets.size(); ++at) {
    text.tokens.push_back(targets[at] >= 0 ? targets[at] : inputs.at(task == Task::next_token ? at + 1 : at));
    text.loss_mask.push_back(targets[at] >= 0 ? 1 : 0);
  }
  return text;
}

// A decoder may drop the space that a text starts with, so each span is decoded after the token before it.
std::string with_brackets(const data::MaskedTokens& text, const data::Tokenizer& tokenizer) {
  const auto decode = [&](size_t begin, size_t end) {
    return data::text::repair_utf8(
        tokenizer.decode(std::span(text.tokens).subspan(begin, end - begin), true));
  };
  std::string shown;
  for (size_t begin = 0, end = 0; begin < text.tokens.size(); begin = end) {
    while (end < text.tokens.size() && text.loss_mask[end] == text.loss_mask[begin]) {
      ++end;
    }
    const size_t before = begin > 0 ? begin - 1 : 0;
    std::string span = decode(before, end);
    span.erase(0, data::text::character_start(span, data::text::shared_start(span, decode(before, begin))));
    shown += text.loss_mask[begin] != 0 ? "\u27E6" + span + "\u27E7" : span;
  }
  return shown;
}

// Its index, and its name if the model has one.
std::string describe_class(int64_t label, const data::SampleShape& model) {
  return label < std::ssize(model.class_names)
             ? fmt::format("{} ({})", label, data::text::excerpt(model.class_names[label]))
             : fmt::to_string(label);
}

void show_labelled(int64_t number, const Values& sample, const data::SampleShape& model,
                   const data::Tokenizer& tokenizer) {
  const std::vector<data::Token> tokens =
      ids_in(sample.at("tokens").slice(0, 0, sample.at("length").item<int64_t>()).to(at::kLong));
  print(fmt::format("--- Sample {}: {}, of class {}\n{}\n", number, counted(std::ssize(tokens), "token"),
                    describe_class(sample.at("labels").item<int64_t>(), model),
                    data::text::repair_utf8(tokenizer.decode(tokens, true))));
}

std::shared_ptr<const data::Tokenizer> decoder_for(const config::Job& job, const data::JobData& data) {
  if (!reads_text(models::task_of(job.model))) {
    throw bad_input("--decode needs text, but the {} model reads none; leave it out",
                    models::model_name(job.model));
  }
  if (data.tokenizer) {
    return data.tokenizer;
  }
  if (job.data.tokenizer) {
    return data::open_tokenizer(*job.data.tokenizer, job.data.new_tokens);
  }
  if (std::ranges::all_of(job.data.sources, &data::SourceConfig::has_text)) {
    return data::byte_tokenizer();
  }
  throw bad_input("--decode needs text, or tokens with a data.tokenizer; leave it out");
}

void show_samples(const config::Job& job, const data::JobData& data, const ModelSpec& spec,
                  const PrepareOptions& options) {
  for (const std::string& warning : data.warnings) {
    tell_user("warning: " + warning);
  }
  for (const std::string& note : data.notes) {
    tell_user(note);
  }
  const auto tokenizer = options.decodes ? decoder_for(job, data) : nullptr;
  const data::SampleShape model = config::datasets_config(job).model;
  std::vector<int64_t> cursors(data.train.sources.size());
  for (int64_t sample = 1; sample <= options.shown; ++sample) {
    const data::Draw draw = data.train.draw(cursors, 1, job.data.shuffle, job.train.seed).front();
    if (!tokenizer) {
      show(draw, spec);
      continue;
    }
    if (model.task == Task::text_classes) {
      show_labelled(sample, data::load_sample(draw, spec), model, *tokenizer);
      continue;
    }
    for (const auto& [side, fields] : sides_of(draw, spec)) {
      const data::MaskedTokens text = joined(fields, model.task);
      print(fmt::format("--- Sample {}{}: {}, of which {} in \u27E6brackets\u27E7 are trained\n{}\n", sample,
                        side.empty() ? "" : ", " + side, counted(std::ssize(text.tokens), "token"),
                        format_count(std::ranges::count(text.loss_mask, 1)),
                        with_brackets(text, *tokenizer)));
    }
  }
}

void describe_classes(const data::CorpusStats& tally, const data::SampleShape& model) {
  constexpr size_t max_classes = 6;
  std::vector<std::string> counts;
  for (const auto& [label, count] : tally.labels) {
    if (counts.size() == max_classes) {
      counts.emplace_back("and more");
      break;
    }
    counts.push_back(fmt::format("{} of {}", format_count(count), describe_class(label, model)));
  }
  print(fmt::format("  Classes: {} of the model's {} occur: {}\n", tally.labels.size(), model.classes,
                    fmt::join(counts, ", ")));
}

void describe_source(const config::Job& job, const data::JobData& data, size_t index) {
  const data::Paths& paths = job.data.sources[index].train;
  const int64_t samples = data.train.sources[index].data->size();
  print(fmt::format(
      "Training: {}{}\n", counted(samples, "sample"),
      paths.empty() ? "" : " from " + paths.front().string() + (paths.size() > 1 ? " and the rest" : "")));
  const data::SourceSummary& summary = data.summaries[index];
  const data::CorpusStats& tally = summary.tally;
  if (!summary.schema.empty()) {
    print(fmt::format("  Schema:  {}\n", summary.schema));
    print(fmt::format("  Lengths: {} tokens at the median, {} at 90%, {} at 99%, and {} at most\n",
                      format_count(tally.length_at(0.5)), format_count(tally.length_at(0.9)),
                      format_count(tally.length_at(0.99)), format_count(tally.length_at(1))));
  }
  if (!tally.labels.empty()) {
    describe_classes(tally, config::datasets_config(job).model);
  }
  const Task task = models::task_of(job.model);
  if (task == Task::next_token || (task == Task::source_to_target && tally.tokens > 0)) {
    const double share =
        tally.tokens > 0 ? static_cast<double>(tally.answer_tokens) / static_cast<double>(tally.tokens) : 1;
    print(fmt::format("  Trained: {:.0f}% of the tokens\n", 100 * share));
  }
  const int64_t steps = config::step_count(job.train, data.train.size(),
                                           {.cursors = std::vector<int64_t>(data.summaries.size())});
  const double drawn =
      static_cast<double>(steps) * static_cast<double>(job.train.batch) * data.train.share_of(index);
  print(
      fmt::format("  Passes:  {:.2f} in {}\n", drawn / static_cast<double>(samples), counted(steps, "step")));
}

void prepare(const config::Job& job, const PrepareOptions& options) {
  const auto model = models::build_model(job.model, Precision::fp32);
  const data::JobData data = data::open_data(config::datasets_config(job), {});
  config::pack_samples(*model, job, data);
  if (options.shown) {
    return show_samples(job, data, model->spec(), options);
  }
  for (size_t index = 0; index < job.data.sources.size(); ++index) {
    data::load_sample({data.train.sources[index].data.get()}, model->spec());
    describe_source(job, data, index);
  }
  for (const auto& part : data.validation) {
    print(fmt::format("Validation: {}\n", counted(part->size(), "sample")));
  }
  for (const std::string& note : data.notes) {
    print(fmt::format("Note: {}.\n", note));
  }
  for (const std::string& warning : data.warnings) {
    print_error(fmt::format("Warning: {}\n", warning));
  }
}

// Under a launcher, each node fills its own cache.
int run_prepare(const JobArguments& arguments, const PrepareOptions& options) {
  return run_printing([&](parallel::Communicator& world) {
    const config::Job job = arguments.read_resolved(world);
    with_synced_errors(world, [&] {
      if (world.rank() == 0) {
        prepare(job, options);
      } else {
        data::open_data(config::datasets_config(job), {1, INT32_MAX});
      }
    });
    if (job.hub_model && !options.shown) {
      with_synced_errors(world, [&] { models::fetch_hub_weights(*job.hub_model); });
    }
  });
}

}  // namespace

Command prepare_command(CLI::App& command) {
  const auto job = std::make_shared<JobArguments>();
  const auto options = std::make_shared<PrepareOptions>();
  job->add_to(command);
  CLI::Option* show =
      command.add_option("--show", options->shown, "Print the run's first N samples, as JSON lines")
          ->check(CLI::Range(1, INT32_MAX))
          ->type_name("N");
  command
      .add_flag("--decode", options->decodes,
                "Print them as text, with what the loss mask trains on in brackets")
      ->needs(show);
  command.footer("Example: braid prepare job.toml --show 3 --decode");
  return [job, options](const Words& /*words*/) { return run_prepare(*job, *options); };
}

}  // namespace braid::cli

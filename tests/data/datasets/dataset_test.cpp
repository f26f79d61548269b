#include <algorithm>
#include <set>

#include "config/job_inputs.h"
#include "data/datasets/job_data.h"
#include "helpers.h"
#include "parallel/comm/in_process.h"
#include "runtime/trainer.h"

namespace braid::data {
namespace {

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string llm_c_header(int32_t count) {
  std::vector<int32_t> header{20240520, 1, count};
  header.resize(256);
  return bytes_of(header);
}

std::vector<int64_t> field_of(const Dataset& data, int64_t sample, const char* name, int seed = 0) {
  const at::Tensor field = data.load(sample, RandomKey(seed)).at(name);
  return {field.const_data_ptr<int64_t>(), field.const_data_ptr<int64_t>() + field.numel()};
}

class Data : public testing::Test {
 protected:
  struct Opened {
    std::unique_ptr<Dataset> train;
    std::unique_ptr<Dataset> validation;
  };

  SourceConfig& source() { return job_.data.sources[0]; }

  Opened open(DataFormat format, const std::string& content) {
    source().corpus.format = format;
    source().train = {scratch_.write("corpus", content)};
    job_.data.cache = scratch_ / "cache";
    JobData data = open_data(config::datasets_config(job_), {});
    return {std::move(data.train.sources[0].data),
            data.validation.empty() ? nullptr : std::move(data.validation[0])};
  }

  testing::AssertionResult refuses(DataFormat format, const std::string& content,
                                   std::initializer_list<std::string> words) {
    return fails_with(ExitStatus::bad_input, words, [&] { open(format, content); });
  }

  Scratch scratch_;
  config::Job job_{.model = {.family = "gpt2", .heads = 1, .vocab = 1000, .sequence = 3}};
};

TEST_F(Data, SamplesAreWindowsThatPredictTheNextByte) {
  const Opened data = open(DataFormat::text, "abcdef\xFFhi");
  ASSERT_EQ(data.train->size(), 2);
  EXPECT_EQ(field_of(*data.train, 1, "tokens"), (std::vector<int64_t>{'d', 'e', 'f'}));
  EXPECT_EQ(field_of(*data.train, 1, "targets"), (std::vector<int64_t>{'e', 'f', 255}));
  EXPECT_FALSE(data.validation);
}

TEST_F(Data, ValidationIsHeldOutAtTheEnd) {
  source().validation_fraction = 0.25;
  const Opened data = open(DataFormat::text, "abcdefghijklmnop");
  EXPECT_EQ(data.train->size(), 3);
  ASSERT_EQ(data.validation->size(), 1);
  EXPECT_EQ(field_of(*data.validation, 0, "tokens"), (std::vector<int64_t>{'m', 'n', 'o'}));
}

TEST_F(Data, TokensComeWithAHeaderOrAType) {
  const std::string tokens = bytes_of<uint16_t>({1, 999, 3, 4});
  EXPECT_EQ(field_of(*open(DataFormat::tokens, llm_c_header(4) + tokens).train, 0, "targets"),
            (std::vector<int64_t>{999, 3, 4}));
  EXPECT_TRUE(refuses(DataFormat::tokens, llm_c_header(5) + tokens, {"holds 4 tokens", "says 5"}));
  EXPECT_TRUE(refuses(DataFormat::tokens, tokens, {"data.dtype"}));
  source().corpus.dtype = "uint16";
  EXPECT_EQ(field_of(*open(DataFormat::tokens, tokens).train, 0, "tokens"),
            (std::vector<int64_t>{1, 999, 3}));
  EXPECT_TRUE(refuses(DataFormat::tokens, tokens + "x", {"9 bytes"}));
}

TEST_F(Data, AnOutOfRangeTokenIsFoundBeforeTraining) {
  source().corpus.dtype = "int32";
  EXPECT_TRUE(refuses(DataFormat::tokens, bytes_of<int32_t>({1, 2, 3, 4, 1000}),
                      {"token 1000 at position 4", "model.vocab"}));
  EXPECT_TRUE(refuses(DataFormat::tokens, bytes_of<int32_t>({1, -1, 3, 4}), {"token -1"}));
  job_.model.vocab = 100;
  EXPECT_TRUE(refuses(DataFormat::text, "abcd", {"token 100 at position 3", "256"}));
}

TEST_F(Data, ACorpusShorterThanOneSampleIsRefused) {
  EXPECT_TRUE(refuses(DataFormat::text, "", {"corpus is too short", "0 tokens"}));
  EXPECT_TRUE(refuses(DataFormat::text, "abc", {"too short", "= 4"}));
  source().validation_fraction = 0.1;
  EXPECT_TRUE(refuses(DataFormat::text, "abcdefghij", {"the validation part", "raise data.validation"}));
}

TEST_F(Data, TheLossMaskCoversTheAnswerAndItsEndTokenEvenIfThatAlsoPads) {
  job_.model.sequence = 6;
  job_.data.end_token = 0;
  const Opened data = open(DataFormat::jsonl, R"({"prompt": "ab", "completion": "c"})");
  EXPECT_EQ(field_of(*data.train, 0, "tokens"), (std::vector<int64_t>{'a', 'b', 'c', 0, 0, 0}));
  EXPECT_EQ(field_of(*data.train, 0, "targets"), (std::vector<int64_t>{-1, 'c', 0, -1, -1, -1}));
  EXPECT_EQ(data.train->target_count(0, {}), 2);
}

TEST_F(Data, AnAnswerGetsAnEndIfItsTemplateHasNone) {
  job_.model.sequence = 6;
  source().corpus.chat_template = "{% for message in messages %}{{ message.content }};{% endfor %}";
  const Opened data =
      open(DataFormat::jsonl,
           R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})");
  EXPECT_EQ(field_of(*data.train, 0, "targets"), (std::vector<int64_t>{-1, 'b', ';', 3, -1, -1}));
}

TEST_F(Data, PretrainedWeightsWithoutATokenizerAreRefused) {
  job_.model.vocab = 50257;
  job_.initial_weights = "checkpoints";
  EXPECT_TRUE(refuses(DataFormat::text, "abcdefgh", {"50257 tokens", "data.tokenizer"}));
}

TEST_F(Data, MaskingHidesItsShareAndKeepsTheRest) {
  job_.model = {.family = "bert", .heads = 1, .vocab = 256, .sequence = 200};
  const Opened data = open(DataFormat::text, std::string(200, 'a'));
  int masks = 0;
  int kept = 0;
  for (int seed = 0; seed < 100; ++seed) {
    const std::vector<int64_t> tokens = field_of(*data.train, 0, "tokens", seed);
    const std::vector<int64_t> targets = field_of(*data.train, 0, "targets", seed);
    ASSERT_EQ(std::ranges::count(targets, 'a'), 30);
    ASSERT_EQ(data.train->target_count(0, RandomKey(seed)), 30);
    for (size_t at = 0; at < tokens.size(); ++at) {
      ASSERT_TRUE(targets[at] == 'a' || (targets[at] == -1 && tokens[at] == 'a'));
      masks += tokens[at] == 26 ? 1 : 0;
      kept += targets[at] == tokens[at] ? 1 : 0;
    }
  }
  EXPECT_NEAR(masks, 2400, 70);
  EXPECT_NEAR(kept, 300, 55);
}

TEST_F(Data, SpanCorruptionKeepsEveryTokenInTheSourceOrTheTarget) {
  job_.model = {.family = "t5", .heads = 1, .vocab = 300, .sequence = 64};
  std::string text(100, ' ');
  for (size_t at = 0; at < text.size(); ++at) {
    text[at] = static_cast<char>(28 + at);
  }
  const Opened data = open(DataFormat::text, text);
  std::set<std::vector<int64_t>> sources;
  for (int seed = 0; seed < 20; ++seed) {
    const std::vector<int64_t> tokens = *sources.insert(field_of(*data.train, 0, "tokens", seed)).first;
    const std::vector<int64_t> targets = field_of(*data.train, 0, "targets", seed);
    std::string restored;
    for (const int64_t token : std::span(tokens).first(63)) {
      if (token < 256) {
        restored += static_cast<char>(token);
        continue;
      }
      for (auto next = std::ranges::find(targets, token) + 1; *next < 256 && *next != 3; ++next) {
        restored += static_cast<char>(*next);
      }
    }
    EXPECT_EQ(restored, text.substr(0, 70));
    EXPECT_EQ(tokens.back(), 3);
    EXPECT_EQ(data.train->target_count(0, RandomKey(seed)),
              std::ssize(targets) - std::ranges::count(targets, -1));
    EXPECT_EQ(field_of(*data.train, 0, "target_tokens", seed)[1], 299);
  }
  EXPECT_EQ(sources.size(), 20);
  job_.model.vocab = 256;
  EXPECT_TRUE(refuses(DataFormat::text, text, {"4 sentinels", "raise it to 260"}));
}

TEST_F(Data, AStepWithoutTargetsHasNoLossAndNoGradient) {
  config::Job job = awkward_job("bert");
  job.model.vocab = 256;
  job.data.sources[0] = {.corpus = {DataFormat::text},
                         .train = {scratch_.write("ends", std::string(400, '\3'))},
                         .validation_fraction = 0.5};
  job.train.steps = 1;
  parallel::run_in_process(2, [&](parallel::Communicator& world) {
    runtime::Reporter silent;
    const runtime::Trainer::Outcome outcome = runtime::Trainer(job, world, silent).advance();
    EXPECT_EQ(outcome.step.targets, 0);
    EXPECT_EQ(outcome.step.loss, 0);
    EXPECT_EQ(outcome.step.grad_norm, 0);
    EXPECT_EQ(outcome.validation.value_or(runtime::Evaluation{1}).loss, 0);
  });
}

TEST_F(Data, ImagesAreCroppedAndFlippedByTheirKeyInTrainingOnly) {
  job_.model = wideresnet_model(10, 1, {.classes = 10});
  source().validation_fraction = 0.5;
  std::string record(3073, '\0');
  record[0] = 7;
  record[1 + 10 * 32 + 5] = '\xFF';
  const Opened data = open(DataFormat::cifar10, record + record);
  const auto brightest = [](const Dataset& set, int seed) {
    return set.load(0, RandomKey(seed)).at("images")[0].argmax().item<int64_t>();
  };
  std::set<int64_t> places;
  for (int seed = 0; seed < 2000; ++seed) {
    places.insert(brightest(*data.train, seed));
  }
  EXPECT_EQ(places.size(), 2 * 9 * 9);
  EXPECT_EQ(*places.begin(), 6 * 32 + 1);
  EXPECT_EQ(*places.rbegin(), 14 * 32 + 30);
  EXPECT_EQ(brightest(*data.validation, 1), 10 * 32 + 5);
  EXPECT_EQ(field_of(*data.train, 0, "labels"), std::vector<int64_t>{7});
}

Mix mix_of(const std::vector<SourceConfig>& sources) {
  return open_data(config::datasets_config({.model = awkward_model("gpt2"), .data = {.sources = sources}}),
                   {})
      .train;
}

std::vector<int64_t> samples_at(Range positions, int64_t size, bool shuffle, uint64_t seed) {
  std::vector<int64_t> cursors{positions.begin};
  std::vector<int64_t> samples;
  for (const Draw& draw : mix_of({{.samples = size}}).draw(cursors, positions.size(), shuffle, seed)) {
    samples.push_back(draw.index);
  }
  return samples;
}

TEST(Order, AMixWithoutWeightsHasEachSampleOnceInEachEpoch) {
  const Mix mix = mix_of({{.samples = 980}, {.samples = 20}, {.samples = 7}});
  std::vector<int64_t> cursors(3);
  for (int epoch = 0; epoch < 3; ++epoch) {
    std::set<std::pair<const Dataset*, int64_t>> seen;
    for (const int64_t count : {500, 507}) {
      for (const Draw& draw : mix.draw(cursors, count, true, 1)) {
        seen.emplace(draw.data, draw.index);
      }
      EXPECT_EQ(cursors[1] % 10, 0);
    }
    EXPECT_EQ(seen.size(), 1007);
  }
}

TEST(Order, AMixKeepsItsWeightsHoweverItIsCutIntoBatches) {
  const Mix mix =
      mix_of({{.samples = 7, .weight = 6}, {.samples = 500, .weight = 3}, {.samples = 40, .weight = 1}});
  std::vector<int64_t> at_once(3);
  std::vector<int64_t> in_parts(3);
  const std::vector<Draw> all = mix.draw(at_once, 1000, true, 1);
  for (size_t first = 0; first < all.size(); first += 8) {
    EXPECT_TRUE(std::ranges::equal(mix.draw(in_parts, 8, true, 1), std::span(all).subspan(first, 8)));
  }
  EXPECT_NEAR(at_once[0], 600, 2);
  EXPECT_NEAR(at_once[1], 300, 2);
  EXPECT_NEAR(at_once[2], 100, 2);
}

TEST(Order, EachEpochIsItsOwnPermutationAndBatchesCrossItsEnd) {
  const std::vector<int64_t> in_order = samples_at({0, 50}, 50, false, 1);
  const std::vector<int64_t> first = samples_at({0, 50}, 50, true, 1);
  const std::vector<int64_t> second = samples_at({50, 100}, 50, true, 1);
  EXPECT_TRUE(std::ranges::is_sorted(in_order));
  EXPECT_TRUE(std::ranges::is_permutation(first, in_order));
  EXPECT_TRUE(std::ranges::is_permutation(second, in_order));
  EXPECT_NE(first, second);
  EXPECT_NE(first, samples_at({0, 50}, 50, true, 2));
  EXPECT_EQ(samples_at({49, 51}, 50, true, 1), (std::vector{first.back(), second.front()}));
}

}  // namespace
}  // namespace braid::data

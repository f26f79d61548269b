// A job's data for sequence classification.
#include <set>

#include "data/datasets/job_data.h"
#include "helpers.h"

namespace braid::data {
namespace {

class TextClasses : public testing::Test {
 protected:
  SourceConfig& source(size_t index = 0) { return config_.data.sources.at(index); }

  void give(const std::string& records, size_t index = 0) {
    source(index).corpus.format = DataFormat::jsonl;
    source(index).train = {scratch_.write(fmt::format("{}.jsonl", index), records)};
  }

  static std::string records(int count, int label) {
    std::string text;
    for (int index = 0; index < count; ++index) {
      text += fmt::format("{{\"text\": \"ab\", \"label\": {}}}\n", label);
    }
    return text;
  }

  static std::vector<int64_t> field(const Dataset& data, int64_t sample, const char* name) {
    const at::Tensor values = data.load(sample, {}).at(name);
    return {values.const_data_ptr<int64_t>(), values.const_data_ptr<int64_t>() + values.numel()};
  }

  Scratch scratch_;
  DatasetsConfig config_{
      .data = {.cache = scratch_ / "cache"},
      .model = {.task = Task::text_classes, .vocab = 256, .sequence = 4, .pad_token = 7, .classes = 3}};
};

TEST_F(TextClasses, ASampleIsPaddedOnTheRightAndHasOneTarget) {
  give(records(1, 2));
  const JobData data = open_data(config_, {});
  const Dataset& train = *data.train.sources[0].data;
  EXPECT_EQ(field(train, 0, "tokens"), (std::vector<int64_t>{'a', 'b', 7, 7}));
  const Values sample = train.load(0, {});
  EXPECT_EQ(sample.at("length").dim() + sample.at("labels").dim(), 0);
  EXPECT_EQ(sample.at("length").item<int64_t>(), 2);
  EXPECT_EQ(sample.at("labels").item<int64_t>(), 2);
  EXPECT_EQ(train.target_count(0, {}), 1);
  EXPECT_EQ(train.lengths(0, {}).targets, 1);
}

TEST_F(TextClasses, TheFingerprintCoversTheLabels) {
  const auto fingerprint = [&](int label) {
    give(records(2, label) + std::string(label, '\n'));
    return open_data(config_, {}).train.sources[0].data->fingerprint();
  };
  EXPECT_NE(fingerprint(0), fingerprint(1));
}

TEST_F(TextClasses, AValidationPartOfOneClassIsWarnedOf) {
  config_.data.sources.resize(2);
  give(records(20, 0) + records(60, 1));
  give(records(1, 2), 1);
  source().validation_fraction = 0.25;
  const JobData data = open_data(config_, {});
  EXPECT_EQ(data.train.size(), 61);
  EXPECT_EQ(data.validation.at(0)->size(), 20);
  ASSERT_EQ(data.warnings.size(), 1);
  EXPECT_NE(data.warnings[0].find("validation part"), std::string::npos);
}

TEST_F(TextClasses, SyntheticSamplesVaryInLengthAndClassAndHaveNoPadTokenWithin) {
  config_.model.vocab = 8;
  const JobData data = open_data(config_, {});
  const Dataset& train = *data.train.sources[0].data;
  std::set<int64_t> lengths;
  std::set<int64_t> labels;
  for (int64_t index = 0; index < 50; ++index) {
    const int64_t length = field(train, index, "length").at(0);
    const std::vector<int64_t> tokens = field(train, index, "tokens");
    EXPECT_EQ(std::ranges::find(tokens, 7) - tokens.begin(), length);
    lengths.insert(length);
    labels.insert(field(train, index, "labels").at(0));
  }
  EXPECT_EQ(lengths, (std::set<int64_t>{2, 3, 4}));
  EXPECT_EQ(labels, (std::set<int64_t>{0, 1, 2}));
}

}  // namespace
}  // namespace braid::data

#include "runtime/data/dataset.h"

#include <algorithm>

#include "helpers.h"

namespace braid {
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

std::vector<int64_t> field_of(const Dataset& data, int64_t sample, const char* name) {
  const at::Tensor field = data.load({&sample, 1}).at(name);
  return {field.const_data_ptr<int64_t>(), field.const_data_ptr<int64_t>() + field.numel()};
}

class Data : public testing::Test {
 protected:
  Datasets open(DataFormat format, const std::string& content) {
    job_.data.format = format;
    job_.data.train = scratch_.write("corpus", content);
    return open_datasets(job_, {});
  }

  testing::AssertionResult refuses(DataFormat format, const std::string& content,
                                   std::initializer_list<std::string> words) {
    return fails_with(ExitStatus::bad_input, words, [&] { open(format, content); });
  }

  Scratch scratch_;
  Job job_{.model = {.vocab = 1000, .sequence = 3}};
};

TEST_F(Data, SamplesAreWindowsThatPredictTheNextByte) {
  const Datasets data = open(DataFormat::text, "abcdef\xFFhi");
  ASSERT_EQ(data.train->size(), 2);
  EXPECT_EQ(field_of(*data.train, 1, "tokens"), (std::vector<int64_t>{'d', 'e', 'f'}));
  EXPECT_EQ(field_of(*data.train, 1, "targets"), (std::vector<int64_t>{'e', 'f', 255}));
  EXPECT_FALSE(data.validation);
}

TEST_F(Data, ValidationIsHeldOutAtTheEnd) {
  job_.data.validation_fraction = 0.25;
  const Datasets data = open(DataFormat::text, "abcdefghijklmnop");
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
  job_.data.dtype = "uint16";
  EXPECT_EQ(field_of(*open(DataFormat::tokens, tokens).train, 0, "tokens"),
            (std::vector<int64_t>{1, 999, 3}));
  EXPECT_TRUE(refuses(DataFormat::tokens, tokens + "x", {"9 bytes"}));
}

TEST_F(Data, AStrayTokenIsFoundBeforeTraining) {
  job_.data.dtype = "int32";
  EXPECT_TRUE(refuses(DataFormat::tokens, bytes_of<int32_t>({1, 2, 3, 4, 1000}),
                      {"token 1000 at position 4", "model.vocab"}));
  EXPECT_TRUE(refuses(DataFormat::tokens, bytes_of<int32_t>({1, -1, 3, 4}), {"token -1"}));
  job_.model.vocab = 100;
  EXPECT_TRUE(refuses(DataFormat::text, "abcd", {"token 100 at position 3", "256"}));
}

TEST_F(Data, TooLittleIsRefused) {
  EXPECT_TRUE(refuses(DataFormat::text, "", {"corpus is too short", "0 tokens"}));
  EXPECT_TRUE(refuses(DataFormat::text, "abc", {"too short", "= 4"}));
  job_.data.validation_fraction = 0.1;
  EXPECT_TRUE(refuses(DataFormat::text, "abcdefghij", {"the validation part", "raise data.validation"}));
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
}  // namespace braid

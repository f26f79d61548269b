#include "fixture.h"

namespace braid::data {
namespace {

using namespace std::string_literals;

const std::string prose = "It was the best of times, it was the worst of times.\n\n";

class Files : public CorpusTest {
 protected:
  Files() { config_.format = DataFormat::text; }
};

TEST_F(Files, MatchesAreTakenInOrderOfNameAndReadAsOne) {
  write("b.txt", "de");
  write("a.txt", "abc");
  write(".hidden.txt", "no");
  write("last", "\xFF");
  const Corpus corpus = open_corpus({folder_ / "*.txt", folder_ / "last"}, config_, recipe_);
  EXPECT_EQ(text_of(corpus), "abcde\xFF");
  Ids middle(2);
  corpus.tokens->read(2, middle);
  EXPECT_EQ(middle, (Ids{'c', 'd'}));
  EXPECT_FALSE(corpus.has_unchecked_ids);
  EXPECT_TRUE(is_absent(recipe_.cache));
}

TEST_F(Files, ANameThatExistsIsNotAPattern) {
  write("run[1]/a[1].txt", "typed");
  write("run[1]/a1.txt", "matched");
  EXPECT_EQ(text_of(open("run[1]/a[1].txt")), "typed");
  EXPECT_EQ(text_of(open("run[1]/a?.txt")), "matched");
}

TEST_F(Files, WhatIsNoFileIsRefused) {
  write("books/a.txt", "a");
  EXPECT_TRUE(fails({"no file matches", "*.bin"}, [&] { open("*.bin"); }));
  EXPECT_TRUE(fails({"absent.txt: No such file"}, [&] { open("absent.txt"); }));
  EXPECT_TRUE(fails({"is a folder", "books/*.txt"}, [&] { open("books"); }));
  EXPECT_TRUE(fails({"has **"}, [&] { open("**/a.txt"); }));
  EXPECT_TRUE(refuses("", {"data is too short", "empty"}));
}

TEST_F(Files, ShardsKeepNoDescriptors) {
  for (int shard = 1000; shard < 2200; ++shard) {
    write("shard" + std::to_string(shard), "ab");
  }
  const size_t before = names_in("/proc/self/fd").size();
  const Corpus corpus = open("shard*");
  EXPECT_EQ(names_in("/proc/self/fd").size(), before);
  EXPECT_EQ(text_of(corpus), repeated("ab", 1200));
}

TEST_F(Files, OtherKindsOfFileAreNamedInEveryFormat) {
  const std::string noise = repeated("\xF3\xE9\x01", 33);
  const std::vector<std::array<std::string, 2>> cases = {
      {"\x1F\x8B\x08\0\0\0\0\0\0\3"s + noise, "gunzip"},
      {"\x28\xB5\x2F\xFD" + noise, "unzstd"},
      {"\x80\2}q\1(U" + noise + "u.", "pickle"},
      {"\x93NUMPY\1\0v\0{'descr': '<u2'}"s + noise, "NumPy"},
      {"PK\3\4" + noise + "PK\5\6", "torch.save"},
      {"PAR1\x15" + noise + "PAR1", "Parquet"},
      {"ARROW1\0\0"s + noise + "ARROW1", "Arrow"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"},
      {"\xFF\xFEh\0e\0l\0l\0o\0"s, "UTF-16"}};
  config_.dtype = "uint16";
  for (const DataFormat format :
       {DataFormat::text, DataFormat::jsonl, DataFormat::tokens, DataFormat::cifar10, DataFormat::cifar100}) {
    config_.format = format;
    for (const auto& [content, word] : cases) {
      // Those that the format reads are damaged.
      const bool is_decoded = word == "gunzip" || word == "unzstd" || word == "UTF-16";
      const bool is_read = (is_decoded && (format == DataFormat::text || has_records(format))) ||
                           (has_records(format) && (word == "Parquet" || word == "Arrow"));
      if (!is_read) {
        EXPECT_TRUE(refuses(content, {"/data is", word}));
      } else if (word != "UTF-16") {
        EXPECT_TRUE(refuses(content, {"/data: ", "damaged"}));
      }
    }
  }
  EXPECT_TRUE(refuses(cases[2][0], {"cifar-100-binary.tar.gz"}));
}

TEST_F(Files, AChanceResemblanceToAnotherFormatIsNotRefused) {
  for (const std::string& text :
       {"PAR1 is a gene"s, "\x1F\x8B and so on"s, "\x80\2 dots."s, "PK is short"s}) {
    EXPECT_EQ(text_of(open_with(text)), text);
  }
  config_ = {.format = DataFormat::tokens, .dtype = "uint16"};
  recipe_.vocab = 65536;
  for (const std::string& ids : {"\x1F\x8B\x08\0\0\0\0\0\0\3"s, "\x28\xB5\x2F\xFD\0\0\0\0\0\0"s,
                                 "PK\3\4\0\0\0\0\0\0"s, "\xFF\xFEh\0e\0l\0l\0"s, "\x80\2}q\1(U\0u."s}) {
    EXPECT_EQ(open_with(ids).tokens->size(), 5);
  }
}

class TokenFiles : public CorpusTest {
 protected:
  TokenFiles() { config_.format = DataFormat::tokens; }

  static std::string header(int32_t magic, int32_t version, int32_t count) {
    return bytes_of({magic, version, count}) + std::string(1012, '\0');
  }
};

TEST_F(TokenFiles, ANarrowerTypeThanTheFilesIsRefusedWithTheLikelyOne) {
  config_.dtype = "uint16";
  EXPECT_TRUE(refuses(repeated(bytes_of<uint32_t>({7, 900, 70'000, 0}), 10), {R"(most likely "uint32")"}));
  EXPECT_TRUE(refuses(repeated(bytes_of<int64_t>({7, 900, 1, 0}), 10), {R"(most likely "int64")"}));
  EXPECT_EQ(open_with(repeated(bytes_of<uint16_t>({3, 0, 2, 1}), 20)).tokens->size(), 80);
  EXPECT_TRUE(
      refuses(header(20240520, 2, 2) + bytes_of<uint32_t>({1, 2}), {"version 2", "most likely uint32"}));
}

TEST_F(TokenFiles, AHeaderGivesTheTypeAndTheCount) {
  const std::string tokens = bytes_of<uint16_t>({1, 999, 3});
  EXPECT_EQ(ids_of(open_with(header(20240520, 1, 3) + tokens)), (Ids{1, 999, 3}));
  EXPECT_EQ(ids_of(open_with(header(20240801, 7, 1) + bytes_of<uint32_t>({7}))), Ids{7});
  EXPECT_TRUE(refuses(header(20240520, 1, 4) + tokens, {"holds 3 tokens", "says 4"}));
  EXPECT_TRUE(refuses(header(20240520, 1, 4).substr(0, 100), {"cut short", "byte 100"}));
  config_.dtype = "int32";
  EXPECT_TRUE(refuses(header(20240520, 1, 3) + tokens, {"data.dtype is int32", "says uint16"}));
}

TEST_F(TokenFiles, BareIdsNeedTheirType) {
  const std::string tokens = bytes_of<int32_t>({1, 2, 999});
  EXPECT_TRUE(refuses(tokens, {"no header", "data.dtype"}));
  EXPECT_TRUE(refuses(prose, {"is text", R"(data.format = "text")"}));
  config_.dtype = "int32";
  EXPECT_EQ(ids_of(open_with(tokens)), (Ids{1, 2, 999}));
  EXPECT_TRUE(open("data").has_unchecked_ids);
  EXPECT_TRUE(refuses(tokens + "x", {"13 bytes"}));
  EXPECT_TRUE(refuses(bytes_of<int32_t>({1, 1000}), {"token 1000 at position 1", "model.vocab"}));
  EXPECT_TRUE(refuses(bytes_of<int32_t>({-1}), {"token -1"}));
  write("data.idx", "MMIDIDX");
  EXPECT_TRUE(refuses(tokens, {"data.idx", R"(format = "megatron")"}));
}

TEST_F(TokenFiles, TextIsNoticedAlthoughItsIdsWouldFit) {
  config_.dtype = "uint16";
  recipe_.vocab = 50257;
  EXPECT_TRUE(refuses(prose, {"is text"}));
  config_.dtype = "uint8";
  EXPECT_EQ(text_of(open_with(prose)), prose);
}

class Megatron : public CorpusTest {
 protected:
  Megatron() { config_.format = DataFormat::megatron; }

  /// For sequences of one token each.
  static std::string index(char type_code, int64_t id_bytes, int64_t count) {
    std::string text = "MMIDIDX\0\0"s + bytes_of<int64_t>({1}) + type_code + bytes_of<int64_t>({count, 2});
    for (int64_t sequence = 0; sequence < count; ++sequence) {
      text += bytes_of<int32_t>({1});
    }
    for (int64_t sequence = 0; sequence < count; ++sequence) {
      text += bytes_of({sequence * id_bytes});
    }
    return text + bytes_of<int64_t>({0, count});
  }

  template <class Id>
  Ids read_as(char type_code) const {
    write("a.idx", index(type_code, sizeof(Id), 3));
    write("a.bin", bytes_of<Id>({5, 127, 0}));
    return ids_of(open("a"));
  }
};

TEST_F(Megatron, EveryTypeOfIntegerIsRead) {
  for (const Ids& ids : {read_as<uint8_t>(1), read_as<int8_t>(2), read_as<int16_t>(3), read_as<int32_t>(4),
                         read_as<int64_t>(5), read_as<uint16_t>(8), read_as<uint32_t>(9)}) {
    EXPECT_EQ(ids, (Ids{5, 127, 0}));
  }
  EXPECT_TRUE(fails({"type code 7"}, [&] { read_as<float>(7); }));
}

TEST_F(Megatron, APairIsReadOnceHoweverItIsNamed) {
  write("v1.0.idx", index(1, 1, 200));
  write("v1.0.bin", repeated("ab", 100));
  for (const char* name : {"v1.0", "v1.0.bin", "v1.0.idx", "v*", "v1.?", "*.bin", "v1.0.*"}) {
    EXPECT_EQ(text_of(open(name)), repeated("ab", 100)) << name;
  }
  write("v2.bin", "ab");
  EXPECT_TRUE(fails({"v2.idx does not exist", R"("tokens")"}, [&] { open("v*"); }));
}

TEST_F(Megatron, AnIndexThatIsCutOrDisagreesIsRefused) {
  const std::string whole = index(8, 2, 3);
  write("a.bin", "123456");
  for (size_t length = 0; length < whole.size(); ++length) {
    write("a.idx", whole.substr(0, length));
    EXPECT_TRUE(fails({"a.idx", "cut short"}, [&] { open("a"); })) << length;
  }
  write("a.idx", index(8, 4, 3));
  EXPECT_TRUE(fails({"sequence 1", "byte 4"}, [&] { open("a"); }));
  write("a.idx", index(8, 2, 4));
  EXPECT_TRUE(fails({"a.bin holds 6 bytes", "says 8"}, [&] { open("a"); }));
}

class Cifar : public CorpusTest {
 protected:
  static std::string record(const std::string& labels, char pixel) {
    return labels + std::string(Images::bytes - 1, pixel) + '!';
  }

  std::array<uint8_t, Images::bytes> pixels_{};
};

TEST_F(Cifar, ShardsGiveLabelsAndPlanes) {
  config_.format = DataFormat::cifar10;
  write("data_batch_1.bin", record("\3", 'a') + record("\11", 'b'));
  write("data_batch_2.bin", record("\7", 'c') + record("\12", 'd'));
  const auto images = open("data_batch_*.bin").images;
  EXPECT_EQ(images->size(), 4);
  EXPECT_EQ(images->classes(), 10);
  EXPECT_EQ(images->read(2, pixels_), 7);
  EXPECT_EQ(pixels_.front(), 'c');
  EXPECT_EQ(pixels_.back(), '!');
  EXPECT_TRUE(fails({"data_batch_2.bin", "label 10 at byte 3073"}, [&] { images->read(3, pixels_); }));
  EXPECT_TRUE(fails({"is a folder", "data_batch_*.bin"}, [&] { open("."); }));
}

TEST_F(Cifar, Cifar100HasFineAndCoarseLabels) {
  config_.format = DataFormat::cifar100;
  EXPECT_EQ(open_with(record("\23\143", 'a')).images->read(0, pixels_), 99);
  EXPECT_EQ(pixels_.front(), 'a');
  config_.coarse_labels = true;
  EXPECT_EQ(open("data").images->read(0, pixels_), 19);
  EXPECT_EQ(open("data").images->classes(), 20);
}

TEST_F(Cifar, TheWrongDatasetOrATruncatedFileIsRefused) {
  config_.format = DataFormat::cifar10;
  EXPECT_TRUE(refuses(record("\1\2", 'a'), {"CIFAR-100's records", R"(set it to "cifar100")"}));
  EXPECT_TRUE(refuses(record("\1", 'a') + "\1ab", {"byte 3,076", "image 1"}));
  config_.format = DataFormat::cifar100;
  EXPECT_TRUE(refuses(record("\1", 'a'), {"CIFAR-10's records", R"(set it to "cifar10")"}));
}

}  // namespace
}  // namespace braid::data

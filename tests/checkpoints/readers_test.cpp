#include "checkpoints/format/manifest.h"
#include "checkpoints/format/safetensors.h"
#include "helpers.h"
#include "support/checksum.h"

namespace braid::checkpoints {
namespace {

Manifest small_manifest() {
  return {.id = "0123",
          .progress = {.step = 4,
                       .updates = 3,
                       .cursors = {40, 9},
                       .seed = 5,
                       .loss_scale = parallel::LossScale{8, 2}},
          .precision = "fp16",
          .job = {{"optimizer.lr", "0.1"}},
          .sources = {{"books", 100, "a"}, {"code", 50, "b"}},
          .fields = {"weights"},
          .shapes = {{"w", {2, 4}}},
          .shards = {{shard_name(0), 100, "x", {{"w", {{0, 2}, {0, 2}}}}},
                     {shard_name(1), 100, "y", {{"w", {{0, 2}, {2, 4}}}}}}};
}

// It stores the frozen "w", and refers to "base".
Manifest frozen_manifest() {
  Manifest manifest = small_manifest();
  manifest.fields = {"weights", "momentum"};
  manifest.shapes["base"] = {3};
  manifest.frozen = {{.kind = FrozenSource::Kind::shards, .parameters = {"w"}},
                     {.kind = FrozenSource::Kind::model_folder,
                      .parameters = {"base"},
                      .path = "/model",
                      .hub_name = "our/model@1",
                      .fingerprint = "f"}};
  return manifest;
}

// With a checksum that is right for the result.
testing::AssertionResult refuses_edit(const std::string& from, const std::string& to,
                                      const std::string& words, const Manifest& manifest = small_manifest()) {
  std::string text = to_json(manifest);
  text = "{" + text.substr(text.find(',') + 1);
  text.replace(text.find(from), from.size(), to);
  return fails_with(ExitStatus::bad_input, {"here.json", words},
                    [&] { parse_manifest(with_checksum(text), "here.json"); });
}

TEST(Checksum, IsThatOfXxh128sum) { EXPECT_EQ(checksum_of(""), "99aa06d3014798d86001c324468d497f"); }

TEST(Manifest, ReadsBackWithACursorForEachSource) {
  const std::string text = to_json(small_manifest());
  const Manifest read = parse_manifest(text, "");
  EXPECT_EQ(read.progress, small_manifest().progress);
  EXPECT_EQ(read.sources, small_manifest().sources);
  EXPECT_EQ(to_json(read), text);
}

TEST(Manifest, OnlyOneWithFrozenWeightsNeedsFormat2) {
  EXPECT_EQ(JsonValue::parse(to_json(small_manifest()))["format"].integer(), 1);
  const std::string text = to_json(frozen_manifest());
  EXPECT_EQ(JsonValue::parse(text)["format"].integer(), 2);
  const Manifest read = parse_manifest(text, "");
  EXPECT_EQ(to_json(read), text);
  EXPECT_EQ(read.frozen.at(1).hub_name, "our/model@1");
  EXPECT_EQ(read.stored_fields("w"), 1U);
  EXPECT_EQ(read.stored_fields("base"), 0U);
}

TEST(Manifest, EachFrozenParameterHasOneSource) {
  const Manifest frozen = frozen_manifest();
  EXPECT_TRUE(refuses_edit(R"(["base"])", R"(["base","w"])", "several sources", frozen));
  EXPECT_TRUE(refuses_edit(R"(["base"])", R"(["base","other"])", "no shape", frozen));
  EXPECT_TRUE(refuses_edit(R"(["base"])", "[]", "exactly once", frozen));
  EXPECT_TRUE(refuses_edit(R"("source":"shards")", R"("source":"seed")", "do not match", frozen));
  EXPECT_TRUE(refuses_edit("model_folder", "elsewhere", "not a source", frozen));
}

TEST(Manifest, EveryFlippedBitAndEveryCutIsNoticed) {
  const std::string text = to_json(small_manifest());
  for (size_t at = 0; at < text.size(); ++at) {
    EXPECT_THROW(parse_manifest(text.substr(0, at), ""), Error);
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = text;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      EXPECT_THROW(parse_manifest(flipped, ""), Error) << flipped;
    }
  }
}

TEST(Manifest, ANewerFormatIsRefusedByNameWhateverElseItHolds) {
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"format 3", "newer"},
                         [] { parse_manifest(R"({"format": 3})", ""); }));
}

TEST(Manifest, NoShardNameLeadsOutOfTheFolder) {
  for (const char* name : {"../shard-00000.safetensors", "/etc/passwd", "..", "", "manifest.json",
                           R"(shard-00000.safetensors\u0000)", "shard-00000.safetensors/../x"}) {
    EXPECT_TRUE(refuses_edit("shard-00000.safetensors", name, "out of the folder")) << name;
  }
  EXPECT_TRUE(refuses_edit("shard-00001", "shard-00000", "twice"));
}

TEST(Manifest, PiecesMustHoldEachElementOnce) {
  EXPECT_TRUE(refuses_edit(R"("columns":[2,4])", R"("columns":[0,2])", "exactly once"));
  EXPECT_TRUE(refuses_edit(R"("columns":[2,4])", R"("columns":[1,3])", "exactly once"));
  EXPECT_TRUE(refuses_edit(R"("columns":[2,4])", R"("columns":[2,3])", "exactly once"));
  EXPECT_TRUE(refuses_edit(R"("parameter":"w")", R"("parameter":"v")", "exactly once"));
}

TEST(Manifest, KeepsItsLimits) {
  EXPECT_TRUE(refuses_edit(R"("step":4)", R"("step":-4)", "whole number"));
  EXPECT_TRUE(refuses_edit(R"("step":4)", R"("step":1e300)", "whole number"));
  EXPECT_TRUE(refuses_edit(R"("w":[2,4])", R"("w":[4294967296,4294967296])", "whole number"));
  EXPECT_TRUE(refuses_edit(R"("step":4)", R"("step":)" + std::string(100'000, '['), "levels deep"));
  const Scratch scratch;
  std::filesystem::resize_file(scratch.write("huge", ""), 100'000'001);
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"at most 100000000"},
                         [&] { read_manifest_text(scratch / "huge"); }));
}

TEST(Safetensors, ReadsAnAreaIntoRowsThatLieApart) {
  const Scratch scratch;
  const std::vector<float> values{0, 1, 2, 3, 4, 5};
  const SafetensorsReader reader(
      scratch.write("file", safetensors_header({{"m", {Precision::fp32, {2, 3}}}}, {}) +
                                std::string(reinterpret_cast<const char*>(values.data()), 24)));
  std::vector<float> out(6, -1);
  reader.read(reader.entry("m", {2, 3}), {{0, 2}, {1, 3}}, reinterpret_cast<std::byte*>(out.data()), 4);
  EXPECT_EQ(out, (std::vector<float>{1, 2, -1, -1, 4, 5}));
}

TEST(Safetensors, RefusesDataOrAHeaderThatLiesOutsideTheFile) {
  const Scratch scratch;
  const auto refuses = [&](const std::string& content, const char* words) {
    return fails_with(ExitStatus::bad_input, {words},
                      [&] { SafetensorsReader(scratch.write("file", content)); });
  };
  const std::string header = safetensors_header({{"m", {Precision::fp64, {2, 3}}}}, {});
  EXPECT_TRUE(refuses(header + std::string(47, 'x'), "cut short"));
  EXPECT_TRUE(refuses(header.substr(0, 20), "length of a header"));
  EXPECT_TRUE(refuses(std::string(64, '\xff'), "length of a header"));
}

}  // namespace
}  // namespace braid::checkpoints

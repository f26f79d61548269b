// Reads the manifests in format-1/, which are what users have on disk. They must never be regenerated.
#include "checkpoints/format/migration.h"

#include "checkpoints/format/manifest.h"
#include "helpers.h"

namespace braid::checkpoints {
namespace {

std::string format_1_manifest(const std::string& folder) {
  return read_bytes(std::filesystem::path(BRAID_SOURCE_DIR) / "tests/checkpoints/format-1" / folder /
                    manifest_name);
}

TEST(Migration, KeysThatFormat1GainedLaterGetTheValuesThatTheirAbsenceMeant) {
  const Manifest manifest = parse_manifest(format_1_manifest("step-00000003"), "");
  EXPECT_EQ(manifest.progress.step, 3);
  EXPECT_EQ(manifest.run.id, "");
  EXPECT_TRUE(manifest.run.adopted.empty() && manifest.run.branches.empty());
  EXPECT_EQ(manifest.readers, 1);
  EXPECT_EQ(manifest.base_weights, "");
  EXPECT_TRUE(manifest.data_files.empty());
  EXPECT_EQ(manifest.sources.at(0).checksum, "");
  EXPECT_FALSE(manifest.is_node_local);
  EXPECT_FALSE(manifest.progress.loss_scale);
  EXPECT_EQ(manifest.loss_trend.steps, 0);
  EXPECT_EQ(manifest.loss_trend.lowest, parallel::LossTrend().lowest);
}

TEST(Migration, AnOldManifestIsWrittenBackUnchanged) {
  for (const char* folder : {"step-00000003", "chats/step-00000002"}) {
    const std::string text = format_1_manifest(folder);
    EXPECT_EQ(to_json(parse_manifest(text, "")), text) << folder;
  }
}

TEST(Migration, NodeLocalStorageIsInferredFromTheJob) {
  const std::string text = format_1_manifest("node-local/b/step-00000003");
  ASSERT_FALSE(JsonValue::parse(text).has("node_local"));
  EXPECT_TRUE(parse_manifest(text, "").is_node_local);
}

TEST(Migration, StoredValuesAreKeptAndASecondUpgradeChangesNothing) {
  const JsonValue upgraded = upgrade_manifest(JsonValue::parse(
      R"({"format": 1, "readers": 2, "node_local": true, "sources": [{"checksum": "abc"}, {}]})"));
  EXPECT_EQ(upgraded["readers"].integer(), 2);
  EXPECT_TRUE(upgraded["node_local"].boolean());
  EXPECT_EQ(upgraded["sources"].dump(), R"([{"checksum":"abc"},{"checksum":""}])");
  EXPECT_EQ(upgrade_manifest(upgraded).dump(), upgraded.dump());
}

TEST(Migration, AFormatThatNeverExistedIsDamage) {
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"here.json is damaged", "format is 0"},
                         [] { parse_manifest(with_checksum(R"({"format": 0})"), "here.json"); }));
}

}  // namespace
}  // namespace braid::checkpoints

// Objects in the bucket that tests/s3_server.py provides.
#include "checkpoints/storage/folder.h"
#include "helpers.h"
#include "support/machine.h"
#include "support/object_transfer.h"
#include "support/random.h"

namespace braid {
namespace {

class Objects : public testing::Test {
 protected:
  static std::string noise(int64_t bytes) {
    std::string text(bytes, ' ');
    for (size_t at = 0; at < text.size(); at += 61) {
      text[at] = static_cast<char>(RandomKey(1).word(at));
    }
    return text;
  }

  void write(const std::string& key, std::string_view content) const {
    ObjectWriter writer(folder_ / key, std::ssize(content));
    for (std::string_view rest = content; !rest.empty();) {
      const std::string_view piece = rest.substr(0, 1 + RandomKey(rest.size()).below(5 * mebibyte));
      writer.write(std::as_bytes(std::span(piece)));
      rest.remove_prefix(piece.size());
    }
    writer.finish();
  }

  std::filesystem::path folder_ =
      environment_variable("BRAID_TEST_BUCKET").value_or("s3://set BRAID_TEST_BUCKET") + "/" + random_id();
};

TEST_F(Objects, AreWrittenWholeAtEverySizeAroundAPartAndNeverReplaced) {
  for (const int64_t size : {int64_t{0}, int64_t{1}, part_bytes, part_bytes + 1, 10 * part_bytes}) {
    const std::string content = noise(size);
    const std::string key = std::to_string(size);
    write(key, content);
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"another writer"},
                           [&] { write(key, std::string(std::min(size, part_bytes + 1), '?')); }));
    copy_object(folder_ / key, size, folder_ / "copy");
    EXPECT_TRUE(read_bytes(folder_ / "copy") == content) << size;
  }
  EXPECT_TRUE(object_store().uploads_in(folder_).empty());
}

TEST_F(Objects, AnyAnnouncedRangesReadAsTheContent) {
  const std::string content = noise(2 * part_bytes + 12345);
  write("object", content);
  for (int trial = 0; trial < 6; ++trial) {
    ObjectReader reader(folder_ / "object");
    reader.check_with({.block_bytes = int64_t{1} << (trial * 4)});
    std::vector<Range> ranges;
    for (int index = 0; index < 8; ++index) {
      const RandomKey key = RandomKey(trial).with(index);
      // Some follow the last one closely, and others go back.
      const int64_t near = ranges.empty() ? 0 : ranges.back().end + key.with(3).below(1000);
      const int64_t start = (index % 2 == 0 ? key.below(std::ssize(content)) : near) % std::ssize(content);
      const int64_t size = 1 + key.with(1).below(int64_t{2} << key.with(2).below(24));
      reader.will_read(ranges.emplace_back(start, std::min(start + size, std::ssize(content))));
    }
    for (const Range range : ranges) {
      ASSERT_TRUE(bytes_at(reader, range.begin, range.size()) == content.substr(range.begin, range.size()))
          << trial;
    }
  }
}

TEST_F(Objects, AReaderNeverMixesTwoVersions) {
  write("object", "first");
  const ObjectReader reader(folder_ / "object");
  object_store().put(folder_ / "object", "other", std::nullopt);
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"replaced or deleted"}, [&] { bytes_at(reader, 0, 5); }));
}

TEST_F(Objects, ANewWriterAbortsOnlyItsOwnFoldersUploadsAndDeletesOnlyDrafts) {
  for (const char* key :
       {"step-00000001/shard-00000.safetensors", "other-job/step-00000001/shard-00000.safetensors"}) {
    object_store().begin_upload(folder_ / key);
  }
  for (const char* key : {"step-00000002/shard-00000.safetensors", "step-00000003/shard-00000.safetensors",
                          "step-by-step/keep"}) {
    write(key, "content");
  }
  write(".writer", R"({"state": "released", "draft": "step-00000002"})");
  std::vector<std::string> notes;
  checkpoints::open_folder(folder_,
                           {.job = "job", .notify = [&](const std::string& note) { notes.push_back(note); }});
  ASSERT_EQ(notes.size(), 1);
  EXPECT_NE(notes.front().find("step-00000003 is ignored"), std::string::npos);
  const std::vector<Upload> left = object_store().uploads_in(folder_);
  ASSERT_EQ(left.size(), 1);
  EXPECT_EQ(left.front().url, folder_ / "other-job/step-00000001/shard-00000.safetensors");
  EXPECT_EQ(names_in(folder_),
            (std::vector<std::string>{".probe", ".writer", "step-00000003", "step-by-step"}));
}

TEST_F(Objects, ADraftThatWasNeverCommittedIsDeletedByTheNextWriter) {
  const std::filesystem::path draft =
      checkpoints::open_folder(folder_, {"first"})->begin_draft("step-00000001");
  write("step-00000001/shard-00000.safetensors", "content");
  checkpoints::open_folder(folder_, {"second"});
  EXPECT_TRUE(is_absent(folder_ / draft));
}

TEST_F(Objects, ADamagedLeaseExpiresAndDeletesNothing) {
  write("data/file", "content");
  for (const char* lease :
       {"", "[1", R"({"discarded": "data", "draft": "data", "retired": [1], "process": 1e99})",
        R"({"discarded": "..", "upload_id": 7, "retired": 3})"}) {
    object_store().put(folder_ / ".writer", lease, std::nullopt);
    checkpoints::open_folder(folder_, {.job = "job", .timeout_seconds = 0});
    EXPECT_EQ(read_bytes(folder_ / "data/file"), "content");
  }
}

TEST(ObjectName, IsNormalizedAsAPathAndNeverQuotesCredentials) {
  EXPECT_EQ(absolute_path("s3://bucket//a/./b/../c d/").native(), "s3://bucket/a/c d");
  EXPECT_EQ(absolute_path("s3://bucket/../").native(), "s3://bucket");
  for (const char* url : {"s3://", "s3:///key", "s3://host:9000/bucket"}) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"name of a bucket"}, [&] { absolute_path(url); }));
  }
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"1024"},
                         [] { absolute_path("s3://bucket/" + std::string(1025, 'k')); }));
  try {
    absolute_path("s3://id:se/cret@bucket/key");
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(std::string(error.what()).find("cret@"), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace braid

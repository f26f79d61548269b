#include <sys/resource.h>

#include <csignal>
#include <future>
#include <thread>

#include "fixture.h"
#include "support/heartbeat.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

class Cache : public CorpusTest {
 protected:
  Cache() {
    config_.format = DataFormat::jsonl;
    recipe_.tokenizer = fake_;
    write("data", R"({"text": "abc"})");
  }

  std::vector<std::string> names() const { return names_in(recipe_.cache); }
  fs::path only_file() const { return recipe_.cache / (names().size() == 1 ? names().front() : "several"); }

  /// Many blocks, of which the last has the document "last".
  void write_long_file() const {
    write("data", repeated(R"({"text": ")" + std::string(998, 'x') + "\"}\n", 1000) + R"({"text": "last"})");
  }
  static constexpr int64_t long_file_tokens = 1'000'006;
};

TEST_F(Cache, OnlyWhatMattersMakesAnotherEntry) {
  open("data");
  fs::create_symlink(folder_ / "data", folder_ / "link");
  recipe_.sequence = 7;
  recipe_.vocab = 500;
  config_.overlong = Overlong::drop;
  EXPECT_EQ(text_of(open("link")), "<abc$");
  EXPECT_EQ(fake_->calls, 1);
  EXPECT_EQ(only_file().extension(), ".tokens");
  fake_->first_id = 1;
  EXPECT_EQ(text_of(open("data")), "<bcd$");
}

TEST_F(Cache, AnEditIsSeenThoughSizeAndTimeAreKept) {
  open("data");
  const auto time = fs::last_write_time(folder_ / "data");
  fs::last_write_time(write("data", R"({"text": "xyz"})"), time);
  EXPECT_EQ(text_of(open("data")), "<xyz$");
}

TEST_F(Cache, IdsTakeTwoBytesWhereTheyFit) {
  write_long_file();
  recipe_.vocab = 100'000;
  for (const auto& [first_id, id_bytes] : {std::pair{65536 - 256, 2}, {70'000, 4}}) {
    remove_tree(recipe_.cache);
    fake_->first_id = first_id;
    Ids second(1);
    open("data").tokens->read(1, second);
    EXPECT_EQ(second, Ids{first_id + 'x'});
    EXPECT_EQ(fs::file_size(only_file()) / long_file_tokens, id_bytes);
  }
}

TEST_F(Cache, ADamagedEntryIsRebuilt) {
  config_.pack = false;
  const std::vector<Token> tokens = open("data").examples->read(0).tokens;
  const fs::path path = only_file();
  const std::string sound = read_bytes(path);
  std::vector<std::string> damaged = {"", sound.substr(0, sound.size() - 1), sound + "x"};
  for (size_t at = 0; at < sound.size(); at += 8) {
    damaged.emplace_back(sound)[at] ^= 1;
  }
  for (const std::string& content : damaged) {
    write(path, content);
    const Corpus corpus = open("data");
    EXPECT_EQ(corpus.examples->read(0).tokens, tokens);
    ASSERT_EQ(corpus.notes.size(), 1);
    EXPECT_NE(corpus.notes[0].find("was damaged"), std::string::npos);
  }
  EXPECT_TRUE(open("data").notes.empty());
}

TEST_F(Cache, AKillLeavesNoEntryAndItsTemporaryGoes) {
  write_long_file();
  const auto die_midway = [&] {
    fake_->on_encode = [](std::string_view text) {
      if (text == "last") {
        std::raise(SIGKILL);
      }
    };
    open("data");
  };
  EXPECT_EXIT(die_midway(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(only_file().extension(), ".partial");
  open(write("other", R"({"text": "a"})"));
  EXPECT_EQ(only_file().extension(), ".tokens");

  EXPECT_EXIT(die_midway(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(open("data").tokens->size(), long_file_tokens);
  EXPECT_EQ(names().size(), 2);
}

TEST_F(Cache, AFailedWriteLeavesNothing) {
  write_long_file();
  const auto run_out_of_room = [&] {
    const rlimit limit{700'000, 700'000};
    std::signal(SIGXFSZ, SIG_IGN);
    ::setrlimit(RLIMIT_FSIZE, &limit);
    std::_Exit(fails({"cannot write", "data.cache"}, [&] { open("data"); }, ExitStatus::failed) ? 0 : 1);
  };
  EXPECT_EXIT(run_out_of_room(), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(names().empty());
}

TEST_F(Cache, AFolderThatCannotBeMadeNamesTheKey) {
  recipe_.cache = folder_ / "data" / "cache";
  EXPECT_TRUE(fails({"data/cache", "set data.cache"}, [&] { open("data"); }));
}

TEST_F(Cache, AnInputThatChangesMeanwhileIsRefused) {
  fake_->on_encode = [&](std::string_view) { write("data", R"({"text": "xyz"})"); };
  EXPECT_TRUE(fails({"data changed while"}, [&] { open("data"); }));
  EXPECT_TRUE(names().empty());
}

TEST_F(Cache, OneOpenerWorksWhileTheOthersWaitAndMarkProgress) {
  // The work is held up until the others have marked more progress than they can without waiting.
  fake_->on_encode = [](std::string_view) {
    for (const int64_t marks = current_heartbeat().marks; current_heartbeat().marks < marks + 100;) {
      std::this_thread::yield();
    }
  };
  std::vector<std::future<Corpus>> openers(6);
  for (auto& opener : openers) {
    opener = std::async(std::launch::async, [&] { return open("data"); });
  }
  for (auto& opener : openers) {
    EXPECT_EQ(text_of(opener.get()), "<abc$");
  }
  EXPECT_EQ(fake_->calls, 1);
  EXPECT_EQ(only_file().extension(), ".tokens");
}

}  // namespace
}  // namespace braid::data

#include "runtime/metrics/metrics_log.h"

#include "helpers.h"
#include "runtime/metrics/tensorboard.h"

namespace braid::runtime {
namespace {

std::string line(const std::string& event, int time, int step) {
  return fmt::format(R"({{"event":"{}","time":{},"step":{},"loss":1.5}})", event, time, step) + "\n";
}

TEST(MetricsLog, GivesTensorBoardAllTheStepsOnceItsFolderCanBeMade) {
  const Scratch scratch;
  const std::filesystem::path folder = scratch.write("tensorboard", "in the way");
  MetricsLog metrics_log(folder.parent_path(), MetricsLog::Source::here);
  EXPECT_NE(metrics_log.add(line("step", 1, 1)).value_or("").find("TensorBoard"), std::string::npos);
  EXPECT_FALSE(metrics_log.add(line("step", 2, 2)));
  std::filesystem::remove(folder);
  EXPECT_FALSE(metrics_log.add(line("step", 3, 3)));
  EXPECT_TRUE(
      read_bytes(folder / names_in(folder).at(0)).ends_with(event_records(read_bytes(metrics_log.path()))));
}

TEST(MetricsLog, TellsOfTheLatestSaveOnAnyNode) {
  const Scratch scratch;
  const std::filesystem::path folder =
      scratch.write("metrics.jsonl", line("checkpoint", 2, 10)).parent_path();
  EXPECT_EQ(last_saved_step(folder).step, 10);
  scratch.write("history.jsonl", line("checkpoint", 3, 20) + line("checkpoint", 1, 5));
  EXPECT_EQ(last_saved_step(folder).step, 20);
  scratch.write("history.jsonl", line("restart", 4, 0) + line("checkpoint", 3, 20));
  EXPECT_EQ(last_saved_step(folder).step, 0);
}

TEST(MetricsLog, KeepsTheLinesOfRunsApart) {
  const auto of_run = [](const std::string& run, std::string text) {
    return text.insert(text.size() - 2, fmt::format(R"(,"run":"{}")", run));
  };
  const Scratch scratch;
  const std::string ours = of_run("aa", line("step", 2, 7));
  const std::string all = line("step", 1, 3) + ours + of_run("bb", line("step", 3, 500));
  EXPECT_EQ(last_trained_step(scratch.write("metrics.jsonl", all).parent_path(), RunFilter{"aa"}).step, 7);
  EXPECT_EQ(RunFilter{"aa"}.apply(all), ours);
  EXPECT_EQ((RunFilter{"aa", true}.apply(all)), line("step", 1, 3) + ours);
}

}  // namespace
}  // namespace braid::runtime

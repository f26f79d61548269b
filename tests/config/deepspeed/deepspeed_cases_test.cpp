// Values that DeepSpeed's own functions have computed, from the folder that scripts/test --data names.
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "config/deepspeed/hjson.h"
#include "config/job_file.h"
#include "helpers.h"
#include "launch/hosts/hostfile.h"
#include "runtime/optimizer/lr_schedule.h"
#include "support/files.h"
#include "support/machine.h"

namespace braid::config::deepspeed {
namespace {

using Cases = nlohmann::json;

class DeepSpeedCases : public testing::Test {
 protected:
  void SetUp() override {
    const auto data = environment_variable("BRAID_TEST_DATA");
    if (!data) {
      GTEST_SKIP() << "needs scripts/test --data DIR, with deepspeed/ in DIR";
    }
    folder_ = std::filesystem::path(*data) / "deepspeed";
  }

  Cases cases(const std::string& file, const std::string& list) const {
    Cases all = Cases::parse(read_bytes(folder_ / (file + "_cases.json"))).at(list);
    EXPECT_GT(all.size(), 10);
    return all;
  }

  // Nothing if it is refused.
  static std::optional<Job> job_for(const Cases& config, int ranks, const std::string& more = "",
                                    std::vector<std::string>* notes = nullptr) {
    try {
      const JobFile file(
          JobSources{"job.toml",
                     "[model]\npreset='gpt2'\n[data]\nformat='synthetic'\n[train]\nsteps=9\n" + more,
                     "ds.json",
                     config.dump(1),
                     {}});
      const ResolvedJob resolved = file.resolve({ranks, ranks});
      if (notes != nullptr) {
        *notes = resolved.notes;
      }
      return resolved.job;
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), ExitStatus::bad_input);
      return std::nullopt;
    }
  }

  std::filesystem::path folder_;
};

TEST_F(DeepSpeedCases, Schedules) {
  for (const Cases& each : cases("lr_schedule", "cases")) {
    SCOPED_TRACE(each["name"].dump());
    const Cases config{{"train_batch_size", 1},
                       {"scheduler", each["scheduler"]},
                       {"optimizer", {{"type", "Adam"}, {"params", {{"lr", each["optimizer_lr"]}}}}}};
    const std::optional<Job> job = job_for(config, 1);
    ASSERT_EQ(job.has_value(), each["expect"].contains("lr") || each["name"] == "err_auto_unresolved");
    for (size_t index = 0; job && index < each["expect"].value("lr", Cases::array()).size(); ++index) {
      const double expected = each["expect"]["lr"][index];
      const int64_t update = each["updates"][index];
      EXPECT_NEAR(
          runtime::next_hyperparameters(job->optimizer, job->lr_schedule, {.updates = update - 1}, 9).lr,
          expected, 1e-12 * expected + 1e-18)
          << update;
    }
  }
}

TEST_F(DeepSpeedCases, Elasticity) {
  for (const Cases& each : cases("elastic_batch", "cases")) {
    SCOPED_TRACE(each["name"].dump());
    const Cases& expected = each["expect"];
    const int ranks = each["world_size"];
    std::vector<std::string> notes;
    const std::optional<Job> job =
        job_for({{"elasticity", each["elasticity"]}}, std::max(1, ranks), "", &notes);
    // Braid runs on any number of ranks, and always knows it.
    const bool is_about_ranks = expected.value("error", "") == "ElasticityIncompatibleWorldSize" ||
                                each["name"] == "cifar100_v02_no_world";
    ASSERT_EQ(job.has_value(), !expected.contains("error") || is_about_ranks);
    if (!job || is_about_ranks || each.contains("quirks")) {
      continue;
    }
    EXPECT_EQ(job->train.batch, expected["final_batch_size"]);
    const std::string counts =
        fmt::format(" on {}", fmt::join(expected["valid_gpus"].get<std::vector<int>>(), ", "));
    EXPECT_TRUE(std::ranges::any_of(notes, [&](const std::string& note) { return note.ends_with(counts); }));
    if (ranks == 0) {
      continue;
    }
    const parallel::Plan plan{.data = ranks, .micro_batch = job->parallel.micro_batch.value_or(0)};
    EXPECT_EQ(plan.micro_batch, expected["micro_batch_size"]);
    EXPECT_EQ(plan.micro_batch_count(job->train.batch), expected["gradient_accumulation_steps"]);
  }
}

TEST_F(DeepSpeedCases, BatchSizes) {
  for (Cases& each : cases("launcher_and_config", "batch_triple")) {
    SCOPED_TRACE(each.dump());
    Cases& config = each["input"];
    const int ranks = config["world_size"];
    config.erase("world_size");
    const Cases total = config.value("train_batch_size", Cases());
    const std::optional<Job> job = job_for(config, ranks, total == "auto" ? "batch=10" : "");
    if (each["expect"].contains("error")) {
      EXPECT_EQ(job ? job->train.batch : 0, total == "auto" ? 10 : total == 30 ? 30 : 0);
      continue;
    }
    const Job accepted = job.value_or(Job());
    EXPECT_EQ(accepted.train.batch, each["expect"]["train_batch_size"]);
    // With only a total, the micro-batch is the planner's.
    const parallel::Plan plan{
        .data = ranks, .micro_batch = accepted.parallel.micro_batch.value_or(accepted.train.batch / ranks)};
    EXPECT_EQ(plan.micro_batch, each["expect"]["train_micro_batch_size_per_gpu"]);
    EXPECT_EQ(plan.micro_batch_count(accepted.train.batch), each["expect"]["gradient_accumulation_steps"]);
  }
}

TEST_F(DeepSpeedCases, Hostfiles) {
  // Open MPI's forms, which Braid reads too, and DeepSpeed's faults.
  const std::map<std::pair<std::string, std::string>, Cases> otherwise = {
      {{"a", ""}, Cases::parse(R"([["a", [0]]])")},
      {{"a slots = 4", ""}, Cases::parse(R"([["a", [0, 1, 2, 3]]])")},
      {{"a slots=4\nb slots=2\n", "a"}, Cases::parse(R"([["a", [0, 1, 2, 3]]])")},
      {{"a slots=4\nb slots=2\n", "a@b:0"}, Cases::parse(R"([["a", [0, 1, 2, 3]], ["b", [0]]])")},
      {{"a slots=4\nb slots=2\n", "a:7"}, Cases::array()}};
  for (const Cases& each : cases("launcher_and_config", "hostfile")) {
    const launch::HostFilter filter{each["include"], each["exclude"]};
    if (!filter.include.empty() && !filter.exclude.empty()) {
      continue;  // The command line refuses that.
    }
    Cases found = Cases::array();
    try {
      for (launch::Host host : filter.apply(launch::parse_hostfile(each["hostfile"], "hosts"))) {
        if (host.devices.empty()) {
          host.devices.resize(host.slots);
          std::iota(host.devices.begin(), host.devices.end(), 0);
        }
        found.push_back(Cases::array({host.name, host.devices}));
      }
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), ExitStatus::bad_input);
    }
    Cases expected = Cases::array();
    for (const Cases& host : each["expect"].value("hosts", Cases::array())) {
      if (!host[1].empty()) {
        expected.push_back(host);
      }
    }
    const auto special = otherwise.find({each["hostfile"], filter.include});
    EXPECT_EQ(found, special != otherwise.end() ? special->second : expected) << each;
  }
}

TEST_F(DeepSpeedCases, Syntax) {
  for (const Cases& each : cases("launcher_and_config", "config_syntax")) {
    SCOPED_TRACE(each.dump());
    if (each["expect"].contains("error")) {
      EXPECT_TRUE(
          fails_with(ExitStatus::bad_input, {"ds.json:1:"}, [&] { parse_hjson(each["text"], "ds.json"); }));
      continue;
    }
    Cases found;
    for (const auto& entry : parse_hjson(each["text"], "ds.json")) {
      std::visit(
          [&]<class Value>(const Value& value) {
            if constexpr (!std::is_empty_v<Value>) {
              found[entry.first] = value;
            }
          },
          entry.second.value);
    }
    EXPECT_EQ(found, each["expect"]["value"]);
  }
}

}  // namespace
}  // namespace braid::config::deepspeed

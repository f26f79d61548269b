// DeepSpeed steps its scheduler after each update, and starts it at -1, so its curves come a step or two
// late.
#include <fmt/ranges.h>

#include "config/deepspeed/sections.h"
#include "config/schema/unknown_keys.h"
#include "support/text.h"

namespace braid::config::deepspeed {
namespace {

using namespace std::string_literals;

constexpr Bounds ratio{0, 1};

std::string parameter(const std::string& name) { return "scheduler.params." + name; }

// Translates a scheduler into keys of [lr_schedule], which replace all of the job file's.
class ScheduleTranslator {
 public:
  explicit ScheduleTranslator(ConfigTranslator& translator) : translator_(translator) {}

  void warmup() {
    const double lowest_lr = rate("warmup_min_lr", "start_lr", 0);
    put_peak("warmup_max_lr", std::nullopt);
    put_warmup(lowest_lr);
    put("type", "constant"s, "");
  }

  void warmup_decay() {
    const double lowest_lr = rate("warmup_min_lr", "start_lr", 0);
    put_peak("warmup_max_lr", 1e-3);
    put("type", "linear"s, "");
    put("min_lr", lowest_lr, "warmup_min_lr");
    const int64_t warmup_steps = put_warmup(lowest_lr);
    put_decay(warmup_steps, warmup_steps, total_steps());
  }

  // Its decay begins a step before its warm-up ends, and its very first rate is 0.
  void warmup_cosine() {
    const Setting* objective = translator_.in_job("train.objective");
    const bool is_dpo = objective != nullptr && lower_case(objective->text).find("dpo") != std::string::npos;
    const double peak = translator_.job_number("optimizer.lr")
                            .value_or(default_lr(translator_.in_job("model.from") != nullptr, is_dpo));
    const auto part = [&](const char* name, const char* job_key, double fallback) {
      const double given = translator_.number(parameter(name), ratio).value_or(fallback) * peak;
      return translator_.is_auto(parameter(name))
                 ? translator_.job_number("lr_schedule."s + job_key).value_or(given)
                 : given;
    };
    const double lowest_lr = part("warmup_min_ratio", "start_lr", 0);
    put("type", "cosine"s, "");
    put("min_lr", part("cos_min_ratio", "min_lr", 1e-4), "cos_min_ratio");
    if (lowest_lr > 0) {
      put("first_lr", 0.0, "warmup_min_ratio");
    }
    const int64_t warmup_steps = put_warmup(lowest_lr);
    const int64_t early = warmup_steps > 0 ? 1 : 0;
    const std::optional<int64_t> total = total_steps();
    put_decay(warmup_steps, warmup_steps - early, total ? std::optional(*total - early) : std::nullopt);
  }

  void one_cycle() {
    for (const char* name : {"cycle_min_lr", "cycle_max_lr"}) {
      require(name);
    }
    const double lowest_lr = rate("cycle_min_lr", "min_lr", 0);
    put_peak("cycle_max_lr", std::nullopt);
    const int64_t up = count("cycle_first_step_size", 1, 2000);
    put("type", "linear"s, "");
    put("delay_steps", int64_t{1}, "");
    put("start_lr", lowest_lr, "cycle_min_lr");
    put("min_lr", lowest_lr, "cycle_min_lr");
    put("warmup_steps", up, "cycle_first_step_size");
    put_decay(up, up, up + count("cycle_second_step_size", 0, up));
    const int64_t stairs_up = count("cycle_first_stair_count", 0, 0);
    const int64_t stairs_down = count("cycle_second_stair_count", 0, stairs_up);
    if (stairs_up + stairs_down > 0) {
      put("stairs", std::vector{static_cast<double>(stairs_up), static_cast<double>(stairs_down)},
          "cycle_first_stair_count");
    }
    put_tail("tail_rate", "decay_lr_rate");
    if (translator_.flag(parameter("cycle_momentum")) == false ||
        translator_.job_word("optimizer.type") == "sgd") {
      return;
    }
    const double low = translator_.number(parameter("cycle_min_mom"), below_one).value_or(0.8);
    const double high = translator_.number(parameter("cycle_max_mom"), below_one).value_or(0.9);
    translator_.put("optimizer.betas", std::vector{low, 0.99}, parameter("cycle_min_mom"));
    put("beta1", std::vector{high, low}, "cycle_min_mom");
    put_tail("beta1_tail_rate", "decay_mom_rate");
  }

  void commit() {
    put("counts", "updates"s, "");
    for (const std::string& key : job_keys().at("lr_schedule")) {
      translator_.remove("lr_schedule." + key);
    }
    for (const auto& [key, entry] : keys_) {
      translator_.put("lr_schedule." + key, entry.first, entry.second);
    }
  }

 private:
  void put(const char* key, const Setting::Value& value, const std::string& name) {
    keys_[key] = {value, name.empty() ? "scheduler.type" : parameter(name)};
  }

  void require(const char* name) const {
    if (translator_.has(parameter(name)) || translator_.is_auto(parameter(name))) {
      return;
    }
    throw translator_.reject(parameter(name), "this scheduler needs it");
  }

  int64_t count(const char* name, int64_t least, int64_t fallback) {
    return translator_.integer(parameter(name), least).value_or(fallback);
  }

  // With "auto", it is the job file's key `job_key`.
  double rate(const char* name, const char* job_key, double fallback) {
    const double given = translator_.number(parameter(name), non_negative).value_or(fallback);
    return translator_.is_auto(parameter(name))
               ? translator_.job_number("lr_schedule."s + job_key).value_or(given)
               : given;
  }

  void put_peak(const char* name, std::optional<double> fallback) {
    const std::optional<double> peak = translator_.number(parameter(name), non_negative);
    if (translator_.is_auto(parameter(name))) {
      return;
    }
    const std::optional<double> rate = translator_.job_number("optimizer.lr");
    if (!peak && fallback && rate && rate != fallback && !translator_.is_given("optimizer.lr")) {
      translator_.warnings.push_back(
          fmt::format("{} is not set, so the peak learning rate is {:g}, as in DeepSpeed, and not the "
                      "optimizer's lr of {:g}; set {} to the rate that you mean",
                      translator_.subject(parameter(name)), *fallback, *rate, name));
    }
    translator_.put("optimizer.lr", peak ? peak : fallback, parameter(name));
  }

  // Returns the warm-up's length, which is 0 only if the config defers to a job file without one.
  int64_t put_warmup(double lowest_lr) {
    const int64_t given = count("warmup_num_steps", 1, 1000);
    const bool is_linear = translator_.word(parameter("warmup_type")) == "linear" ||
                           (translator_.is_auto(parameter("warmup_type")) &&
                            translator_.job_word("lr_schedule.warmup_shape") != "log");
    const bool is_from_job = translator_.is_auto(parameter("warmup_num_steps")) ||
                             translator_.is_given("lr_schedule.warmup_steps");
    const int64_t wanted =
        is_from_job ? translator_.job_count("lr_schedule.warmup_steps").value_or(0) : given;
    if (wanted == 0) {
      return 0;
    }
    const int64_t length = std::max<int64_t>(2, wanted);
    put("warmup_steps",
        translator_.is_auto(parameter("warmup_num_steps")) ? length : std::max<int64_t>(2, given),
        "warmup_num_steps");
    put("warmup_shape", is_linear ? "linear"s : "log"s, "warmup_type");
    put("delay_steps", int64_t{2}, "");
    if (lowest_lr > 0) {
      put("start_lr", lowest_lr, "warmup_min_lr");
    }
    return length;
  }

  std::optional<int64_t> total_steps() {
    require("total_num_steps");
    if (const auto total = translator_.integer(parameter("total_num_steps"), 1)) {
      return total;
    }
    const auto job_value = translator_.job_count("lr_schedule.decay_steps");
    return job_value || translator_.is_given("train.epochs") ? job_value
                                                             : translator_.job_count("train.steps");
  }

  // A decay of no length becomes a single drop at the end of the warm-up.
  void put_decay(int64_t warmup_steps, int64_t start, std::optional<int64_t> end) {
    if (end && *end <= start) {
      start = warmup_steps - 1;
      end = warmup_steps;
    }
    if (start != warmup_steps) {
      put("decay_start", start, "total_num_steps");
    }
    if (end) {
      put("decay_steps", *end, "total_num_steps");
    }
  }

  void put_tail(const char* key, const char* name) {
    const double period = translator_.number(parameter("decay_step_size"), non_negative).value_or(0);
    const double each_period = translator_.number(parameter(name), non_negative).value_or(0);
    if (period > 0 && each_period > 0) {
      put(key, each_period / period, name);
    }
  }

  ConfigTranslator& translator_;
  std::map<std::string, std::pair<Setting::Value, std::string>> keys_;  // With the config's key for each.
};

}  // namespace

void translate_scheduler(ConfigTranslator& translator) {
  if (!translator.has("scheduler.type") && !translator.has_section("scheduler.params")) {
    return;
  }
  const std::map<std::string, void (ScheduleTranslator::*)()> known = {
      {"warmuplr", &ScheduleTranslator::warmup},
      {"warmupdecaylr", &ScheduleTranslator::warmup_decay},
      {"warmupcosinelr", &ScheduleTranslator::warmup_cosine},
      {"onecycle", &ScheduleTranslator::one_cycle}};
  const auto type = known.find(translator.word("scheduler.type").value_or(""));
  if (type == known.end()) {
    throw translator.reject("scheduler.type",
                            R"(Braid has "WarmupLR", "WarmupDecayLR", "WarmupCosineLR" and "OneCycle")");
  }
  if (translator.integer(parameter("last_batch_iteration"), -1) >= 0) {
    throw translator.reject(parameter("last_batch_iteration"),
                            "a Braid schedule goes on from where its checkpoint says; use -1");
  }
  ScheduleTranslator schedule(translator);
  (schedule.*type->second)();
  schedule.commit();

  for (const char* name :
       {"warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type", "warmup_min_ratio",
        "cos_min_ratio", "total_num_steps", "cycle_min_lr", "cycle_max_lr"}) {
    if (!translator.has(parameter(name)) || translator.was_read(parameter(name))) {
      continue;
    }
    throw translator.reject(parameter(name),
                            fmt::format("{} does not take it; remove it, or choose another scheduler",
                                        translator.config().at("scheduler.type").text));
  }
}

}  // namespace braid::config::deepspeed

#include "runtime/metrics/metrics_log.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "runtime/metrics/tensorboard.h"

namespace braid::runtime {
namespace {

namespace fs = std::filesystem;

fs::path metrics_in(const fs::path& output_dir) { return output_dir / "metrics.jsonl"; }
fs::path copies_in(const fs::path& output_dir) { return output_dir / "history.jsonl"; }

fs::path made(const fs::path& folder) {
  make_folder(folder);
  return folder;
}

using TimedLines = std::set<std::pair<double, std::string_view>>;

// Zero if it has none.
double time_of(std::string_view line) {
  constexpr std::string_view key = "\"time\":";
  double time = 0;
  if (const size_t place = line.find(key); place != std::string_view::npos) {
    std::from_chars(line.data() + place + key.size(), line.data() + line.size(), time);
  }
  return time;
}

void add_lines(TimedLines& lines, std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (const double time = time_of(line); time > 0) {
      lines.emplace(time, line);
    }
  }
}

std::string joined_lines(const TimedLines& lines) {
  std::string text;
  for (const auto& [time, line] : lines) {
    text.append(line) += '\n';
  }
  return text;
}

// `kind` is the event that counts, besides resumes and restarts.
std::optional<checkpoints::LoggedStep> logged_step_in(std::string_view line, std::string_view kind) {
  for (const std::string_view wanted : {kind, std::string_view("resume"), std::string_view("restart")}) {
    if (line.find(wanted) == std::string_view::npos) {
      continue;  // This is much faster than parsing.
    }
    if (const LoggedEvent event(line); event.kind == wanted && event.step >= 0) {
      return checkpoints::LoggedStep{.step = event.step,
                                     .time = time_of(line),
                                     .run = event.text("run"),
                                     .branch = event.text("branch")};
    }
  }
  return std::nullopt;
}

checkpoints::LoggedStep last_logged_in(const fs::path& path, std::string_view kind,
                                       const std::optional<RunFilter>& filter, bool is_in_order) {
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) {
    return {};
  }
  const MappedFile file(path);
  std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  checkpoints::LoggedStep last;
  for (int64_t lines = 1; !text.empty(); ++lines) {
    const size_t start = text.rfind('\n') + 1;  // Zero for the first line.
    const std::string_view line = text.substr(start);
    const bool may_count = time_of(line) > last.time && (!filter || filter->takes(line));
    if (const auto logged = may_count ? logged_step_in(line, kind) : std::nullopt) {
      if (is_in_order) {
        return *logged;
      }
      last = *logged;
    }
    text = text.substr(0, std::max<size_t>(1, start) - 1);
    if (lines % 4096 == 0) {
      file.drop_pages();
    }
  }
  return last;
}

// Copies may come in late, after newer lines.
checkpoints::LoggedStep last_logged(const fs::path& output_dir, std::string_view kind,
                                    const std::optional<RunFilter>& filter) {
  return std::ranges::max(last_logged_in(metrics_in(output_dir), kind, filter, /*is_in_order=*/true),
                          last_logged_in(copies_in(output_dir), kind, filter, /*is_in_order=*/false), {},
                          &checkpoints::LoggedStep::time);
}

}  // namespace

MetricsLog::MetricsLog(const fs::path& output_dir, Source source)
    : lines_(source == Source::here ? metrics_in(made(output_dir)) : copies_in(made(output_dir))) {
  lines_.end_line();
}

std::optional<std::string> MetricsLog::add(std::string_view lines) {
  const std::optional<std::string> reason = lines_.append(lines);
  const std::optional<std::string> other_reason = add_events(event_records(lines));
  return reason ? reason : other_reason;
}

std::optional<std::string> MetricsLog::add_events(const std::string& records) {
  if (records.empty()) {
    return std::nullopt;
  }
  if (events_) {
    return events_->append(records);
  }
  const bool has_failed_before = !early_events_.empty();
  early_events_ += records;
  try {
    return start_events();
  } catch (const Error& error) {
    if (has_failed_before) {
      return std::nullopt;
    }
    return fmt::format("nothing can be written for TensorBoard: {}", error.what());
  }
}

std::optional<std::string> MetricsLog::start_events() {
  events_.emplace(made(path().parent_path() / "tensorboard") / new_event_file_name());
  return events_->append(event_file_header() + std::exchange(early_events_, {}));
}

void MetricsLog::catch_up(const std::string& all_lines) {
  const fs::path folder = path().parent_path();
  const std::string own = read_metrics(folder);
  TimedLines known;
  TimedLines news;
  add_lines(known, own);
  add_lines(news, all_lines);
  std::erase_if(news, [&](const auto& line) { return known.contains(line); });
  if (news.empty()) {
    return;
  }
  RetryingAppender copies(copies_in(folder));
  copies.end_line();
  copies.append(joined_lines(news));
  copies.flush();
  // A new file that starts from the first plan takes the place of all before it.
  const bool only_adds = known.empty() || *known.rbegin() < *news.begin();
  early_events_ = only_adds ? early_events_ + event_records(joined_lines(news)) : event_records(all_lines);
  start_events();
}

std::string read_metrics(const fs::path& output_dir) {
  const auto read = [](const fs::path& path) { return is_absent(path) ? "" : read_bytes(path); };
  if (is_absent(copies_in(output_dir))) {
    return read(metrics_in(output_dir));
  }
  return merge_lines({read(metrics_in(output_dir)), read(copies_in(output_dir))});
}

std::string read_metrics_since(const fs::path& output_dir, const RunFilter& run, double time) {
  constexpr size_t bytes_at_once = 1 << 20;
  std::string taken;
  for (const fs::path& path : {metrics_in(output_dir), copies_in(output_dir)}) {
    if (std::error_code ignored; !fs::is_regular_file(path, ignored)) {
      continue;
    }
    const MappedFile file(path);
    std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
    text = text.substr(0, text.rfind('\n') + 1);  // The rest is still being written.
    for (; !text.empty(); file.drop_pages()) {
      const size_t end = std::min(text.size() - 1, text.find('\n', bytes_at_once)) + 1;
      TimedLines lines;
      add_lines(lines, text.substr(0, end));
      std::erase_if(lines, [&](const auto& line) { return line.first <= time || !run.takes(line.second); });
      taken += joined_lines(lines);
      text.remove_prefix(end);
    }
  }
  return taken;
}

double time_of_last_line(std::string_view lines) {
  TimedLines timed;
  add_lines(timed, lines);
  return timed.empty() ? 0 : timed.rbegin()->first;
}

std::string merge_lines(const std::vector<std::string>& texts) {
  TimedLines lines;
  for (const std::string& text : texts) {
    add_lines(lines, text);
  }
  return joined_lines(lines);
}

LoggedEvent::LoggedEvent(std::string_view line)
    : fields(JsonValue::parse_or_null(line)), kind(text("event")) {
  constexpr double largest_step = 1e18;
  if (std::abs(number("step")) < largest_step) {
    step = static_cast<int64_t>(number("step"));
  }
}

std::vector<JsonValue> LoggedEvent::sources() const {
  std::vector<JsonValue> items =
      fields["sources"].is_list() ? fields["sources"].items() : std::vector<JsonValue>();
  std::erase_if(items,
                [](const JsonValue& item) { return !item.is_object() || !item["source"].is_integer(); });
  return items;
}

bool RunFilter::takes(std::string_view line) const {
  constexpr std::string_view key = R"("run":")";
  const size_t place = line.find(key);
  return place == std::string_view::npos ? takes_untagged : line.substr(place + key.size()).starts_with(run);
}

std::string RunFilter::apply(std::string_view lines) const {
  TimedLines taken;
  add_lines(taken, lines);
  std::erase_if(taken, [&](const auto& line) { return !takes(line.second); });
  return joined_lines(taken);
}

checkpoints::LoggedStep last_saved_step(const fs::path& output_dir, const std::optional<RunFilter>& filter) {
  return last_logged(output_dir, "checkpoint", filter);
}

checkpoints::LoggedStep last_trained_step(const fs::path& output_dir,
                                          const std::optional<RunFilter>& filter) {
  return last_logged(output_dir, "step", filter);
}

}  // namespace braid::runtime

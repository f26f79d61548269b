#include "runtime/metrics_file.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "support/first_error.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

fs::path metrics_in(const fs::path& output_dir) { return output_dir / "metrics.jsonl"; }

fs::path made(const fs::path& folder) {
  make_folder(folder);
  return folder;
}

// A power cut may have left the last line unfinished.
bool ends_in_mid_line(const File& file) {
  if (file.size() == 0) return false;
  std::byte last{};
  File(file.path(), File::Mode::read).read(file.size() - 1, {&last, 1});
  return last != std::byte{'\n'};
}

std::optional<SavedStep> saved_step_in(std::string_view line) {
  for (const std::string_view event : {"checkpoint", "resume", "restart"}) {
    if (line.find(event) == std::string_view::npos) continue;
    try {
      const Json fields = Json::parse(line);
      const double step = fields.value("step", 0.0);
      if (fields.at("event") == event && step >= 0 && step < 1e18) {
        return SavedStep{static_cast<int64_t>(step), fields.value("time", 1.0)};
      }
    } catch (const Json::exception&) {
      return std::nullopt;
    }
  }
  return std::nullopt;
}

}  // namespace

MetricsFile::MetricsFile(const fs::path& output_dir)
    : file_(metrics_in(made(output_dir)), File::Mode::append),
      waiting_(ends_in_mid_line(file_) ? "\n" : "") {}

std::optional<std::string> MetricsFile::record(const char* event, const Json& fields) {
  Json line{
      {"event", event},
      {"time", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count()}};
  line.update(fields);
  const bool was_behind = waiting_.size() > 1;
  waiting_ += line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  try {
    flush();
  } catch (const Error& error) {
    if (!was_behind) return error.what();
  }
  return std::nullopt;
}

void MetricsFile::flush() {
  const int64_t size = file_.size();
  try {
    file_.write(waiting_);
    waiting_.clear();
  } catch (const Error&) {
    FirstError().attempt([&] { file_.truncate(size); });
    throw;
  }
}

SavedStep last_saved_step(const fs::path& output_dir) {
  if (std::error_code ignored; !fs::is_regular_file(metrics_in(output_dir), ignored)) return {};
  const MappedFile file(metrics_in(output_dir));
  std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  for (int64_t lines = 1; !text.empty(); ++lines) {
    const size_t start = text.rfind('\n') + 1;  // Zero for the first line.
    if (const auto saved = saved_step_in(text.substr(start))) return *saved;
    text = text.substr(0, std::max<size_t>(1, start) - 1);
    if (lines % 4096 == 0) file.drop_pages();
  }
  return {};
}

}  // namespace braid

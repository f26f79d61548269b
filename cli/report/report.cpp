#include "cli/report/report.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "cli/report/drawings.h"
#include "cli/report/history.h"
#include "runtime/metrics/traced_step.h"
#include "support/files.h"
#include "support/privacy.h"
#include "support/statistics.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

using Step = RunHistory::Step;
using Choice = RunHistory::Choice;
using TableRow = std::vector<std::string>;

constexpr const char* page_head = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1, td { overflow-wrap: break-word } h2 { margin: 1.6em 0 .3em } h3 { font-size: 15px; margin: 1em 0 0 }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: left; vertical-align: top; padding: .3em .6em .3em 0; border-bottom: 1px solid #ddd }
text { font-size: 12px; fill: #555 }
path, polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
rect { fill: currentColor; stroke: white; stroke-width: .3 }
i { display: inline-block; width: 1.2em; height: .6em; margin-right: .3em; background: currentColor }
.key span { margin-right: 1.2em; white-space: nowrap }
.grid { color: #e6e6e6; stroke-width: 1 } .band { opacity: .2 }
.measured, .forward { color: #0072b2 } .validation, .backward { color: #e69f00 } .validation { stroke-width: 3 }
.predicted, .other { color: #777 } .predicted, .switch { stroke-dasharray: 4 4 } .wait { color: #ddd }
.switch, .transfer { color: #cc79a7 } .save { color: #009e73 } .membership { color: #d55e00 }
</style>
)";

std::string key(std::initializer_list<std::pair<const char*, const char*>> entries) {
  std::string text = R"(<p class="key">)";
  for (const auto& [style, name] : entries) {
    text += fmt::format(R"(<span><i class="{}"></i>{}</span> )", style, name);
  }
  return text + "</p>\n";
}

std::string paragraph(const std::string& text) { return "<p>" + escaped(text) + "</p>\n"; }

std::string table(const TableRow& titles, const std::vector<TableRow>& rows) {
  constexpr size_t most_rows = 100;
  const auto line = [](const char* tag, const TableRow& cells) {
    std::string text = "<tr>";
    for (const std::string& cell : cells) {
      text += fmt::format("<{0}>{1}</{0}>", tag, escaped(cell));
    }
    return text + "</tr>\n";
  };
  std::string text =
      rows.size() > most_rows ? paragraph(fmt::format("The last {} of {}.", most_rows, rows.size())) : "";
  text += "<table>" + line("th", titles);
  for (size_t row = rows.size() - std::min(rows.size(), most_rows); row < rows.size(); ++row) {
    text += line("td", rows[row]);
  }
  return text + "</table>\n";
}

std::string summary_of(const RunHistory& history) {
  double seconds = 0;
  for (const auto& [number, step] : history.steps) {
    seconds += step.seconds >= 0 ? step.seconds : 0;
  }
  const auto& [last, step] = *history.steps.rbegin();
  const std::string epoch = step.epoch >= 0 ? fmt::format(" (epoch {:.2f})", step.epoch) : "";
  std::string text = fmt::format("{} in {}, up to step {}{} with a loss of {:.4f}.",
                                 counted(std::ssize(history.steps), "step"), format_clock(seconds),
                                 format_count(last), epoch, step.loss);
  if (!history.evaluations.empty()) {
    text += fmt::format(" The last validation loss is {:.4f}.",
                        history.evaluations.rbegin()->second.front().loss);
  }
  if (history.replayed_steps > 0) {
    text += fmt::format(" Trained again, and shown once: {}.", counted(history.replayed_steps, "step"));
  }
  if (history.damaged_lines > 0) {
    text += fmt::format(" Left out: {}.", counted(history.damaged_lines, "damaged line"));
  }
  return paragraph(text);
}

std::vector<Chart::Mark> marks_of(const RunHistory& history) {
  std::vector<Chart::Mark> marks;
  const auto add = [&](const char* style, int64_t step, const std::string& text) {
    marks.push_back({style, static_cast<double>(step), fmt::format("After step {}: {}", step, text)});
  };
  for (const auto& [step, text] : history.saves) {
    add("save", step, text);
  }
  for (const auto& [step, text] : history.memberships) {
    add("membership", step, text);
  }
  const Choice* last = nullptr;
  for (const auto& [step, choice] : history.plans) {
    if (choice.is_trial) {
      continue;
    }
    if (last != nullptr && last->plan != choice.plan) {
      add("switch", step, choice.plan);
    }
    last = &choice;
  }
  return marks;
}

Chart::Line validation_losses(const RunHistory& history) {
  Chart::Line line{"validation"};
  for (const auto& [step, scores] : history.evaluations) {
    line.points.emplace_back(step, scores.front().loss);
  }
  return line;
}

std::string metric_charts(const RunHistory& history) {
  constexpr int most_charts = 20;
  std::string text;
  for (const auto& [name, metric] : history.metrics | std::views::take(most_charts)) {
    text += draw(Chart{.title = name,
                       .lines = {{"measured", {metric.training.begin(), metric.training.end()}},
                                 {"validation", {metric.validation.begin(), metric.validation.end()}}},
                       .starts_at_zero = false});
  }
  return text;
}

std::string optimizer_charts(const RunHistory& history) {
  std::string text;
  for (const auto& [title, member] :
       {std::pair("Learning rate", &Step::lr), std::pair("Gradient norm, before clipping", &Step::grad_norm),
        std::pair("Epoch", &Step::epoch)}) {
    Chart::Line line{"measured"};
    for (const auto& [number, step] : history.steps) {
      if (!std::isnan(step.*member)) {
        line.points.emplace_back(number, step.*member);
      }
    }
    text += line.points.empty() ? "" : draw(Chart{.title = title, .lines = {line}});
  }
  return text;
}

std::string charts(const RunHistory& history) {
  // Of each step, and the plan that it ran under.
  const auto line = [&](const char* style, const auto& value) {
    Chart::Line made{style};
    const Choice unknown{.predicted_seconds = NAN, .predicted_peak_bytes = NAN};
    for (const auto& [number, step] : history.steps) {
      const auto after = history.plans.lower_bound(number);
      made.points.emplace_back(
          number, value(step, after == history.plans.begin() ? unknown : std::prev(after)->second));
    }
    return made;
  };
  const std::vector<Chart::Mark> marks = marks_of(history);
  const Step& any = history.steps.begin()->second;
  const Chart loss{"Loss",
                   {line("measured", [](const Step& step, const Choice&) { return step.loss; }),
                    validation_losses(history)},
                   marks,
                   /*starts_at_zero=*/false};
  const Chart speed{
      any.tokens == any.samples ? "Samples a second" : "Tokens a second",
      {line("measured", [](const Step& step, const Choice&) { return step.tokens / step.seconds; }),
       line("predicted",
            [](const Step& step, const Choice& plan) { return step.tokens / plan.predicted_seconds; })},
      marks};
  const Chart memory{
      "The largest rank's peak memory since it started, in MiB",
      {line("measured", [](const Step& step, const Choice&) { return step.peak_bytes / mebibyte; }),
       line("predicted",
            [](const Step&, const Choice& plan) { return plan.predicted_peak_bytes / mebibyte; })},
      marks};
  return key({{"measured", "measured"},
              {"validation", "validation"},
              {"predicted", "predicted"},
              {"switch", "switch of plan"},
              {"save", "save"},
              {"membership", "change of nodes, or restart"}}) +
         draw(loss) + metric_charts(history) + optimizer_charts(history) + draw(speed) + draw(memory);
}

std::string evaluations(const RunHistory& history) {
  std::vector<TableRow> rows;
  for (const auto& [step, scores] : history.evaluations) {
    const bool has_one_source = scores.size() == 2;
    for (const RunHistory::Score& score : std::span(scores).subspan(has_one_source ? 1 : 0)) {
      rows.push_back({format_count(step), score.source.empty() ? "all" : score.source,
                      fmt::format("{:.4f}", score.loss),
                      std::isnan(score.perplexity) ? "" : fmt::format("{:.5g}", score.perplexity)});
    }
  }
  return rows.empty() ? ""
                      : "<h2>Validation</h2>\n" + table({"After step", "Data", "Loss", "Perplexity"}, rows);
}

std::string expert_table(const RunHistory& history) {
  if (history.expert_loads.empty()) {
    return "";
  }
  const auto& [step, layers] = *history.expert_loads.rbegin();
  std::vector<TableRow> rows;
  for (const std::vector<double>& loads : layers) {
    const auto [least, most] = std::ranges::minmax_element(loads);
    const auto expert = [&](auto load) {
      return fmt::format("{:.2f} (expert {})", *load, load - loads.begin());
    };
    rows.push_back({rows.size() < history.expert_layers.size() ? history.expert_layers[rows.size()] : "",
                    expert(most), expert(least),
                    fmt::format("{} of {}", std::ranges::count(loads, 0), loads.size())});
  }
  return fmt::format("<h2>The experts' loads in step {}</h2>\n", format_count(step)) +
         paragraph("A load of 1 is an even share of the tokens.") +
         table({"Layer", "Highest load", "Lowest load", "Idle experts"}, rows);
}

std::string in_mebibytes(double bytes) { return fmt::format("{:.0f}\u00a0MiB", bytes / mebibyte); }

// Those of the last decision that had any.
std::string candidates(const RunHistory& history) {
  for (const auto& [after, choice] : history.plans | std::views::reverse) {
    std::vector<TableRow> rows;
    rows.reserve(choice.candidates.size());
    for (const RunHistory::Candidate& each : choice.candidates) {
      rows.push_back({each.plan, format_seconds(each.predicted_seconds),
                      fmt::format("{:.1f}%", 100 * each.uncertainty), in_mebibytes(each.predicted_peak_bytes),
                      fmt::format("{:.0f}", each.measured_steps)});
    }
    if (!rows.empty()) {
      return fmt::format("<h2>Candidates after step {}</h2>\n", format_count(after)) +
             table({"Plan", "Predicted step", "Uncertainty", "Predicted peak", "Measured steps"}, rows);
    }
  }
  return "";
}

std::string plans(const RunHistory& history) {
  std::vector<TableRow> rows;
  for (auto plan = history.plans.begin(); plan != history.plans.end(); ++plan) {
    const auto& [after, choice] = *plan;
    const auto next = std::next(plan);
    const auto end =
        next == history.plans.end() ? history.steps.end() : history.steps.upper_bound(next->first);
    std::vector<double> seconds;
    for (auto step = history.steps.upper_bound(after); step != end; ++step) {
      if (step->second.seconds >= 0) {
        seconds.push_back(step->second.seconds);
      }
    }
    if (seconds.empty() || choice.is_trial) {
      continue;
    }
    const Step& last = std::prev(end)->second;
    rows.push_back({format_count(after + 1), fmt::format("{} ({})", choice.plan, choice.reason),
                    format_seconds(choice.predicted_seconds), format_seconds(median(seconds)),
                    in_mebibytes(choice.predicted_peak_bytes), in_mebibytes(last.peak_bytes)});
  }
  return "<h2>Plans</h2>\n" +
         table({"From step", "Plan", "Predicted step", "Median step", "Predicted peak", "Peak so far"}, rows);
}

std::string memberships(const RunHistory& history) {
  std::vector<TableRow> rows;
  rows.reserve(history.memberships.size());
  for (const auto& [step, text] : history.memberships) {
    rows.push_back({format_count(step), text});
  }
  return rows.empty() ? ""
                      : "<h2>Changes of nodes, and restarts</h2>\n" + table({"After step", "Cause"}, rows);
}

std::string timelines(const std::optional<runtime::TracedStep>& traced) {
  if (!traced) {
    return "<h2>A step by rank</h2>\n" +
           paragraph(
               "This folder has no traced step. Rank 0's has one, unless the job is very large and does "
               "not set output.trace_step.");
  }
  double seconds = 0;
  for (const auto* side : {&traced->measured, &traced->predicted}) {
    for (const planner::Timeline& timeline : *side) {
      for (const planner::Span& span : timeline.spans) {
        seconds = std::max(seconds, span.start + span.seconds);
      }
    }
  }
  return fmt::format("<h2>Step {} by rank</h2>\n", format_count(traced->step)) +
         key({{"forward", "forward"},
              {"backward", "backward"},
              {"other", "update and the rest"},
              {"wait", "waiting"},
              {"transfer", "transfer under way"}}) +
         draw("Measured", traced->measured, seconds) + draw("Predicted", traced->predicted, seconds);
}

}  // namespace

void write_report(const std::filesystem::path& output_dir) {
  const bool is_remote = is_in_bucket(output_dir);
  if (!is_remote && !is_folder(output_dir)) {
    throw bad_input("{} is no folder; give the job's output.dir, such as runs/job", output_dir.string());
  }
  const RunHistory history = read_history(output_dir);
  if (history.steps.empty() && is_remote) {
    throw bad_input(
        "{} has no history; give the checkpoint.dir or checkpoint.shared_dir of a job that has saved there",
        output_dir.string());
  }
  if (history.steps.empty()) {
    throw bad_input(
        "{} has no metrics.jsonl with a step in it; give the output.dir of a job that has trained",
        output_dir.string());
  }
  std::error_code ignored;
  const std::string name =
      (is_remote ? absolute_path(output_dir) : std::filesystem::canonical(output_dir, ignored)).filename();
  if (history.damaged_lines > 0) {
    print_error(fmt::format("Warning: the report leaves out {} of the metrics\n",
                            counted(history.damaged_lines, "damaged line")));
  }
  std::optional<runtime::TracedStep> traced =
      is_remote ? std::nullopt : runtime::read_traced_step(output_dir);
  if (traced && !history.steps.contains(traced->step)) {
    traced.reset();  // The job has since gone back.
  }
  const std::filesystem::path file =
      is_remote ? std::filesystem::path(name + "-report.html") : output_dir / "report.html";
  withhold_from_new_files(
      withheld_permissions({output_dir / "metrics.jsonl", output_dir / "history.jsonl"}, file));
  write_text(file, page_head + fmt::format("<title>{0}</title>\n<h1>{0}</h1>\n", escaped(name)) +
                       summary_of(history) + charts(history) + evaluations(history) + expert_table(history) +
                       plans(history) + candidates(history) + memberships(history) + timelines(traced));
  print(fmt::format("The report is in {}\n", file.string()));
}

}  // namespace braid::cli

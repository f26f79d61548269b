#include "runtime/data/prepare.h"

#include <fmt/ranges.h>

#include "models/families.h"
#include "parallel/model.h"
#include "runtime/data/feed.h"
#include "runtime/data/sources.h"
#include "support/files.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid {
namespace {

template <class Number>
std::string as_json(const at::Tensor& field) {
  if (field.dim() == 0) return fmt::to_string(field.item<Number>());
  if (field.dim() == 1) return fmt::to_string(std::span(field.const_data_ptr<Number>(), field.numel()));
  std::vector<std::string> rows;
  for (const at::Tensor& row : field.unbind()) rows.push_back(as_json<Number>(row));
  return fmt::format("[{}]", fmt::join(rows, ", "));
}

void show(const Draw& draw, const ModelSpec& spec) {
  const Values sample = load_sample(draw, spec);
  std::vector<std::string> members;
  for (const auto& [name, field] : spec.fields) {
    const at::Tensor values = sample.at(name).to(field.is_real ? at::kDouble : at::kLong).contiguous();
    members.push_back(
        fmt::format("{:?}: {}", name, field.is_real ? as_json<double>(values) : as_json<int64_t>(values)));
  }
  print(fmt::format("{{{}}}\n", fmt::join(members, ", ")));
}

}  // namespace

void prepare(const Job& job, std::optional<int64_t> shown) {
  const auto model = build_model(job.model, Precision::fp32);
  const JobData data = open_data(job, {});
  if (shown) {
    std::vector<int64_t> cursors(data.train.sources.size());
    for (int64_t sample = 0; sample < *shown; ++sample) {
      show(data.train.draw(cursors, 1, job.data.shuffle, job.train.seed).front(), model->spec());
    }
    return;
  }
  for (size_t index = 0; index < job.data.sources.size(); ++index) {
    const Paths& paths = job.data.sources[index].train;
    const Dataset& samples = *data.train.sources[index].data;
    load_sample({&samples}, model->spec());
    print(fmt::format(
        "Training: {}{}\n", counted(samples.size(), "sample"),
        paths.empty() ? "" : " from " + paths.front().string() + (paths.size() > 1 ? " and the rest" : "")));
  }
  for (const auto& part : data.validation) {
    print(fmt::format("Validation: {}\n", counted(part->size(), "sample")));
  }
  for (const std::string& note : data.notes) print(fmt::format("Note: {}.\n", note));
}

}  // namespace braid

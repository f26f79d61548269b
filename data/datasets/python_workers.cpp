#include "data/datasets/python_workers.h"

#include <ATen/ops/empty.h>
#include <poll.h>
#include <sys/mman.h>

#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "data/python/server.h"
#include "support/files.h"
#include "support/heartbeat.h"

namespace braid::data::python {
namespace {

// A request has at most this many samples, which bounds a worker's shared memory.
constexpr int64_t max_request_samples = 16;

const char* task_name(Task task) {
  static const std::map<Task, const char*> names = {
      {Task::next_token, "causal_lm"},        {Task::masked_tokens, "masked_lm"},
      {Task::source_to_target, "seq2seq_lm"}, {Task::text_classes, "sequence_classification"},
      {Task::images, "image_classification"}, {Task::custom, "custom"}};
  return names.at(task);
}

nlohmann::json request_for(std::span<const SampleUse> samples, bool checks) {
  nlohmann::json list = nlohmann::json::array();
  for (const SampleUse& sample : samples) {
    list.push_back({sample.index, sample.key.bits()});
  }
  return {{"samples", list}, {"checks", checks}};
}

at::Tensor read_field(const JsonValue& field, int memory) {
  Shape shape;
  for (const JsonValue& size : field["shape"].items()) {
    shape.push_back(size.integer(0));
  }
  const std::string type = field["type"].string();
  at::Tensor values = at::empty(shape, type == "float32"   ? at::kFloat
                                       : type == "float64" ? at::kDouble
                                                           : at::kLong);
  const int64_t offset = field["offset"].integer(0);
  for (int64_t done = 0; std::cmp_less(done, values.nbytes());) {
    const ssize_t count = ::pread(memory, static_cast<std::byte*>(values.data_ptr()) + done,
                                  values.nbytes() - done, offset + done);
    if (count <= 0) {
      throw field.error("the worker's shared memory does not hold that");
    }
    done += count;
  }
  return values;
}

}  // namespace

WorkerPool::WorkerPool(const std::filesystem::path& name, const SampleShape& model,
                       const PythonConfig& config)
    : name_(name.filename()) {
  const nlohmann::json request = {{"name", name_},
                                  {"folder", std::filesystem::absolute(name).parent_path().string()},
                                  {"model",
                                   {{"task", task_name(model.task)},
                                    {"fields", model.field_names},
                                    {"sequence", model.sequence},
                                    {"target_sequence", model.target_sequence}}}};
  Server& server = Server::shared(config.interpreter);
  while (std::ssize(workers_) < config.workers) {
    ChannelEnds ends = make_channel();
    OwnedDescriptor memory(::memfd_create("braid samples", MFD_CLOEXEC));
    if (memory.number() < 0) {
      throw failure("cannot make shared memory for a Python data worker: {}", system_reason());
    }
    const JsonValue reply = server.ask(request, std::array{ends.other.number(), memory.number()});
    if (const auto end = reported_end(reply)) {
      throw bad_input("the process that was opening the Python dataset {} {}", name_, *end);
    }
    if (reply.has("error")) {
      throw bad_input("the Python dataset {} {}", name_, reply["error"].string());
    }
    size_ = reply["size"].integer(0);
    workers_.push_back({.channel = std::move(ends.own), .memory = std::move(memory)});
  }
}

std::string WorkerPool::describe_sample(int64_t index) const {
  return fmt::format("sample {} of {}", index, name_);
}

std::vector<Values> WorkerPool::load(std::span<const SampleUse> samples) {
  const std::scoped_lock lock(mutex_);
  std::vector<Values> loaded(samples.size());
  std::map<int64_t, std::string> errors;
  channel_error_.attempt([&] { exchange(samples, loaded, errors); });
  channel_error_.rethrow();
  if (!errors.empty()) {
    throw Error(ExitStatus::bad_input, errors.begin()->second);
  }
  return loaded;
}

// Each idle worker takes the next few samples. After an error, those that are pending are still collected, so
// that no reply is left for the next call.
void WorkerPool::exchange(std::span<const SampleUse> samples, std::vector<Values>& loaded,
                          std::map<int64_t, std::string>& errors) {
  const int64_t count = std::ssize(samples);
  const int64_t most = std::clamp<int64_t>(count / (2 * std::ssize(workers_)), 1, max_request_samples);
  for (int64_t next = 0;;) {
    for (Worker& worker : workers_) {
      if (worker.pending.empty() && next < count && errors.empty()) {
        worker.pending = {next, std::min(count, next + most)};
        worker.channel.send(request_for(samples.subspan(next, worker.pending.size()), /*checks=*/false));
        next = worker.pending.end;
      }
    }
    const std::vector<Worker*> ready = await_replies();
    if (ready.empty()) {
      break;
    }
    for (Worker* worker : ready) {
      collect(*worker, samples, loaded, errors);
    }
  }
}

// Empty only if nothing is pending.
std::vector<WorkerPool::Worker*> WorkerPool::await_replies() {
  std::vector<pollfd> watched;
  watched.reserve(workers_.size());
  for (const Worker& worker : workers_) {
    watched.push_back({.fd = worker.pending.empty() ? -1 : worker.channel.descriptor(), .events = POLLIN});
  }
  const bool is_idle = std::ranges::all_of(watched, [](const pollfd& each) { return each.fd < 0; });
  if (!is_idle && TEMP_FAILURE_RETRY(::poll(watched.data(), watched.size(), -1)) < 0) {
    throw failure("cannot wait for the workers of {}: {}", name_, system_reason());
  }
  std::vector<Worker*> ready;
  for (size_t index = 0; index < watched.size(); ++index) {
    if (watched[index].revents != 0) {
      ready.push_back(&workers_[index]);
    }
  }
  return ready;
}

void WorkerPool::collect(Worker& worker, std::span<const SampleUse> samples, std::vector<Values>& loaded,
                         std::map<int64_t, std::string>& errors) {
  const int64_t place = worker.pending.begin++;
  const JsonValue reply = worker.channel.receive();
  mark_progress();
  if (const auto problem = problem_with(reply, samples[place].index)) {
    errors[place] = *problem;
    worker.pending = {};  // A worker drops the rest of a request after an error.
    return;
  }
  reply["fields"].each_member([&](const std::string& name, const JsonValue& field) {
    loaded[place][name] = read_field(field, worker.memory.number());
  });
}

std::vector<std::string> WorkerPool::check(std::span<const SampleUse> samples) {
  const std::scoped_lock lock(mutex_);
  const Channel& channel = workers_.front().channel;
  channel.send(request_for(samples, /*checks=*/true));
  std::set<std::string> unused;
  for (const SampleUse& sample : samples) {
    const JsonValue reply = channel.receive();
    mark_progress();
    if (const auto problem = problem_with(reply, sample.index)) {
      throw Error(ExitStatus::bad_input, *problem);
    }
    for (const JsonValue& key : reply["unused"].items()) {
      unused.insert(key.string());
    }
  }
  return {unused.begin(), unused.end()};
}

std::optional<std::string> WorkerPool::problem_with(const JsonValue& reply, int64_t index) const {
  if (const auto end = reported_end(reply)) {
    return fmt::format("the worker that was loading {} {}", describe_sample(index), *end);
  }
  return reply.has("error") ? std::optional(describe_sample(index) + " " + reply["error"].string())
                            : std::nullopt;
}

}  // namespace braid::data::python

// The worker processes that load one Python dataset's samples.
#pragma once

#include <filesystem>
#include <mutex>

#include "data/datasets/data_config.h"
#include "data/datasets/dataset.h"
#include "data/python/channel.h"
#include "support/first_error.h"

namespace braid::data::python {

/// Any failure of the dataset or of a worker is bad input that names the sample. Any thread may use a pool.
class WorkerPool {
 public:
  /// `name` is a folder followed by "module:attribute". The workers give samples the fields that `model`
  /// reads, but leave text unpadded.
  WorkerPool(const std::filesystem::path& name, const SampleShape& model, const PythonConfig& config);

  int64_t size() const { return size_; }
  /// "sample 17 of my_data:train_set"
  std::string describe_sample(int64_t index) const;

  /// Loads them in parallel. Of several that fail, it reports the first.
  std::vector<Values> load(std::span<const SampleUse> samples);

  /// Throws unless each is the same when it is loaded twice. Returns their keys that the model does not read.
  std::vector<std::string> check(std::span<const SampleUse> samples);

 private:
  struct Worker {
    Channel channel;
    OwnedDescriptor memory;
    Range pending;  ///< The samples of the current `load` that it has yet to answer for.
  };

  void exchange(std::span<const SampleUse> samples, std::vector<Values>& loaded,
                std::map<int64_t, std::string>& errors);
  void collect(Worker& worker, std::span<const SampleUse> samples, std::vector<Values>& loaded,
               std::map<int64_t, std::string>& errors);
  std::vector<Worker*> await_replies();
  std::optional<std::string> problem_with(const JsonValue& reply, int64_t index) const;

  std::string name_;
  int64_t size_ = 0;
  std::mutex mutex_;
  FirstError channel_error_;  // After one, replies may be left over, so the pool is of no further use.
  std::vector<Worker> workers_;
};

}  // namespace braid::data::python

// How a user's program adds a data format.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "support/options.h"

namespace braid {

class Dataset;

/// What a job asks of a data format.
struct DataRequest {
  std::vector<std::filesystem::path> paths;  ///< `data.train`, which may be absent, or `data.validation`.
  bool is_for_training = true;
  Options options;
  Options model_options;
};

/// A value for `data.format`. Where `data.validation` is a fraction, `open` is called twice with the training
/// paths, and Braid takes the start of the one set and the end of the other.
struct CustomData {
  std::string name;
  Options options;  ///< Its further keys of [data].
  std::function<std::unique_ptr<Dataset>(const DataRequest&)> open;
};

}  // namespace braid

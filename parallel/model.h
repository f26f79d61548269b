#pragma once

#include <memory>
#include <mutex>
#include <tuple>

#include "kernels/device.h"
#include "parallel/block.h"

namespace braid {

/// Where a layer declares its parameters. Names nest: `scope / "attention" / "q"`.
class Scope {
 public:
  Scope(ModelSpec& spec, std::string name) : spec_(&spec), name_(std::move(name)) {}

  Scope operator/(const std::string& part) const { return {*spec_, name_ + "." + part}; }
  const std::string& name() const { return name_; }

  ParameterRef parameter(const std::string& name, Shape shape, Initializer initializer,
                         std::optional<TensorSplit> split = {}) const;

 private:
  ModelSpec* spec_;
  std::string name_;
};

/// A model's blocks, in order, with the spec that is derived from them.
class Model {
 public:
  /// `fields` gives the shape, for one sample, of each field of integers that the data supplies.
  Model(Precision precision, std::map<std::string, Shape> fields);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// Appends a block, made from a scope of its own and `arguments`.
  template <class BlockType, class... Arguments>
  void add(const std::string& name, const std::string& kind, const Arguments&... arguments) {
    append(name, kind, std::make_unique<BlockType>(open_bucket(name), arguments...));
  }

  /// Where to declare a layer that several blocks will use, before adding any more of them.
  Scope shared_scope(const std::string& name) { return open_bucket(name); }

  /// Has the blocks run on `device`, which must outlive the model, and described as its kernels cost.
  void place_on(const Device& device);
  /// Only describes them as `kernels` cost, to plan for a device that is not at hand.
  void describe_with(const Kernels& kernels);
  const Device& device() const { return *device_; }
  const Kernels& kernels() const { return *kernels_; }

  const ModelSpec& spec() const { return spec_; }
  const Block& block(int index) const { return *blocks_[index]; }

  /// Fields of zeros for so many samples, to time a block with.
  Values blank_fields(int64_t samples, at::Device device) const;

 private:
  struct Traced {
    BlockDescription description;
    std::vector<ValueSpec> outputs;
    std::vector<int> buckets;
  };

  Scope open_bucket(const std::string& name);
  void append(const std::string& name, const std::string& kind, std::unique_ptr<Block> block);
  Traced trace(int block, BlockShape shape) const;
  BlockDescription describe(int block, BlockShape shape) const;

  ModelSpec spec_;
  const Device* device_ = &cpu_device();
  const Kernels* kernels_;
  std::map<std::string, Shape> fields_;
  std::vector<std::unique_ptr<Block>> blocks_;
  mutable std::mutex mutex_;
  mutable std::map<std::tuple<std::string, int64_t, int, int>, BlockDescription> descriptions_;
};

}  // namespace braid

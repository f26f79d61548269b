// What DPO needs of its reference model: the log-probabilities of each pair's two answers.
#pragma once

#include "data/data_loader.h"
#include "support/files.h"

namespace braid::runtime {

/// Those that have been computed so far. Every rank has them all.
class References {
 public:
  /// The most pairs that a checkpoint has room for.
  static constexpr int64_t most_saved_pairs = 1'000'000;

  /// Identifies the reference model's weights. It is empty until any have been used.
  const std::string& model() const { return model_; }
  void set_model(std::string identity) { model_ = std::move(identity); }

  int64_t size() const;
  bool has(const data::Draw& draw) const;
  /// `values` has each pair's chosen and rejected answer in turn. A pair that is known keeps its values.
  void add(const std::vector<data::Draw>& draws, const std::vector<double>& values);
  /// Gives each micro-batch its `reference_field`. `draws` are the whole batch's, and must be known.
  void attach_to(data::Batch& batch, const std::vector<data::Draw>& draws) const;

  /// For a checkpoint to embed, and back. A dataset is known by its fingerprint.
  FileSet files() const;
  void restore(const FileSet& files);
  void forget_pairs();

 private:
  using Table = std::map<int64_t, std::array<double, 2>>;  // By the pair's index.

  Table& table_of(const Dataset& data) const;

  std::string model_;
  mutable std::map<std::string, Table> tables_;  // By file name.
  mutable std::map<const Dataset*, Table*> by_dataset_;
};

}  // namespace braid::runtime

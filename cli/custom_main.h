// A program of your own: Braid's command line, with your models and your data formats added.
#pragma once

#include "data/datasets/custom_data.h"
#include "data/datasets/task.h"

namespace braid {

class Model;

/// A value for `model.family`.
struct CustomModel {
  std::string name;
  Options options;  ///< Its keys of [model].
  /// Declares the fields that the model reads, and adds its blocks.
  std::function<void(Model&, const Options&)> build;
  /// To read Braid's own data formats. They take their sizes from its integer keys `vocab`, `sequence` and
  /// `target_sequence`, or `classes` and `image_size`.
  Task task = Task::custom;
};

struct Additions {
  std::vector<CustomModel> models;
  std::vector<CustomData> data;
};

/// Call it from `main`, before making any tensor, and return its result.
int run(int argc, char** argv, const Additions& additions = {});

}  // namespace braid

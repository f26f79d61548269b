// Builds a `Model` from an imported graph.
#include <fmt/ranges.h>

#include "models/config.h"
#include "models/imported/block_program.h"
#include "parallel/nn/model.h"

namespace braid::models {
namespace {

constexpr int64_t max_field_elements = int64_t{1} << 31;

// `Base` is `Block` or `PlainBlock`.
template <class Base>
class ImportedBlock final : public Base {
 public:
  ImportedBlock(std::shared_ptr<const ImportedModel> model, BlockProgram program, bool divides_positions)
      : model_(std::move(model)), program_(std::move(program)), divides_positions_(divides_positions) {}

  std::vector<std::string> inputs() const override { return program_.block().inputs; }
  Values forward(const Values& inputs, const Context& context) const override {
    return program_.run(inputs, context);
  }
  bool divides_positions() const override { return divides_positions_; }

 private:
  std::shared_ptr<const ImportedModel> model_;  // The program refers to its graph.
  BlockProgram program_;
  bool divides_positions_;
};

FieldSpec imported_field(const GraphField& field, const Graph& graph, int64_t sequence) {
  FieldSpec spec{
      .shape = field.shape, .is_real = field.is_real, .is_wide = field.is_real, .blank = field.blank};
  int64_t room = max_field_elements;
  for (int64_t& size : spec.shape) {
    size = size == GraphField::positions ? sequence : size;
    room /= size;
  }
  if (room == 0) {
    throw bad_input("the field {} has more than {} elements", field.name, max_field_elements);
  }
  if (graph.packs && field.shape == Shape{GraphField::positions}) {
    spec.stream = Stream::input;
  }
  return spec;
}

ParameterSpec imported_parameter(const GraphParameter& parameter, const Graph& graph) {
  // It needs no initializer, as the folder has its values.
  ParameterSpec spec{.name = parameter.name,
                     .shape = parameter.shape,
                     .is_statistic = parameter.role == ParameterRole::statistic,
                     .momentum = parameter.momentum};
  if (parameter.split) {
    const GraphSplit& split = graph.splits[*parameter.split];
    spec.split = TensorSplit{.axis = parameter.axis,
                             .granule = split.alignment * (parameter.shape[parameter.axis] / split.count),
                             .unit = split.unit};
  }
  return spec;
}

class ImportedModelBuilder {
 public:
  ImportedModelBuilder(Model& model, const ModelConfig& config)
      : model_(model),
        config_(config),
        graph_(config.imported->graph),
        symbols_(*config.imported, model.spec()) {}

  void build() {
    for (const GraphField& field : graph_.fields) {
      model_.add_field(field.name, imported_field(field, graph_, config_.sequence));
    }
    declare_parameters();
    for (int block = 0; block < std::ssize(graph_.blocks); ++block) {
      add_block(block);
      note_outputs(model_.spec().blocks.back());
    }
  }

 private:
  void declare_parameters() {
    const GraphParameter* last = nullptr;
    std::optional<Scope> bucket;
    for (const GraphParameter& parameter : graph_.parameters) {
      if (!bucket || !parameter.shares_bucket_with(*last)) {
        bucket = model_.shared_scope(parameter.block ? graph_.blocks[*parameter.block].name
                                                     : parameter.shared_bucket);
      }
      bucket->declare(imported_parameter(parameter, graph_));
      last = &parameter;
      if (parameter.role == ParameterRole::statistic) {
        model_.keep_samples_in_groups_of(config_.norm_group);
      }
    }
  }

  BlockProgram compile(int block) {
    try {
      return {symbols_, block};
    } catch (const Error& error) {
      throw Error(error.status(), fmt::format("the model's block {} is invalid: {}",
                                              graph_.blocks[block].name, error.what()));
    }
  }

  void add_block(int index) {
    const GraphBlock& block = graph_.blocks[index];
    BlockProgram program = compile(index);
    if (program.is_traceable()) {
      const bool divides = program.can_divide_positions() && shapes_.at(hidden_value).size() == 2;
      model_.add_block(block.name, block.kind,
                       std::make_unique<ImportedBlock<Block>>(config_.imported, std::move(program), divides));
      return;
    }
    auto plain = std::make_unique<ImportedBlock<PlainBlock>>(config_.imported, program, false);
    const auto [original, is_first] = traced_.try_emplace(interface_of(block), index);
    if (is_first) {
      model_.add_block(block.name, block.kind, std::move(plain));
    } else {
      model_.add_repeat(block.name, original->second, std::move(plain), program.parameters(),
                        program.linear_weights());
    }
  }

  // Blocks that agree in this give the same outputs. Each run checks that they do.
  std::string interface_of(const GraphBlock& block) const {
    std::string text = block.kind;
    for (const std::string& input : block.inputs) {
      text += fmt::format(" {:?} {}", input, shapes_.at(input));
    }
    for (const GraphNode& node : block.nodes) {
      text += " " + node.op;
    }
    return text + fmt::format(" {}", block.outputs);
  }

  void note_outputs(const BlockSpec& block) {
    for (const ValueSpec& output : block.outputs) {
      const Shape& shape = shapes_[output.name] = output.sample_shape;
      if (graph_.packs && !output.is_scalar && (shape.empty() || shape.front() != config_.sequence)) {
        throw bad_input(
            "the model packs, so the output {:?} of its block {} must have a row for each position",
            output.name, block.name);
      }
    }
  }

  Model& model_;
  const ModelConfig& config_;
  const Graph& graph_;
  GraphSymbols symbols_;
  std::map<std::string, Shape> shapes_;  // Of one sample, for each value so far.
  std::map<std::string, int> traced_;    // The plain blocks that have been run on zeros, by interface.
};

}  // namespace

void build_imported(Model& model, const ModelConfig& config) {
  const ImportedModel& imported = *config.imported;
  const Graph& graph = imported.graph;
  if (graph.max_positions > 0 &&
      (config.sequence < graph.min_positions || config.sequence > graph.max_positions)) {
    throw bad_input("model.sequence is {}, but {} was exported for {} to {} positions; choose one of those",
                    config.sequence, imported.origin, graph.min_positions, graph.max_positions);
  }
  try {
    ImportedModelBuilder(model, config).build();
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) {
      throw;
    }
    throw bad_input("{}/{}: {}; export the model again", imported.origin, graph_file, error.what());
  }
}

}  // namespace braid::models

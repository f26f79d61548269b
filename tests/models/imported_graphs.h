// Writes small graphs as the exporter would, and runs their models without the engine.
#pragma once

#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include <nlohmann/json.hpp>

#include "kernels/device.h"
#include "models/config.h"
#include "models/imported/imported_model.h"
#include "parallel/comm/in_process.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/micro_batch.h"
#include "parallel/nn/model.h"
#include "parallel/nn/parameters.h"

namespace braid::graphs {

using nlohmann::json;

inline json list_of(const std::vector<json>& items) { return items; }
inline json size_of(const json& expression) { return {{"size", expression}}; }
inline json dtype_of(const std::string& type) { return {{"dtype", type}}; }

class GraphWriter {
 public:
  /// `fields` has each one's name and shape, and then `true` if it is real.
  GraphWriter(const std::string& task, const std::string& fields)
      : graph{{"format", "braid-graph"},
              {"version", 1},
              {"name", "Net"},
              {"task", task},
              {"positions", {1, 64}}} {
    for (const json& field : json::parse(fields)) {
      graph["fields"].push_back({{"name", field[0]}, {"shape", field[1]}, {"real", field.size() > 2}});
    }
  }

  int split(int64_t count, int64_t alignment = 1) {
    graph["splits"].push_back({{"name", "s"}, {"count", count}, {"unit", "unit"}, {"alignment", alignment}});
    return static_cast<int>(graph["splits"].size()) - 1;
  }

  /// The block's first input is the result.
  json block(const std::string& name, const std::string& kind, const std::vector<std::string>& inputs = {}) {
    graph["blocks"].push_back({{"name", name}, {"kind", kind}, {"inputs", inputs}, {"nodes", json::array()}});
    return {{"value", 0}};
  }

  /// It belongs to the last block, unless `more` says otherwise.
  std::string parameter(const std::string& name, const Shape& shape, const json& more = json::object()) {
    json entry{{"name", name}, {"shape", shape}, {"tensor", name}, {"block", graph["blocks"].size() - 1}};
    entry.update(more);
    graph["parameters"].push_back(entry);
    return name;
  }

  json node(const std::string& op, const json& arguments = json::object()) {
    json& last = graph["blocks"].back();
    last["nodes"].push_back({{"op", op}, {"args", arguments}, {"source", "net.part"}});
    return {{"value", last["inputs"].size() + last["nodes"].size() - 1}};
  }
  json field(const std::string& name) { return node("braid.field", {{"name", name}}); }
  json weight(const std::string& name) { return node("braid.weight", {{"parameter", name}}); }
  json item(const json& value, int index) { return node("braid.item", {{"input", value}, {"index", index}}); }
  json linear(const json& x, const std::vector<std::string>& weights,
              const std::vector<std::string>& biases = {}) {
    return node("braid.linear", {{"input", x}, {"weights", weights}, {"biases", biases}});
  }
  json narrowed(const json& x) {
    return node("aten._to_copy.default", {{"self", x}, {"dtype", dtype_of("model")}});
  }

  void output(const std::string& name, const json& value) {
    graph["blocks"].back()["outputs"][name] = value["value"];
  }
  /// The loss is the sum of the sines of `x`.
  void end_in_sum(const json& x) {
    const json sines = node("aten.sin.default", {{"self", x}});
    output("loss", node("aten.sum.default", {{"self", sines}, {"dtype", dtype_of("float64")}}));
  }

  json constant(const std::string& name, const std::string& type, const at::Tensor& tensor) {
    header_[name] = {{"dtype", type},
                     {"shape", tensor.sizes().vec()},
                     {"data_offsets", {data_.size(), data_.size() + tensor.nbytes()}}};
    data_.append(static_cast<const char*>(tensor.data_ptr()), tensor.nbytes());
    return node("braid.constant", {{"name", name}});
  }

  std::string constants() const {
    const std::string header = header_.dump();
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data_;
  }

  std::unique_ptr<Model> build(Precision precision = Precision::fp64, int64_t sequence = 7) const {
    auto model = std::make_unique<Model>(precision);
    models::build_imported(*model, {.sequence = sequence,
                                    .norm_group = 2,
                                    .imported = models::parse_imported(graph.dump(), constants(), "folder")});
    model->check();
    return model;
  }

  json graph;

 private:
  json header_ = json::object();
  std::string data_;
};

inline json split_along(int split, int axis) { return {{"split", split}, {"axis", axis}}; }

/// In fp64, and ready for a reference's backward pass.
inline Values random_weights(const Model& model) {
  Values weights;
  for (const ParameterSpec& parameter : model.spec().parameters) {
    weights[parameter.name] = at::randn(parameter.shape, at::kDouble).mul_(0.4).requires_grad_();
  }
  return weights;
}

inline at::Tensor shard_of(const at::Tensor& whole, const ParameterSpec& parameter, Share tensor) {
  if (!parameter.split) {
    return whole.detach();
  }
  const Range own = split(parameter.shape[parameter.split->axis], tensor, parameter.split->granule);
  return whole.detach().slice(parameter.split->axis, own.begin, own.end);
}

/// One tensor rank of a model. Tests may change its `context` before they run it.
struct GraphRank {
  GraphRank(const Model& running, const Values& weights, const MicroBatch& data,
            parallel::Communicator* group = nullptr)
      : model(running),
        tensor(group != nullptr ? Share{group->rank(), group->size()} : Share()),
        parameters(model.spec(), tensor),
        context{.kernels = &model.kernels(),
                .parameters = &parameters,
                .fields = &data.fields,
                .packing = data.packed(),
                .tensor = tensor,
                .tensor_group = group,
                .training = true} {
    const ModelSpec& spec = model.spec();
    for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
      const int64_t elements = parallel::bucket_elements(spec, bucket, tensor);
      parameters.buffers(bucket) = {at::zeros({elements}, kernels::scalar_type(spec.precision)),
                                    at::zeros({elements}, kernels::scalar_type(master_of(spec.precision)))};
    }
    for (int index = 0; index < std::ssize(spec.parameters); ++index) {
      const ParameterSpec& parameter = spec.parameters[index];
      parameters.weight({index}).copy_(shard_of(weights.at(parameter.name), parameter, tensor));
    }
  }

  Values forward() const {
    Values values;
    for (int block = 0; block < model.spec().block_count(); ++block) {
      BlockGraph::run(model.block(block), values, context);
    }
    return values;
  }

  /// Runs both passes, and gives the loss.
  double train() const {
    Values values;
    std::vector<BlockGraph> passes;
    passes.reserve(model.spec().blocks.size());
    for (int block = 0; block < model.spec().block_count(); ++block) {
      passes.push_back(BlockGraph::record(model.block(block), values, context));
    }
    const at::Tensor loss = values.at(loss_value);
    Values gradients{{loss_value, loss.new_ones(loss.sizes())}};
    for (; !passes.empty(); passes.pop_back()) {
      std::move(passes.back()).backward(gradients);
    }
    return loss.item<double>();
  }

  const Model& model;
  Share tensor;
  Parameters parameters;
  Context context;
};

/// A tied decoder of 12 features, with learned positions. Its two layers have 6 heads of 4 features that
/// share 3 key/value heads, ALiBi, partial rotary positions, LayerNorm without a bias and GELU.
inline GraphWriter decoder_graph(double rate = 0) {
  GraphWriter net("causal_lm", R"([["tokens", ["positions"]], ["targets", ["positions"]]])");
  net.graph["packs"] = true;
  const int vocab = net.split(11, 4);
  net.parameter("table", {11, 12}, {{"block", "tied"}, {"split", vocab}, {"axis", 0}});
  net.block("start", "start");
  const json tokens = net.node("braid.embedding", {{"input", net.field("tokens")}, {"weight", "table"}});
  const json places = net.node("braid.embedding", {{"input", net.node("braid.positions")},
                                                   {"weight", net.parameter("places", {64, 12})}});
  net.output("hidden", net.node("aten.add.Tensor", {{"self", tokens}, {"other", places}}));

  for (const std::string name : {"a.", "b."}) {
    const int heads = net.split(3);
    const int features = net.split(10);
    const json x = net.block(name, "layer", {"hidden"});
    const json first =
        net.node("braid.add_norm", {{"input", x}, {"weight", net.parameter(name + "norm1", {12})}});
    const std::vector qkv{net.parameter(name + "q", {24, 12}, split_along(heads, 0)),
                          net.parameter(name + "k", {12, 12}, split_along(heads, 0)),
                          net.parameter(name + "v", {12, 12}, split_along(heads, 0))};
    const json attended = net.node("braid.attention", {{"input", net.linear(net.item(first, 0), qkv)},
                                                       {"heads", 6},
                                                       {"kv_heads", 3},
                                                       {"head_size", 4},
                                                       {"split", heads},
                                                       {"scale", 0.3},
                                                       {"rate", rate},
                                                       {"site", name + "scores"},
                                                       {"frequencies", {0.7}},
                                                       {"rotary_factor", 1.1},
                                                       {"slopes", {0.1, 0.2, 0.3, 0.4, 0.5, 0.6}}});
    const json branch = net.linear(attended, {net.parameter(name + "o", {12, 24}, split_along(heads, 1))});
    const json second = net.node("braid.add_norm", {{"input", branch},
                                                    {"residual", net.item(first, 1)},
                                                    {"rate", rate},
                                                    {"site", name + "branch"},
                                                    {"weight", net.parameter(name + "norm2", {12})},
                                                    {"centered", false}});
    const std::string up = net.parameter(name + "up", {10, 12}, split_along(features, 0));
    const json wide =
        net.linear(net.item(second, 0), {up}, {net.parameter(name + "bias", {10}, split_along(features, 0))});
    const json active = net.node("braid.activation", {{"input", wide}, {"kind", "gelu_new"}});
    const json dropped = net.node(
        "braid.dropout", {{"input", active}, {"rate", rate}, {"site", name + "mlp"}, {"split", features}});
    const json down = net.linear(dropped, {net.parameter(name + "down", {12, 10}, split_along(features, 1))});
    net.output("hidden",
               net.node("braid.dropout", {{"input", down}, {"rate", 0}, {"residual", net.item(second, 1)}}));
  }
  const json x = net.block("head", "head", {"hidden"});
  net.output("loss", net.node("braid.predict_tokens", {{"input", x}, {"weight", "table"}}));
  return net;
}

/// A classifier of 3 × 6 × 6 images, whose 5 channels are split. Its BatchNorm has no weight and no bias.
inline GraphWriter image_graph() {
  GraphWriter net("image_classification", R"([["images", [3, 6, 6], true], ["labels", []]])");
  const int channels = net.split(5);
  net.block("cast", "cast");
  net.output("x", net.narrowed(net.field("images")));
  json x = net.block("stem", "stem", {"x"});
  x = net.node("braid.convolution",
               {{"input", x}, {"weight", net.parameter("in", {5, 3, 3, 3}, split_along(channels, 0))}});
  const json statistic{{"split", channels}, {"axis", 0}, {"role", "statistic"}, {"momentum", 0.25}};
  x = net.node("braid.batch_norm", {{"input", x},
                                    {"mean", net.parameter("mean", {5}, statistic)},
                                    {"variance", net.parameter("variance", {5}, statistic)},
                                    {"relu", true}});
  x = net.node("braid.max_pool", {{"input", x}, {"size", 2}, {"stride", 2}});
  const std::string filters = net.parameter("out", {4, 5, 1, 1}, split_along(channels, 1));
  net.output("x", net.node("braid.convolution", {{"input", x}, {"weight", filters}, {"stride", 2}}));
  x = net.block("head", "head", {"x"});
  x = net.node("aten.mean.dim", {{"self", x}, {"dim", {2, 3}}});
  const json sums = net.node("braid.classify", {{"input", x}, {"targets", net.field("labels")}});
  net.output("loss", net.item(sums, 0));
  net.output("hits", net.item(sums, 1));
  return net;
}

/// Its one block starts with the field "x", of [samples, 5, 6], times the parameter "gain". That is value 3.
inline GraphWriter custom_graph() {
  GraphWriter net("custom", R"([["x", [5, 6], true], ["length", []]])");
  net.block("only", "only");
  const json x = net.narrowed(net.field("x"));
  net.node("aten.mul.Tensor", {{"self", x}, {"other", net.weight(net.parameter("gain", {6}))}});
  return net;
}

inline json custom_input() { return {{"value", 3}}; }

}  // namespace braid::graphs

// A damaged or hostile folder is bad input.
#include <ATen/ops/tensor.h>

#include <random>

#include "helpers.h"
#include "long_run.h"
#include "models/imported_graphs.h"

namespace braid::graphs {
namespace {

// Builds the model, and trains it on three samples, where tracing has used two.
void build_and_train(const GraphWriter& net) {
  const auto model = net.build(Precision::fp32);
  if (model->spec().parameter_count() + model->spec().sample_bytes < 100'000) {
    const MicroBatch data = blank_micro_batch(model->spec(), 3, {}, at::kCPU);
    GraphRank(*model, random_weights(*model), data).train();
  }
}

// `where` is a JSON pointer, and `value` is JSON.
testing::AssertionResult refuses_graph_edit(GraphWriter net, const std::string& where,
                                            const std::string& value, const std::string& words) {
  net.graph[json::json_pointer(where)] = json::parse(value);
  return fails_with(ExitStatus::bad_input, {"folder/graph.json", words}, [&] { build_and_train(net); })
         << " (" << where << ")";
}

// In the arguments, X stands for a value of [samples, 5, 6].
testing::AssertionResult refuses_node(const std::string& op, std::string arguments,
                                      const std::string& words) {
  for (size_t at = 0; (at = arguments.find('X', at)) != std::string::npos;) {
    arguments.replace(at, 1, custom_input().dump());
  }
  GraphWriter net = custom_graph();
  net.parameter("matrix", {4, 7});
  net.split(4);
  net.node(op, json::parse(arguments));
  net.end_in_sum(custom_input());
  return fails_with(ExitStatus::bad_input, {op, "net.part", words}, [&] { build_and_train(net); });
}

TEST(ImportedGraph, IsRefusedIfItsStructureIsWrong) {
  const std::vector<std::array<std::string, 3>> edits = {
      {"/format", R"("onnx")", "braid-graph"},
      {"/version", "2", "upgrade"},
      {"/task", R"("translation")", "causal_lm"},
      {"/fields/1/name", R"("labels")", "tokens, targets"},
      {"/fields/0/real", "true", "an integer for each position"},
      {"/positions", "[8, 4]", "from 8"},
      {"/splits/0/count", "0", "from 1"},
      {"/parameters/0/shape", "[12, 12]", "multiple of its split's 11 units"},
      {"/parameters/0/axis", "2", "2 dimensions"},
      {"/parameters/1/shape", "[2000000000, 2000000000]", "whole number from 1 to"},
      {"/parameters/1/name", R"("table")", "an earlier item"},
      {"/parameters/1/momentum", "1.5", "from 0 to 1"},
      {"/parameters/2/block", R"("tied")", "consecutive"},
      {"/parameters/2/block", "4", "4 blocks"},
      {"/parameters/2/tensor", R"("places")", "share a tensor"},
      {"/parameters/3/role", R"("statistic")", "must not be a statistic"},
      {"/parameters/4/split", "null", "split alike"},
      {"/blocks/1/inputs/0", R"("memory")", "no earlier block"},
      {"/blocks/1/nodes/0/args/input/value", "1", "1 earlier values"},
      {"/blocks/1/outputs/hidden", "1", "several tensors"},
      {"/blocks/0/outputs/hidden", "0", "real numbers"},
      {"/blocks/0/nodes/0/op", R"("aten.from_file.default")", "allowed operator"},
      {"/blocks/0/nodes/0/op", R"("aten.rand.default")", "allowed operator"},
      {"/blocks/0/nodes/0/op", R"("prims.add.default")", "allowed operator"},
      {"/blocks/1/nodes/2/args/weights/1", R"("a.v")", "consecutive"},
      {"/blocks/2/nodes/3/args/site", R"("a.scores")", "needs its own"},
      {"/blocks/1/nodes/3/args/heads", "9", "slopes"},
      {"/blocks/1/nodes/3/args/head_size", "8", "takes 96 features"},
      {"/blocks/1/nodes/3/args/frequencies", "[1, 1, 1]", "each pair"},
      {"/blocks/1/nodes/3/args/split", "2", "divides the key/value heads"},
      {"/blocks/1/nodes/3/args/length_field", R"("tokens")", "one integer"},
      {"/blocks/1/nodes/3/args/memory", R"({"value": 0})", "with a memory"},
      {"/blocks/3/outputs/other", "0", "only output"}};
  const GraphWriter decoder = decoder_graph(0.1);
  build_and_train(decoder);
  for (const auto& [where, value, words] : edits) {
    EXPECT_TRUE(refuses_graph_edit(decoder, where, value, words));
  }
  EXPECT_TRUE(refuses_graph_edit(image_graph(), "/packs", "true", "causal_lm"));
  EXPECT_TRUE(refuses_graph_edit(image_graph(), "/parameters/0/shape", "[5, 3, 2, 2]", "odd size"));
  EXPECT_TRUE(refuses_graph_edit(image_graph(), "/parameters/2/shape", "[10]", "shape and the split"));
  EXPECT_TRUE(refuses_graph_edit(image_graph(), "/fields/1/shape", "[2]", "a row for each target"));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"model.sequence is 65", "1 to 64"},
                         [&] { decoder.build(Precision::fp32, 65); }));
}

TEST(ImportedGraph, IsRefusedPastItsLimits) {
  const auto refuses_text = [](const std::string& text, const std::string& words) {
    return fails_with(ExitStatus::bad_input, {words}, [&] { models::parse_graph(text, "graph.json"); });
  };
  EXPECT_TRUE(refuses_text(std::string(models::max_graph_bytes + 1, ' '), "bytes"));
  EXPECT_TRUE(refuses_text("{\"name\":" + std::string(100'000, '['), "48"));
  json graph = decoder_graph().graph;
  graph["blocks"].insert(graph["blocks"].end(), 1024, json::object());
  EXPECT_TRUE(refuses_text(graph.dump(), "at most 1024"));
}

TEST(ImportedNode, IsRefusedWithItsSource) {
  const std::vector<std::array<std::string, 3>> nodes = {
      {"braid.launch", "{}", "no such op"},
      {"aten.add.Other", "{}", "no such operator"},
      {"aten.add.out", R"({"self": X, "other": X, "out": X})", "changes an argument"},
      {"aten.where.default", R"({"condition": X})", "fixed number"},
      {"aten.add.Tensor", R"({"self": X})", "other must be of the type Tensor"},
      {"aten.relu.default", R"({"self": X, "inplace": true})", "no argument \"inplace\""},
      {"aten._to_copy.default", R"({"self": X, "dtype": 200})", "dtype must be"},
      {"aten.clone.default", R"({"self": X, "memory_format": 9})", "memory_format must be"},
      {"aten.scaled_dot_product_attention.default", R"({"query": X, "key": X, "value": X, "dropout_p": 0.1})",
       "random"},
      {"aten.instance_norm.default", R"({"input": X, "running_mean": X})", "change it"},
      {"aten.gather.default", R"({"self": X, "dim": 0, "index": X, "sparse_grad": true})", "sparse"},
      {"aten.lstm.data", R"({"data": X, "batch_sizes": 0})", "unchecked"},
      {"aten.lstm.input",
       R"({"input": X, "hx": [X, X], "params": [X, X], "has_biases": false, "num_layers": 3,
          "dropout": 0, "train": true, "bidirectional": false, "batch_first": false})",
       "the shapes of its layers"},
      {"aten._weight_norm.default", R"({"v": X, "g": X})", "one magnitude"},
      {"aten.div.Tensor_mode", R"({"self": -9223372036854775808, "other": -1, "rounding_mode": "trunc"})",
       "lowest integer"},
      {"aten.embedding.default", R"({"weight": X, "indices": X, "scale_grad_by_freq": true})", "micro-batch"},
      {"aten.mm.default", R"({"self": 1, "mat2": X})", "matrix"},
      {"aten.select.int", R"({"self": X, "dim": 0, "index": {"size": ["mod", 1, 0]}})", "divides 1 by 0"},
      {"aten.arange.default", R"({"end": {"size": ["mul", "samples", 9000000000000000000]}})", "overflows"},
      {"aten.expand.default", R"({"self": X, "size": [1000000, 1000000, -1, 5, 6]})", "elements"},
      {"aten.reshape.default", R"({"self": X, "shape": [2, 30]})", "invalid for input of size 90"},
      {"braid.field", R"({"name": "y"})", "a field"},
      {"braid.constant", R"({"name": "y"})", "no tensor \"y\""},
      {"braid.weight", R"({"parameter": "y"})", "no parameter \"y\""},
      {"braid.item", R"({"input": X, "index": 1})", "from 0 to 0"},
      {"braid.linear", R"({"input": X, "weights": ["matrix"]})", "takes 7 features"},
      {"braid.linear", R"({"input": X, "weights": ["matrix"], "biases": ["gain"]})", "each output"},
      {"braid.embedding", R"({"input": X, "weight": "matrix"})", "takes integers"},
      {"braid.norm", R"({"input": X, "weight": "matrix"})", "one dimension"},
      {"braid.add", R"({"input": X, "other": {"value": 2}})", "must be equal"},
      {"braid.activation", R"({"input": X, "kind": "swish"})", "swiglu"},
      {"braid.dropout", R"({"input": X, "rate": 1, "site": "s"})", "below 1"},
      {"braid.dropout", R"({"input": {"value": 2}, "rate": 0.5, "site": "s"})", "samples first"},
      {"braid.dropout", R"({"input": X, "rate": 0.5, "site": "s", "split": 0})", "does not divide"},
      {"braid.shard", R"({"input": X, "split": 0, "dim": 1})", "no multiple of 4"},
      {"braid.predict_tokens", R"({"input": X, "weight": "matrix"})", "last node"}};
  for (const auto& [op, arguments, words] : nodes) {
    EXPECT_TRUE(refuses_node(op, arguments, words));
  }
}

TEST(ImportedNode, IsRefusedAComputedIdThatItsTableLacks) {
  GraphWriter net = custom_graph();
  const json ids = net.node("aten.add.Tensor", {{"self", net.field("length")}, {"other", 3}});
  net.end_in_sum(net.node("braid.embedding", {{"input", ids}, {"weight", net.parameter("table", {4, 2})}}));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"the id 4", "0 to 3"}, [&] { build_and_train(net); }));
}

TEST(ImportedOutput, IsRefusedIfItsShapeDependsOnTheMicroBatch) {
  GraphWriter net = custom_graph();
  net.output("hidden", net.node("aten.slice.Tensor",
                                {{"self", custom_input()}, {"dim", 1}, {"end", size_of("samples")}}));
  net.end_in_sum(net.block("end", "end", {"hidden"}));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"\"hidden\"", "[3, 3, 6]", "[3, 2, 6]"},
                         [&] { build_and_train(net); }));
}

TEST(ImportedFolder, IsRefusedIfItsConstantsAreDamaged) {
  GraphWriter net = custom_graph();
  net.constant("table", "I64", at::tensor({1, 2, 3}, at::kLong));
  net.end_in_sum(custom_input());
  const Scratch folder;
  folder.write(models::graph_file, net.graph.dump());
  const auto open = [&] { return models::open_imported(folder / "."); };
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {models::constants_file}, open));
  const std::string intact = net.constants();
  for (const size_t kept : {size_t{0}, size_t{5}, size_t{20}, intact.size() - 1}) {
    folder.write(models::constants_file, intact.substr(0, kept));
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"constants.safetensors is damaged"}, open));
  }
  folder.write(models::constants_file, intact);
  EXPECT_EQ(open()->constants.at("table").bytes.size(), 24);
}

// scripts/fuzz covers the reader. This reaches the layers and their kernels, which the sanitizers' presets
// check.
TEST(ImportedGraph, WithARandomNumberChangedTrainsOrIsBadInput) {
  const std::vector<json> numbers = {-1, 0, 1, 2, 3, 4, 5, 6, 7, 9, 12, 24, 0.5, nullptr};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  int trained = 0;
  for (const GraphWriter& intact : {decoder_graph(0.1), image_graph()}) {
    std::vector<std::string> places;
    const json leaves = intact.graph.flatten();
    for (const auto& [where, value] : leaves.items()) {
      if (value.is_number()) {
        places.push_back(where);
      }
    }
    for (int attempt = 0; attempt < (is_long_run() ? 5000 : 150); ++attempt) {
      GraphWriter net = intact;
      for (int edit = attempt % 2; edit < 2; ++edit) {
        net.graph[json::json_pointer(places[random() % places.size()])] = numbers[random() % numbers.size()];
      }
      try {
        build_and_train(net);
        ++trained;
      } catch (const Error& error) {
        EXPECT_EQ(error.status(), ExitStatus::bad_input) << error.what();
      }
    }
  }
  EXPECT_GT(trained, 10);
}

}  // namespace
}  // namespace braid::graphs

// An imported graph computes what the same calls to LibTorch do, on any number of tensor ranks.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "helpers.h"
#include "models/imported_graphs.h"
#include "parallel/nn/layers/key_value_cache.h"
#include "parallel/plan/length_profile.h"

namespace braid::graphs {
namespace {

using at::Tensor;

constexpr double masked_score = -std::numeric_limits<double>::infinity();

// `loss` comes from `weights`, whose gradients it gives.
void expect_same_as(const Tensor& loss, const Model& model, const Values& weights, const MicroBatch& data,
                    const std::vector<int>& rank_counts = {1, 2, 3}) {
  loss.backward();
  const double tolerance = model.spec().precision == Precision::fp64 ? 1e-10 : 2e-4;
  for (const int ranks : rank_counts) {
    parallel::run_in_process(ranks, [&](parallel::Communicator& group) {
      const GraphRank rank(model, weights, data, &group);
      EXPECT_NEAR(rank.train(), loss.item<double>(), 10 * tolerance) << ranks << " ranks";
      for (int index = 0; index < std::ssize(model.spec().parameters); ++index) {
        const ParameterSpec& parameter = model.spec().parameters[index];
        if (parameter.is_statistic) {
          continue;
        }
        const Tensor expected = shard_of(weights.at(parameter.name).grad(), parameter, rank.tensor);
        EXPECT_TRUE(
            rank.parameters.gradient({index}).to(at::kDouble).allclose(expected, tolerance, tolerance))
            << parameter.name << " on " << ranks << " ranks";
      }
    });
  }
}

Tensor by_head(const Tensor& x, int64_t size) { return x.unflatten(2, {-1, size}).transpose(1, 2); }

Tensor attention_of(const Tensor& scores, const Tensor& values) {
  return scores.softmax(-1).matmul(values).transpose(1, 2).flatten(2);
}

// The first two features of each head turn.
Tensor turned(const Tensor& heads, double factor) {
  const Tensor angles = at::arange(heads.size(2), at::kDouble).unsqueeze(1) * 0.7;
  const std::vector<Tensor> parts = heads.split_with_sizes({1, 1, heads.size(3) - 2}, 3);
  return at::cat({(parts[0] * angles.cos() - parts[1] * angles.sin()) * factor,
                  (parts[1] * angles.cos() + parts[0] * angles.sin()) * factor, parts[2]},
                 3);
}

Tensor decoder_logits(const Tensor& tokens, const Values& weights) {
  const Tensor places = at::arange(tokens.size(1), at::kLong);
  const Tensor ahead = places - places.unsqueeze(1);
  const Tensor slopes = at::arange(1, 7, at::kDouble).div(10).view({6, 1, 1});
  Tensor x = weights.at("table").index({tokens}) + weights.at("places").index({places});
  for (const std::string layer : {"a.", "b."}) {
    const auto own = [&](const char* name) { return weights.at(layer + name); };
    const Tensor normed = at::layer_norm(x, {12}, own("norm1"));
    const auto heads = [&](const char* name) { return by_head(at::linear(normed, own(name)), 4); };
    const Tensor scores =
        turned(heads("q"), 1.1).matmul(turned(heads("k"), 1.1).repeat_interleave(2, 1).mT()) * 0.3 +
        slopes * ahead;
    x = x + at::linear(
                attention_of(scores.masked_fill(ahead > 0, masked_score), heads("v").repeat_interleave(2, 1)),
                own("o"));
    const Tensor wide = at::linear(at::rms_norm(x, {12}, own("norm2"), 1e-5), own("up"), own("bias"));
    x = x + at::linear(at::gelu(wide, "tanh"), own("down"));
  }
  return at::linear(x, weights.at("table"));
}

Tensor summed_cross_entropy(const Tensor& logits, const Tensor& targets) {
  return at::cross_entropy_loss(logits.flatten(0, -2), targets.flatten(), {}, at::Reduction::Sum, -1);
}

Values random_text(const Shape& shape) {
  return {{"tokens", at::randint(11, shape, at::kLong)}, {"targets", at::randint(-1, 11, shape, at::kLong)}};
}

LengthProfile mostly_short_lengths() {
  std::vector<Lengths> drawn(40, {.sequences = {3}, .targets = 3});
  drawn.back() = {.sequences = {64}, .targets = 64};
  return LengthProfile(drawn, {.sample = {64}, .sequence = 64});
}

MicroBatch custom_data() {
  return {.fields = {{"x", at::randn({3, 5, 6}, at::kDouble)}, {"length", at::tensor({5, 2, 3}, at::kLong)}}};
}

TEST(ImportedDecoder, EqualsLibTorchInLossAndGradients) {
  for (const Precision precision : {Precision::fp64, Precision::fp32}) {
    const auto model = decoder_graph().build(precision);
    const Values weights = random_weights(*model);
    const MicroBatch data{.fields = random_text({3, 7})};
    expect_same_as(
        summed_cross_entropy(decoder_logits(data.fields.at("tokens"), weights), data.fields.at("targets")),
        *model, weights, data);
  }
}

TEST(ImportedDecoder, TreatsEachSampleOfAPackedRowAlone) {
  for (const Precision precision : {Precision::fp64, Precision::fp32}) {
    const auto model = decoder_graph().build(precision, 64);
    model->pack_samples(mostly_short_lengths());
    const Values weights = random_weights(*model);
    std::vector<LoadedSample> samples;
    Tensor loss = at::zeros({}, at::kDouble);
    for (const int64_t length : {5, 19, 1}) {
      const Values text = random_text({length});
      samples.push_back({std::ssize(samples), text, {.sequences = {length}}});
      loss = loss + summed_cross_entropy(decoder_logits(text.at("tokens").unsqueeze(0), weights),
                                         text.at("targets"));
    }
    expect_same_as(loss, *model, weights, collate(model->spec(), samples));
  }
}

TEST(ImportedDecoder, ContinuesAfterItsCachedPositions) {
  const auto model = decoder_graph().build();
  const Values weights = random_weights(*model);
  const Tensor tokens = random_text({1, 6}).at("tokens");
  const Tensor expected = decoder_logits(tokens, weights);
  KeyValueCache cache;
  for (const Range added : {Range{0, 4}, Range{4, 5}, Range{5, 6}}) {
    MicroBatch data =
        blank_micro_batch(model->spec(), 1, Lengths{.sequences = {added.size()}, .targets = 1}, at::kCPU);
    data.fields["tokens"] = tokens.slice(1, added.begin, added.end);
    Packing& packing = data.packing.emplace(Packing(*data.packed()));
    packing.target_places.fill_(added.size() - 1);
    PackedRow& row = packing[Stream::input];
    row.positions = at::arange(added.begin, added.end, at::kLong);
    row.sequences.longest = added.end;
    GraphRank rank(*model, weights, data);
    Tensor logits;
    rank.context.logits = &logits;
    rank.context.cache = &cache;
    rank.forward();
    EXPECT_TRUE(logits.flatten().allclose(expected[0][added.end - 1], 1e-10, 1e-10)) << added.end;
  }
}

TEST(ImportedDecoder, DrawsTheSameDropoutOnAnyNumberOfRanks) {
  const auto model = decoder_graph(0.3).build();
  const Values weights = random_weights(*model);
  const MicroBatch data{.fields = random_text({3, 7})};
  const double alone = GraphRank(*model, weights, data).train();
  EXPECT_GT(std::abs(alone - GraphRank(*decoder_graph().build(), weights, data).train()), 0.1);
  parallel::run_in_process(3, [&](parallel::Communicator& group) {
    EXPECT_NEAR(GraphRank(*model, weights, data, &group).train(), alone, 1e-9);
  });
}

TEST(ImportedDecoder, HasLayersThatCostWhatTheBuiltInOnesDo) {
  GraphWriter net = decoder_graph();
  for (const int block : {1, 2}) {
    for (json& node : net.graph["blocks"][block]["nodes"]) {
      node["args"].erase("slopes");
    }
  }
  const auto imported = net.build(Precision::fp32);
  const auto built_in = models::build_model({.family = "gpt2",
                                             .layers = 1,
                                             .hidden = 12,
                                             .heads = 6,
                                             .kv_heads = 3,
                                             .vocab = 11,
                                             .sequence = 7,
                                             .mlp = 10,
                                             .head_size = 4},
                                            Precision::fp32);
  EXPECT_TRUE(imported->spec().blocks[1].divides_positions);
  EXPECT_FALSE(imported->spec().blocks[0].divides_positions);
  for (const bool saves_memory : {false, true}) {
    const BlockShape shape{5, {0, 2}, {saves_memory, saves_memory}};
    const BlockDescription found = imported->spec().describe(1, shape);
    const BlockDescription expected = built_in->spec().describe(1, shape);
    EXPECT_EQ(found.flops, expected.flops);
    EXPECT_EQ(found.operations, expected.operations);
    EXPECT_EQ(found.streamed_bytes, expected.streamed_bytes);
    EXPECT_EQ(found.saved_bytes, expected.saved_bytes);
    EXPECT_EQ(found.forward_collectives, expected.forward_collectives);
    EXPECT_EQ(found.backward_collectives, expected.backward_collectives);
  }
}

TEST(ImportedDecoder, DividesPositionsOnlyIfEveryLinearLayerIsSplit) {
  GraphWriter net = decoder_graph();
  for (json& parameter : net.graph["parameters"]) {
    if (parameter["name"] == "a.up" || parameter["name"] == "a.bias" || parameter["name"] == "a.down") {
      parameter.erase("split");
    }
  }
  const auto model = net.build();
  EXPECT_FALSE(model->spec().blocks[1].divides_positions);
  EXPECT_TRUE(model->spec().blocks[2].divides_positions);
}

TEST(ImportedDecoder, HasRoomForTheLongestRowInItsPlainBlocks) {
  const auto model = decoder_graph().build(Precision::fp32, 64);
  model->pack_samples(mostly_short_lengths());
  const auto bytes_per_token = [&](int64_t samples) {
    return static_cast<double>(model->spec().describe(0, {samples}).scratch_bytes) /
           static_cast<double>(model->spec().lengths->largest(samples).tokens().total());
  };
  EXPECT_GE(bytes_per_token(200), 0.99 * bytes_per_token(2));
}

TEST(ImportedClassifier, EqualsLibTorchWithBatchNormInGroups) {
  for (const Precision precision : {Precision::fp64, Precision::fp32}) {
    const auto model = image_graph().build(precision);
    const Values weights = random_weights(*model);
    const Tensor images = at::randn({4, 3, 6, 6});
    const Tensor labels = at::tensor({0, 3, 1, 1}, at::kLong);
    std::vector<Tensor> groups = at::conv2d(images.to(at::kDouble), weights.at("in"), {}, 1, 1).split(2);
    for (Tensor& group : groups) {
      group = at::batch_norm(group, {}, {}, {}, {}, true, 0, 1e-5, false).relu();
    }
    const Tensor logits =
        at::conv2d(at::max_pool2d(at::cat(groups), 2), weights.at("out"), {}, 2).mean({2, 3});
    const MicroBatch data{.fields = {{"images", images}, {"labels", labels}}};
    expect_same_as(summed_cross_entropy(logits, labels), *model, weights, data);
    EXPECT_EQ(GraphRank(*model, weights, data).forward().at(hits_value).item<double>(),
              logits.argmax(1).eq(labels).sum().item<double>());
    EXPECT_EQ(model->spec().sample_group, 2);
    EXPECT_EQ(model->spec().parameters[1].momentum, 0.25);
  }
}

TEST(ImportedOperators, TakeEveryKindOfArgument) {
  GraphWriter net = custom_graph();
  const Tensor table = at::randn({6}, at::kFloat);
  const Tensor is_kept = at::tensor({1, 0, 1, 1, 0, 1}, at::kLong).to(at::kBool);
  const Tensor order = at::tensor({4, 0, 0, 2}, at::kLong);
  json x = net.node("aten.add.Tensor",
                    {{"self", custom_input()}, {"other", net.constant("t", "F32", table)}, {"alpha", 2}});
  x = net.node("aten.where.self",
               {{"condition", net.constant("k", "BOOL", is_kept)}, {"self", x}, {"other", 0.25}});
  x = net.node("aten.index.Tensor",
               {{"self", x}, {"indices", list_of({nullptr, net.constant("o", "I64", order)})}});
  x = net.node("aten.cat.default", {{"tensors", list_of({x, custom_input()})}, {"dim", 1}});
  x = net.node("aten.clamp.default", {{"self", x}, {"min", {{"real", "-inf"}}}, {"max", 1}});
  x = net.node("aten.avg_pool1d.default", {{"self", x}, {"kernel_size", 2}});
  x = net.node("aten.upsample_nearest1d.vec",
               {{"input", x}, {"output_size", nullptr}, {"scale_factors", {2}}});
  // -7 // 2 is -4, and -7 % 2 is 1.
  const json width =
      json::parse(R"(["add", ["mul", ["floordiv", -7, 2], -1], ["max", ["mod", -7, 2], ["min", 0, 9]]])");
  x = net.node("aten.slice.Tensor", {{"self", x}, {"dim", 2}, {"end", size_of(width)}});
  x = net.node("aten.reshape.default", {{"self", x}, {"shape", list_of({size_of("samples"), -1})}});
  const json best = net.node("aten.topk.default", {{"self", x}, {"k", 20}});
  const json ramp = net.node("aten.arange.default",
                             {{"end", 20}, {"dtype", dtype_of("wide")}, {"device", {{"device", true}}}});
  x = net.node("aten.mul.Tensor", {{"self", net.item(best, 0)}, {"other", ramp}});
  net.end_in_sum(net.node("aten.gelu.default", {{"self", x}, {"approximate", "tanh"}}));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  const Tensor input = data.fields.at("x") * weights.at("gain");
  Tensor y = at::where(is_kept, input + 2 * table.to(at::kDouble), 0.25).index_select(1, order);
  y = at::cat({y, input}, 1).clamp_max(1).unflatten(2, {3, 2}).mean(3).repeat_interleave(2, 2).slice(2, 0, 5);
  y = std::get<0>(y.flatten(1).topk(20)) * at::arange(20, at::kDouble);
  expect_same_as(at::gelu(y, "tanh").sin().sum(), *model, weights, data, {1});
}

TEST(ImportedOperators, TakeAnLstmWithLayersDirectionsAndProjections) {
  GraphWriter net = custom_graph();
  json cells = json::array();
  for (const int64_t inputs : {6, 6, 4, 4}) {
    for (const Shape& shape : std::vector<Shape>{{12, inputs}, {12, 2}, {12}, {12}, {2, 3}}) {
      cells.push_back(net.weight(net.parameter(std::to_string(cells.size()), shape)));
    }
  }
  const auto state = [&](int features) {
    return net.node("aten.full.default", {{"size", list_of({4, size_of("samples"), features})},
                                          {"fill_value", 0},
                                          {"dtype", dtype_of("model")}});
  };
  json arguments = json::parse(R"({"has_biases": true, "num_layers": 2, "dropout": 0, "train": true,
                                   "bidirectional": true, "batch_first": true})");
  arguments.update({{"input", custom_input()}, {"hx", list_of({state(2), state(3)})}, {"params", cells}});
  net.end_in_sum(net.item(net.node("aten.lstm.input", arguments), 0));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  std::vector<Tensor> own(cells.size());
  for (size_t index = 0; index < own.size(); ++index) {
    own[index] = weights.at(std::to_string(index));
  }
  const std::vector states{at::zeros({4, 3, 2}, at::kDouble), at::zeros({4, 3, 3}, at::kDouble)};
  const Tensor x = data.fields.at("x") * weights.at("gain");
  expect_same_as(std::get<0>(at::lstm(x, states, own, true, 2, 0, true, true, true)).sin().sum(), *model,
                 weights, data, {1});
}

TEST(ImportedOperators, PromoteANumberAsPythonDoes) {
  GraphWriter net = custom_graph();
  // Were 0.5 a tensor of fp64, so would the product of the integers be, and the layer would refuse it.
  const json halves = net.node("aten.mul.Tensor", {{"self", net.field("length")}, {"other", 0.5}});
  net.end_in_sum(net.node("braid.scale", {{"input", halves}, {"factor", 2}}));
  const auto model = net.build(Precision::fp32);
  const MicroBatch data = custom_data();
  EXPECT_NEAR(GraphRank(*model, random_weights(*model), data).train(),
              data.fields.at("length").sin().sum().item<double>(), 1e-6);
}

TEST(ImportedFields, OfRealNumbersAreWide) {
  GraphWriter net = custom_graph();
  net.end_in_sum(custom_input());
  const Tensor x = at::randn({5, 6});
  const MicroBatch data =
      collate(net.build(Precision::bf16)->spec(), {{.fields = {{"x", x}, {"length", at::zeros({})}}}});
  EXPECT_TRUE(data.fields.at("x")[0].equal(x));
  EXPECT_EQ(net.build(Precision::fp64)->spec().sample_bytes, 31 * 8);
}

TEST(ImportedFields, AreFilledWithTheirBlankWhileABlockIsMeasured) {
  GraphWriter net = custom_graph();
  const json rows = net.node("aten.sub.Tensor", {{"self", net.field("length")}, {"other", 3}});
  net.end_in_sum(
      net.node("aten.index_select.default", {{"self", custom_input()}, {"dim", 1}, {"index", rows}}));
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"aten.index_select"}, [&] { net.build(); }));
  net.graph["fields"][1]["blank"] = 4;
  EXPECT_TRUE(
      blank_micro_batch(net.build()->spec(), 2, {}, at::kCPU).fields.at("length").eq(4).all().item<bool>());
}

TEST(ImportedTensorGroup, SumsTheGradientsOfWhatEachRankUsesForItsOwnHeads) {
  GraphWriter net = custom_graph();
  const int heads = net.split(5);
  json x = net.linear(custom_input(), {net.parameter("up", {20, 6}, split_along(heads, 0))});
  const json whole =
      net.node("braid.all_reduce_gradient", {{"input", net.weight(net.parameter("shift", {20}))}});
  x = net.node(
      "aten.add.Tensor",
      {{"self", x}, {"other", net.node("braid.shard", {{"input", whole}, {"split", heads}, {"dim", -1}})}});
  x = net.node("aten.reshape.default",
               {{"self", x}, {"shape", list_of({-1, 5, size_of({"units", heads}), 4})}});
  x = net.node("braid.norm", {{"input", x},
                              {"weight", net.parameter("norm", {4})},
                              {"bias", net.parameter("bias", {4})},
                              {"divided_rows", true}});
  x = net.node("aten.reshape.default", {{"self", x}, {"shape", list_of({size_of("samples"), 5, -1})}});
  net.end_in_sum(net.linear(x, {net.parameter("down", {2, 20}, split_along(heads, 1))}));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  Tensor y = at::linear(data.fields.at("x") * weights.at("gain"), weights.at("up"));
  y = y + weights.at("shift");
  y = at::layer_norm(y.unflatten(2, {5, 4}), {4}, weights.at("norm"), weights.at("bias"));
  expect_same_as(at::linear(y.flatten(2), weights.at("down")).sin().sum(), *model, weights, data);
  const BlockDescription costs = model->spec().describe(0, {1, {0, 2}});
  EXPECT_EQ(costs.forward_collectives.size(), 1);
  EXPECT_EQ(costs.backward_collectives.size(), 3);
}

TEST(ImportedDropout, OfAWeightIsTheSameInEveryMicroBatchAndBlock) {
  GraphWriter net = custom_graph();
  net.output("hidden", custom_input());
  net.parameter("shared", {5, 6}, {{"block", "shared"}});
  for (const std::string name : {"first", "second"}) {
    const json x = net.block(name, name, {"hidden"});
    const json dropped =
        net.node("braid.shared_dropout", {{"input", net.weight("shared")}, {"rate", 0.5}, {"site", "s"}});
    net.output(name, net.node("aten.mul.Tensor", {{"self", x}, {"other", dropped}}));
  }
  net.end_in_sum(net.block("end", "end", {"first", "second"}));
  const auto model = net.build();
  const MicroBatch data = custom_data();
  GraphRank rank(*model, random_weights(*model), data);
  const Values values = rank.forward();
  EXPECT_TRUE(values.at("first").eq(0).any().item<bool>());
  EXPECT_TRUE(values.at("first").equal(values.at("second")));
  rank.context.first_sample = 3;
  EXPECT_TRUE(rank.forward().at("first").equal(values.at("first")));
  rank.context.step_key = rank.context.step_key.with("later");
  EXPECT_FALSE(rank.forward().at("first").equal(values.at("first")));
}

TEST(ImportedNorm, TakesRowsWhoseFeaturesAreSplit) {
  GraphWriter net = custom_graph();
  const int heads = net.split(5);
  const auto own = [&](const std::string& name) { return net.parameter(name, {10}, split_along(heads, 0)); };
  json x = net.linear(custom_input(), {net.parameter("up", {10, 6}, split_along(heads, 0))});
  x = net.node("braid.norm", {{"input", x}, {"weight", own("layer")}, {"bias", own("bias")}});
  x = net.node("braid.norm",
               {{"input", x}, {"weight", own("rms")}, {"centered", false}, {"weight_offset", 1}});
  net.end_in_sum(net.linear(x, {net.parameter("down", {2, 10}, split_along(heads, 1))}));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  Tensor y = at::linear(data.fields.at("x") * weights.at("gain"), weights.at("up"));
  y = at::rms_norm(at::layer_norm(y, {10}, weights.at("layer"), weights.at("bias")), {10},
                   weights.at("rms") + 1, 1e-5);
  expect_same_as(at::linear(y, weights.at("down")).sin().sum(), *model, weights, data);
  EXPECT_EQ(model->spec().describe(0, {1, {0, 2}}).backward_collectives.size(), 4);
}

// As in multi-query attention, whose fused tensor is a split layer and a replicated one.
TEST(ImportedAdapter, MayHaveItsWeightsInTwoLayers) {
  GraphWriter net = custom_graph();
  const int heads = net.split(3);
  const json q = net.linear(custom_input(), {net.parameter("q", {9, 6}, split_along(heads, 0))});
  const json kv = net.linear(custom_input(), {net.parameter("k", {2, 6}), net.parameter("v", {2, 6})});
  const json out = net.linear(q, {net.parameter("out", {4, 9}, split_along(heads, 1))});
  net.end_in_sum(net.node("aten.mul.Tensor", {{"self", out}, {"other", kv}}));

  const auto model = net.build();
  model->add_adapters({{1, 3}}, {.rank = 2, .scale = 0.5});
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  const Tensor x = data.fields.at("x") * weights.at("gain");
  const auto adapted = [&](const std::string& name) {
    return at::linear(x,
                      weights.at(name) + 0.5 * weights.at(name + ".lora_B").matmul(weights.at("q.lora_A")));
  };
  const Tensor y = at::linear(adapted("q"), weights.at("out")) * at::cat({adapted("k"), adapted("v")}, 2);
  expect_same_as(y.sin().sum(), *model, weights, data);
}

TEST(ImportedAttention, LeavesAnInputThatOthersReadAndHidesPadding) {
  GraphWriter net = custom_graph();
  const json qkv = net.linear(custom_input(), {net.parameter("qkv", {6, 6})});
  const json y = net.node("braid.attention", {{"input", qkv},
                                              {"heads", 1},
                                              {"head_size", 2},
                                              {"causal", false},
                                              {"length_field", "length"},
                                              {"frequencies", {0.7}}});
  net.end_in_sum(net.node("aten.cat.default", {{"tensors", list_of({y, qkv})}, {"dim", 2}}));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  const Tensor all = at::linear(data.fields.at("x") * weights.at("gain"), weights.at("qkv"));
  const std::vector<Tensor> heads = by_head(all, 2).chunk(3, 1);
  const Tensor is_padding = at::arange(5, at::kLong).ge(data.fields.at("length").view({3, 1, 1, 1}));
  const Tensor scores = turned(heads[0], 1).matmul(turned(heads[1], 1).mT()) / std::sqrt(2.0);
  expect_same_as(
      at::cat({attention_of(scores.masked_fill(is_padding, masked_score), heads[2]), all}, 2).sin().sum(),
      *model, weights, data);
}

TEST(ImportedAttention, SplitsQueryHeadsThatShareTheKeysOfAMemory) {
  GraphWriter net = custom_graph();
  const int heads = net.split(3);
  const json queries = net.linear(custom_input(), {net.parameter("q", {9, 6}, split_along(heads, 0))});
  const json rows = net.node("aten.slice.Tensor", {{"self", custom_input()}, {"dim", 1}, {"step", 2}});
  const json memory = net.node("braid.all_reduce_gradient", {{"input", rows}});
  const json y = net.node("braid.attention", {{"input", queries},
                                              {"memory", memory},
                                              {"heads", 3},
                                              {"kv_heads", 1},
                                              {"head_size", 3},
                                              {"split", heads},
                                              {"causal", false}});
  net.end_in_sum(net.linear(y, {net.parameter("out", {2, 9}, split_along(heads, 1))}));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  const Tensor x = data.fields.at("x") * weights.at("gain");
  const std::vector<Tensor> halves = by_head(x.slice(1, 0, 5, 2), 3).chunk(2, 1);
  const Tensor scores = by_head(at::linear(x, weights.at("q")), 3).matmul(halves[0].mT()) / std::sqrt(3.0);
  expect_same_as(at::linear(attention_of(scores, halves[1]), weights.at("out")).sin().sum(), *model, weights,
                 data);
}

// Three blocks of one kind use a shared matrix directly and in a linear layer. The first gives a view of a
// weight.
TEST(ImportedWeights, MayServeSeveralBlocksInSeveralWays) {
  GraphWriter net = custom_graph();
  net.output("hidden", custom_input());
  const json row = net.weight(net.parameter("row", {5, 6}));
  net.output("skip",
             net.node("aten.expand.default", {{"self", row}, {"size", list_of({size_of("samples"), 5, 6})}}));
  net.parameter("shared", {6, 6}, {{"block", "shared"}});
  for (const std::string name : {"0", "1", "2"}) {
    json x = net.block(name, "layer", {"hidden", "skip"});
    x = net.linear(net.linear(x, {"shared"}), {net.parameter(name, {6, 6})});
    x = net.node("aten.matmul.default", {{"self", x}, {"other", net.weight("shared")}});
    net.output("hidden", net.node("braid.add", {{"input", x}, {"other", {{"value", 1}}}}));
  }
  net.end_in_sum(net.block("end", "end", {"hidden"}));

  const auto model = net.build();
  const Values weights = random_weights(*model);
  const MicroBatch data = custom_data();
  Tensor x = data.fields.at("x") * weights.at("gain");
  for (const std::string name : {"0", "1", "2"}) {
    x = at::linear(at::linear(x, weights.at("shared")), weights.at(name)).matmul(weights.at("shared")) +
        weights.at("row");
  }
  expect_same_as(x.sin().sum(), *model, weights, data);
  EXPECT_EQ(model->spec().blocks[3].buckets, (std::vector{1, 4}));
  EXPECT_EQ(model->linear_weights().size(), 4);
}

TEST(ImportedBlock, CountsWhatOperatorsBeforeALayerSaveAndCompute) {
  GraphWriter net = custom_graph();
  json x = net.node("aten.conv_transpose1d.default",
                    {{"input", custom_input()}, {"weight", net.weight(net.parameter("f", {5, 7, 3}))}});
  x = net.node("aten.tanh.default", {{"self", x}});
  net.output("hidden", net.node("braid.scale", {{"input", x}, {"factor", 2}}));
  net.end_in_sum(net.block("end", "end", {"hidden"}));
  const BlockDescription costs = net.build()->spec().describe(0, {4});
  EXPECT_EQ(costs.flops, 2 * 4 * (5 * 6) * (7 * 3));
  // The copy of the field, the convolution's input and the result of tanh.
  EXPECT_EQ(costs.saved_bytes, 4 * 8 * (30 + 30 + 7 * 8));
}

}  // namespace
}  // namespace braid::graphs

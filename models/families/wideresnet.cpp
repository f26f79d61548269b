// WideResNet. With `depth` it is the CIFAR form: three stages of pre-activation blocks, `width` times the
// usual channels. With `stages` it is the large form: bottlenecks whose inner channels start at `width`.
#include <algorithm>
#include <cmath>

#include "models/common/shared_keys.h"
#include "models/families.h"
#include "parallel/nn/layers/image.h"
#include "parallel/nn/layers/loss.h"
#include "parallel/nn/layers/pointwise.h"

namespace braid::models {
namespace {

using at::Tensor;

struct WideResNetKeys {
  int64_t depth = 0;
  std::vector<int64_t> stages;
  int64_t width = 0;
};

bool is_cifar_form(const ModelConfig& config) { return config.own<WideResNetKeys>().depth > 0; }

std::vector<ModelKey> wideresnet_keys() {
  return {
      common_key("dropout"),
      common_key("norm_eps"),
      {.name = "depth",
       .field = &WideResNetKeys::depth,
       .type = ModelKey::Integer{.min = 10, .max = max_layers},
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The depth of the CIFAR form"},
      {.name = "stages",
       .field = &WideResNetKeys::stages,
       .type = ModelKey::IntegerList(),
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The number of bottlenecks in each stage of the large form"},
      {.name = "width",
       .field = &WideResNetKeys::width,
       .type = ModelKey::Integer{.max = 1 << 14},
       .is_required = true,
       .on_resume = OnResume::fixed_by_shapes,
       .help = "The CIFAR form's widening factor, or the inner channels of the first bottlenecks"},
      common_key("classes"),
      common_key("image_size", [](const ModelConfig& model) { return is_cifar_form(model) ? 32 : 224; }),
      common_key("norm_group"),
  };
}

// Whichever of `depth` and `stages` the job gives replaces a preset's form.
void validate_wideresnet(const GivenModelKeys& given, ModelConfig& config) {
  WideResNetKeys& form = config.own<WideResNetKeys>();
  if (given.has("depth") && given.has("stages")) {
    throw given.reject("stages",
                       "model.depth is set too; give depth for the CIFAR form, or stages for bottlenecks");
  }
  if (given.has("depth")) {
    form.stages.clear();
  }
  if (given.has("stages")) {
    form.depth = 0;
    if (form.stages.empty() || form.stages.size() > 6 || std::ranges::max(form.stages) > max_layers) {
      throw given.reject("stages",
                         "it must count the bottlenecks of one to six stages, such as [3, 4, 6, 3]");
    }
  }
  if (form.stages.empty() && form.depth == 0) {
    given.require("depth");
  }
  if (form.stages.empty() && form.depth % 6 != 4) {
    throw given.reject("depth", "it must be 4 more than a multiple of 6, such as 16, 28 or 40");
  }
}

// Only a block's inner channels are divided among tensor ranks.
struct ResidualSizes {
  Channels inputs;
  Channels inner;
  Channels outputs;
  int64_t stride = 1;

  bool keeps_shape() const { return stride == 1 && inputs.count == outputs.count; }
};

// A convolution, and the norm that follows it.
class ConvNorm {
 public:
  ConvNorm(const Scope& scope, const ModelConfig& config, Channels inputs, Channels outputs, int64_t size,
           int64_t stride = 1)
      : convolution_(scope / "conv", inputs, outputs, size, stride),
        norm_(scope / "norm", outputs, config.norm_eps) {}

  Tensor operator()(const Tensor& x, const Context& context) const {
    return norm_(convolution_(x, context), context);
  }
  Tensor rectified(const Tensor& x, const Context& context) const {
    return norm_.rectified(convolution_(x, context), context);
  }

 private:
  Convolution convolution_;
  BatchNorm norm_;
};

class Stem final : public Block {
 public:
  Stem(const Scope& scope, const ModelConfig& config, Channels outputs)
      : convolution_(scope / "conv", {3}, outputs, is_cifar_form(config) ? 3 : 7,
                     is_cifar_form(config) ? 1 : 2) {
    if (!is_cifar_form(config)) {
      norm_.emplace(scope / "norm", outputs, config.norm_eps);
    }
  }

  std::vector<std::string> inputs() const override { return {}; }

  Values forward(const Values& /*inputs*/, const Context& context) const override {
    const Tensor x = convolution_(context.field("images"), context);
    return {{"hidden", norm_ ? max_pool(norm_->rectified(x, context), context) : x}};
  }

 private:
  Convolution convolution_;
  std::optional<BatchNorm> norm_;
};

class BasicBlock final : public Block {
 public:
  BasicBlock(const Scope& scope, const ModelConfig& config, const ResidualSizes& sizes)
      : norm_(scope / "norm", sizes.inputs, config.norm_eps),
        first_(scope / "first", config, sizes.inputs, sizes.inner, 3, sizes.stride),
        dropout_(scope / "dropout", config.dropout, sizes.inner.features()),
        second_(scope / "second", sizes.inner, sizes.outputs, 3) {
    if (!sizes.keeps_shape()) {
      shortcut_.emplace(scope / "shortcut", sizes.inputs, sizes.outputs, 1, sizes.stride);
    }
  }

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor& x = inputs.at("hidden");
    const Tensor active = norm_.rectified(x, context);
    const Tensor y = second_(dropout_(first_.rectified(active, context), context), context);
    return {{"hidden", add(y, shortcut_ ? (*shortcut_)(active, context) : x, context)}};
  }

 private:
  BatchNorm norm_;
  ConvNorm first_;
  Dropout dropout_;
  Convolution second_;
  std::optional<Convolution> shortcut_;
};

class Bottleneck final : public Block {
 public:
  Bottleneck(const Scope& scope, const ModelConfig& config, const ResidualSizes& sizes)
      : first_(scope / "first", config, sizes.inputs, sizes.inner, 1),
        second_(scope / "second", config, sizes.inner, sizes.inner, 3, sizes.stride),
        dropout_(scope / "dropout", config.dropout, sizes.inner.features()),
        third_(scope / "third", config, sizes.inner, sizes.outputs, 1) {
    if (!sizes.keeps_shape()) {
      shortcut_.emplace(scope / "shortcut", config, sizes.inputs, sizes.outputs, 1, sizes.stride);
    }
  }

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor& x = inputs.at("hidden");
    const Tensor inner = second_.rectified(first_.rectified(x, context), context);
    const Tensor y = third_(dropout_(inner, context), context);
    return {{"hidden",
             activate(Activation::relu, add(y, shortcut_ ? (*shortcut_)(x, context) : x, context), context)}};
  }

 private:
  ConvNorm first_;
  ConvNorm second_;
  Dropout dropout_;
  ConvNorm third_;
  std::optional<ConvNorm> shortcut_;
};

class ClassifierHead final : public Block {
 public:
  ClassifierHead(const Scope& scope, const ModelConfig& config, Channels inputs)
      : output_(scope / "output", inputs.count, config.classes,
                {.deviation = 1 / std::sqrt(static_cast<float>(inputs.count))}) {
    if (is_cifar_form(config)) {
      norm_.emplace(scope / "norm", inputs, config.norm_eps);
    }
  }

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor x = norm_ ? norm_->rectified(inputs.at("hidden"), context) : inputs.at("hidden");
    return classify(output_(mean_pool(x, context), context), context.field("labels"), context);
  }

 private:
  std::optional<BatchNorm> norm_;
  Linear output_;
};

void build_wideresnet(Model& model, const ModelConfig& config) {
  model.add_field("images", {{3, config.image_size, config.image_size}, /*is_real=*/true});
  model.add_field("labels", {});
  model.keep_samples_in_groups_of(config.norm_group);
  const WideResNetKeys form = config.own<WideResNetKeys>();
  const bool is_basic = is_cifar_form(config);
  const std::vector<int64_t> stages = is_basic ? std::vector(3, (form.depth - 4) / 6) : form.stages;
  Channels channels{is_basic ? 16 : 64};
  model.add<Stem>("stem", "stem", config, channels);
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const int64_t inner = (is_basic ? 16 * form.width : form.width) << stage;
    for (int64_t index = 0; index < stages[stage]; ++index) {
      const ResidualSizes sizes{.inputs = channels,
                                .inner = {.count = inner, .is_divided = true},
                                .outputs = {.count = is_basic ? inner : int64_t{256} << stage},
                                .stride = stage > 0 && index == 0 ? 2 : 1};
      const std::string name = fmt::format("stage.{}.{}", stage, index);
      const std::string kind = fmt::format("stage {}{}", stage, index == 0 ? " start" : "");
      if (is_basic) {
        model.add<BasicBlock>(name, kind, config, sizes);
      } else {
        model.add<Bottleneck>(name, kind, config, sizes);
      }
      channels = sizes.outputs;
    }
  }
  model.add<ClassifierHead>("head", "head", config, channels);
}

ModelConfig wideresnet_preset(const WideResNetKeys& form, ModelConfig model) {
  model.own<WideResNetKeys>() = form;
  return model;
}

}  // namespace

Family wideresnet_family() {
  return {.name = "wideresnet",
          .task = Task::images,
          .keys = wideresnet_keys(),
          .validate = validate_wideresnet,
          .build = build_wideresnet,
          .presets = {{"wideresnet-28-10", wideresnet_preset({.depth = 28, .width = 10}, {.classes = 100})},
                      {"wideresnet-2.4b", wideresnet_preset({.stages = {6, 8, 46, 6}, .width = 448},
                                                            {.classes = 1000, .norm_group = 8})}}};
}

}  // namespace braid::models

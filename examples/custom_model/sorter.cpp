// An MLP-Mixer that learns to sort digits: a model and a data format that Braid does not have.
#include <ATen/ops/empty.h>
#include <braid/braid.h>

using at::Tensor;
using namespace braid;

namespace {

class Digits final : public Dataset {
 public:
  explicit Digits(const DataRequest& request)
      : count_(request.options.integer("count")), length_(request.model_options.integer("digits")) {}

  int64_t size() const override { return count_; }
  int64_t target_count(int64_t /*index*/, RandomKey /*key*/) const override { return length_; }

  Values load(int64_t index, RandomKey /*key*/) const override {
    const Tensor digits = at::empty({length_}, at::kLong);
    for (int64_t place = 0; place < length_; ++place) {
      digits[place] = RandomKey(index).with(place).below(10);
    }
    return {{"digits", digits}, {"sorted", std::get<0>(digits.sort())}};
  }

 private:
  int64_t count_;
  int64_t length_;
};

class Embedding final : public Block {
 public:
  Embedding(const Scope& scope, int64_t length, int64_t width)
      : digits_(scope / "digits", 10, width, {.deviation = 1}), places_(scope / "places", length, width, 1) {}

  std::vector<std::string> inputs() const override { return {}; }

  Values forward(const Values& /*inputs*/, const Context& context) const override {
    return {{"hidden", places_(digits_(context.field("digits"), context), context)}};
  }

 private:
  TokenEmbedding digits_;
  PositionEmbedding places_;
};

// LibTorch's operations mix the places. The kit's layers mix the features, and divide among tensor ranks.
class Mixer final : public PlainBlock {
 public:
  Mixer(const Scope& scope, int64_t length, int64_t width)
      : places_(scope.parameter("places", {length, length}, {.deviation = 0.1F})),
        norm_(scope / "norm", width),
        up_(scope, width, {{"up", {4 * width}}}),
        down_(scope / "down", {4 * width}, width),
        dropout_(scope / "dropout", 0.05) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    const Tensor& before = inputs.at("hidden");
    const Tensor x = before.add(context.weight(places_).matmul(before).tanh());
    const Tensor y = down_(up_(norm_(x, context), context).relu(), context);
    return {{"hidden", dropout_.add_to(x, y, context)}};
  }

 private:
  ParameterRef places_;
  Norm norm_;
  ColumnLinear up_;
  RowLinear down_;
  Dropout dropout_;
};

class Head final : public Block {
 public:
  Head(const Scope& scope, int64_t width) : output_(scope / "output", width, 10) {}

  std::vector<std::string> inputs() const override { return {"hidden"}; }

  Values forward(const Values& inputs, const Context& context) const override {
    return classify(output_(inputs.at("hidden"), context), context.field("sorted"), context);
  }

 private:
  Linear output_;
};

void build(Model& model, const Options& options) {
  const int64_t length = options.integer("digits");
  const int64_t width = options.integer("width");
  model.add_field("digits", {{length}});
  model.add_field("sorted", {{length}});
  model.add<Embedding>("embedding", "embedding", length, width);
  for (int64_t layer = 0; layer < options.integer("layers"); ++layer) {
    model.add<Mixer>("layer." + std::to_string(layer), "mixer", length, width);
  }
  model.add<Head>("head", "head", width);
}

}  // namespace

int main(int argc, char** argv) {
  const CustomModel mixer{"mixer", {{{"layers", 2}, {"width", 32}, {"digits", 8}}}, build};
  const CustomData digits{"digits", {{{"count", 1000}}}, [](const DataRequest& request) {
                            return std::make_unique<Digits>(request);
                          }};
  return run(argc, argv, {{mixer}, {digits}});
}

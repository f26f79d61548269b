#include "data/datasets/images.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support/checksum.h"

namespace braid::data {
namespace {

class ImageSamples final : public Dataset {
 public:
  ImageSamples(std::shared_ptr<const Images> images, bool augments)
      : images_(std::move(images)), augments_(augments) {}

  int64_t size() const override { return images_->size(); }

  Values load(int64_t index, RandomKey key) const override {
    constexpr int64_t side = Images::side;
    constexpr int64_t max_shift = 4;
    constexpr std::array means = {127.5F, 123.5F, 113.0F};
    constexpr std::array deviations = {65.5F, 63.75F, 68.5F};
    std::array<uint8_t, Images::bytes> pixels{};
    const int64_t label = images_->read(index, pixels);
    const int64_t down = augments_ ? key.with("down").below(2 * max_shift + 1) - max_shift : 0;
    const int64_t across = augments_ ? key.with("across").below(2 * max_shift + 1) - max_shift : 0;
    const bool flips = augments_ && key.with("mirror").below(2) == 1;

    const at::Tensor image = at::empty({3, side, side}, at::kFloat);
    auto* next = image.data_ptr<float>();
    constexpr Range inside{0, side};
    for (int64_t channel = 0; channel < 3; ++channel) {
      for (int64_t row = down; row < down + side; ++row) {
        for (int64_t place = 0; place < side; ++place) {
          const int64_t column = across + (flips ? side - 1 - place : place);
          const uint8_t value = inside.contains(row) && inside.contains(column)
                                    ? pixels[(channel * side + row) * side + column]
                                    : 0;
          *next++ = (static_cast<float>(value) - means[channel]) / deviations[channel];
        }
      }
    }
    return {{"images", image}, {"labels", at::full({}, label, at::kLong)}};
  }

  std::string fingerprint() const override {
    return augments_ ? ImageSamples(images_, /*augments=*/false).fingerprint() : Dataset::fingerprint();
  }

 private:
  std::shared_ptr<const Images> images_;
  bool augments_;
};

class SyntheticImages final : public Dataset {
 public:
  SyntheticImages(int64_t samples, Shape shape, int64_t classes, RandomKey key)
      : samples_(samples), shape_(std::move(shape)), classes_(classes), key_(key) {}

  int64_t size() const override { return samples_; }

  Values load(int64_t index, RandomKey /*key*/) const override {
    const RandomKey own = key_.with(index);
    const at::Tensor image = at::empty(shape_, at::kFloat);
    auto* values = image.data_ptr<float>();
    for (int64_t at = 0; at < image.numel(); ++at) {
      values[at] = own.with(at).normal();
    }
    return {{"images", image}, {"labels", at::full({}, own.below(classes_), at::kLong)}};
  }

  std::string fingerprint() const override {
    // Checkpoints identify square colour images by their side alone.
    const int64_t side = shape_.back();
    const std::string size = shape_ == Shape{3, side, side} ? fmt::to_string(side) : fmt::to_string(shape_);
    return checksum_of(fmt::format("{} {} {}", size, classes_, key_.bits()));
  }

 private:
  int64_t samples_;
  Shape shape_;
  int64_t classes_;
  RandomKey key_;
};

}  // namespace

std::unique_ptr<Dataset> image_samples(std::shared_ptr<const Images> images, bool augments) {
  return std::make_unique<ImageSamples>(std::move(images), augments);
}

std::unique_ptr<Dataset> synthetic_images(int64_t samples, const Shape& shape, int64_t classes,
                                          RandomKey key) {
  return std::make_unique<SyntheticImages>(samples, shape, classes, key);
}

}  // namespace braid::data

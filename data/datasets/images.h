// Samples for the image models.
#pragma once

#include "data/corpus/corpus.h"
#include "data/datasets/dataset.h"

namespace braid::data {

/// Normalises each channel by CIFAR's mean and standard deviation. If it `augments`, it first takes a random
/// crop with four pixels of black padding, and flips half of the images horizontally.
std::unique_ptr<Dataset> image_samples(std::shared_ptr<const Images> images, bool augments);

/// Noise of that shape, with random labels.
std::unique_ptr<Dataset> synthetic_images(int64_t samples, const Shape& shape, int64_t classes,
                                          RandomKey key);

}  // namespace braid::data

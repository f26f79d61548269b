// Samples for the image models.
#pragma once

#include "data/corpus/corpus.h"
#include "data/datasets/dataset.h"

namespace braid {

/// Scales each colour to a mean of 0 and a deviation of 1 over CIFAR. If it `augments`, it first shifts the
/// picture by up to four pixels each way, with black beyond the edge, and mirrors half of them.
std::unique_ptr<Dataset> image_samples(std::shared_ptr<const Images> images, bool augments);

/// Noise, with random labels.
std::unique_ptr<Dataset> synthetic_images(int64_t samples, int64_t side, int64_t classes, RandomKey key);

}  // namespace braid

// All of the API for users' own models. docs/custom-models.md explains it.
#pragma once

#include "cli/custom_main.h"
#include "data/datasets/dataset.h"
#include "parallel/nn/layers/experts.h"
#include "parallel/nn/layers/image.h"
#include "parallel/nn/layers/loss.h"
#include "parallel/nn/layers/transformer.h"
#include "parallel/nn/layers/vocabulary.h"

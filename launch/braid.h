// All of the API for users' own models. docs/custom-models.md explains it.
#pragma once

#include "launch/program.h"
#include "parallel/layers/image.h"
#include "parallel/layers/loss.h"
#include "parallel/layers/transformer.h"
#include "parallel/layers/vocabulary.h"
#include "runtime/data/dataset.h"

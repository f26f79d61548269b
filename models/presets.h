// The values that `model.preset` may take.
#pragma once

#include "models/families.h"

namespace braid {

/// Those of every family, each with its `family` set.
Presets presets();

}  // namespace braid

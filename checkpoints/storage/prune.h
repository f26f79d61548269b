#pragma once

#include "checkpoints/storage/collect.h"

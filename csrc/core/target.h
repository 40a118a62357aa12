// What a target_*.cc file needs before it switches instruction set. Code that the targets share
// must be declared above the switch, or the linker could keep a copy that this CPU cannot run.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "core/call.h"
#include "core/scratch.h"
#include "core/thread_pool.h"
#include "core/tiling.h"

#define FUSEDNORM_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FUSEDNORM_BEGIN_TARGET(features) \
  FUSEDNORM_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FUSEDNORM_END_TARGET FUSEDNORM_PRAGMA(clang attribute pop)
#else
#define FUSEDNORM_BEGIN_TARGET(features) \
  FUSEDNORM_PRAGMA(GCC push_options) FUSEDNORM_PRAGMA(GCC target(features))
#define FUSEDNORM_END_TARGET FUSEDNORM_PRAGMA(GCC pop_options)
#endif

#define FUSEDNORM_INLINE __attribute__((always_inline))

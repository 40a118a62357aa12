#define FUSEDNORM_KERNEL "kernels/depthwise.inc"
#include "core/for_each_target.h"

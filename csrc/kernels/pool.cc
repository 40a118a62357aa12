#define FUSEDNORM_KERNEL "kernels/pool.inc"
#include "core/for_each_target.h"

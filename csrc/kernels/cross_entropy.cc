#define FUSEDNORM_KERNEL "kernels/cross_entropy.inc"
#include "core/for_each_target.h"

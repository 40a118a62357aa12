#define FUSEDNORM_KERNEL "kernels/conv.inc"
#include "core/for_each_target.h"

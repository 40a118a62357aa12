#define FUSEDNORM_KERNEL "kernels/dropout.inc"
#include "core/for_each_target.h"

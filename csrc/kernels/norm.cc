#define FUSEDNORM_KERNEL "kernels/norm.inc"
#include "core/for_each_target.h"

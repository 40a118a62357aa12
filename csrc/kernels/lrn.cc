#define FUSEDNORM_KERNEL "kernels/lrn.inc"
#include "core/for_each_target.h"

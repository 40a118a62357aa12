#define FUSEDNORM_KERNEL "kernels/recurrent.inc"
#include "core/for_each_target.h"

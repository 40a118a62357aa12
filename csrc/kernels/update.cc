#define FUSEDNORM_KERNEL "kernels/update.inc"
#include "core/for_each_target.h"

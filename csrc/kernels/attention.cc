#define FUSEDNORM_KERNEL "kernels/attention.inc"
#include "core/for_each_target.h"

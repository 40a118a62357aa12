#define FUSEDNORM_KERNEL "kernels/row_norm.inc"
#include "core/for_each_target.h"

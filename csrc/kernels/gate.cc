#define FUSEDNORM_KERNEL "kernels/gate.inc"
#include "core/for_each_target.h"

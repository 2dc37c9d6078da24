// What triton-ascend's launcher takes from CANN's runtime header, which no wheel has. The
// profiler's other declarations are the torch_npu wheel's.
#pragma once
#include <cstdint>
#include <cstring>

#include "profiling/prof_api.h"

enum { MSPROF_GE_TASK_TYPE_AIV = 2, MSPROF_GE_TASK_TYPE_MIX_AIC = 4, MSPROF_GE_TASK_TYPE_MIX_AIV };

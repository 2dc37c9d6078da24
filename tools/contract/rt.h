// What triton-ascend's launcher takes from CANN's runtime, whose header no wheel has. The
// signatures follow its calls. The profiler's declarations are the wheel's.
#pragma once
#include <cstdint>
#include <cstring>

#include "profiling/prof_api.h"

extern "C" void note_call(const char *);  // cann.cpp

using rtError_t = int32_t;
using rtStream_t = void *;
struct rtDevBinary_t {
  uint32_t magic, version;
  const void *data;
  uint64_t length;
};
enum { RT_ERROR_NONE, RT_DEV_BINARY_MAGIC_ELF, RT_DEV_BINARY_MAGIC_ELF_AIVEC };
enum { RT_MEMORY_HBM, RT_MEMORY_HOST, MSPROF_GE_TASK_TYPE_AIV };
enum rtMemcpyKind_t { RT_MEMCPY_HOST_TO_DEVICE, RT_MEMCPY_DEVICE_TO_HOST };
enum rtLimitType_t {
  RT_LIMIT_TYPE_LOW_POWER_TIMEOUT,
  RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE,
  RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE,
  RT_LIMIT_TYPE_STACK_SIZE,
};

#define SUCCEEDS(name) \
  inline rtError_t name(...) { return note_call(#name), RT_ERROR_NONE; }
SUCCEEDS(rtDevBinaryRegister)
SUCCEEDS(rtDeviceSetLimit)
SUCCEEDS(rtFree)
SUCCEEDS(rtFreeHost)
SUCCEEDS(rtFunctionRegister)
SUCCEEDS(rtGetC2cCtrlAddr)
SUCCEEDS(rtGetSocVersion)
SUCCEEDS(rtKernelLaunch)
SUCCEEDS(rtMalloc)
SUCCEEDS(rtMallocHost)
SUCCEEDS(rtMemcpy)
SUCCEEDS(rtSetDevice)
SUCCEEDS(rtStreamCreate)
SUCCEEDS(rtStreamDestroy)
inline rtError_t rtGetAiCoreCount(uint32_t *count) { return *count = 20, RT_ERROR_NONE; }

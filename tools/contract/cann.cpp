// The CANN functions whose answers torch_npu depends on. Device memory is host memory.
// vendor.py generates the rest, which only succeed. Signatures are from the wheel's acl headers.
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_set>
#include <utility>

using Keys = std::unordered_set<std::string>;

namespace {
Keys hidden_keys;
std::string calls;
std::mutex calls_lock;
thread_local int device = -1;
void *capturing = nullptr;
thread_local int64_t last_dims[8];  // Of the tensor that was described last.
thread_local uint64_t last_rank = 0;
// For benchmarks: nothing is written to the device, so its copies cost no CPU and it reads as zeros.
const bool blank = getenv("CONTRACT_BLANK");

void *handle() { return calloc(1, 64); }
template <typename T, typename U> int answer(T *out, U value) { return *out = value, 0; }
}  // namespace

extern "C" {
void note_call(const char *name) {
  std::lock_guard lock(calls_lock);
  calls.append(name).append(" ");
}

const char *take_calls() {
  static std::string taken;
  std::lock_guard lock(calls_lock);
  taken = std::exchange(calls, "");
  return taken.c_str();
}

void hide_keys(Keys *keys) { hidden_keys.swap(*keys); }
void restore_keys(Keys *keys) { keys->insert(hidden_keys.begin(), hidden_keys.end()); }

// Identity
const char *aclrtGetSocName() { return getenv("CONTRACT_SOC"); }
const char *aclGetRecentErrMsg() { return ""; }
int aclsysGetVersionStr(char *, char *out) { return strcpy(out, getenv("CONTRACT_CANN")), 0; }
int aclsysGetCANNVersion(int, char *out) { return aclsysGetVersionStr(nullptr, out); }
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char *out, size_t) { return strcpy(out, "disable"), 0; }
int aclGetDeviceCapability(uint32_t, int, int64_t *out) { return answer(out, 40); }

// Devices
int aclrtGetDeviceCount(uint32_t *out) { return answer(out, 1); }
int aclrtSetDevice(int index) { return note_call(__func__), answer(&device, index); }
int aclrtGetDevice(int *out) { return device < 0 ? 107002 : answer(out, device); }  // No context.
int aclrtGetCurrentContext(void **out) { return answer(out, &calls); }
int aclrtSetCurrentContext(void *) { return answer(&device, 0); }

// Memory
int aclrtGetMemInfo(int, size_t *free, size_t *total) {
  return answer(free, *total = (blank ? 64UL : 8UL) << 30);
}
int aclrtMalloc(void **out, size_t size) { return answer(out, calloc(1, size)); }
int aclrtMallocAlign32(void **out, size_t size) { return aclrtMalloc(out, size); }
int aclrtMallocHost(void **out, size_t size) { return aclrtMalloc(out, size); }
int aclrtMallocHostWithCfg(void **out, size_t size) { return aclrtMalloc(out, size); }
int aclrtMallocPhysical(void **out) { return answer(out, handle()); }
int aclrtReserveMemAddress(void **out, size_t size) {  // For expandable segments.
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return answer(out, mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));
}
int aclrtFree(void *memory) { return free(memory), 0; }
int aclrtFreeHost(void *memory) { return aclrtFree(memory); }
int aclrtMemcpy(void *to, size_t, void *from, size_t size, int kind) {
  note_call(kind == 1 ? "upload" : kind == 2 ? "download" : "copy");  // By aclrtMemcpyKind.
  if (!blank || kind == 0 || kind == 2) memmove(to, from, size);
  return 0;
}
int aclrtMemcpyAsync(void *to, size_t room, void *from, size_t size, int kind) {
  return aclrtMemcpy(to, room, from, size, kind);
}
int aclrtMemcpyAsyncWithCondition(void *to, size_t room, void *from, size_t size, int kind) {
  return aclrtMemcpy(to, room, from, size, kind);
}

// Streams and events, on which all work is always complete.
int aclrtCreateStream(void **out) { return answer(out, handle()); }
int aclrtCreateStreamWithConfig(void **out) { return answer(out, handle()); }
int aclrtCreateEventWithFlag(void **out) { return answer(out, handle()); }
int aclrtCreateEventExWithFlag(void **out) { return answer(out, handle()); }
int aclrtQueryEventStatus(void *, int *out) { return answer(out, 1); }

// Layouts. NZ is tiles of 16 rows by 32 bytes, and only int8 is cast to it here.
void *aclCreateTensor(const int64_t *dims, uint64_t rank) {
  note_call(__func__);
  if (rank <= 8) memcpy(last_dims, dims, (last_rank = rank) * sizeof *dims);
  return last_dims;
}
int aclnnNpuFormatCastCalculateSizeAndFormat(void *, int format, int, int64_t **dims,
                                             uint64_t *rank, int *actual) {
  int64_t rows = last_dims[last_rank - 2], columns = last_dims[last_rank - 1];
  int64_t tiles[] = {(columns + 31) / 32, (rows + 15) / 16, 16, 32};
  *dims = new int64_t[*rank = last_rank + 2];
  memcpy(*dims, last_dims, (last_rank - 2) * sizeof **dims);
  memcpy(*dims + last_rank - 2, tiles, sizeof tiles);
  return answer(actual, format);
}

// Graphs
int aclmdlRICaptureBegin(void *stream) { return note_call(__func__), answer(&capturing, stream); }
int aclmdlRICaptureGetInfo(void *stream, int *active, void **graph) {
  if (graph) *graph = capturing;
  return answer(active, capturing && stream == capturing);
}
int aclmdlRICaptureEnd(void *, void **graph) {
  return note_call(__func__), answer(graph, std::exchange(capturing, nullptr));
}
int aclmdlRICaptureTaskGrpEnd(void *, void **out) {
  return note_call(__func__), answer(out, handle());
}
}

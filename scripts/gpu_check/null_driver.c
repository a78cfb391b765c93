// A stand-in for an H100 whose memory is the host's and whose kernels do nothing. It lets a CUDA program run all
// of its host code without a card. null_driver.py adds every other CUDA function, as one that only succeeds.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define CARD_BYTES (80ul << 30)
#define ARENA_BYTES (1ul << 40)
#define SHARED_BYTES 232448
#define MULTIPROCESSORS 132
#define NAME "a null driver"
#define VERSION 13000
#define ANSWER(function, type, value) int function(type *out) { *out = value; return 0; }
#define HANDLE(function) ANSWER(function, void *, new_handle())

// Memory is never used twice, and pages that nothing writes cost nothing.
typedef struct { char *start; size_t used; } Arena;
static Arena device, pinned;

static int allocate(Arena *arena, void **out, size_t bytes) {
  if (!arena->start)
    arena->start = mmap(0, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *out = arena->start + __sync_fetch_and_add(&arena->used, (bytes | 4095) + 1);
  return arena->start == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}
static int holds(const Arena *arena, const char *pointer) {
  return pointer >= arena->start && pointer < arena->start + arena->used;
}
static void *new_handle(void) {
  static uintptr_t last = 4096;
  return (void *)__sync_add_and_fetch(&last, 16);
}

int cudaMalloc(void **out, size_t bytes) { return allocate(&device, out, bytes); }
int cudaHostAlloc(void **out, size_t bytes) { return allocate(&pinned, out, bytes); }
int cudaHostGetDevicePointer(void **out, void *pointer) { *out = pointer; return 0; }
int cuPointerGetAttribute(void **out, int attribute, void *pointer) { *out = pointer; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = CARD_BYTES; return 0; }
int cudaMemcpy(void *to, const void *from, size_t bytes) { memmove(to, from, bytes); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *pointer) {
  int type = holds(&device, pointer) ? cudaMemoryTypeDevice : holds(&pinned, pointer) ? cudaMemoryTypeHost : 0;
  *out = (struct cudaPointerAttributes){.type = type, .devicePointer = pointer, .hostPointer = pointer};
  return 0;
}

// The device.
int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = NAME, .major = 9, .totalGlobalMem = CARD_BYTES, .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 1 << 20, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = SHARED_BYTES, .sharedMemPerMultiprocessor = SHARED_BYTES, .unifiedAddressing = 1};
  return 0;
}
int cudaDeviceGetAttribute(int *out, int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *out = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *out = 0; break;
    case cudaDevAttrMultiProcessorCount: *out = MULTIPROCESSORS; break;
    case cudaDevAttrWarpSize: *out = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *out = 1024; break;
    default: *out = SHARED_BYTES;  // large enough for any other limit
  }
  return 0;
}
int cuDeviceGetAttribute(int *out, int attribute) { return cudaDeviceGetAttribute(out, attribute); }
int cuFuncGetAttribute(int *out, int attribute) { *out = attribute ? 0 : 1024; return 0; }  // 0 is threads a block
int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}
int cuDevicePrimaryCtxGetState(int card, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags, int *status) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (status) *status = !*out;
  return 0;
}
const char *cudaGetErrorString(void) { return NAME; }
ANSWER(cudaGetDeviceCount, int, 1) ANSWER(cuDeviceGetCount, int, 1) ANSWER(cudaGetDevice, int, 0)
ANSWER(cuDeviceGet, int, 0) ANSWER(cuCtxGetDevice, int, 0) ANSWER(cuCtxGetCurrent, void *, &device)
ANSWER(cudaDriverGetVersion, int, VERSION) ANSWER(cudaRuntimeGetVersion, int, VERSION)
ANSWER(cuDriverGetVersion, int, VERSION) ANSWER(cudaEventElapsedTime, float, 10)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
HANDLE(cudaStreamCreateWithPriority) HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaEventCreateWithFlags)
HANDLE(cudaGraphInstantiateWithFlags) HANDLE(cuModuleLoad) HANDLE(cuModuleLoadData) HANDLE(cuModuleGetFunction)
HANDLE(cublasCreate_v2) HANDLE(cublasLtCreate)
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) { *found = 1; return 0; }

// Torch's kernel that fills a tensor of int32 is the one that runs: vLLM counts its sampled tokens with ones.
#define MOST_FILLS 256
static const void *fills[MOST_FILLS];
static int fill_count;
void __cudaRegisterFunction(void *module, const void *kernel, const char *name) {
  if (strstr(name, "vectorized_elementwise_kernel") && strstr(name, "FillFunctorIiE") && fill_count < MOST_FILLS)
    fills[fill_count++] = kernel;
}
int __cudaGetKernel(const void **out, const void *kernel) { *out = kernel; return 0; }
typedef struct { unsigned x, y, z; } Extent;
int __cudaLaunchKernel(const void *kernel, Extent grid, Extent block, void **arguments) {
  for (int fill = 0; fill < fill_count; fill++)
    if (fills[fill] == kernel)
      for (int i = 0; i < *(int *)arguments[0]; i++) (*(int **)arguments[2])[i] = *(int *)arguments[1];
  return 0;
}

// Graph capture, one at a time.
static uintptr_t capture;
int cudaStreamBeginCapture(void) { capture = (uintptr_t)new_handle(); return 0; }
int cudaStreamEndCapture(void *stream, uintptr_t *graph) { *graph = capture; capture = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capture != 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status, uintptr_t *id) {
  if (id) *id = capture;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }

// NVML.
ANSWER(nvmlDeviceGetCount_v2, int, 1)
int nvmlDeviceGetHandleByIndex_v2(int index, void **out) { *out = &device; return 0; }
int nvmlDeviceGetName(void *card, char *out) { strcpy(out, NAME); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) { *major = 9; *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(void *card, size_t *out) { return cudaMemGetInfo(out, out + 1); }

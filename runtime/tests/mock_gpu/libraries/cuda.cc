// A driver whose kernels do nothing and whose memory is the host's. It is strict about the thread's context, and ends
// a forked child that calls it.
//
// MOCK_GPUS lists the GPUs' architectures. MOCK_CUDA is the driver's version, and MOCK_INIT and MOCK_RETAIN are what
// cuInit and cuDevicePrimaryCtxRetain return.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

// It is 0 past the last GPU.
static int architecture(int device) {
    char* rest = getenv("MOCK_GPUS");
    int arch = 0;
    for (int at = 0; at <= device; at++) arch = strtol(rest, &rest, 10);
    return arch;
}

static char primary[8];
static __thread char* current;
static pid_t starter;

static int in_starter() {
    if (starter && starter != getpid()) _exit(99);
    return 0;
}

// Ending the process shows a call whose result is ignored too, as those in `Drop` are.
static int in_context() {
    if (current < primary || current >= primary + sizeof primary) _exit(98);
    return in_starter();
}

#define IGNORED(name) int name() { return in_context(); }
#define MAKES(name) int name(void** made) { *made = primary; return in_context(); }

extern "C" {
int cuDriverGetVersion(int* version) { *version = setting("MOCK_CUDA", 13000); return 0; }
int cuInit(unsigned) { in_starter(); starter = getpid(); return setting("MOCK_INIT", 0); }
int cuDeviceGetCount(int* count) { for (*count = 0; architecture(*count);) ++*count; return in_starter(); }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return in_starter(); }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "Mock GPU"); return in_starter(); }
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 1 << 30; return in_starter(); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    switch (attribute) {
        case 16: *value = 80; break;  // multiprocessors
        case 39: *value = 2048; break;  // threads in each
        case 75: *value = architecture(device) / 10; break;
        case 76: *value = architecture(device) % 10; break;
        case 97: *value = 99 << 10; break;  // shared memory in a block
        default: *value = 0;
    }
    return in_starter();
}

int cuDevicePrimaryCtxRetain(char** context, int device) {
    *context = primary + device;
    return setting("MOCK_RETAIN", 0);
}
int cuCtxGetCurrent(char** context) { *context = current; return in_starter(); }
int cuCtxSetCurrent(char* context) { current = context; return in_starter(); }

int cuMemAlloc_v2(void** memory, size_t bytes) { return posix_memalign(memory, 256, bytes) + in_context(); }
int cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return cuMemAlloc_v2(memory, bytes); }
int cuMemFree_v2(void* memory) { free(memory); return in_context(); }
int cuMemFreeHost(void* memory) { return cuMemFree_v2(memory); }
int cuMemGetInfo_v2(size_t* free, size_t* total) { *free = *total = 1 << 30; return in_context(); }
int cuMemcpyAsync(void* to, void* from, size_t bytes) { memcpy(to, from, bytes); return in_context(); }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes) { return cuMemcpyAsync(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes) { return cuMemcpyAsync(to, from, bytes); }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes) { return cuMemcpyAsync(to, from, bytes); }
int cuMemsetD8Async(void* to, char byte, size_t bytes) { memset(to, byte, bytes); return in_context(); }
int cuStreamEndCapture(void*, void** graph) { *graph = primary; return in_context(); }
int cuFuncGetAttribute(int* value) { *value = 0; return in_context(); }

MAKES(cuStreamCreate) MAKES(cuEventCreate) MAKES(cuModuleLoadData) MAKES(cuModuleGetFunction)
MAKES(cuGraphInstantiateWithFlags)

IGNORED(cuStreamDestroy_v2) IGNORED(cuStreamSynchronize) IGNORED(cuStreamQuery) IGNORED(cuStreamWaitEvent)
IGNORED(cuStreamBeginCapture_v2) IGNORED(cuEventRecord) IGNORED(cuEventQuery) IGNORED(cuEventSynchronize)
IGNORED(cuEventDestroy_v2) IGNORED(cuModuleUnload) IGNORED(cuFuncSetAttribute) IGNORED(cuLaunchKernelEx)
IGNORED(cuMemsetD32Async) IGNORED(cuGraphLaunch) IGNORED(cuGraphDestroy) IGNORED(cuGraphExecDestroy)
}

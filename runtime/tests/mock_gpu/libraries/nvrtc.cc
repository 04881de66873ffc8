// An NVRTC that knows sm_75 and NEWEST, and builds an image of one byte. With NO_BUILTINS it builds nothing.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IGNORED(name) int name() { return 0; }
#define ONE_BYTE(name) \
    int name##Size(void*, size_t* bytes) { *bytes = 1; return 0; } \
    int name(void*, char* bytes) { *bytes = 0; return 0; }

extern "C" {
int nvrtcVersion(int* major, int* minor) { *major = 13, *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int* known) { known[0] = 75, known[1] = NEWEST; return 0; }

int nvrtcCompileProgram(void*, int count, const char** options) {
#ifdef NO_BUILTINS
    return 7;
#endif
    for (int at = 0, arch; at < count; at++) {
        if (sscanf(options[at], "--gpu-architecture=sm_%d", &arch) == 1 && arch > NEWEST) return 5;
    }
    return 0;
}

ONE_BYTE(nvrtcGetProgramLog) ONE_BYTE(nvrtcGetCUBIN) ONE_BYTE(nvrtcGetPTX)
IGNORED(nvrtcCreateProgram) IGNORED(nvrtcDestroyProgram) IGNORED(nvrtcAddNameExpression) IGNORED(nvrtcGetLoweredName)
}

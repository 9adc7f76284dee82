// Stands in for NVRTC 12.$STUB_NVRTC_MINOR, which has the one target sm_80 and compiles nothing.
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))
#define FAILS(name) \
  EXPORTED int name(void) { return 1; }

EXPORTED int nvrtcVersion(int* major, int* minor) {
  const char* const text = getenv("STUB_NVRTC_MINOR");
  *major = 12;
  *minor = text != NULL ? (int)strtol(text, NULL, 10) : 0;
  return 0;
}

EXPORTED int nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return 0;
}

EXPORTED int nvrtcGetSupportedArchs(int* capabilities) {
  capabilities[0] = 80;
  return 0;
}

EXPORTED const char* nvrtcGetErrorString(void) { return "a stub"; }

FAILS(nvrtcCreateProgram)
FAILS(nvrtcDestroyProgram)
FAILS(nvrtcCompileProgram)
FAILS(nvrtcGetProgramLogSize)
FAILS(nvrtcGetProgramLog)
FAILS(nvrtcGetPTXSize)
FAILS(nvrtcGetPTX)
FAILS(nvrtcGetCUBINSize)
FAILS(nvrtcGetCUBIN)

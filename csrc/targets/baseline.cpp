// What every CPU of the architecture has: SSE2 on x86-64, NEON on Arm.

#define TARGET baseline
#define VECTOR_BITS 128
#include "compile.h"

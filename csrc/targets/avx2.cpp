#ifdef __x86_64__
#define TARGET avx2
#define VECTOR_BITS 256
#define FEATURES "avx2,fma,f16c"
#include "compile.h"
#endif

#ifdef __x86_64__
#define TARGET avx2
#define VECTOR_BITS 256
// The oldest CPUs with AVX2 lack PREFETCHW, but run it as a no-op.
#define FEATURES "avx2,fma,f16c,prfchw"
#include "compile.h"
#endif

#ifdef __x86_64__
#define TARGET avx512
#define VECTOR_BITS 512
#define FEATURES "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"
#include "compile.h"
#endif

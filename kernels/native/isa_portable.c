/* 128-bit vectors: NEON on Arm, SSE2 on x86. */
#define KERNELS kernels_portable
#define NAME "portable"
#define LANES 4
#ifdef __aarch64__
#define TILE_M 12 /* 32 vector registers */
#else
#define TILE_M 6
#endif
#include "kernels.h"

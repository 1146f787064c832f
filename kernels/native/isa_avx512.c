/* With -DEMULATE_AVX512 the same code builds for any x86 CPU, so that tests can run it. */
#ifdef __x86_64__
#include "native.h"

#ifndef EMULATE_AVX512
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif
#endif

#define KERNELS kernels_avx512
#define NAME "avx512"
#define LANES 16
#define TILE_M 12
#include "kernels.h"

#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif

/* What the bindings and the instruction-set builds share. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define BUILDS_AVX512_BF16
#endif

typedef ptrdiff_t idx;
enum { F32, BF16, F16, UNSUPPORTED };

/* A strided matrix; strides count elements. Absent matrices have data == NULL. */
typedef struct {
    char *data;
    idx row_stride, col_stride;
    int dtype;
} Matrix;

/* c[m, n] (+)= a[m, k] b[k, n] + bias[1, n]. `packed`, if set, is b as `pack` wrote it. */
typedef struct {
    idx m, n, k;
    Matrix a, b, c, bias;
    const float *packed;
    int accumulate;
} Product;

/* out = parts[0] + parts[1] + ... + bias, all contiguous [rows, cols] but bias [cols]. */
typedef struct {
    idx cols, count;
    int dtype;
    char *out, **parts, *bias;
} Sum;

/* values [rows, cols] <-> packed [rows, blocks * (INT8_BLOCK + 2)]. Unpacking adds own, `count`
 * packed terms that lie `term_stride` bytes apart, and bias. */
enum { INT8_BLOCK = 64 };
typedef struct {
    idx cols, blocks, count, term_stride;
    int dtype;
    char *values, *packed, *own, *bias;
} Int8;

/* One LSTM step on contiguous [batch, units] and [batch, 4 units] tensors. The gates
 * lie in the order i, f, j, o if forget == 1, and i, j, f, o if forget == 2. */
typedef struct {
    idx units, forget;
    int dtype;
    char *projected, *recurrent, *state, *gates, *c, *tanh_c, *h;
} Cell;

typedef struct {
    idx units, forget;
    int dtype;
    char *gates, *c_prev, *tanh_c, *dh, *dy, *dc, *dgates;
} CellGrad;

/* One pass over all steps of one direction, on contiguous tensors. This rank has `units` of the
 * `width` units. What is carried is fp32: c in forward, and δh and δc in backward. */
typedef struct {
    idx turn, steps, batch, units, width, forget;
    int dtype, reverse, backward;
    Matrix weight; /* [4 units, width] */
    float *packed;
    char *padded, *gates, *c, *tanh_c, *carried_c;
    char *projected, *h;           /* in forward */
    char *dy, *dgates, *carried_h; /* in backward */
    idx rank, ranks, counter_stride;
    char *slots, *counters; /* [ranks, 2, batch x width floats], and the first rank's counter */
    uint32_t count;         /* of every counter before this pass */
    double patience;
} TimeLoop;

typedef void (*PanelKernel)(const TimeLoop *, idx first_panel, idx end_panel, float *scratch);
typedef void (*RowKernel)(const void *job, idx first_row, idx end_row);

typedef struct {
    const char *name;
    idx panel; /* columns in a panel of a packed matrix */
    idx terms; /* 2: gemm and pack take bf16 alone, and multiply it in pairs */
    void (*gemm)(const Product *, float *scratch);
    void (*pack)(float *packed, Matrix b, idx k, idx n);
    RowKernel sum, cell, cell_grad, pack_int8, unpack_int8, cell_grad_step;
    PanelKernel pack_recurrent, multiply_step;
} Kernels;

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_avx512_bf16;

enum { CACHE_LINE = 64 };

/* GEMM blocking, in words: a block of a stays in L2, a panel of b in L1, all of b's in L3. */
enum {
    BLOCK_M = 144,
    BLOCK_K = 256,
    BLOCK_N = 1024,
    A_STRIDE = BLOCK_K + 16, /* off a power of two, so that rows use different cache sets */
    B_FLOATS = 1 << 20,
    SCRATCH_FLOATS = BLOCK_M * A_STRIDE + BLOCK_M * BLOCK_N + B_FLOATS,
};

static inline idx smaller(idx a, idx b) { return a < b ? a : b; }
static inline idx ceil_div(idx a, idx b) { return (a + b - 1) / b; }
static inline idx item_size(int dtype) { return dtype == F32 ? 4 : 2; }

static inline Matrix from(Matrix x, idx row, idx col) {
    if (x.data) x.data += (row * x.row_stride + col * x.col_stride) * item_size(x.dtype);
    return x;
}

static inline idx time_of(const TimeLoop *s, idx turn) { return s->reverse != s->backward ? s->steps - 1 - turn : turn; }
static inline int is_padded(const TimeLoop *s, idx time, idx row) { return s->padded && s->padded[time * s->batch + row]; }
static inline idx first_unit(const TimeLoop *s, idx rank) { return s->width / s->ranks * rank + smaller(rank, s->width % s->ranks); }

/* Step `time` of a [steps, batch, width] tensor. */
static inline char *at_time(const TimeLoop *s, char *data, idx time, idx width) {
    return data + time * s->batch * width * item_size(s->dtype);
}

static inline char *slot_of(const TimeLoop *s, idx rank, idx turn) {
    return s->slots + (2 * rank + turn % 2) * s->batch * s->width * sizeof(float);
}

/* flags.c */
void flag_publish(void *flag, uint32_t value);
int flag_reached(void *flag, uint32_t value);
int flag_wait(void *flag, uint32_t value, double seconds);

/* threads.c */
int threads_available(void);
void run_rows(RowKernel kernel, const void *job, idx rows, idx cols, int threads);
int run_gemm(const Kernels *kernels, const Product *product, int threads);
int run_panels(PanelKernel kernel, const TimeLoop *loop, idx panels, int threads);

/* time_loop.c */
int run_time_loop(const Kernels *kernels, TimeLoop *loop, int threads);

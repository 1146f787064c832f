/* Every kernel, built for the instruction set that the including file describes. */
#ifndef TERMS /* the products that one lane of MULTIPLY_ADD sums */
#define TERMS 1
#define MULTIPLY_ADD(sum, a, b) ((sum) + (a) * (b))
#endif

#include "simd.h"

#include "pack.h"

#include "cell.h"
#include "gemm.h"
#include "int8.h"
#include "sum.h"
#include "time_loop.h"

const Kernels KERNELS = {NAME, PANEL, TERMS, gemm, pack, sum, cell, cell_grad, pack_int8, unpack_int8,
                         cell_grad_step, pack_recurrent, multiply_step};

/* Every kernel, built for the instruction set that the including file describes. */
#include "simd.h"

#include "cell.h"
#include "gemm.h"
#include "sum.h"

const Kernels KERNELS = {NAME, PANEL, gemm, pack, sum, cell, cell_grad};

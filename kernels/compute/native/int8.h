/* Packing rows into 8 bits, and unpacking them into a sum. kernels/compute/int8.py has the format.
 * A block stays in registers from its load to its store. */

enum { VECTORS = INT8_BLOCK / LANES, WORDS = VECTORS / 4 };

#define PARTNER(i, s) ((i) ^ (s))
#define SIGN_OF_HALF(i, s) ((i) & (s) ? -1.0f : 1.0f)
#define BUTTERFLY(x, s) \
    x = SHUFFLE(x, x, EACH_LANE(PARTNER, s)) + (vf){EACH_LANE(SIGN_OF_HALF, s)} * x;
#define FLIP(i, first) (__builtin_parity(((first) + (i)) >> 3 & ((first) + (i))) ? -1.0f : 1.0f)
#define FLIPS(v) (vf){EACH_LANE(FLIP, (v) * LANES)}

INLINE void hadamard(vf x[VECTORS]) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        BUTTERFLY(x[v], 1)
        BUTTERFLY(x[v], 2)
#if LANES > 4
        BUTTERFLY(x[v], 4)
#endif
#if LANES > 8
        BUTTERFLY(x[v], 8)
#endif
    }
    UNROLL for (int s = 1; s < VECTORS; s *= 2)
        UNROLL for (int v = 0; v < VECTORS; v++) if (!(v & s)) {
            vf difference = x[v] - x[v + s];
            x[v] += x[v + s], x[v + s] = difference;
        }
}

/* The elements of vector v that exist in a block of `count`. */
INLINE idx lanes_of(int v, idx count) { return smaller(LANES, count > v * LANES ? count - v * LANES : 0); }

/* As bits, NaN is larger than Inf, and Inf than any number. */
INLINE vi larger(vi a, vi b) { return (vi)pick_bits(a > b, (vu)a, (vu)b); }

INLINE void pack_int8_block(Int8 s, int type, idx row, idx block, idx count) {
    vf y[VECTORS];
    const idx at = row * s.cols + block * INT8_BLOCK;
    UNROLL for (int v = 0; v < VECTORS; v++)
        y[v] = load(s.values, at + v * LANES, type, lanes_of(v, count)) * (FLIPS(v) / INT8_BLOCK);
    hadamard(y);
    vi peaks = {0};
    UNROLL for (int v = 0; v < VECTORS; v++) peaks = larger(peaks, (vi)y[v] & 0x7fffffff);
    UNROLL for (int s = 1; s < LANES; s *= 2) {
        vi other;
        UNROLL for (int i = 0; i < LANES; i++) other[i] = peaks[i ^ s];
        peaks = larger(peaks, other);
    }
    vi scale = larger(((vi)((vf)peaks * (1.0f / 127)) + 0xffff) & ~0xffff, (vi){0} + 0x00800000);
    const uint16_t stored = peaks[0] >= 0x7f800000 ? 0x7fc0 : scale[0] >> 16;
    const vf inverse = 1.0f / (vf)scale;

    char *packed = s.packed + row * s.blocks * (INT8_BLOCK + 2);
    UNROLL for (int w = 0; w < WORDS; w++) {
        vu word = {0};
        /* Adding 1.5 × 2^23 rounds to an integer, which is then the sum's lowest byte. */
        UNROLL for (int k = 0; k < 4; k++) word |= ((vu)(y[k * WORDS + w] * inverse + 0x1.8p23f) & 255) << 8 * k;
        memcpy(packed + block * INT8_BLOCK + w * sizeof word, &word, sizeof word);
    }
    memcpy(packed + s.blocks * INT8_BLOCK + 2 * block, &stored, 2);
}

INLINE void unpack_int8_block(Int8 s, int type, idx row, idx block, idx count) {
    vf total[VECTORS], x[VECTORS];
    const idx column = block * INT8_BLOCK, at = row * s.cols + column;
    const vf largest = splat(type == F16 ? 65504.0f : type == BF16 ? 0x1.fep127f : 0x1.fffffep127f);
    UNROLL for (int v = 0; v < VECTORS; v++)
        total[v] = s.own ? load(s.own, at + v * LANES, type, lanes_of(v, count)) : splat(0);
    for (idx term = 0; term < s.count; term++) {
        const char *packed = s.packed + term * s.term_stride + row * s.blocks * (INT8_BLOCK + 2);
        UNROLL for (int w = 0; w < WORDS; w++) {
            vu word;
            memcpy(&word, packed + column + w * sizeof word, sizeof word);
            UNROLL for (int k = 0; k < 4; k++)
                x[k * WORDS + w] = __builtin_convertvector((vi)(word << (24 - 8 * k)) >> 24, vf);
        }
        hadamard(x);
        const float scale = load(packed + s.blocks * INT8_BLOCK, block, BF16, 1)[0];
        UNROLL for (int v = 0; v < VECTORS; v++) x[v] *= FLIPS(v) * scale;
        if (scale * (127 * INT8_BLOCK) > largest[0]) /* rounding must not make an Inf */
            UNROLL for (int v = 0; v < VECTORS; v++)
                x[v] = pick(x[v] > largest, largest, pick(x[v] < -largest, -largest, x[v]));
        UNROLL for (int v = 0; v < VECTORS; v++) total[v] += x[v];
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (s.bias) total[v] += load(s.bias, column + v * LANES, type, lanes_of(v, count));
        store(s.values, at + v * LANES, type, lanes_of(v, count), total[v]);
    }
}

/* `count` is a constant but for a row's last block. */
#define EACH_BLOCK(kernel)                                                                    \
    const Int8 s = *(const Int8 *)job;                                                        \
    const idx whole = s.cols / INT8_BLOCK;                                                    \
    for (idx row = first_row; row < end_row; row++) {                                         \
        WITH_DTYPE(s.dtype, for (idx b = 0; b < whole; b++) kernel(s, type, row, b, INT8_BLOCK)) \
        if (whole < s.blocks) kernel(s, s.dtype, row, whole, s.cols % INT8_BLOCK);            \
    }

static void pack_int8(const void *job, idx first_row, idx end_row) { EACH_BLOCK(pack_int8_block) }
static void unpack_int8(const void *job, idx first_row, idx end_row) { EACH_BLOCK(unpack_int8_block) }

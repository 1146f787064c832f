/* The LSTM's gate arithmetic, forward and backward, one pass each. The equations stand in
 * lstm/cell.py. NaN propagates, and sigmoid is exactly 0 and 1 at the infinities. */

/* e^x = scale (1 + fraction), for |x| <= 87 */
INLINE vf exp_parts(vf x, vf *scale) {
    const float shifter = 0x1.8p23f; /* adding it rounds to an integer, kept in the low bits */
    vf shifted = x * 1.44269504f + shifter, n = shifted - shifter;
    vf r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts */
    *scale = (vf)(((vu)shifted + 127) << 23);
    vf series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    return series * r * r + r;
}

INLINE vf clamp(vf x, float limit) {
    return pick(x > limit, splat(limit), pick(x < -limit, splat(-limit), x));
}

INLINE vf sigmoid(vf x) {
    vf scale, fraction = exp_parts(clamp(-x, 80.0f), &scale);
    return pick(x < -80.0f, (vf){0}, 1.0f / (scale * fraction + scale + 1.0f));
}

INLINE vf hyperbolic_tangent(vf x) {
    vf scale, fraction = exp_parts(clamp(x + x, 40.0f), &scale);
    vf expm1 = scale * fraction + (scale - 1.0f); /* no cancellation near zero */
    return expm1 / (expm1 + 2.0f);
}

/* `recurrent` has these units' terms of the first gate, and the others' lie `gap` floats apart. */
INLINE void cell_vector(Cell s, int type, idx row, idx unit, idx count, const float *recurrent, idx gap) {
    const idx at = row * s.units + unit, at_i = 4 * row * s.units + unit;
    const idx at_f = at_i + s.forget * s.units, at_j = at_i + (3 - s.forget) * s.units;
    const idx at_o = at_i + 3 * s.units;
#define INPUT(gate) (load(s.projected, at_i + (gate) * s.units, type, count) + load(recurrent, (gate) * gap, F32, count))
    vf i = sigmoid(INPUT(0)), f = sigmoid(INPUT(s.forget)), o = sigmoid(INPUT(3));
    vf j = hyperbolic_tangent(INPUT(3 - s.forget));
#undef INPUT
    vf c = f * load(s.state, at, F32, count) + i * j, tanh_c = hyperbolic_tangent(c);
    store(s.state, at, F32, count, c);
    store(s.gates, at_i, type, count, i);
    store(s.gates, at_f, type, count, f);
    store(s.gates, at_j, type, count, j);
    store(s.gates, at_o, type, count, o);
    store(s.c, at, type, count, c);
    store(s.tanh_c, at, type, count, tanh_c);
    store(s.h, at, type, count, o * tanh_c);
}

static void cell(const void *job, idx first_row, idx end_row) {
    const Cell s = *(const Cell *)job;
    for (idx r = first_row; r < end_row; r++) {
        const float *recurrent = (const float *)s.recurrent + 4 * r * s.units;
        WITH_DTYPE(s.dtype, ACROSS(s.units, cell_vector(s, type, r, at, count, recurrent + at, s.units)));
    }
}

INLINE void cell_grad_vector(CellGrad s, int type, idx row, idx unit, idx count) {
    const idx at = row * s.units + unit, at_i = 4 * row * s.units + unit;
    const idx at_f = at_i + s.forget * s.units, at_j = at_i + (3 - s.forget) * s.units;
    const idx at_o = at_i + 3 * s.units;
    vf i = load(s.gates, at_i, type, count), f = load(s.gates, at_f, type, count);
    vf j = load(s.gates, at_j, type, count), o = load(s.gates, at_o, type, count);
    vf tanh_c = load(s.tanh_c, at, type, count), dh = load(s.dh, at, F32, count);
    if (s.dy) dh += load(s.dy, at, type, count);
    vf dc = dh * o * (1.0f - tanh_c * tanh_c) + load(s.dc, at, F32, count);
    store(s.dgates, at_i, type, count, dc * j * i * (1.0f - i));
    store(s.dgates, at_f, type, count, dc * load(s.c_prev, at, type, count) * f * (1.0f - f));
    store(s.dgates, at_j, type, count, dc * i * (1.0f - j * j));
    store(s.dgates, at_o, type, count, dh * tanh_c * o * (1.0f - o));
    store(s.dc, at, F32, count, dc * f);
}

static void cell_grad(const void *job, idx first_row, idx end_row) {
    const CellGrad s = *(const CellGrad *)job;
    for (idx r = first_row; r < end_row; r++)
        WITH_DTYPE(s.dtype, ACROSS(s.units, cell_grad_vector(s, type, r, at, count)));
}

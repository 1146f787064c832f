/* The parts of one step of an LSTM's time loop. The shapes are in lstm/time_loop.py.
 *
 * Each product reads the packed weight as one stream, a panel at a time. In forward the cell takes
 * a panel's four gates while they are in L1, so they never reach memory before it. */

enum {
    LOOP_ROWS = 96, /* at a time: their tiles stay in cache, and they share one pass over the weight */
    TILE_FLOATS = LOOP_ROWS * PANEL,
};

/* Forward: [panel of units, gate, words(H), PANEL]. Backward: [panel of H, words(4U), PANEL]. */
static void pack_recurrent(const TimeLoop *s, idx first_panel, idx end_panel, float *scratch) {
    (void)scratch;
    const idx first = first_panel * PANEL, end = smaller(s->backward ? s->width : s->units, end_panel * PANEL);
    if (s->backward) {
        pack(s->packed + first * words(4 * s->units), from(s->weight, 0, first), 4 * s->units, end - first);
        return;
    }
    const Matrix transposed = {s->weight.data, s->weight.col_stride, s->weight.row_stride, s->weight.dtype};
    float *to = s->packed + first * 4 * words(s->width);
    for (idx unit = first; unit < end; unit += PANEL)
        for (int gate = 0; gate < 4; gate++, to += words(s->width) * PANEL)
            pack_right(to, 0, from(transposed, 0, gate * s->units + unit), s->width, smaller(PANEL, end - unit));
}

/* a[rows, k] -> [blocks of k, rows, A_STRIDE] */
static void pack_state(float *to, Matrix a, idx rows, idx k) {
    for (idx q = 0; q < k; q += BLOCK_K * TERMS, to += rows * A_STRIDE)
        pack_left(to, from(a, 0, q), rows, smaller(BLOCK_K * TERMS, k - q));
}

/* tile[rows, PANEL] = a[rows, k] panel[k, PANEL]. `next` is the panel that will follow. */
static void multiply_state(const float *a, const float *panel, const float *next, idx rows, idx k, float *tile) {
    const idx tiles = ceil_div(rows, TILE_M), total = words(k);
    for (idx q = 0; q < total; q += BLOCK_K, a += rows * A_STRIDE) {
        const idx depth = smaller(BLOCK_K, total - q);
        const float *later = q + depth < total ? panel + (q + depth) * PANEL : next;
        Ahead ahead = {(uintptr_t)later, ceil_div(PANEL * sizeof(float), tiles)};
        for (idx at = 0; at < tiles; at++, ahead.address += depth * ahead.step) {
            const idx r = rows * at / tiles, height = rows * (at + 1) / tiles - r;
            multiply_tile(height, a + r * A_STRIDE, panel + q * PANEL, depth, tile + r * PANEL, q > 0, ahead);
        }
    }
}

/* Asks for what the cell will touch in `parts` runs of units, so that it arrives during the product. */
INLINE void fetch(const TimeLoop *s, const char *data, idx parts, idx row, idx rows, idx unit) {
    const idx size = item_size(s->dtype);
    for (idx part = row * parts; part < (row + rows) * parts; part++)
        for (idx at = 0; at < PANEL * size; at += CACHE_LINE)
            __builtin_prefetch((const void *)((uintptr_t)data + (part * s->units + unit) * size + at), 0, 2);
}

/* The gates, the cell and h for a panel of units. h goes to this rank's slot. */
static void forward_panel(const TimeLoop *s, const float *a, idx row, idx rows, idx unit, idx next, float *tiles) {
    const idx time = time_of(s, s->turn), units = s->units, width = smaller(PANEL, units - unit);
    const idx floats = words(s->width) * PANEL, size = item_size(s->dtype);
    const Cell cell = {units, s->forget, s->dtype, at_time(s, s->projected, time, 4 * units), NULL, s->carried_c,
                       at_time(s, s->gates, time, 4 * units), at_time(s, s->c, time + !s->reverse, units),
                       at_time(s, s->tanh_c, time, units), slot_of(s, s->rank, s->turn)};
    const char *touched[] = {cell.projected, cell.gates, cell.c, cell.tanh_c};
    const float *panel = s->packed + unit * 4 * words(s->width);
    for (int gate = 0; gate < 4; gate++, panel += floats) {
        fetch(s, touched[gate], gate < 2 ? 4 : 1, row, rows, unit);
        const float *later = gate < 3 ? panel + floats : s->packed + next * 4 * words(s->width);
        multiply_state(a, panel, later, rows, s->width, tiles + gate * TILE_FLOATS);
    }
    const char *h_before = at_time(s, s->h, time + s->reverse, s->width) + first_unit(s, s->rank) * size;
    for (idx r = row; r < row + rows; r++, tiles += PANEL) {
        WITH_DTYPE(s->dtype, ACROSS(width, cell_vector(cell, type, r, unit + at, count, tiles + at, TILE_FLOATS)));
        if (is_padded(s, time, r))
            memcpy(cell.h + (r * units + unit) * size, h_before + (r * s->width + unit) * size, width * size);
    }
}

/* This rank's term of δh for a panel of all H units, into its slot: [owner][batch, its units]. */
static void backward_panel(const TimeLoop *s, const float *a, idx row, idx rows, idx unit, idx next, float *tile) {
    const idx k = 4 * s->units;
    float *slot = (float *)slot_of(s, s->rank, s->turn);
    multiply_state(a, s->packed + unit * words(k), s->packed + next * words(k), rows, k, tile);
    for (idx owner = 0, first = 0, end; first < smaller(unit + PANEL, s->width); owner++, first = end) {
        end = first_unit(s, owner + 1);
        const idx start = first > unit ? first : unit, width = smaller(end, unit + PANEL) - start;
        for (idx r = 0; width > 0 && r < rows; r++) {
            float *term = slot + s->batch * first + (row + r) * (end - first) + start - first;
            ACROSS(width, store(term, at, F32, count, load(tile, r * PANEL + start - unit + at, F32, count)));
        }
    }
}

/* This turn's product: of h in forward, and of δgates in backward. */
static void multiply_step(const TimeLoop *s, idx first_panel, idx end_panel, float *scratch) {
    const idx time = time_of(s, s->turn), k = s->backward ? 4 * s->units : s->width, panels = end_panel - first_panel;
    const Matrix state = {s->backward ? at_time(s, s->dgates, time, k) : at_time(s, s->h, time + s->reverse, k), k, 1, s->dtype};
    const idx fitting = (SCRATCH_FLOATS - 4 * TILE_FLOATS) / (ceil_div(words(k), BLOCK_K) * A_STRIDE);
    const idx block = even_block(s->batch, smaller(LOOP_ROWS, fitting), 1);
    float *a = scratch + 4 * TILE_FLOATS;
    for (idx row = 0, pass = s->turn * ceil_div(s->batch, block); row < s->batch; row += block, pass++) {
        const idx rows = smaller(block, s->batch - row);
        pack_state(a, from(state, row, 0), rows, k);
        /* Back and forth, so that a pass starts on the part of the weight that is still in cache. */
        const idx start = pass % 2 ? end_panel - 1 : first_panel, step = pass % 2 ? -1 : 1;
        for (idx done = 0; done < panels; done++) {
            const idx unit = (start + done * step) * PANEL, next = done + 1 < panels ? unit + step * PANEL : unit;
            (s->backward ? backward_panel : forward_panel)(s, a, row, rows, unit, next, scratch);
        }
    }
}

/* δh = the ranks' terms of the turn before, in their order, and what a padded step has passed on. */
INLINE void sum_terms(const TimeLoop *s, idx first, idx row, idx unit, idx count) {
    const idx at = row * s->units + unit;
    vf total = is_padded(s, time_of(s, s->turn - 1), row) ? load(s->carried_h, at, F32, count) : splat(-0.0f);
    for (idx rank = 0; rank < s->ranks; rank++)
        total += load(slot_of(s, rank, s->turn - 1), s->batch * first + at, F32, count);
    store(s->carried_h, at, F32, count, total);
}

/* What a turn of backward does before its product. The first has no terms, and the last no cell. */
static void cell_grad_step(const void *job, idx first_row, idx end_row) {
    const TimeLoop *s = job;
    const idx time = time_of(s, s->turn), units = s->units, first = first_unit(s, s->rank);
    for (idx r = first_row; s->turn && r < end_row; r++) ACROSS(units, sum_terms(s, first, r, at, count));
    if (s->turn == s->steps) return;
    const CellGrad cell = {units, s->forget, s->dtype, at_time(s, s->gates, time, 4 * units),
                           at_time(s, s->c, time + s->reverse, units), at_time(s, s->tanh_c, time, units), s->carried_h,
                           at_time(s, s->dy, time, units), s->carried_c, at_time(s, s->dgates, time, 4 * units)};
    cell_grad(&cell, first_row, end_row);
}

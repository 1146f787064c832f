/* An LSTM's whole time loop, alone or in step with other ranks.
 *
 * A pass has steps + 1 turns. Each takes what all ranks left in their slots in the turn before, and
 * all but the last then compute a step, fill this rank's slot, and advance its counter. A rank has
 * two slots in turn: its peers have read the older one, since they have finished the turn after.
 * Ranks that share no memory have no counters. The caller then copies the slots after each turn. */
#include "native.h"

/* h = the ranks' blocks side by side */
static void gather_h(const TimeLoop *s) {
    const idx size = item_size(s->dtype);
    char *h = at_time(s, s->h, time_of(s, s->turn - 1) + !s->reverse, s->width);
    for (idx rank = 0; rank < s->ranks; rank++) {
        const idx first = first_unit(s, rank), bytes = (first_unit(s, rank + 1) - first) * size;
        for (idx row = 0; row < s->batch; row++)
            memcpy(h + (row * s->width + first) * size, slot_of(s, rank, s->turn - 1) + row * bytes, bytes);
    }
}

static int peers_have_come(const TimeLoop *s) {
    for (idx rank = 0; rank < s->ranks; rank++) {
        if (rank == s->rank) continue;
        if (!s->counters || !flag_wait(s->counters + rank * s->counter_stride, s->count + s->turn, s->patience)) return 0;
    }
    return 1;
}

/* From s->turn on, for which the peers have come, to one for which any is late. Returns as run_gemm does. */
int run_time_loop(const Kernels *kernels, TimeLoop *s, int threads) {
    const idx panels = ceil_div(s->backward ? s->width : s->units, kernels->panel);
    if (!s->turn && !run_panels(kernels->pack_recurrent, s, panels, threads)) return 0;
    for (const idx first = s->turn; s->turn <= s->steps && (s->turn == first || peers_have_come(s)); s->turn++) {
        if (s->backward)
            run_rows(kernels->cell_grad_step, s, s->batch, 4 * s->units, threads);
        else if (s->turn)
            gather_h(s);
        if (s->turn == s->steps) continue;
        if (!run_panels(kernels->multiply_step, s, panels, threads)) return 0;
        if (s->counters) flag_publish(s->counters + s->rank * s->counter_stride, s->count + s->turn + 1);
    }
    return 1;
}

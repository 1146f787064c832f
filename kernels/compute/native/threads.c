/* Spreads a kernel over the OpenMP threads that torch already runs. The runtime is looked up,
 * not linked: a second pool would fight the first for the cores. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "native.h"

static void (*openmp_parallel)(void (*)(void *), void *, unsigned, unsigned);
static pthread_key_t scratch_key;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void set_up(void) {
    *(void **)&openmp_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    pthread_key_create(&scratch_key, free);
}

int threads_available(void) {
    pthread_once(&once, set_up);
    return openmp_parallel != NULL;
}

typedef struct Tasks {
    void (*run)(struct Tasks *, idx task);
    idx count;
    _Atomic idx next;
} Tasks;

static void work(void *argument) {
    Tasks *tasks = argument;
    for (idx task; (task = atomic_fetch_add(&tasks->next, 1)) < tasks->count;) tasks->run(tasks, task);
}

static void run_tasks(Tasks *tasks) {
    /* 0 asks for the whole team: libgomp ends the threads that a smaller team leaves out. */
    if (threads_available() && tasks->count > 1)
        openmp_parallel(work, tasks, 0, 0);
    else
        work(tasks);
}

/* As many tasks as threads, unless a task would be too small to pay for waking one. */
static idx task_count(double size, double smallest, int threads) {
    return size < smallest * threads ? (idx)(size / smallest) + 1 : threads;
}

typedef struct {
    Tasks tasks;
    RowKernel kernel;
    const void *job;
    idx rows;
} RowTasks;

static void run_row_task(Tasks *tasks, idx task) {
    RowTasks *t = (RowTasks *)tasks;
    t->kernel(t->job, t->rows * task / tasks->count, t->rows * (task + 1) / tasks->count);
}

void run_rows(RowKernel kernel, const void *job, idx rows, idx cols, int threads) {
    RowTasks t = {{run_row_task, task_count((double)rows * cols, 32768, threads), 0}, kernel, job, rows};
    run_tasks(&t.tasks);
}

typedef struct {
    Tasks tasks;
    const Kernels *kernels;
    const Product *product;
    idx across; /* tasks side by side in the output */
    _Atomic int out_of_memory;
} GemmTasks;

enum { HUGE_PAGE = 2 << 20 };
_Static_assert(SCRATCH_FLOATS * sizeof(float) <= 3 * HUGE_PAGE, "the blocks must fit the scratch");

static float *thread_scratch(void) {
    void *scratch = pthread_getspecific(scratch_key);
    if (!scratch && !posix_memalign(&scratch, HUGE_PAGE, 3 * HUGE_PAGE)) {
        pthread_setspecific(scratch_key, scratch);
#ifdef MADV_HUGEPAGE
        madvise(scratch, 3 * HUGE_PAGE, MADV_HUGEPAGE);
#endif
    }
    return scratch;
}

static void run_gemm_task(Tasks *tasks, idx task) {
    GemmTasks *t = (GemmTasks *)tasks;
    Product p = *t->product;
    idx down = tasks->count / t->across, row = task / t->across, col = task % t->across;
    idx panel = t->kernels->panel, panels = ceil_div(p.n, panel);
    idx i = p.m * row / down, j = panels * col / t->across * panel;
    p.m = p.m * (row + 1) / down - i;
    p.n = smaller(p.n, panels * (col + 1) / t->across * panel) - j;
    if (p.m <= 0 || p.n <= 0) return;
    p.a = from(p.a, i, 0), p.b = from(p.b, 0, j), p.c = from(p.c, i, j), p.bias = from(p.bias, 0, j);
    if (p.packed) p.packed += j * ceil_div(p.k, t->kernels->terms);
    float *scratch = thread_scratch();
    if (scratch)
        t->kernels->gemm(&p, scratch);
    else
        t->out_of_memory = 1;
}

/* Returns 0 if a thread could not allocate its scratch. */
int run_gemm(const Kernels *kernels, const Product *p, int threads) {
    idx count = task_count((double)(p->m + 16) * p->n * p->k, 1 << 20, threads);
    /* Each task packs its own rows of a and columns of b: take the grid that packs least. */
    idx best = 1;
    for (idx across = 2; across <= count; across++)
        if (count % across == 0 && p->m * across + p->n * (count / across) <= p->m * best + p->n * (count / best))
            best = across;
    GemmTasks t = {{run_gemm_task, count, 0}, kernels, p, best, 0};
    run_tasks(&t.tasks);
    return !t.out_of_memory;
}

typedef struct {
    Tasks tasks;
    PanelKernel kernel;
    const TimeLoop *loop;
    idx panels;
    _Atomic int out_of_memory;
} PanelTasks;

static void run_panel_task(Tasks *tasks, idx task) {
    PanelTasks *t = (PanelTasks *)tasks;
    float *scratch = thread_scratch();
    if (scratch)
        t->kernel(t->loop, t->panels * task / tasks->count, t->panels * (task + 1) / tasks->count, scratch);
    else
        t->out_of_memory = 1;
}

/* Returns as run_gemm does. */
int run_panels(PanelKernel kernel, const TimeLoop *s, idx panels, int threads) {
    idx count = task_count(4.0 * (s->batch + 16) * s->units * s->width, 1 << 20, threads);
    PanelTasks t = {{run_panel_task, smaller(count, panels), 0}, kernel, s, panels, 0};
    run_tasks(&t.tasks);
    return !t.out_of_memory;
}

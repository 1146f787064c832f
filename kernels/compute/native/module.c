/* Python bindings. Tensors are read through their Python methods, so nothing here links against
 * libtorch. The callers check sizes and devices. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "native.h"

static const Kernels *supported[4], *active; /* each is a superset of the one before */
static int supported_count;

static const Kernels *multiplier_of(int dtype) {
    return active->terms == 2 && dtype != BF16 ? supported[supported_count - 2] : active;
}

static PyObject *dtypes[3], *name_data_ptr, *name_stride, *name_shape, *name_dtype;

/* Converters for PyArg_ParseTuple: each returns 0 with an exception set, or 1. */

static int address(PyObject *number, void *out) {
    *(void **)out = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

/* A tensor's address, or NULL for None. */
static int data(PyObject *tensor, void *out) {
    *(void **)out = NULL;
    if (tensor == Py_None) return 1;
    PyObject *number = PyObject_CallMethodObjArgs(tensor, name_data_ptr, NULL);
    int ok = number && address(number, out);
    Py_XDECREF(number);
    return ok;
}

static int take_pair(PyObject *tuple, idx *first, idx *second) {
    int ok = tuple && PyArg_ParseTuple(tuple, "nn", first, second);
    Py_XDECREF(tuple);
    return ok;
}

typedef struct {
    Matrix matrix;
    idx rows, cols;
} Tensor;

static int tensor(PyObject *object, void *out) {
    Tensor *t = out;
    Matrix *m = &t->matrix;
    PyObject *dtype = PyObject_GetAttr(object, name_dtype);
    if (!dtype) return 0;
    for (m->dtype = 0; m->dtype < 3 && dtypes[m->dtype] != dtype;) m->dtype++;
    Py_DECREF(dtype);
    if (m->dtype == 3) m->dtype = UNSUPPORTED;
    return data(object, &m->data) && take_pair(PyObject_GetAttr(object, name_shape), &t->rows, &t->cols) &&
           take_pair(PyObject_CallMethodObjArgs(object, name_stride, NULL), &m->row_stride, &m->col_stride);
}

static int is_readable(Tensor t) {
    return t.matrix.dtype != UNSUPPORTED && t.matrix.data && t.rows && t.cols &&
           (t.matrix.col_stride == 1 || t.matrix.row_stride == 1);
}

#define ADDRESS(pointer) address, &(pointer)
#define DATA(pointer) data, &(pointer)
#define TENSOR(t) tensor, &(t)
#define BINDING(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define WITHOUT_GIL(call) Py_BEGIN_ALLOW_THREADS call; Py_END_ALLOW_THREADS

BINDING(gemm) {
    Tensor a, b, c;
    Product p;
    int threads, done;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&pi", TENSOR(a), TENSOR(b), TENSOR(c), DATA(p.bias.data),
                          DATA(p.packed), &p.accumulate, &threads))
        return NULL;
    if (a.rows != c.rows || a.cols != b.rows || b.cols != c.cols)
        return PyErr_Format(PyExc_ValueError, "[%zd, %zd] x [%zd, %zd] does not fit [%zd, %zd]", a.rows,
                            a.cols, b.rows, b.cols, c.rows, c.cols);
    if (!is_readable(a) || !is_readable(b) || !is_readable(c) || c.matrix.col_stride != 1 ||
        a.matrix.dtype != b.matrix.dtype)
        Py_RETURN_FALSE;
    p.m = c.rows, p.n = c.cols, p.k = a.cols, p.a = a.matrix, p.b = b.matrix, p.c = c.matrix;
    p.bias = (Matrix){p.bias.data, 0, 1, p.a.dtype};
    WITHOUT_GIL(done = run_gemm(multiplier_of(p.b.dtype), &p, threads));
    return done ? Py_NewRef(Py_True) : PyErr_NoMemory();
}

BINDING(packed_size) {
    Tensor b;
    if (!PyArg_ParseTuple(args, "O&", TENSOR(b))) return NULL;
    const Kernels *kernels = multiplier_of(b.matrix.dtype);
    return PyLong_FromSsize_t(ceil_div(b.rows, kernels->terms) * ceil_div(b.cols, kernels->panel) * kernels->panel);
}

BINDING(pack) {
    float *packed;
    Tensor b;
    if (!PyArg_ParseTuple(args, "O&O&", TENSOR(b), DATA(packed))) return NULL;
    if (!is_readable(b)) Py_RETURN_FALSE;
    WITHOUT_GIL(multiplier_of(b.matrix.dtype)->pack(packed, b.matrix, b.rows, b.cols));
    Py_RETURN_TRUE;
}

BINDING(sum) {
    Tensor out;
    Sum s;
    PyObject *parts;
    int threads, ok = 1;
    if (!PyArg_ParseTuple(args, "O&O!O&i", TENSOR(out), &PyList_Type, &parts, DATA(s.bias), &threads))
        return NULL;
    s.out = out.matrix.data, s.dtype = out.matrix.dtype, s.cols = out.cols, s.count = PyList_Size(parts);
    if (!(s.parts = PyMem_Calloc(s.count, sizeof(char *)))) return PyErr_NoMemory();
    for (idx i = 0; ok && i < s.count; i++) ok = data(PyList_GetItem(parts, i), &s.parts[i]);
    if (ok) { WITHOUT_GIL(run_rows(active->sum, &s, out.rows, s.cols, threads)); }
    PyMem_Free(s.parts);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *run_int8(RowKernel kernel, Int8 s, Tensor values, int threads) {
    s.values = values.matrix.data, s.dtype = values.matrix.dtype;
    s.cols = values.cols, s.blocks = ceil_div(s.cols, INT8_BLOCK);
    WITHOUT_GIL(run_rows(kernel, &s, values.rows, s.cols, threads));
    Py_RETURN_NONE;
}

BINDING(pack_int8) {
    Tensor values;
    Int8 s = {0};
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&i", TENSOR(values), DATA(s.packed), &threads)) return NULL;
    return run_int8(active->pack_int8, s, values, threads);
}

BINDING(unpack_int8) {
    Tensor out;
    Int8 s;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&nnO&O&i", TENSOR(out), DATA(s.packed), &s.count, &s.term_stride,
                          DATA(s.own), DATA(s.bias), &threads))
        return NULL;
    return run_int8(active->unpack_int8, s, out, threads);
}

BINDING(cell) {
    Cell s;
    Tensor c;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&ni", DATA(s.projected), DATA(s.recurrent), DATA(s.state),
                          DATA(s.gates), TENSOR(c), DATA(s.tanh_c), DATA(s.h), &s.forget, &threads))
        return NULL;
    s.c = c.matrix.data, s.dtype = c.matrix.dtype, s.units = c.cols;
    WITHOUT_GIL(run_rows(active->cell, &s, c.rows, 16 * s.units, threads));
    Py_RETURN_NONE;
}

BINDING(cell_grad) {
    CellGrad s;
    Tensor c;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&ni", DATA(s.gates), TENSOR(c), DATA(s.tanh_c), DATA(s.dh),
                          DATA(s.dy), DATA(s.dc), DATA(s.dgates), &s.forget, &threads))
        return NULL;
    s.c_prev = c.matrix.data, s.dtype = c.matrix.dtype, s.units = c.cols;
    WITHOUT_GIL(run_rows(active->cell_grad, &s, c.rows, 4 * s.units, threads));
    Py_RETURN_NONE;
}

static PyObject *run_loop(TimeLoop s, Tensor weight, int threads) {
    int done;
    s.weight = weight.matrix, s.dtype = weight.matrix.dtype, s.units = weight.rows / 4, s.width = weight.cols;
    WITHOUT_GIL(done = run_time_loop(multiplier_of(s.dtype), &s, threads));
    return done ? PyLong_FromSsize_t(s.turn) : PyErr_NoMemory();
}

#define LOOP_FORMAT "nO&O&" "nnnpiO&" "O&nnO&nId" "O&O&O&O&"
#define LOOP_ARGUMENTS                                                                                \
    &s.turn, TENSOR(weight), DATA(s.packed), &s.steps, &s.batch, &s.forget, &s.reverse, &threads,     \
        DATA(s.padded), DATA(s.slots), &s.rank, &s.ranks, ADDRESS(s.counters), &s.counter_stride,     \
        &s.count, &s.patience, DATA(s.gates), DATA(s.c), DATA(s.tanh_c), DATA(s.carried_c)

BINDING(time_loop) {
    TimeLoop s = {0};
    Tensor weight;
    int threads;
    if (!PyArg_ParseTuple(args, LOOP_FORMAT "O&O&", LOOP_ARGUMENTS, DATA(s.projected), DATA(s.h))) return NULL;
    return run_loop(s, weight, threads);
}

BINDING(time_loop_grad) {
    TimeLoop s = {.backward = 1};
    Tensor weight;
    int threads;
    if (!PyArg_ParseTuple(args, LOOP_FORMAT "O&O&O&", LOOP_ARGUMENTS, DATA(s.dy), DATA(s.dgates), DATA(s.carried_h)))
        return NULL;
    return run_loop(s, weight, threads);
}

BINDING(publish) {
    void *flag;
    unsigned value;
    if (!PyArg_ParseTuple(args, "O&I", ADDRESS(flag), &value)) return NULL;
    flag_publish(flag, value);
    Py_RETURN_NONE;
}

BINDING(wait) {
    void *flag;
    unsigned value;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&Id", ADDRESS(flag), &value, &seconds)) return NULL;
    int reached = flag_reached(flag, value);
    if (!reached && seconds > 0) { WITHOUT_GIL(reached = flag_wait(flag, value, seconds)); }
    return PyBool_FromLong(reached);
}

BINDING(instruction_set) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "|s", &name)) return NULL;
    for (int i = 0; name && i < supported_count; i++)
        if (!strcmp(name, supported[i]->name)) active = supported[i];
    return PyUnicode_FromString(active->name);
}

#define HAS __builtin_cpu_supports
#ifdef EMULATE_AVX512
#define RUNS(feature) 1
#else
#define RUNS HAS
#endif

static void find_instruction_sets(void) {
    supported_count = 0;
    supported[supported_count++] = &kernels_portable;
#ifdef __x86_64__
    if (HAS("avx2") && HAS("fma")) supported[supported_count++] = &kernels_avx2;
    if (RUNS("avx512f") && RUNS("avx512bw") && RUNS("avx512dq") && RUNS("avx512vl")) {
        supported[supported_count++] = &kernels_avx512;
#ifdef BUILDS_AVX512_BF16
        if (RUNS("avx512bf16")) supported[supported_count++] = &kernels_avx512_bf16;
#endif
    }
#endif
    active = supported[supported_count - 1];
}

static int is_intel(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("intel") != 0;
#else
    return 0;
#endif
}

#define METHOD(name, doc) {#name, py_##name, METH_VARARGS, doc}
static PyMethodDef methods[] = {
    METHOD(gemm, "c (+)= a b + bias. False, with nothing done, for a layout that it does not take."),
    METHOD(packed_size, "The floats that pack writes for b."),
    METHOD(pack, "Lay b out once for many calls of gemm."),
    METHOD(sum, "out = sum(parts) + bias"),
    METHOD(pack_int8, "Rotate rows by blocks, and round them to 8 bits."),
    METHOD(unpack_int8, "out = own + sum(unpacked terms) + bias"),
    METHOD(cell, "One LSTM step."),
    METHOD(cell_grad, "The gradient of one LSTM step."),
    METHOD(time_loop, "An LSTM's steps, from a turn on. Returns the first turn that it has not taken."),
    METHOD(time_loop_grad, "Their gradient, likewise."),
    METHOD(publish, "Advance a shared counter, with release order."),
    METHOD(wait, "Whether a shared counter reaches a value in time, with acquire order."),
    METHOD(instruction_set, "The kernels in use, after switching to the named ones if this CPU runs them."),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

static int look_up_names(void) {
    PyObject *torch = PyImport_ImportModule("torch"); /* which also loads its OpenMP runtime */
    int ok = torch && (dtypes[F32] = PyObject_GetAttrString(torch, "float32")) &&
             (dtypes[BF16] = PyObject_GetAttrString(torch, "bfloat16")) &&
             (dtypes[F16] = PyObject_GetAttrString(torch, "float16"));
    Py_XDECREF(torch);
    return ok && (name_data_ptr = PyUnicode_InternFromString("data_ptr")) &&
           (name_stride = PyUnicode_InternFromString("stride")) &&
           (name_shape = PyUnicode_InternFromString("shape")) &&
           (name_dtype = PyUnicode_InternFromString("dtype"));
}

PyMODINIT_FUNC PyInit__native(void) {
    if (!look_up_names()) return NULL;
    find_instruction_sets();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "THREADED", threads_available()) ||
                   PyModule_AddIntConstant(module, "INTEL", is_intel())))
        Py_CLEAR(module);
    return module;
}

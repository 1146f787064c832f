/* Python bindings. Tensors arrive as addresses, so nothing here links against libtorch;
 * the callers check shapes and keep the tensors alive. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "native.h"

static const Kernels *supported[3], *active;
static int supported_count;

static int address(PyObject *number, void *out) {
    *(void **)out = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

#define ADDRESS(pointer) address, &(pointer)
#define MATRIX_FORMAT "(O&nni)"
#define MATRIX(x) ADDRESS((x).data), &(x).row_stride, &(x).col_stride, &(x).dtype
#define BINDING(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define WITHOUT_GIL(call) Py_BEGIN_ALLOW_THREADS call; Py_END_ALLOW_THREADS

BINDING(gemm) {
    Product p;
    int threads, done;
    if (!PyArg_ParseTuple(args, "nnn" MATRIX_FORMAT MATRIX_FORMAT MATRIX_FORMAT MATRIX_FORMAT "O&pi",
                          &p.m, &p.n, &p.k, MATRIX(p.a), MATRIX(p.b), MATRIX(p.c), MATRIX(p.bias),
                          ADDRESS(p.packed), &p.accumulate, &threads))
        return NULL;
    WITHOUT_GIL(done = run_gemm(active, &p, threads));
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(pack) {
    float *packed;
    Matrix b;
    idx k, n;
    if (!PyArg_ParseTuple(args, "O&" MATRIX_FORMAT "nn", ADDRESS(packed), MATRIX(b), &k, &n)) return NULL;
    WITHOUT_GIL(active->pack(packed, b, k, n));
    Py_RETURN_NONE;
}

BINDING(sum) {
    Sum s;
    PyObject *parts;
    idx rows;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O!O&nnii", ADDRESS(s.out), &PyList_Type, &parts, ADDRESS(s.bias),
                          &rows, &s.cols, &s.dtype, &threads))
        return NULL;
    s.count = PyList_Size(parts);
    if (!(s.parts = PyMem_Calloc(s.count, sizeof(char *)))) return PyErr_NoMemory();
    int ok = 1;
    for (idx i = 0; ok && i < s.count; i++) ok = address(PyList_GetItem(parts, i), &s.parts[i]);
    if (ok) { WITHOUT_GIL(run_rows(active->sum, &s, rows, s.cols, threads)); }
    PyMem_Free(s.parts);
    return ok ? Py_NewRef(Py_None) : NULL;
}

BINDING(cell) {
    Cell s;
    idx batch;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&nnnii", ADDRESS(s.projected), ADDRESS(s.recurrent),
                          ADDRESS(s.state), ADDRESS(s.gates), ADDRESS(s.c), ADDRESS(s.tanh_c),
                          ADDRESS(s.h), &batch, &s.units, &s.forget, &s.dtype, &threads))
        return NULL;
    WITHOUT_GIL(run_rows(active->cell, &s, batch, 16 * s.units, threads));
    Py_RETURN_NONE;
}

BINDING(cell_grad) {
    CellGrad s;
    idx batch;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&nnnii", ADDRESS(s.gates), ADDRESS(s.c_prev),
                          ADDRESS(s.tanh_c), ADDRESS(s.dh), ADDRESS(s.dy), ADDRESS(s.dc),
                          ADDRESS(s.dgates), &batch, &s.units, &s.forget, &s.dtype, &threads))
        return NULL;
    WITHOUT_GIL(run_rows(active->cell_grad, &s, batch, 4 * s.units, threads));
    Py_RETURN_NONE;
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

static void find_instruction_sets(void) {
    supported_count = 0;
    supported[supported_count++] = &kernels_portable;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        supported[supported_count++] = &kernels_avx2;
#ifndef EMULATE_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
#endif
        supported[supported_count++] = &kernels_avx512;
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
    METHOD(gemm, "c (+)= a b + bias"),
    METHOD(pack, "Lay b out once for many calls of gemm."),
    METHOD(sum, "out = sum(parts) + bias"),
    METHOD(cell, "One LSTM step."),
    METHOD(cell_grad, "The gradient of one LSTM step."),
    METHOD(publish, "Advance a shared counter, with release order."),
    METHOD(wait, "Whether a shared counter reaches a value in time, with acquire order."),
    METHOD(instruction_set, "The kernels in use, after switching to the named ones if this CPU runs them."),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    find_instruction_sets();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "THREADED", threads_available()) ||
                   PyModule_AddIntConstant(module, "INTEL", is_intel())))
        Py_CLEAR(module);
    return module;
}

/* A C function cannot carry data, so each slot has its own, for each calling convention. */

#include "parts/system.h"

#define CK_SLOTS 32

typedef PyObject *const *ck_vector;
typedef PyObject *(*ck_keywords)(PyObject *, PyObject *, PyObject *);
typedef PyObject *(*ck_fast)(PyObject *, ck_vector, Py_ssize_t);
typedef PyObject *(*ck_fast_keywords)(PyObject *, ck_vector, Py_ssize_t, PyObject *);

/* diversion.pyx says what these mean. */
static PyCFunction ck_real[CK_SLOTS];
static PyObject *(*ck_detour)(int, PyObject *, ck_vector, Py_ssize_t, PyObject *);
static CK_THREAD_LOCAL PyObject *ck_handlers;
static CK_THREAD_LOCAL int ck_suspensions;

#define CK_BODY(n, items, count, keywords, type, ...)                   \
    {                                                                   \
        if (ck_handlers && !ck_suspensions) {                           \
            PyObject *result = ck_detour(n, self, items, count, keywords); \
            if (result != Py_NotImplemented) return result;             \
            Py_DECREF(result);                                          \
        }                                                               \
        return ((type)(void (*)(void))ck_real[n])(__VA_ARGS__);         \
    }

#define CK_DEFINE(n)                                                                               \
    static PyObject *ck_one_##n(PyObject *self, PyObject *one)                                     \
        CK_BODY(n, &one, one != NULL, NULL, PyCFunction, self, one)                                \
    static PyObject *ck_tuple_##n(PyObject *self, PyObject *tuple)                                 \
        CK_BODY(n, PySequence_Fast_ITEMS(tuple), Py_SIZE(tuple), NULL, PyCFunction, self, tuple)   \
    static PyObject *ck_dict_##n(PyObject *self, PyObject *tuple, PyObject *dict)                  \
        CK_BODY(n, PySequence_Fast_ITEMS(tuple), Py_SIZE(tuple), dict, ck_keywords, self, tuple,   \
                dict)                                                                              \
    static PyObject *ck_fast_##n(PyObject *self, ck_vector items, Py_ssize_t count)                \
        CK_BODY(n, items, count, NULL, ck_fast, self, items, count)                                \
    static PyObject *ck_names_##n(PyObject *self, ck_vector items, Py_ssize_t count,               \
                                  PyObject *names)                                                 \
        CK_BODY(n, items, count, names, ck_fast_keywords, self, items, count, names)               \
    static PyObject *ck_method_##n(PyObject *self, PyTypeObject *owner, ck_vector items,           \
                                   size_t count, PyObject *names)                                  \
        CK_BODY(n, items, PyVectorcall_NARGS(count), names, PyCMethod, self, owner, items, count,  \
                names)

#define CK_EACH_SLOT(X)                                                                    \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) \
    X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)

CK_EACH_SLOT(CK_DEFINE)

#define CK_CAST(function) (PyCFunction)(void (*)(void)) function
#define CK_ROW(n)                                                                     \
    {ck_one_##n, ck_tuple_##n, CK_CAST(ck_dict_##n), CK_CAST(ck_fast_##n),            \
     CK_CAST(ck_names_##n), CK_CAST(ck_method_##n)},

/* NULL if `flags` are of no convention that is known here. */
static PyCFunction ck_trampoline(int slot, int flags) {
    static const PyCFunction rows[CK_SLOTS][6] = {CK_EACH_SLOT(CK_ROW)};
    switch (flags) {
    case METH_NOARGS:
    case METH_O: return rows[slot][0];
    case METH_VARARGS: return rows[slot][1];
    case METH_VARARGS | METH_KEYWORDS: return rows[slot][2];
    case METH_FASTCALL: return rows[slot][3];
    case METH_FASTCALL | METH_KEYWORDS: return rows[slot][4];
    case METH_METHOD | METH_FASTCALL | METH_KEYWORDS: return rows[slot][5];
    default: return NULL;
    }
}

/* Turn columns into Python objects at the least cost to the interpreter lock. shards.c registers these functions. */
#include "extension.h"

#include <stdlib.h>

static int64_t offset_at(const Py_buffer *offsets, int width, Py_ssize_t row) {
    int32_t narrow;
    int64_t wide;
    memcpy(width == 4 ? (void *)&narrow : (void *)&wide, (char *)offsets->buf + row * width, width);
    return width == 4 ? narrow : wide;
}

static PyObject *split(const Py_buffer *data, const Py_buffer *offsets, int width) {
    if ((width != 4 && width != 8) || offsets->len < width) return PyErr_Format(PyExc_ValueError, "invalid offsets");
    Py_ssize_t count = offsets->len / width - 1;
    struct Copy {
        char *target;
        int64_t start, size;
    } *copies = calloc(count + 1, sizeof *copies);
    PyObject *values = copies ? PyList_New(count) : PyErr_NoMemory();
    for (Py_ssize_t row = 0; values && row < count; row++) {
        int64_t start = offset_at(offsets, width, row), end = offset_at(offsets, width, row + 1);
        bool is_inside = 0 <= start && start <= end && end <= data->len;
        PyObject *value = is_inside ? PyBytes_FromStringAndSize(NULL, end - start)
                                    : PyErr_Format(PyExc_ValueError, "the offsets of row %zd are outside the data", row);
        if (value && !PyList_SetItem(values, row, value))
            copies[row] = (struct Copy){PyBytes_AsString(value), start, end - start};
        else
            Py_CLEAR(values);
    }
    if (values) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t row = 0; row < count; row++)
            if (copies[row].size) memcpy(copies[row].target, (char *)data->buf + copies[row].start, copies[row].size);
        Py_END_ALLOW_THREADS
    }
    free(copies);
    return values;
}

PyObject *split_bytes(PyObject *module, PyObject *arguments) {
    Py_buffer data, offsets;
    int width;
    if (!PyArg_ParseTuple(arguments, "y*y*i", &data, &offsets, &width)) return NULL;
    PyObject *values = split(&data, &offsets, width);
    PyBuffer_Release(&data);
    PyBuffer_Release(&offsets);
    return values;
}

/* Set one slot of every object through its descriptor, as a frozen class does in its own `__init__`. */
static bool fill_slot(PyObject *objects, PyObject *descriptor, PyObject *column) {
    descrsetfunc set = (descrsetfunc)PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_set);
    if (!set) return PyErr_Format(PyExc_TypeError, "%R is not a slot", descriptor);
    for (Py_ssize_t row = 0; row < PyList_Size(objects); row++) {
        PyObject *value = PyList_GetItem(column, row);
        if (!value || set(descriptor, PyList_GetItem(objects, row), value) < 0) return false;
    }
    return true;
}

PyObject *build_objects(PyObject *module, PyObject *arguments) {
    PyObject *kind, *columns, *name, *column;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "O!nO!", &PyType_Type, &kind, &count, &PyDict_Type, &columns)) return NULL;
    PyObject *objects = PyList_New(count);
    for (Py_ssize_t row = 0; objects && row < count; row++) {
        PyObject *object = PyType_GenericAlloc((PyTypeObject *)kind, 0);
        if (object && PyObject_GC_IsTracked(object)) PyObject_GC_UnTrack(object);
        if (!object || PyList_SetItem(objects, row, object) < 0) Py_CLEAR(objects);
    }
    for (Py_ssize_t at = 0; objects && PyDict_Next(columns, &at, &name, &column);) {
        PyObject *descriptor = PyObject_GetAttr(kind, name);
        if (!descriptor || !fill_slot(objects, descriptor, column)) Py_CLEAR(objects);
        Py_XDECREF(descriptor);
    }
    return objects;
}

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

PyObject *untrack(PyObject *module, PyObject *list) {
    Py_ssize_t count = PyList_Size(list);
    if (count < 0) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (PyObject_GC_IsTracked(item)) PyObject_GC_UnTrack(item);
    }
    return Py_NewRef(Py_None);
}

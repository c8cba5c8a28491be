/* The sizes of JPEG, PNG and WebP files, for many files in one call. */
#include "headers.h"

static void probe_png(const uint8_t *data, Header *header) {
    header->width = read_number(data + 16, 4, true) & INT32_MAX;
    header->height = read_number(data + 20, 4, true) & INT32_MAX;
}

static void probe_webp(const uint8_t *data, Header *header) {
    const uint8_t *kind = data + 12, *body = data + 20;
    if (!memcmp(kind, "VP8 ", 4)) { /* lossy */
        header->width = read_number(body + 6, 2, false) & 0x3FFF;
        header->height = read_number(body + 8, 2, false) & 0x3FFF;
    } else if (!memcmp(kind, "VP8L", 4)) { /* lossless */
        header->width = 1 + (read_number(body + 1, 4, false) & 0x3FFF);
        header->height = 1 + (read_number(body + 1, 4, false) >> 14 & 0x3FFF);
    } else if (!memcmp(kind, "VP8X", 4)) { /* with alpha, metadata or several frames */
        header->width = 1 + read_number(body + 4, 3, false);
        header->height = 1 + read_number(body + 7, 3, false);
    }
}

static Header probe_file(const uint8_t *data, int64_t size) {
    Header header = {.route = PILLOW, .orientation = 1};
    if (size >= 3 && !memcmp(data, "\xff\xd8\xff", 3)) probe_jpeg(data, size, &header);
    else if (size >= 24 && !memcmp(data, "\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 16)) probe_png(data, &header);
    else if (size >= 30 && !memcmp(data, "RIFF", 4) && !memcmp(data + 8, "WEBP", 4)) probe_webp(data, &header);
    return header;
}

PyDoc_STRVAR(probe_files_doc, "probe_files(contents, headers)\n\nWrite one header for each buffer in the list `contents`.");

static PyObject *probe_files(PyObject *module, PyObject *arguments) {
    PyObject *contents;
    Py_buffer headers;
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &contents, &headers)) return NULL;
    Py_ssize_t count = PyList_Size(contents), held = 0;
    Py_buffer *files = PyMem_Calloc(count + 1, sizeof *files);
    if (!files) {
        PyErr_NoMemory();
    } else if (headers.len != count * (Py_ssize_t)sizeof(Header)) {
        PyErr_SetString(PyExc_ValueError, "headers must have one row for each file");
    } else {
        while (held < count && PyObject_GetBuffer(PyList_GetItem(contents, held), &files[held], PyBUF_SIMPLE) == 0) held++;
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < held; i++) ((Header *)headers.buf)[i] = probe_file(files[i].buf, files[i].len);
        Py_END_ALLOW_THREADS
        while (held) PyBuffer_Release(&files[--held]);
    }
    PyMem_Free(files);
    PyBuffer_Release(&headers);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef header_functions[] = {{"probe_files", probe_files, METH_VARARGS, probe_files_doc}, {0}};

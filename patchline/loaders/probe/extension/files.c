/* Reading many local files in one call. Nothing here rejects a file: Python tries again whatever is left unread. */
#include "extension.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { UNREAD = -1, NO_ROOM = -2 };

typedef struct {
    PyObject *encoded_path; /* NULL for a range of an open file */
    const char *path;
    int descriptor;
    long long offset, size;
} Location;

/* A location that is neither a usable path nor a range keeps its negative size, and is left unread. */
static Location parse_location(PyObject *entry) {
    Location location = {.size = UNREAD};
    if (PyUnicode_Check(entry) && PyUnicode_FSConverter(entry, &location.encoded_path))
        location.path = PyBytes_AsString(location.encoded_path);
    else if (PyTuple_Check(entry) && !PyArg_ParseTuple(entry, "iLL", &location.descriptor, &location.offset, &location.size))
        location.size = UNREAD;
    PyErr_Clear();
    return location;
}

static int64_t read_range(int descriptor, int64_t offset, int64_t size, char *target, int64_t room, int64_t limit) {
    if (size < 0 || size > limit) return UNREAD;
    if (size > room) return NO_ROOM;
    return pread(descriptor, target, size, offset) == size ? size : UNREAD;
}

static int64_t read_location(const Location *location, char *target, int64_t room, int64_t limit) {
    if (!location->path) return read_range(location->descriptor, location->offset, location->size, target, room, limit);
    struct stat status;
    int descriptor = open(location->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); /* A named pipe would block. */
    if (descriptor < 0) return UNREAD;
    bool is_regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
    int64_t size = is_regular ? read_range(descriptor, 0, status.st_size, target, room, limit) : UNREAD;
    close(descriptor);
    return size;
}

PyDoc_STRVAR(read_files_doc,
             "read_files(locations, block, limit)\n\n"
             "Fill `block` with one file after the other, and stop before the first that no longer fits. A location is\n"
             "a path, or a tuple of descriptor, offset and size. Returns an int64 size for each location that was\n"
             "reached: -1 for one that cannot be read, is of another kind, or is longer than `limit`.");

static PyObject *read_files(PyObject *module, PyObject *arguments) {
    PyObject *entries, *result = NULL;
    Py_buffer block;
    long long limit;
    if (!PyArg_ParseTuple(arguments, "O!w*L", &PyList_Type, &entries, &block, &limit)) return NULL;
    if (limit > block.len) limit = block.len;
    Py_ssize_t count = PyList_Size(entries), reached = 0;
    Location *locations = PyMem_Calloc(count + 1, sizeof *locations);
    int64_t *sizes = PyMem_Calloc(count + 1, sizeof *sizes);
    if (locations && sizes) {
        for (Py_ssize_t i = 0; i < count; i++) locations[i] = parse_location(PyList_GetItem(entries, i));
        Py_BEGIN_ALLOW_THREADS
        for (int64_t used = 0; reached < count; reached++) {
            sizes[reached] = read_location(&locations[reached], (char *)block.buf + used, block.len - used, limit);
            if (sizes[reached] == NO_ROOM) break;
            if (sizes[reached] != UNREAD) used += sizes[reached];
        }
        Py_END_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) Py_XDECREF(locations[i].encoded_path);
        result = PyBytes_FromStringAndSize((char *)sizes, reached * sizeof *sizes);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(locations);
    PyMem_Free(sizes);
    PyBuffer_Release(&block);
    return result;
}

PyMethodDef file_functions[] = {{"read_files", read_files, METH_VARARGS, read_files_doc}, {0}};

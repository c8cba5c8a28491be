/* Reading many local files in one call. Nothing here rejects a file: Python tries again whatever is left unread. */
#include "files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static const int OPEN_FLAGS = O_RDONLY | O_NONBLOCK | O_CLOEXEC; /* Without O_NONBLOCK, a named pipe would block. */

/* What keeps a location's path or memory alive. */
typedef struct {
    PyObject *encoded_path;
    Py_buffer memory;
} Owner;

static bool parse_path(PyObject *path, Location *location, Owner *owner) {
    if (!PyUnicode_Check(path) || !PyUnicode_FSConverter(path, &owner->encoded_path)) return false;
    location->path = PyBytes_AsString(owner->encoded_path);
    return true;
}

static int parse_location(PyObject *entry, Location *x, Owner *owner) {
    if (!PyTuple_Check(entry)) return parse_path(entry, x, owner) ? WHOLE_FILE : NOWHERE;
    PyObject *holder;
    if (!PyArg_ParseTuple(entry, "OLL|LiI", &holder, &x->offset, &x->size, &x->stored_size, &x->method, &x->crc))
        return NOWHERE;
    if (x->offset < 0) return NOWHERE;
    if (PyLong_Check(holder)) return PyArg_Parse(holder, "i", &x->descriptor) ? OPEN_RANGE : NOWHERE;
    if (parse_path(holder, x, owner)) return PyTuple_Size(entry) > 3 ? ZIP_MEMBER : NAMED_RANGE;
    if (PyErr_Occurred() || PyObject_GetBuffer(holder, &owner->memory, PyBUF_SIMPLE) < 0) return NOWHERE;
    x->memory = owner->memory.buf;
    return x->size <= owner->memory.len - x->offset ? MEMORY_RANGE : NOWHERE;
}

void close_archive(LatestArchive *latest) {
    if (latest->path && latest->descriptor >= 0) close(latest->descriptor);
    latest->path = NULL;
}

int open_archive(LatestArchive *latest, const char *path) {
    if (!latest->path || strcmp(latest->path, path)) {
        close_archive(latest);
        *latest = (LatestArchive){path, open(path, OPEN_FLAGS)};
    }
    return latest->descriptor;
}

/* Returns the size that was read, UNREAD or NO_ROOM. A zip member only gets its target, and is unpacked later. */
static int64_t read_range(Location *x, LatestArchive *latest, char *target, int64_t room, int64_t limit) {
    if (x->kind == NOWHERE || x->size < 0 || x->size > limit) return UNREAD;
    if (x->size > room) return NO_ROOM;
    x->target = target;
    if (x->kind == MEMORY_RANGE) memcpy(target, x->memory + x->offset, x->size);
    if (x->kind == MEMORY_RANGE || x->kind == ZIP_MEMBER) return x->size;
    int descriptor = x->kind == NAMED_RANGE ? open_archive(latest, x->path) : x->descriptor;
    return pread(descriptor, target, x->size, x->offset) == x->size ? x->size : UNREAD;
}

static int64_t read_location(Location *x, LatestArchive *latest, char *target, int64_t room, int64_t limit) {
    if (x->kind != WHOLE_FILE) return read_range(x, latest, target, room, limit);
    struct stat status;
    x->descriptor = open(x->path, OPEN_FLAGS);
    if (x->descriptor < 0) return UNREAD;
    x->size = fstat(x->descriptor, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : UNREAD;
    int64_t size = read_range(x, latest, target, room, limit);
    close(x->descriptor);
    return size;
}

/* Mark the zip members that failed as unread, and move the later files into their room. */
static void close_gaps(const Location *locations, int64_t *sizes, int64_t count) {
    for (int64_t i = 0, gap = 0; i < count; i++) {
        if (locations[i].has_failed) {
            gap += sizes[i];
            sizes[i] = UNREAD;
        } else if (gap && sizes[i] > 0) {
            memmove(locations[i].target - gap, locations[i].target, sizes[i]);
        }
    }
}

/* Returns how many of the locations were reached. */
static int64_t fill(const Py_buffer *block, Location *locations, int64_t *sizes, int64_t count, int64_t limit) {
    LatestArchive latest = {0};
    int64_t reached = 0;
    for (int64_t used = 0; reached < count; reached++) {
        sizes[reached] = read_location(&locations[reached], &latest, (char *)block->buf + used, block->len - used, limit);
        if (sizes[reached] == NO_ROOM) break;
        if (sizes[reached] != UNREAD) used += sizes[reached];
    }
    close_archive(&latest);
    unpack_members(locations, reached);
    close_gaps(locations, sizes, reached);
    return reached;
}

PyDoc_STRVAR(read_files_doc,
             "read_files(locations, block, limit)\n\n"
             "Fill `block` with one file after the other, and stop before the first that no longer fits. A location is\n"
             "a path, or a `Member.range`. Returns an int64 size for each location that was reached: -1 for one that\n"
             "cannot be read, is of another kind, or is longer than `limit`.");

static PyObject *read_files(PyObject *module, PyObject *arguments) {
    PyObject *entries, *result = NULL;
    Py_buffer block;
    long long limit;
    if (!PyArg_ParseTuple(arguments, "O!w*L", &PyList_Type, &entries, &block, &limit)) return NULL;
    if (limit > block.len) limit = block.len;
    Py_ssize_t count = PyList_Size(entries), reached;
    Location *locations = PyMem_Calloc(count + 1, sizeof *locations);
    Owner *owners = PyMem_Calloc(count + 1, sizeof *owners);
    int64_t *sizes = PyMem_Calloc(count + 1, sizeof *sizes);
    if (locations && owners && sizes) {
        for (Py_ssize_t i = 0; i < count; i++) {
            locations[i].kind = parse_location(PyList_GetItem(entries, i), &locations[i], &owners[i]);
            PyErr_Clear();
        }
        Py_BEGIN_ALLOW_THREADS
        reached = fill(&block, locations, sizes, count, limit);
        Py_END_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            Py_XDECREF(owners[i].encoded_path);
            if (owners[i].memory.obj) PyBuffer_Release(&owners[i].memory);
        }
        result = PyBytes_FromStringAndSize((char *)sizes, reached * sizeof *sizes);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(locations);
    PyMem_Free(owners);
    PyMem_Free(sizes);
    PyBuffer_Release(&block);
    return result;
}

PyMethodDef file_functions[] = {{"read_files", read_files, METH_VARARGS, read_files_doc}, {0}};

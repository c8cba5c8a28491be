/* The tar parser. It does not touch Python objects, so it runs with the interpreter lock released. */
#include "extension.h"

#include <stdlib.h>

enum { WINDOW_BYTES = 8192 };

/* A growing array. Its functions return false when memory runs out. */
typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

/* An open file, read through a window so that one system call covers the headers and sidecars between two images. */
typedef struct {
    int descriptor;
    int error; /* the errno of the first failed read or allocation */
    int64_t start, size; /* The tar file lies from `start` up to `size`. One within another does not start at 0. */
    int64_t window_at, window_size;
    char window[WINDOW_BYTES];
} TarFile;

/* A regular member, or a hard link to one. Its name is in the listing's `names`. */
typedef struct {
    int64_t offset, size;
    size_t name_at, name_size;
} Member;

typedef struct {
    Buffer members; /* of Member */
    Buffer names;
    Buffer damage;        /* of int64_t: the offset at which each run of invalid blocks starts */
    bool ends_in_members; /* Neither an end marker nor damage follows the last header. */
} Listing;

/* A hash table from names, which stay where they are in a Buffer, to numbers. */
typedef struct {
    struct NameSlot {
        size_t at, size;
        uint64_t hash; /* 0 in a free slot */
        int64_t value;
    } *slots;
    size_t count, capacity;
} NameTable;

#pragma GCC visibility push(hidden)

bool buffer_reserve(Buffer *buffer, size_t more);
bool buffer_append(Buffer *buffer, const void *data, size_t size);

/* The value stored for a name, or -1. */
int64_t table_get(const NameTable *table, const Buffer *names, const char *name, size_t size);
bool table_set(NameTable *table, const Buffer *names, size_t at, size_t size, int64_t value);

/* Copy up to `size` bytes from offset `at`, and return how many the file has there. */
int64_t tar_read(TarFile *file, int64_t at, int64_t size, char *target);

/* List the members, unless `*stop` becomes true first. A failure is left in `file->error`. */
void tar_list(TarFile *file, Listing *listing, const volatile char *stop);

#pragma GCC visibility pop

/* Where a file's bytes are, for files.c and zip.c. Nothing here touches Python objects. */
#include "extension.h"

enum { UNREAD = -1, NO_ROOM = -2 };

typedef struct {
    enum { NOWHERE, WHOLE_FILE, OPEN_RANGE, NAMED_RANGE, MEMORY_RANGE, ZIP_MEMBER } kind;
    const char *path;
    const char *memory;
    int descriptor;
    long long offset, size;
    long long stored_size; /* This and the next two are a zip member's, whose `offset` is that of its local header. */
    int method;
    unsigned int crc;
    char *target; /* where its bytes go */
    bool has_failed;
} Location;

/* The archive that a thread has read last. The next member is nearly always in the same one. */
typedef struct {
    const char *path; /* NULL if none is open */
    int descriptor;
} LatestArchive;

#pragma GCC visibility push(hidden)

/* A descriptor for the archive at `path`, which is negative if that cannot be opened. */
int open_archive(LatestArchive *latest, const char *path);
void close_archive(LatestArchive *latest);

/* Read, inflate and check the zip members among `locations` that have a target, in several threads. */
void unpack_members(Location *locations, int64_t count);

#pragma GCC visibility pop

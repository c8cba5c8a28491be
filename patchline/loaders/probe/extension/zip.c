/* Unpacking the members of zip files. sources/zip.py finds them, and words the reject for one that fails here. */
#include "files.h"
#include "headers.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { STORED = 0, DEFLATED = 8 };
enum { HEADER_BYTES = 30, NAME_LENGTH = 26, EXTRA_LENGTH = 28 }; /* of a member's local header */
/* One core inflates a few thousand photos a second, which is several times fewer than a GPU decodes. */
enum { MAX_THREADS = 4, BYTES_PER_THREAD = 1 << 21 };

/* zlib is loaded when it is first needed. Nearly every system has the library but many lack its header, and a failed
 * build would cost all of the extension. This is its `z_stream`, whose size `inflateInit2_` checks. */
typedef struct {
    const char *next_in;
    unsigned avail_in;
    unsigned long total_in;
    char *next_out;
    unsigned avail_out;
    unsigned long total_out;
    void *message, *state, *allocate, *release, *opaque;
    int data_type;
    unsigned long adler, reserved;
} Stream;
enum { Z_OK = 0, Z_STREAM_END = 1, Z_FINISH = 4, RAW_DEFLATE = -15 };

static struct {
    int (*start)(Stream *, int window_bits, const char *version, int stream_size);
    int (*inflate)(Stream *, int flush);
    int (*end)(Stream *);
    unsigned long (*crc32)(unsigned long crc, const char *data, unsigned size);
} zlib;

static void load_zlib(void) {
    void *library = dlopen("libz.so.1", RTLD_NOW);
    if (!library) return;
    zlib.start = dlsym(library, "inflateInit2_");
    zlib.inflate = dlsym(library, "inflate");
    zlib.end = dlsym(library, "inflateEnd");
    zlib.crc32 = dlsym(library, "crc32");
}

static bool has_zlib(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_zlib);
    return zlib.start && zlib.inflate && zlib.end && zlib.crc32;
}

static bool inflate_member(int descriptor, int64_t at, const Location *member) {
    char *stored = malloc(member->stored_size + 1);
    Stream stream = {stored, member->stored_size, .next_out = member->target, .avail_out = member->size};
    bool is_sound = stored && pread(descriptor, stored, member->stored_size, at) == member->stored_size &&
                    zlib.start(&stream, RAW_DEFLATE, "1", sizeof stream) == Z_OK;
    if (is_sound) {
        is_sound = zlib.inflate(&stream, Z_FINISH) == Z_STREAM_END && !stream.avail_out;
        zlib.end(&stream);
    }
    free(stored);
    return is_sound;
}

static bool unpack(LatestArchive *latest, const Location *member) {
    if (!has_zlib() || member->size > INT_MAX / 4) return false;
    if (member->stored_size < 0 || member->stored_size > 2 * member->size + 1024) return false;
    int descriptor = open_archive(latest, member->path);
    uint8_t header[HEADER_BYTES];
    if (pread(descriptor, header, HEADER_BYTES, member->offset) != HEADER_BYTES || memcmp(header, "PK\3\4", 4)) return false;
    int64_t at = member->offset + HEADER_BYTES;
    at += read_number(header + NAME_LENGTH, 2, false) + read_number(header + EXTRA_LENGTH, 2, false);
    bool is_read = member->method == STORED ? pread(descriptor, member->target, member->size, at) == member->size
                                            : member->method == DEFLATED && inflate_member(descriptor, at, member);
    return is_read && zlib.crc32(0, member->target, member->size) == member->crc;
}

typedef struct {
    Location *locations;
    int64_t count;
    _Atomic int64_t next;
} Work;

static bool is_due(const Location *location) { return location->kind == ZIP_MEMBER && location->target; }

static void *unpack_the_next(void *shared) {
    Work *work = shared;
    LatestArchive latest = {0};
    for (int64_t i; (i = work->next++) < work->count;)
        if (is_due(&work->locations[i])) work->locations[i].has_failed = !unpack(&latest, &work->locations[i]);
    close_archive(&latest);
    return NULL;
}

void unpack_members(Location *locations, int64_t count) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; i++) bytes += is_due(&locations[i]) ? locations[i].size : 0;
    Work work = {locations, count};
    pthread_t threads[MAX_THREADS - 1];
    int started = 0;
    while (started < MAX_THREADS - 1 && started < bytes / BYTES_PER_THREAD &&
           pthread_create(&threads[started], NULL, unpack_the_next, &work) == 0)
        started++;
    unpack_the_next(&work);
    while (started) pthread_join(threads[--started], NULL);
}

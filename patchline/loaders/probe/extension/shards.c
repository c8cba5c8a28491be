/* WebDataset shards: find the images among a tar file's members, pair them with their sidecars, and read those. */
#include "tar.h"

#include <errno.h>

enum { SIDECAR_KINDS = 3 };
static const char *const SIDECAR_EXTENSIONS[SIDECAR_KINDS] = {"cls", "txt", "json"};
/* One call of `read_images` stops at this many images, or once it has read this many bytes of sidecars. */
enum { CHUNK_IMAGES = 1024, CHUNK_BYTES = 1 << 23 };
static const char CAPSULE_NAME[] = "patchline shard index";

/* At most one sidecar of each kind, in the order in which the kinds were found. */
typedef struct {
    int count;
    struct Sidecar {
        int kind;
        int64_t offset, size;
        int64_t first_offset, first_size; /* those of the first member with its name */
    } items[SIDECAR_KINDS];
} Sidecars;

typedef struct {
    Member member;
    Sidecars sidecars;
    int64_t head_at, head_size; /* where its first bytes are in `heads`; `head_at` is -1 if its name is an image's */
} Image;

typedef struct {
    int descriptor;
    int64_t start, file_size;
    Listing listing;
    Buffer images; /* of Image */
    Buffer heads;
    size_t sidecar_count; /* A sidecar that a later one replaces does not count. */
    bool has_replaced_sidecars;
} Index;

/* The offset after the last `mark` in the text, or 0 if there is none. */
static size_t after_last(const char *text, size_t size, char mark) {
    while (size && text[size - 1] != mark) size--;
    return size;
}

static bool equals_lowered(const char *text, size_t size, const char *word, size_t word_size) {
    if (size != word_size) return false;
    for (size_t i = 0; i < size; i++)
        if ((text[i] >= 'A' && text[i] <= 'Z' ? text[i] + 'a' - 'A' : text[i]) != word[i]) return false;
    return true;
}

/* The kind of sidecar that has this name, or -1. */
static int sidecar_kind(const char *name, size_t size) {
    size_t at = after_last(name, size, '.');
    for (int kind = 0; kind < SIDECAR_KINDS; kind++)
        if (equals_lowered(name + at, size - at, SIDECAR_EXTENSIONS[kind], strlen(SIDECAR_EXTENSIONS[kind]))) return kind;
    return -1;
}

/* Whether a name ends in one of `extensions`, which are separated by spaces, and is not hidden. */
static bool is_named_as_image(const char *name, size_t size, const char *extensions) {
    size_t at = after_last(name, size, '.'), base = after_last(name, size, '/');
    if (at <= base || name[base] == '.') return false;
    for (const char *word = extensions, *end; *word; word = end + (*end == ' ')) {
        for (end = word; *end && *end != ' ';) end++;
        if (equals_lowered(name + at, size - at, word, end - word)) return true;
    }
    return false;
}

/* The place of this kind among the sidecars, which is `count` if there is none yet. */
static int place_of(const Sidecars *sidecars, int kind) {
    int place = 0;
    while (place < sidecars->count && sidecars->items[place].kind != kind) place++;
    return place;
}

/* The sidecars, grouped by their names without the extension. */
typedef struct {
    NameTable places;
    Buffer groups; /* of Sidecars */
} SidecarGroups;

static bool add_sidecar(Index *index, SidecarGroups *all, const Member *member, int kind) {
    const Buffer *names = &index->listing.names;
    size_t extension_at = after_last(names->data + member->name_at, member->name_size, '.');
    size_t key_size = extension_at ? extension_at - 1 : 0;
    int64_t number = table_get(&all->places, names, names->data + member->name_at, key_size);
    if (number < 0) {
        number = all->groups.size / sizeof(Sidecars);
        if (!buffer_append(&all->groups, &(Sidecars){0}, sizeof(Sidecars))) return false;
        if (!table_set(&all->places, names, member->name_at, key_size, number)) return false;
    }
    Sidecars *group = (Sidecars *)all->groups.data + number;
    int place = place_of(group, kind);
    struct Sidecar *sidecar = &group->items[place];
    if (place == group->count) {
        *sidecar = (struct Sidecar){.kind = kind, .first_offset = member->offset, .first_size = member->size};
        group->count++;
        index->sidecar_count++;
    } else {
        index->has_replaced_sidecars = true;
    }
    sidecar->offset = member->offset;
    sidecar->size = member->size;
    return true;
}

/* `a.left.jpg` takes `a.left.jpg.txt`, or else `a.left.txt`, or else `a.txt`. */
static void pair(Image *image, const SidecarGroups *all, const Buffer *names) {
    const char *name = names->data + image->member.name_at;
    size_t size = image->member.name_size, base = after_last(name, size, '/');
    /* No file system has names with this many dots, and a lookup for each would take quadratic time. */
    for (int tries = 0; size > base && tries < 256; tries++) {
        int64_t number = table_get(&all->places, names, name, size);
        const Sidecars *group = number < 0 ? &(Sidecars){0} : (Sidecars *)all->groups.data + number;
        for (int i = 0; i < group->count; i++)
            if (place_of(&image->sidecars, group->items[i].kind) == image->sidecars.count)
                image->sidecars.items[image->sidecars.count++] = group->items[i];
        size_t extension_at = after_last(name, size, '.');
        size = extension_at ? extension_at - 1 : 0;
    }
}

/* Add a member that may be an image. Unless its name says so, keep its first bytes to tell by. */
static bool add_candidate(Index *index, TarFile *file, const Member *member, const char *extensions, int head_bytes) {
    Image image = {.member = *member, .head_at = -1};
    if (!is_named_as_image(index->listing.names.data + member->name_at, member->name_size, extensions)) {
        if (!buffer_reserve(&index->heads, head_bytes)) return false;
        int64_t size = member->size < head_bytes ? member->size : head_bytes;
        image.head_at = index->heads.size;
        image.head_size = tar_read(file, member->offset, size, index->heads.data + image.head_at);
        index->heads.size += image.head_size;
    }
    return buffer_append(&index->images, &image, sizeof image);
}

/* Everything that needs no interpreter lock. Returns an errno, or 0. */
static int build_index(Index *index, const char *extensions, int head_bytes, const volatile char *stop) {
    TarFile file = {.descriptor = index->descriptor, .start = index->start, .size = index->file_size};
    SidecarGroups all = {0};
    tar_list(&file, &index->listing, stop);
    const Member *members = (Member *)index->listing.members.data;
    for (size_t i = 0; i < index->listing.members.size / sizeof(Member) && !file.error && !*stop; i++) {
        int kind = sidecar_kind(index->listing.names.data + members[i].name_at, members[i].name_size);
        bool is_added = kind < 0 ? add_candidate(index, &file, &members[i], extensions, head_bytes)
                                 : add_sidecar(index, &all, &members[i], kind);
        if (!is_added) file.error = ENOMEM;
    }
    for (size_t i = 0; i < index->images.size / sizeof(Image) && !file.error && !*stop; i++)
        pair((Image *)index->images.data + i, &all, &index->listing.names);
    free(all.places.slots);
    free(all.groups.data);
    return file.error;
}

/* Drop the candidates whose first bytes `sniff` does not take for an image's. False with an exception set. */
static bool keep_images(Index *index, PyObject *sniff) {
    Image *images = (Image *)index->images.data;
    size_t kept = 0;
    for (size_t i = 0; i < index->images.size / sizeof(Image); i++) {
        if (images[i].head_at >= 0) {
            const char *head = index->heads.data + images[i].head_at;
            PyObject *format = PyObject_CallFunction(sniff, "y#", head, (Py_ssize_t)images[i].head_size);
            if (!format) return false;
            bool is_image = format != Py_None;
            Py_DECREF(format);
            if (!is_image) continue;
        }
        images[kept++] = images[i];
    }
    index->images.size = kept * sizeof(Image);
    return true;
}

static void take_first_sidecars(Image *image) {
    for (int i = 0; i < image->sidecars.count; i++) {
        struct Sidecar *sidecar = &image->sidecars.items[i];
        sidecar->offset = sidecar->first_offset;
        sidecar->size = sidecar->first_size;
    }
}

/* A later sidecar replaces an earlier one, unless the image comes again too, and the later one is the repeat's.
 * False with an exception set. */
static bool pair_repeated_images(Index *index) {
    if (!index->has_replaced_sidecars) return true;
    Image *images = (Image *)index->images.data;
    const Buffer *names = &index->listing.names;
    NameTable firsts = {0};
    bool has_memory = true;
    for (size_t i = 0; has_memory && i < index->images.size / sizeof(Image); i++) {
        const Member *member = &images[i].member;
        int64_t first = table_get(&firsts, names, names->data + member->name_at, member->name_size);
        if (first >= 0) take_first_sidecars(&images[first]);
        else has_memory = table_set(&firsts, names, member->name_at, member->name_size, i);
    }
    free(firsts.slots);
    return has_memory || PyErr_NoMemory();
}

static void free_index(PyObject *capsule) {
    Index *index = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    free(index->listing.members.data);
    free(index->listing.names.data);
    free(index->listing.damage.data);
    free(index->images.data);
    free(index->heads.data);
    free(index);
}

/* Put a new reference in a list. False if there is none, because making the item failed. */
static bool put(PyObject *list, Py_ssize_t at, PyObject *item) { return item && !PyList_SetItem(list, at, item); }

static PyObject *damage_list(const Buffer *damage) {
    Py_ssize_t count = damage->size / sizeof(int64_t);
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++)
        if (!put(list, i, PyLong_FromLongLong(((int64_t *)damage->data)[i]))) Py_CLEAR(list);
    return list;
}

static PyObject *index_shard(PyObject *module, PyObject *arguments) {
    int descriptor, error = 0;
    long long start, size;
    const char *extensions;
    unsigned short head_bytes;
    PyObject *sniff, *result = NULL;
    Py_buffer stop;
    if (!PyArg_ParseTuple(arguments, "iLLsOHw*", &descriptor, &start, &size, &extensions, &sniff, &head_bytes, &stop))
        return NULL;
    Index *index = calloc(1, sizeof *index);
    PyObject *capsule = index ? PyCapsule_New(index, CAPSULE_NAME, free_index) : PyErr_NoMemory();
    if (capsule) {
        index->descriptor = descriptor;
        index->start = start;
        index->file_size = size;
        Py_BEGIN_ALLOW_THREADS
        error = build_index(index, extensions, head_bytes, stop.len ? stop.buf : "");
        Py_END_ALLOW_THREADS
    } else {
        free(index);
    }
    PyBuffer_Release(&stop);
    if (error) {
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
    } else if (capsule && keep_images(index, sniff) && pair_repeated_images(index)) {
        Py_ssize_t count = index->images.size / sizeof(Image);
        Py_ssize_t skipped = index->listing.members.size / sizeof(Member) - count - index->sidecar_count;
        PyObject *ends_in_members = index->listing.ends_in_members ? Py_True : Py_False;
        result = Py_BuildValue("OnnNO", capsule, count, skipped, damage_list(&index->listing.damage), ends_in_members);
    }
    Py_XDECREF(capsule);
    return result;
}

/* Append an image's sidecars to `texts`: all of them, or none if one is too large or cannot be read. */
static bool read_sidecars(TarFile *file, const Sidecars *sidecars, int64_t limit, Buffer *texts) {
    size_t start = texts->size;
    for (int i = 0; i < sidecars->count; i++) {
        int64_t offset = sidecars->items[i].offset, size = sidecars->items[i].size;
        bool fits = size >= 0 && size <= limit && size <= file->size - offset && buffer_reserve(texts, size);
        if (!fits || tar_read(file, offset, size, texts->data + texts->size) < size) {
            texts->size = start;
            return false;
        }
        texts->size += size;
    }
    return true;
}

static PyObject *decoded(const char *text, size_t size) { return PyUnicode_DecodeUTF8(text, size, "backslashreplace"); }

/* A dict from each sidecar's extension to its text, taken from `texts` at `*at`. Without `texts`, to its range. */
static PyObject *sidecar_dict(const Sidecars *sidecars, PyObject *const *keys, const Buffer *texts, size_t *at) {
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < sidecars->count; i++) {
        const struct Sidecar *sidecar = &sidecars->items[i];
        PyObject *value;
        if (texts) {
            const char *text = texts->data + *at;
            size_t mark = sidecar->size >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;
            value = decoded(text + mark, sidecar->size - mark);
            *at += sidecar->size;
        } else {
            value = Py_BuildValue("LL", (long long)sidecar->offset, (long long)sidecar->size);
        }
        if (!value || PyDict_SetItem(dict, keys[sidecar->kind], value) < 0) Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *image_id(const Index *index, const Member *member, PyObject *prefix) {
    PyObject *name = decoded(index->listing.names.data + member->name_at, member->name_size);
    PyObject *id = name ? PyUnicode_Concat(prefix, name) : NULL;
    Py_XDECREF(name);
    return id;
}

static PyObject *image_range(const Index *index, const Member *member) {
    PyObject *range = Py_BuildValue("iLL", index->descriptor, (long long)member->offset, (long long)member->size);
    if (range) PyObject_GC_UnTrack(range);
    return range;
}

static PyObject *read_images(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *prefix;
    Py_ssize_t first, count = 0;
    long long limit;
    if (!PyArg_ParseTuple(arguments, "OnUL", &capsule, &first, &prefix, &limit)) return NULL;
    const Index *index = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    if (!index) return NULL;
    Py_ssize_t total = index->images.size / sizeof(Image);
    if (first < 0 || first >= total) return PyErr_Format(PyExc_IndexError, "the shard has no image %zd", first);
    const Image *images = (Image *)index->images.data + first;

    Buffer texts = {0};
    bool is_read[CHUNK_IMAGES];
    Py_BEGIN_ALLOW_THREADS
    TarFile file = {.descriptor = index->descriptor, .size = index->file_size};
    for (; count < total - first && count < CHUNK_IMAGES && texts.size < CHUNK_BYTES; count++)
        is_read[count] = read_sidecars(&file, &images[count].sidecars, limit, &texts);
    Py_END_ALLOW_THREADS

    PyObject *ids = PyList_New(count), *ranges = PyList_New(count), *metadata = PyList_New(count);
    PyObject *unread = PyList_New(0), *keys[SIDECAR_KINDS];
    bool is_sound = ids && ranges && metadata && unread;
    for (int kind = 0; kind < SIDECAR_KINDS; kind++)
        is_sound &= (keys[kind] = PyUnicode_InternFromString(SIDECAR_EXTENSIONS[kind])) != NULL;
    size_t text_at = 0;
    for (Py_ssize_t i = 0; is_sound && i < count; i++) {
        is_sound = put(ids, i, image_id(index, &images[i].member, prefix)) &&
                   put(ranges, i, image_range(index, &images[i].member)) &&
                   put(metadata, i, sidecar_dict(&images[i].sidecars, keys, is_read[i] ? &texts : NULL, &text_at));
        if (is_sound && !is_read[i]) {
            PyObject *number = PyLong_FromSsize_t(i);
            is_sound = number && !PyList_Append(unread, number);
            Py_XDECREF(number);
        }
    }
    PyObject *result = is_sound ? PyTuple_Pack(4, ids, ranges, metadata, unread) : NULL;
    PyObject *owned[] = {ids, ranges, metadata, unread, keys[0], keys[1], keys[2]};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) Py_XDECREF(owned[i]);
    free(texts.data);
    return result;
}

static PyObject *list_sidecars(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *prefix;
    if (!PyArg_ParseTuple(arguments, "OU", &capsule, &prefix)) return NULL;
    const Index *index = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    if (!index) return NULL;
    const Member *members = (Member *)index->listing.members.data;
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < index->listing.members.size / sizeof(Member); i++) {
        const Member *member = &members[i];
        if (sidecar_kind(index->listing.names.data + member->name_at, member->name_size) < 0) continue;
        PyObject *id = image_id(index, member, prefix);
        PyObject *entry = id ? Py_BuildValue("NLL", id, (long long)member->offset, (long long)member->size) : NULL;
        if (!entry || PyList_Append(list, entry) < 0) Py_CLEAR(list);
        Py_XDECREF(entry);
    }
    return list;
}

/* In columns.c. */
PyObject *split_bytes(PyObject *module, PyObject *arguments);
PyObject *build_objects(PyObject *module, PyObject *arguments);

PyMethodDef shard_functions[] = {
    {"index_shard", index_shard, METH_VARARGS,
     "index_shard(descriptor, start, end, extensions, sniff, head_bytes, stop)\n"
     "-> (index, images, skipped, damage, ends_in_members)\n\n"
     "Index the plain tar file in that range of a file. The result is incomplete if `stop[0]` was set meanwhile."},
    {"read_images", read_images, METH_VARARGS,
     "read_images(index, first, id_prefix, sidecar_limit) -> (ids, ranges, metadata, unread)\n\n"
     "Give a chunk of images in columns. In the rows `unread`, each sidecar has (offset, size) in place of its text."},
    {"list_sidecars", list_sidecars, METH_VARARGS,
     "list_sidecars(index, id_prefix) -> [(id, offset, size)]\n\n"
     "List every sidecar, whether or not it belongs to an image."},
    {"split_bytes", split_bytes, METH_VARARGS,
     "split_bytes(data, offsets, offset_width) -> list[bytes]\n\n"
     "Cut the buffers of an Arrow binary array into its values, copying with the interpreter lock released."},
    {"build_objects", build_objects, METH_VARARGS,
     "build_objects(kind, count, columns) -> list\n\n"
     "Make instances of a class with slots from a dict of lists. The garbage collector does not track them."},
    {0},
};

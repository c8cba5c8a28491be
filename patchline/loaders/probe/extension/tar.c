/* Parse ustar, GNU and PAX headers as Python's tarfile does. After an invalid header, search on block by block. */
#include "tar.h"

#include <errno.h>
#include <unistd.h>

enum { BLOCK = 512 };
/* The offsets of a header's fields. */
enum { MODE = 100, USER = 108, GROUP = 116, SIZE = 124, TIME = 136, CHECKSUM = 148, TYPE = 156, LINK = 157 };
enum { MAJOR = 329, MINOR = 337, PREFIX = 345 };
enum { SPARSE_MAP = 386, SPARSE_CONTINUES = 482, SPARSE_SIZE = 483, MAP_CONTINUES = 504 };
/* A member's headers, with their long names and PAX records, are damage if they take more bytes or pieces than this.
 * sources/tar_fallback.py has the same limits. */
enum { MAX_HEADER_BYTES = 1 << 20, MAX_HEADER_PIECES = 128 };
/* Stated numbers are clamped to this, so that sums of offsets and sizes cannot overflow. */
static const int64_t LARGEST = (int64_t)1 << 54;

typedef struct {
    const char *data; /* NULL if the text is absent */
    size_t size;
} Text;

/* What extension headers say in place of the member's own header. */
typedef struct {
    Text name, link;
    int64_t size;
    bool has_size, size_is_stored; /* The size of a sparse file is not the number of bytes stored. */
    bool sparse_major_is_1, sparse_minor_is_0;
} Overrides;

/* One member's headers while they are read. Texts point into `bytes`, which holds MAX_HEADER_BYTES. */
typedef struct {
    TarFile *file;
    char *bytes;
    int64_t at, used, pieces;
} Headers;

typedef struct {
    char type;
    Text name, link;
    int64_t offset, size, next_at;
    char joined_name[155 + 1 + 100];
} Entry;

static int64_t read_fully(TarFile *file, int64_t at, int64_t size, char *target) {
    int64_t done = 0;
    while (done < size) {
        ssize_t got = pread(file->descriptor, target + done, size - done, at + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0 && !file->error) file->error = errno;
        if (got <= 0) break;
        done += got;
    }
    return done;
}

int64_t tar_read(TarFile *file, int64_t at, int64_t size, char *target) {
    if (at < 0 || at >= file->size || size <= 0) return 0;
    if (size > file->size - at) size = file->size - at;
    if (size > WINDOW_BYTES) return read_fully(file, at, size, target);
    if (at < file->window_at || at + size > file->window_at + file->window_size) {
        file->window_at = at;
        file->window_size = read_fully(file, at, WINDOW_BYTES, file->window);
        if (size > file->window_size) size = file->window_size;
    }
    memcpy(target, file->window + (at - file->window_at), size);
    return size;
}

/* Round up to whole blocks. */
static int64_t padded(int64_t size) { return (size + BLOCK - 1) & -(int64_t)BLOCK; }

static int64_t clamped(int64_t number) { return number > LARGEST ? LARGEST : number < -LARGEST ? -LARGEST : number; }

static Text until_null(const char *field, size_t size) { return (Text){field, strnlen(field, size)}; }

static bool equals(Text text, const char *word) {
    return text.size == strlen(word) && !memcmp(text.data, word, text.size);
}

static bool is_one_of(char type, const char *types) { return type && strchr(types, type); }

static bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

/* Parse a signed number with spaces around it. A blank text is 0. */
static bool parse_digits(Text text, int base, int64_t *number) {
    const char *at = text.data, *end = at + text.size;
    while (at < end && is_space(*at)) at++;
    while (at < end && is_space(end[-1])) end--;
    bool is_negative = at < end && *at == '-';
    if (end - at > 1 && (is_negative || *at == '+')) at++;
    for (*number = 0; at < end; at++) {
        if (*at < '0' || *at >= '0' + base) return false;
        *number = clamped(*number * base + (*at - '0'));
    }
    if (is_negative) *number = -*number;
    return true;
}

/* Parse a decimal number, which must not be blank. */
static bool parse_decimal(Text text, int64_t *number) {
    while (text.size && is_space(text.data[text.size - 1])) text.size--;
    return text.size && parse_digits(text, 10, number);
}

/* Whether a text is decimal numbers with commas between them. */
static bool is_number_list(Text text) {
    int64_t unused;
    for (const char *comma; (comma = memchr(text.data, ',', text.size));) {
        if (!parse_decimal((Text){text.data, comma - text.data}, &unused)) return false;
        text = (Text){comma + 1, text.size - (comma + 1 - text.data)};
    }
    return parse_decimal(text, &unused);
}

/* Parse a header's number, which is octal text or, after a marker byte, base 256. */
static bool parse_field(const char *field, int size, int64_t *number) {
    uint8_t marker = field[0];
    if (marker != 0x80 && marker != 0xff) return parse_digits(until_null(field, size), 8, number);
    *number = marker == 0xff ? -1 : 0;
    for (int i = 1; i < size; i++) *number = clamped(*number * 256 + (uint8_t)field[i]);
    return true;
}

/* Check a header's checksum and numbers, and give the size that it states. */
static bool is_valid(const char *header, int64_t *size) {
    static const int SHORT_FIELDS[] = {MODE, USER, GROUP, MAJOR, MINOR};
    int64_t stated, unused;
    if (!parse_field(header + CHECKSUM, 8, &stated)) return false;
    int sum = 0, high_bytes = 0;
    for (int i = 0; i < BLOCK; i++) {
        sum += (uint8_t)header[i];
        high_bytes += (uint8_t)header[i] >> 7;
    }
    for (int i = CHECKSUM; i < TYPE; i++) {
        sum += ' ' - (uint8_t)header[i];
        high_bytes -= (uint8_t)header[i] >> 7;
    }
    if (stated != sum && stated != sum - 256 * high_bytes) return false; /* Some writers add signed bytes. */
    for (int i = 0; i < 5; i++)
        if (!parse_field(header + SHORT_FIELDS[i], 8, &unused)) return false;
    return parse_field(header + TIME, 12, &unused) && parse_field(header + SIZE, 12, size);
}

/* Read the next piece of a member's headers. NULL if the file ends first, or a limit is passed. */
static const char *read_piece(Headers *headers, int64_t size) {
    if (size < 0 || size > MAX_HEADER_BYTES - headers->used || ++headers->pieces > MAX_HEADER_PIECES) return NULL;
    char *piece = headers->bytes + headers->used;
    if (tar_read(headers->file, headers->at, size, piece) < size) return NULL;
    headers->at += size;
    headers->used += size;
    return piece;
}

/* Take in one PAX record. False if it makes the header invalid. */
static bool apply_record(Text key, Text value, Overrides *overrides) {
    if (equals(key, "path") || equals(key, "GNU.sparse.name")) {
        while (value.size && value.data[value.size - 1] == '/') value.size--;
        overrides->name = value;
    } else if (equals(key, "linkpath")) {
        overrides->link = value;
    } else if (equals(key, "size") || equals(key, "GNU.sparse.size") || equals(key, "GNU.sparse.realsize")) {
        bool is_number = parse_decimal(value, &overrides->size);
        if (!is_number && !equals(key, "size")) return false;
        if (!is_number) overrides->size = 0;
        overrides->has_size = true;
        overrides->size_is_stored |= equals(key, "size");
    } else if (equals(key, "GNU.sparse.major")) {
        overrides->sparse_major_is_1 = equals(value, "1");
    } else if (equals(key, "GNU.sparse.minor")) {
        overrides->sparse_minor_is_0 = equals(value, "0");
    } else if (equals(key, "GNU.sparse.map")) {
        return is_number_list(value);
    }
    return true;
}

/* Parse PAX records, "<length> <key>=<value>\n", up to the first text that is not one. */
static bool parse_records(const char *records, int64_t size, Overrides *overrides) {
    int64_t equals_at = -1;
    for (int64_t at = 0, length; at < size; at += length) {
        int64_t key_at = at;
        for (length = 0; key_at < size && records[key_at] >= '0' && records[key_at] <= '9'; key_at++)
            length = clamped(10 * length + records[key_at] - '0');
        if (key_at == at || key_at == size || records[key_at++] != ' ') break;
        if (equals_at < key_at) {
            const char *found = memchr(records + key_at, '=', size - key_at);
            if (!found) break;
            equals_at = found - records;
        }
        if (equals_at == key_at) break;
        if (!length) return false;
        int64_t end = at + length - 1 < size ? at + length - 1 : size;
        Text key = {records + key_at, equals_at - key_at};
        Text value = {records + equals_at + 1, end > equals_at ? end - equals_at - 1 : 0};
        if (!apply_record(key, value, overrides)) return false;
    }
    return true;
}

/* Take from `later` what `chosen` lacks: of two extension headers, the first wins. */
static void merge(Overrides *chosen, const Overrides *later) {
    if (!chosen->name.data) chosen->name = later->name;
    if (!chosen->link.data) chosen->link = later->link;
    if (!chosen->has_size) chosen->size = later->size;
    chosen->has_size |= later->has_size;
    chosen->size_is_stored |= later->size_is_stored;
    chosen->sparse_major_is_1 |= later->sparse_major_is_1;
    chosen->sparse_minor_is_0 |= later->sparse_minor_is_0;
}

/* Pass over the map before a PAX 1.0 sparse file: a line with a count, then two lines for each region. */
static bool skip_sparse_map(Headers *headers) {
    const char *line = read_piece(headers, BLOCK); /* Later blocks follow this one in memory. */
    if (!line || !memchr(line, '\n', BLOCK)) return false;
    for (int64_t done = 0, regions = 0, number; done == 0 || done <= 2 * regions; done++) {
        const char *end = memchr(line, '\n', headers->bytes + headers->used - line);
        if (!end && read_piece(headers, BLOCK)) end = memchr(line, '\n', headers->bytes + headers->used - line);
        if (!end || !parse_decimal((Text){line, end - line}, &number)) return false;
        if (done == 0) regions = number;
        line = end + 1;
    }
    return true;
}

static bool are_numbers(const char *fields, int count) {
    int64_t unused;
    for (int i = 0; i < count; i++)
        if (!parse_field(fields + 12 * i, 12, &unused)) return false;
    return true;
}

/* Check the map in a GNU sparse header, and pass over the blocks in which it continues. */
static bool skip_sparse_blocks(Headers *headers, const char *header) {
    if (!are_numbers(header + SPARSE_MAP, 2 * 4)) return false;
    for (bool continues = header[SPARSE_CONTINUES]; continues;) {
        const char *block = read_piece(headers, BLOCK);
        if (!block || !are_numbers(block, 2 * 21)) return false;
        continues = block[MAP_CONTINUES];
    }
    return true;
}

static bool is_regular(char type) { return !type || is_one_of(type, "07S"); }

/* Links, devices, folders and pipes have no content, whatever size they state. */
static int64_t stored_bytes(const Entry *entry) { return is_one_of(entry->type, "123456") ? 0 : padded(entry->size); }

/* Read extension headers up to the member's own header, which is returned. NULL if any is invalid. */
static const char *read_extensions(Headers *headers, Overrides *chosen, int64_t *size) {
    Overrides global = {0}; /* It reaches only the next member, so that each member can be parsed by itself. */
    for (;;) {
        const char *header = read_piece(headers, BLOCK);
        if (!header || !is_valid(header, size)) return NULL;
        char type = header[TYPE];
        if (!is_one_of(type, "LKxXg")) {
            global.size_is_stored = false;
            merge(chosen, &global);
            return header;
        }
        const char *content = read_piece(headers, padded(*size));
        if (!content) return NULL;
        Overrides own = is_one_of(type, "LK") ? (Overrides){0} : global;
        if (type == 'L') own.name = until_null(content, padded(*size));
        else if (type == 'K') own.link = until_null(content, padded(*size));
        else if (!parse_records(content, padded(*size), &own)) return NULL;
        if (type == 'g') global = own;
        else merge(chosen, &own);
    }
}

static void read_names(const char *header, Entry *entry) {
    Text name = until_null(header, 100), prefix = until_null(header + PREFIX, 155);
    if (!entry->type && name.size && name.data[name.size - 1] == '/') entry->type = '5'; /* an old-style folder */
    if (prefix.size && entry->type != 'S') {
        memcpy(entry->joined_name, prefix.data, prefix.size);
        entry->joined_name[prefix.size] = '/';
        memcpy(entry->joined_name + prefix.size + 1, name.data, name.size);
        name = (Text){entry->joined_name, prefix.size + 1 + name.size};
    }
    entry->name = name;
    entry->link = until_null(header + LINK, 100);
}

/* Parse the member whose first header is at `at`. False if there is no valid one. */
static bool read_entry(TarFile *file, char *scratch, int64_t at, Entry *entry) {
    Headers headers = {.file = file, .bytes = scratch, .at = at};
    Overrides overrides = {0};
    const char *header = read_extensions(&headers, &overrides, &entry->size);
    if (!header) return false;
    entry->type = header[TYPE];
    read_names(header, entry);
    if (entry->type == 'S' && !skip_sparse_blocks(&headers, header)) return false;
    entry->next_at = headers.at + stored_bytes(entry);
    if (entry->type == 'S' && !parse_field(header + SPARSE_SIZE, 12, &entry->size)) return false;
    if (overrides.sparse_major_is_1 && overrides.sparse_minor_is_0 && !skip_sparse_map(&headers)) return false;
    entry->offset = headers.at;

    if (overrides.name.data) entry->name = overrides.name;
    if (overrides.link.data) entry->link = overrides.link;
    if (overrides.has_size) entry->size = overrides.size;
    if (overrides.size_is_stored) entry->next_at = entry->offset + stored_bytes(entry);
    return entry->next_at > at;
}

static Text without_dot_slash(Text name) {
    return name.size >= 2 && !memcmp(name.data, "./", 2) ? (Text){name.data + 2, name.size - 2} : name;
}

/* The members by name, for hard links. Most shards have none, so the table is brought up to date only for a link. */
typedef struct {
    NameTable table;
    size_t members;
} LinkTargets;

/* Add a regular member, or a hard link to an earlier one, and ignore other entries. False if memory runs out. */
static bool add_entry(Listing *listing, LinkTargets *targets, const Entry *entry) {
    Member member = {.offset = entry->offset, .size = entry->size};
    if (entry->type == '1') {
        const Member *members = (Member *)listing->members.data;
        for (; targets->members < listing->members.size / sizeof(Member); targets->members++) {
            const Member *earlier = &members[targets->members];
            if (!table_set(&targets->table, &listing->names, earlier->name_at, earlier->name_size, targets->members))
                return false;
        }
        Text link = without_dot_slash(entry->link);
        int64_t target = table_get(&targets->table, &listing->names, link.data, link.size);
        if (target < 0) return true;
        member = members[target];
    } else if (!is_regular(entry->type)) {
        return true;
    }
    Text name = without_dot_slash(entry->name);
    member.name_at = listing->names.size;
    member.name_size = name.size;
    return buffer_append(&listing->names, name.data, name.size) &&
           buffer_append(&listing->members, &member, sizeof member);
}

static bool is_blank(TarFile *file, int64_t at) {
    static const char ZEROS[BLOCK];
    char block[BLOCK];
    int64_t size = tar_read(file, at, BLOCK, block);
    return !memcmp(block, ZEROS, size);
}

void tar_list(TarFile *file, Listing *listing, const volatile char *stop) {
    char *scratch = malloc(MAX_HEADER_BYTES);
    LinkTargets targets = {0};
    bool has_memory = scratch, in_damage = false;
    listing->ends_in_members = true;
    for (int64_t at = file->start; at < file->size && has_memory && !file->error && !*stop;) {
        Entry entry;
        listing->ends_in_members = read_entry(file, scratch, at, &entry);
        if (listing->ends_in_members) {
            has_memory = add_entry(listing, &targets, &entry);
            in_damage = false;
            at = entry.next_at;
            continue;
        }
        if (!in_damage && !is_blank(file, at)) {
            has_memory = buffer_append(&listing->damage, &at, sizeof at);
            in_damage = true;
        }
        at += BLOCK;
    }
    if (!has_memory) file->error = ENOMEM;
    free(targets.table.slots);
    free(scratch);
}

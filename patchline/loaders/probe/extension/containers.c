/* The growing array and the hash table of tar.h. */
#include "tar.h"

bool buffer_reserve(Buffer *buffer, size_t more) {
    if (buffer->data && more <= buffer->capacity - buffer->size) return true;
    size_t capacity = 2 * buffer->size + more + 256;
    char *data = realloc(buffer->data, capacity);
    if (!data) return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

bool buffer_append(Buffer *buffer, const void *data, size_t size) {
    if (!buffer_reserve(buffer, size)) return false;
    if (size) memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
    return true;
}

/* FNV-1a, folded so that the low bits depend on every byte. It is never 0. */
static uint64_t hash_of(const char *name, size_t size) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++) hash = (hash ^ (uint8_t)name[i]) * 0x100000001b3;
    return (hash ^ hash >> 32) | 1ull << 63;
}

/* The slot that holds the name, or else the free slot where it belongs. The table is never more than half full. */
static struct NameSlot *find(const NameTable *table, const Buffer *names, const char *name, size_t size, uint64_t hash) {
    for (size_t i = hash;; i++) {
        struct NameSlot *slot = &table->slots[i & (table->capacity - 1)];
        if (!slot->hash) return slot;
        if (slot->hash == hash && slot->size == size && !memcmp(names->data + slot->at, name, size)) return slot;
    }
}

static bool grow(NameTable *table, const Buffer *names) {
    NameTable larger = {.count = table->count, .capacity = table->capacity ? 4 * table->capacity : 256};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots) return false;
    for (size_t i = 0; i < table->capacity; i++) {
        struct NameSlot *slot = &table->slots[i];
        if (slot->hash) *find(&larger, names, names->data + slot->at, slot->size, slot->hash) = *slot;
    }
    free(table->slots);
    *table = larger;
    return true;
}

int64_t table_get(const NameTable *table, const Buffer *names, const char *name, size_t size) {
    if (!table->count) return -1;
    struct NameSlot *slot = find(table, names, name, size, hash_of(name, size));
    return slot->hash ? slot->value : -1;
}

bool table_set(NameTable *table, const Buffer *names, size_t at, size_t size, int64_t value) {
    if (2 * table->count >= table->capacity && !grow(table, names)) return false;
    uint64_t hash = hash_of(names->data + at, size);
    struct NameSlot *slot = find(table, names, names->data + at, size, hash);
    table->count += !slot->hash;
    *slot = (struct NameSlot){at, size, hash, value};
    return true;
}

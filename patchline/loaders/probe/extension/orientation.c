/* A JPEG's orientation. Where Pillow might read the metadata differently, the file is marked odd and left to Pillow. */
#include "headers.h"

enum { ORIENTATION_TAG = 0x0112, SHORT = 3, ENTRY_BYTES = 12 };

/* Whether XMP text mentions any orientation but 1, as an attribute or as an element. */
static bool xmp_turns(const uint8_t *start, const uint8_t *end) {
    for (const uint8_t *at = start; (at = memmem(at, end - at, "tiff:Orientation", 16)); at += 16) {
        if (end - at < 20) return true;
        bool is_one = !memcmp(at + 16, "=\"1\"", 4) || !memcmp(at + 16, ">1</", 4);
        bool is_closing_tag = at > start && at[-1] == '/' && at[16] == '>' && (at[17] < '0' || at[17] > '9');
        if (!is_one && !is_closing_tag) return true;
    }
    return false;
}

static int64_t value_bytes(uint32_t type, uint32_t count) {
    static const uint8_t BY_TYPE[] = {8, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
    return (int64_t)count * (type < sizeof BY_TYPE ? BY_TYPE[type] : 8);
}

/* The orientation in an EXIF block's first directory: 0 if it has none, and -1 if it is oddly stored. */
static int exif_orientation(const uint8_t *tiff, int length) {
    if (length < 8 || (memcmp(tiff, "II*\0", 4) && memcmp(tiff, "MM\0*", 4))) return -1;
    bool big = tiff[0] == 'M', is_cut_off = false;
    int64_t first = (int64_t)read_number(tiff + 4, 4, big) + 2;
    if (first > length) return -1;
    int64_t end = first + ENTRY_BYTES * read_number(tiff + first - 2, 2, big);
    if (end > length) return -1;
    int orientation = 0;
    for (const uint8_t *entry = tiff + first; entry < tiff + end; entry += ENTRY_BYTES) {
        uint32_t type = read_number(entry + 2, 2, big), count = read_number(entry + 4, 4, big);
        if (read_number(entry, 2, big) == ORIENTATION_TAG) {
            if (orientation || is_cut_off || type != SHORT || count != 1) return -1;
            uint32_t value = read_number(entry + 8, 2, big);
            orientation = value >= 1 && value <= 8 ? value : 1;
        }
        /* Pillow gives up at a value that lies outside the block, and so misses an orientation after it. */
        int64_t bytes = value_bytes(type, count);
        is_cut_off |= bytes > 4 && read_number(entry + 8, 4, big) + bytes > length;
    }
    return orientation;
}

void add_app1_segment(Orientation *found, const uint8_t *body, int length) {
    if (length >= 6 && !memcmp(body, "Exif\0\0", 6)) {
        found->from_exif = exif_orientation(body + 6, length - 6);
        found->is_odd |= found->from_exif < 0 || ++found->exif_segments > 1;
    } else {
        found->xmp_turns |= xmp_turns(body, body + length);
    }
}

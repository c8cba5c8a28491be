/* What the probe finds in one file. chunk.py has the same fields and numbers, as HEADER, Route and Flaw. */
#include "extension.h"

typedef enum { PILLOW, FULL_CHROMA, SUBSAMPLED, HYBRID } Route;
typedef enum { SOUND, NO_END, STRAY_MARKER, TOO_DEEP } Flaw;

typedef struct {
    int64_t route;
    int64_t height, width; /* as stored, and zero where only Pillow can tell */
    int64_t orientation;   /* EXIF's. On the route PILLOW, the decoder finds it instead. */
    int64_t flaw, flaw_at;
} Header;

void probe_jpeg(const uint8_t *data, int64_t size, Header *header);

/* The orientation that Pillow would take from a JPEG's APP1 segments. */
typedef struct {
    int exif_segments;
    int from_exif; /* zero if EXIF has none */
    bool xmp_turns, is_odd;
} Orientation;

void add_app1_segment(Orientation *found, const uint8_t *body, int length);

static inline uint32_t read_number(const uint8_t *at, int bytes, bool is_big_endian) {
    uint32_t number = 0;
    for (int i = 0; i < bytes; i++) number = number << 8 | at[is_big_endian ? i : bytes - 1 - i];
    return number;
}

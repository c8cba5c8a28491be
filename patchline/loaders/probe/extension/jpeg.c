/* A JPEG's size, its damage, and whether DALI decodes it as Pillow would. Such a file is called ordinary here.
 *
 * Decoders turn a cut or corrupted scan into grey or garbage without an error, so the scans' markers are checked too.
 */
#include "headers.h"

enum { SOF0 = 0xC0, SOF2 = 0xC2, DHT = 0xC4, RST0 = 0xD0, EOI = 0xD9, SOS = 0xDA, DQT = 0xDB, DNL = 0xDC, DRI = 0xDD };
enum { APP0 = 0xE0, APP1 = 0xE1, APP14 = 0xEE, APP15 = 0xEF, COM = 0xFE };
enum { AC = 0x10, QUANTISATION = 0x20 }; /* With its slot added, this is a table's bit in `Jpeg.tables`. */
enum { MAX_CHANNELS = 3, STRETCH = 64 };

typedef struct {
    const uint8_t *frame; /* the body of the frame header: bits, height, width, channels, then three bytes a channel */
    bool is_ordinary, is_progressive, has_restarts, has_several_scans;
    uint64_t tables;
    int64_t finished_coefficients;
    Orientation orientation;
} Jpeg;

static bool is_note(int marker) { return marker == COM || (marker >= APP0 && marker <= APP15); }

/* False for a malformed table, and for one of 16 bits. */
static bool add_quantisation(Jpeg *jpeg, const uint8_t *body, int length) {
    for (int at = 0; at < length; at += 65) {
        if (body[at] > 3) return false;
        jpeg->tables |= 1ULL << (QUANTISATION + body[at]);
    }
    return length > 0 && length % 65 == 0;
}

/* False for a table that libjpeg would refuse. */
static bool add_huffman(Jpeg *jpeg, const uint8_t *body, int length) {
    for (int at = 0, codes; at < length; at += 17 + codes) {
        int code_space = codes = 0;
        if (at + 17 > length || body[at] & 0xEC) return false;
        for (int bits = 1; bits <= 16; bits++) {
            codes += body[at + bits];
            code_space += body[at + bits] << (16 - bits);
        }
        if (codes > 256 || at + 17 + codes > length || code_space >= 1 << 16) return false;
        for (int code = 0; body[at] < AC && code < codes; code++)
            if (body[at + 17 + code] > 15) return false;
        jpeg->tables |= 1ULL << body[at];
    }
    return length > 0;
}

/* Grey, or YCbCr at 4:4:4, 4:2:2 or 4:2:0. */
static bool is_ordinary_frame(const uint8_t *frame) {
    if (frame[5] == 1) return frame[7] == 0x11;
    if (frame[5] != MAX_CHANNELS) return false;
    bool has_ycbcr_ids = frame[6] <= 1 && frame[9] == frame[6] + 1 && frame[12] == frame[6] + 2;
    bool has_usual_luma = frame[7] == 0x11 || frame[7] == 0x21 || frame[7] == 0x22;
    return has_ycbcr_ids && has_usual_luma && frame[10] == 0x11 && frame[13] == 0x11;
}

static bool has_table(const Jpeg *jpeg, int kind, int slot) { return slot <= 3 && jpeg->tables >> (kind + slot) & 1; }

/* False unless the scan's parameters are legal and its tables are defined. The frame must be ordinary. */
static bool add_scan(Jpeg *jpeg, const uint8_t *scan, int length) {
    if (length < 6 || length != 4 + 2 * scan[0]) return false;
    const uint8_t *frame = jpeg->frame;
    int channels = scan[0], first_channel = scan[1] - frame[6];
    int first = scan[length - 3], last = scan[length - 2], previous = scan[length - 1] >> 4, shift = scan[length - 1] & 15;
    if (first_channel < 0 || first_channel + channels > frame[5]) return false;
    if (jpeg->is_progressive) {
        bool is_band = first == 0 ? last == 0 : first <= last && last < 64 && channels == 1;
        if (!is_band || (previous && previous != shift + 1) || shift > 13) return false;
    } else if (first || last != 63 || previous || shift || channels != frame[5]) {
        return false;
    }
    for (int channel = 0; channel < frame[5]; channel++)
        if (!has_table(jpeg, QUANTISATION, frame[8 + 3 * channel])) return false;
    for (int i = 0; i < channels; i++) {
        int dc = scan[2 + 2 * i] >> 4, ac = scan[2 + 2 * i] & 15;
        if (scan[1 + 2 * i] != scan[1] + i || dc > 3) return false;
        if ((!first && !previous && !has_table(jpeg, 0, dc)) || (last && !has_table(jpeg, AC, ac))) return false;
    }
    if (!shift) jpeg->finished_coefficients += channels * (last - first + 1);
    return true;
}

enum { CUT_SHORT = -1, UNUSUAL = -2 };

/* Reads the segments up to the first scan, and returns where that scan's data starts, CUT_SHORT or UNUSUAL. */
static int64_t read_segments(Jpeg *jpeg, const uint8_t *data, int64_t size) {
    for (int64_t at = 2;;) {
        if (at + 4 > size) return CUT_SHORT;
        const uint8_t *body = data + at + 4;
        int marker = data[at + 1], length = (int)read_number(data + at + 2, 2, true) - 2;
        bool is_frame = marker >= SOF0 && marker <= SOF2;
        bool is_known = is_frame || is_note(marker) || marker == DHT || marker == DQT || marker == DRI || marker == SOS;
        if (data[at] != 0xFF || length < 0 || !is_known) return UNUSUAL;
        at += 4 + length;
        if (at > size) return CUT_SHORT;
        if (is_frame) {
            if (jpeg->frame || length <= 6 || length != 6 + 3 * body[5]) return UNUSUAL;
            jpeg->frame = body;
            jpeg->is_progressive = marker == SOF2;
            jpeg->is_ordinary &= is_ordinary_frame(body);
        } else if (marker == APP1) {
            add_app1_segment(&jpeg->orientation, body, length);
        } else if (marker == APP14 && length >= 5 && !memcmp(body, "Adobe", 5)) {
            jpeg->is_ordinary &= length >= 12 && body[11] == 1; /* Any other transform means that it is not YCbCr. */
        } else if (marker == DHT) {
            jpeg->is_ordinary &= add_huffman(jpeg, body, length);
        } else if (marker == DQT) {
            jpeg->is_ordinary &= add_quantisation(jpeg, body, length);
        } else if (marker == DRI) {
            if (length != 2) return UNUSUAL;
            jpeg->has_restarts = body[0] || body[1];
        } else if (marker == SOS) {
            if (!jpeg->frame || length <= 4 || length != 4 + 2 * body[0]) return UNUSUAL;
            jpeg->has_several_scans = jpeg->is_progressive || body[0] != jpeg->frame[5];
            jpeg->is_ordinary = jpeg->is_ordinary && add_scan(jpeg, body, length);
            return at;
        }
    }
}

/* This has no branches, so that the compiler can test many bytes at once. */
static bool may_hold_marker(const uint8_t *stretch) {
    uint8_t found = 0;
    __builtin_prefetch(stretch + 32 * STRETCH);
    for (int at = 0; at < STRETCH; at++) found |= (stretch[at] == 0xFF) & (stretch[at + 1] != 0);
    return found;
}

/* The offset of the next marker, or `size`. Inside a scan, 0xFF followed by 0 is data, and a run of 0xFF is filler. */
static int64_t next_marker(const uint8_t *data, int64_t at, int64_t size) {
    while (at + 1 < size) {
        while (at + STRETCH < size && !may_hold_marker(data + at)) at += STRETCH;
        for (int64_t end = at + STRETCH; at < end && at + 1 < size; at++)
            if (data[at] == 0xFF && data[at + 1] && data[at + 1] != 0xFF) return at;
    }
    return size;
}

/* Walks from `*at` to the end-of-image marker. With a flaw, `*at` is where the data that can be trusted ends. */
static Flaw check_scans(Jpeg *jpeg, const uint8_t *data, int64_t *at, int64_t size) {
    for (int next_restart = 0; (*at = next_marker(data, *at, size)) < size;) {
        int marker = data[*at + 1];
        if (marker == EOI) return SOUND;
        if (jpeg->has_restarts && marker == RST0 + next_restart) {
            next_restart = (next_restart + 1) % 8;
            *at += 2;
            continue;
        }
        bool is_between_scans = marker == DHT || (marker >= SOS && marker <= DRI);
        if (!is_note(marker) && !(jpeg->has_several_scans && is_between_scans)) return STRAY_MARKER;
        int length = *at + 4 <= size ? (int)read_number(data + *at + 2, 2, true) - 2 : 0;
        int64_t end = *at + 4 + length;
        if (end >= size) return jpeg->has_several_scans ? NO_END : STRAY_MARKER;
        if (length < 0 || (marker != SOS && data[end] != 0xFF)) return STRAY_MARKER;
        const uint8_t *body = data + *at + 4;
        jpeg->is_ordinary = jpeg->is_ordinary && (marker == SOS   ? add_scan(jpeg, body, length)
                                                  : marker == DHT ? add_huffman(jpeg, body, length)
                                                                  : false);
        jpeg->has_restarts |= marker == DRI;
        next_restart = 0;
        *at = end;
    }
    while (!data[*at - 1]) --*at; /* An unfinished download is often filled up with zeros. */
    return NO_END;
}

void probe_jpeg(const uint8_t *data, int64_t size, Header *header) {
    Jpeg jpeg = {.is_ordinary = true};
    int64_t at = read_segments(&jpeg, data, size);
    if (at == CUT_SHORT) header->flaw = NO_END;
    if (at < 0) return;
    if (jpeg.frame[0] != 8) {
        header->flaw = TOO_DEEP;
        return;
    }
    header->height = read_number(jpeg.frame + 1, 2, true);
    header->width = read_number(jpeg.frame + 3, 2, true);
    header->flaw = check_scans(&jpeg, data, &at, size);
    header->flaw_at = at;

    Orientation found = jpeg.orientation;
    bool has_plain_orientation = !found.is_odd && (found.from_exif || !found.xmp_turns);
    bool is_complete = jpeg.finished_coefficients == 64 * jpeg.frame[5]; /* libjpeg smooths an unfinished progression. */
    if (header->flaw || !jpeg.is_ordinary || !is_complete || !has_plain_orientation) return;
    header->route = jpeg.is_progressive ? HYBRID : jpeg.frame[7] == 0x11 ? FULL_CHROMA : SUBSAMPLED;
    header->orientation = found.from_exif ? found.from_exif : 1;
}

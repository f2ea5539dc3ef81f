/* fuzz SEED ROUNDS SECONDS TEXTS FILE...
 *
 * Each round opens one of the files, in most rounds altered and with its checksum made right, and
 * encodes and decodes with it. Every buffer is allocated at its exact size, so the sanitizers see
 * any access past it. TEXTS holds samples, each ended by the byte 0xFF.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "shardfeed_bpe.c"

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "round %ld: failed: %s\n", round_number, #condition), exit(1)

enum { MOST_FILES = 64, MOST_FIELDS = 128, LONGEST_TEXT = 1024, MOST_WORK = 1 << 20 };

typedef struct {
    byte *data;
    size_t size;
} buffer;

typedef struct {
    buffer whole;
    size_t starts[MOST_FIELDS], sizes[MOST_FIELDS], fields;
} file;

static uint64_t random_state;
static long round_number, opened, refused, encoded;

static size_t below(size_t bound) {
    random_state = random_state * UINT64_C(6364136223846793005) + 1442695040888963407;
    return bound ? (size_t)(random_state >> 33) % bound : 0;
}

static buffer copy_of(const byte *data, size_t size) {
    buffer copy = {malloc(size), size};
    if (size) memcpy(copy.data, data, size);
    return copy;
}

static buffer read_whole(const char *path) {
    static byte room[1 << 23];
    FILE *stream = fopen(path, "rb");
    CHECK(stream);
    size_t size = fread(room, 1, sizeof room, stream);
    fclose(stream);
    return copy_of(room, size);
}

/* Most of a file is a few large arrays. To reach the rest, each field is as likely as another. */
static void note(file *f, sf_bpe_array array, size_t item_size) {
    f->starts[f->fields] = (size_t)(array.items - f->whole.data);
    f->sizes[f->fields++] = array.count * item_size;
    CHECK(f->fields < MOST_FIELDS);
}

static void note_classes(file *f, sf_bpe_classes classes) {
    note(f, classes.index, 2);
    note(f, classes.blocks, 1);
}

static void note_step(file *f, const sf_bpe_step *step) {
    const sf_bpe_pattern *pattern = NULL;
    switch (step->kind) {
    case ADDED:
        note(f, step->as.added.starts, 1);
        note(f, step->as.added.nodes, 8);
        note_classes(f, step->as.added.classes);
        break;
    case NORMALIZE:
        note_classes(f, step->as.normalize.classes);
        note(f, step->as.normalize.parts, 8);
        note(f, step->as.normalize.pairs, 8);
        break;
    case PREPEND: note(f, step->as.prepend.text, 1); break;
    case REPLACE:
        note(f, step->as.replace.text, 1);
        pattern = &step->as.replace.pattern;
        break;
    case SPLIT: pattern = &step->as.split.pattern; break;
    }
    if (pattern) {
        note_classes(f, pattern->classes);
        note(f, pattern->moves, 2);
    }
}

static void load(file *f, const char *path) {
    sf_bpe bpe;
    f->whole = read_whole(path);
    CHECK(sf_bpe_open(&bpe, f->whole.data, f->whole.size) == 0);
    note(f, bpe.strings, 1);
    note(f, bpe.tokens, 4);
    note(f, bpe.first_tokens, 4);
    note(f, bpe.byte_ids, 4);
    note(f, bpe.joins, 1);
    note(f, bpe.words.pilots, 2);
    note(f, bpe.words.slots, 8);
    note(f, bpe.merges.pilots, 2);
    note(f, bpe.merges.slots, 8);
    note(f, bpe.merged, 4);
    for (uint32_t i = 0; i < bpe.step_count; i++) note_step(f, &bpe.steps[i]);
}

static void put(buffer b, size_t at, uint32_t value, size_t width) {
    for (size_t i = 0; i < width && at + i < b.size; i++) b.data[at + i] = (byte)(value >> 8 * i);
}

static uint32_t odd_number(uint32_t old) {
    const uint32_t odd[] = {0, 1, 2, 5, 255, 256, 0xFFFF, MASK, INT32_MAX, ~0u, old + 1, old - 1};
    if (below(2)) return odd[below(sizeof odd / sizeof *odd)];
    return below(2) ? old ^ 1u << below(32) : (uint32_t)below((size_t)1 << below(32));
}

static void alter(const file *f, buffer b) {
    size_t field = below(f->fields), start = f->starts[field], size = f->sizes[field];
    size_t width = (size_t)1 << below(3), stride = (size_t)1 << below(4), at, other;
    uint32_t value = odd_number(0);
    switch (below(5)) {
    case 0: /* the array's count, or a number on either side of it */
        at = below(2) ? start - 4 * (1 + below(6)) : (start + size + 3) / 4 * 4 + 4 * below(3);
        if (at + 4 <= b.size) put(b, at, odd_number(load32(b.data + at)), 4);
        break;
    case 1: /* one item */
        at = start + below(below(2) || size < 256 ? size : 256) / width * width;
        if (at + 4 <= b.size) put(b, at, odd_number(load32(b.data + at)), width);
        break;
    case 2: /* the same part of every item, so that a text is sure to meet it */
        for (at = below(stride); at + width <= size; at += stride) put(b, start + at, value, width);
        break;
    case 3: /* items copied over others, which keeps them within their bounds */
        for (size_t n = below(size / 8 + 2); size >= 8 && n > 0; n--) {
            at = below(size / 8) * 8, other = below(size / 8) * 8;
            memmove(b.data + start + at, b.data + start + other, stride);
        }
        break;
    default: put(b, HEADER_SIZE + below(b.size - HEADER_SIZE), value, 1);
    }
}

static buffer some_text(buffer samples) {
    byte text[LONGEST_TEXT];
    size_t size = 0, at = below(samples.size);
    while (at > 0 && samples.data[at - 1] != 0xFF) at--;
    while (size < sizeof text && samples.data[at] != 0xFF) text[size++] = samples.data[at++];
    if (below(4) == 0) size = below(size + 1);
    if (below(4) == 0 && size) text[below(size)] = (byte)below(256);
    return copy_of(text, size);
}

/* The work area begins at any alignment, and ends where its allocation does. */
static ptrdiff_t encode_in(const sf_bpe *bpe, buffer text, uint32_t *ids, size_t capacity,
                           size_t work_size, unsigned flags) {
    size_t shift = below(8);
    byte *work = malloc(shift + work_size);
    ptrdiff_t count = sf_bpe_encode(bpe, (char *)text.data, text.size, ids, capacity, work + shift,
                                    work_size, flags);
    free(work);
    return count;
}

static void try_decoding(const sf_bpe *bpe, const uint32_t *ids, size_t count, unsigned flags) {
    size_t capacity = below(16 * count + 2);
    char *text = malloc(capacity);
    ptrdiff_t size = sf_bpe_decode(bpe, ids, count, text, capacity, flags);
    CHECK(size < 0 ? size == SF_BPE_NO_ROOM || size == SF_BPE_BAD_ID : (size_t)size <= capacity);
    free(text);
}

static void try_any_ids(const sf_bpe *bpe) {
    size_t count = below(20);
    uint32_t *ids = malloc(count * sizeof *ids);
    for (size_t i = 0; i < count; i++) {
        const char *bytes;
        ids[i] = below(30) ? (uint32_t)below(bpe->token_count) : odd_number(bpe->token_count);
        ptrdiff_t size = sf_bpe_token(bpe, ids[i], &bytes);
        CHECK(size == SF_BPE_BAD_ID || (size >= 0 && ids[i] < bpe->token_count));
        if (size > 0) free(copy_of((const byte *)bytes, (size_t)size).data);
    }
    try_decoding(bpe, ids, count, (unsigned)below(16));
    free(ids);
}

static void try_text(const sf_bpe *bpe, buffer text, int is_sound) {
    static uint32_t ids[16 * LONGEST_TEXT];
    unsigned flags = below(2) ? 0 : (unsigned)below(16);
    size_t enough = sf_bpe_work_size(bpe, text.size);
    size_t work_size = enough < MOST_WORK ? enough : MOST_WORK;
    ptrdiff_t count = encode_in(bpe, text, ids, sizeof ids / sizeof *ids, work_size, flags);
    CHECK(count != SF_BPE_NO_WORK || !is_sound || work_size < enough);
    if (count < 0) return;
    encoded++;
    for (ptrdiff_t i = 0; i < count; i++) CHECK(ids[i] < bpe->token_count);
    try_decoding(bpe, ids, (size_t)count, flags);

    /* With less of either room: the same ids, or the right error. */
    size_t capacity = below(2) ? (size_t)count : below((size_t)count + 1);
    size_t less_work = below(2) ? work_size : below(below(2) ? 4 * text.size + 16 : work_size);
    uint32_t *again = malloc(capacity * sizeof *again);
    ptrdiff_t second = encode_in(bpe, text, again, capacity, less_work, flags);
    if (second == SF_BPE_NO_WORK) {
        CHECK(less_work < work_size);
    } else if (capacity < (size_t)count) {
        CHECK(second == SF_BPE_NO_ROOM);
    } else {
        CHECK(second == count && (count == 0 || !memcmp(ids, again, capacity * sizeof *ids)));
    }
    free(again);
}

static void one_round(const file *f, buffer samples) {
    int is_sound = below(8) == 0;
    buffer b = copy_of(f->whole.data, f->whole.size);
    sf_bpe bpe;
    for (size_t n = is_sound ? 0 : 1 + below(3); n > 0; n--) alter(f, b);
    if (!is_sound && below(16) == 0) {
        size_t size = below(2) ? below(b.size) : f->starts[below(f->fields)] - below(5);
        buffer cut = copy_of(b.data, size);
        free(b.data);
        b = cut;
    }
    if (b.size >= HEADER_SIZE) put(b, 8, checksum(b.data + HEADER_SIZE, b.data + b.size), 4);
    int result = sf_bpe_open(&bpe, b.data, b.size);
    CHECK(result == 0 || (!is_sound && (result == SF_BPE_BAD_FILE || result == SF_BPE_NEWER_FILE)));
    ++*(result == 0 ? &opened : &refused);
    if (result) CHECK(sf_bpe_encode(&bpe, "a", 1, NULL, 0, NULL, 0, 0) == SF_BPE_BAD_FILE);
    for (int n = result ? 0 : is_sound ? 60 : 12; n > 0; n--) {
        buffer text = some_text(samples);
        try_text(&bpe, text, is_sound);
        try_any_ids(&bpe);
        free(text.data);
    }
    free(b.data);
}

int main(int argc, char **argv) {
    static file files[MOST_FILES];
    CHECK(argc > 5 && argc - 5 <= MOST_FILES);
    random_state = strtoull(argv[1], NULL, 10);
    long rounds = atol(argv[2]);
    time_t deadline = time(NULL) + atol(argv[3]);
    buffer samples = read_whole(argv[4]);
    for (int i = 5; i < argc; i++) load(&files[i - 5], argv[i]);
    for (; round_number < rounds && time(NULL) < deadline; round_number++)
        one_round(&files[below((size_t)argc - 5)], samples);
    free(samples.data);
    printf("{\"opened\": %ld, \"refused\": %ld, \"texts\": %ld}\n", opened, refused, encoded);
    return 0;
}

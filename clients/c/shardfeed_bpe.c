/* The reader of tokenizer.enc.bin. shardfeed's docs/4-reference/encoder-file.md specifies the file.
 *
 * The file lists the tokenizer's steps. Each takes a piece of text, and hands the pieces that it
 * makes of it to the next. After the last, the merges turn each piece into ids.
 *
 * Invariants:
 * - sf_bpe_open has checked every offset, index and id in the file, so nothing else checks them.
 * - No piece is empty. Under a faulty file one may not be UTF-8, which read_char allows for.
 * - The work area is a stack: what a step takes is given back when it returns.
 */
#include "shardfeed_bpe.h"

#if __STDC_HOSTED__
#include <string.h>
#else
void *memcpy(void *to, const void *from, size_t size);
void *memset(void *to, int value, size_t size);
int memcmp(const void *one, const void *other, size_t size);
#endif

typedef unsigned char byte;

enum { VERSION = 1, HEADER_SIZE = 12, BYTE_PAIRS_SIZE = 256 * 256 / 8 };
enum { ADDED = 1, NORMALIZE, PREPEND, REPLACE, SPLIT };

/* Ids and code points take 21 bits. A triple packs two of them under a third number. */
enum { BITS = 21, MASK = (1 << BITS) - 1 };

/* ---- Numbers ------------------------------------------------------------------------------- */

static inline uint32_t load16(const byte *at) { return at[0] | (uint32_t)at[1] << 8; }

static inline uint32_t load32(const byte *at) {
    return at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static inline uint64_t load64(const byte *at) {
    return load32(at) | (uint64_t)load32(at + 4) << 32;
}

static inline uint32_t item16(sf_bpe_array array, size_t i) { return load16(array.items + 2 * i); }
static inline uint32_t item32(sf_bpe_array array, size_t i) { return load32(array.items + 4 * i); }
static inline uint64_t item64(sf_bpe_array array, size_t i) { return load64(array.items + 8 * i); }

/* Returns whether the two bytes at `at` are in a pair set. */
static inline int has_pair(sf_bpe_array pairs, const byte *at) {
    uint32_t pair = load16(at);
    return pairs.items[pair / 8] >> pair % 8 & 1;
}

/* ---- Characters ---------------------------------------------------------------------------- */

enum { NOT_UTF8 = 0xD800 }; /* a surrogate, so no text holds it */

static int is_continuation(byte value) { return (value & 0xC0) == 0x80; }

/* Returns the end of the character at `at`. A byte that begins none is read as NOT_UTF8. */
static const byte *read_char(const byte *at, const byte *end, uint32_t *code) {
    uint32_t lead = *at++, value, lowest;
    ptrdiff_t more, i;
    *code = lead < 0x80 ? lead : NOT_UTF8;
    if (lead < 0xC2 || lead > 0xF4) return at;
    more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
    if (end - at < more) return at;
    value = lead & 0x3Fu >> more;
    for (i = 0; i < more; i++) {
        if (!is_continuation(at[i])) return at;
        value = value << 6 | (at[i] & 0x3F);
    }
    lowest = more == 1 ? 0x80 : more == 2 ? 0x800 : 0x10000;
    if (value < lowest || value > 0x10FFFF || (value >= 0xD800 && value <= 0xDFFF)) return at;
    *code = value;
    return at + more;
}

/* Writes a character as UTF-8, and returns its length. */
static size_t write_char(byte to[4], uint32_t code) {
    size_t more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000), i;
    for (i = more; i > 0; i--, code >>= 6) to[i] = (byte)(0x80 | (code & 0x3F));
    to[0] = (byte)(more ? 0xFF80u >> more | code : code);
    return more + 1;
}

static const byte *previous_char(const byte *start, const byte *at) {
    do at--;
    while (at > start && is_continuation(*at));
    return at;
}

static const byte *skip_ascii(const byte *at, const byte *end) {
    while (end - at >= 8 && !(load64(at) & UINT64_C(0x8080808080808080))) at += 8;
    while (at < end && *at < 0x80) at++;
    return at;
}

static int is_utf8(const byte *at, const byte *end) {
    uint32_t code = 0;
    while (code != NOT_UTF8 && (at = skip_ascii(at, end)) < end) at = read_char(at, end, &code);
    return code != NOT_UTF8;
}

static uint32_t class_of(const sf_bpe_classes *classes, uint32_t code) {
    uint32_t page = code / 256, last = classes->index.count - 1;
    uint32_t block = item16(classes->index, page < last ? page : last);
    return classes->blocks.items[256 * block + code % 256];
}

/* Returns the end of the character at `at`, and gives its class. */
static const byte *read_class(const sf_bpe_classes *classes, const byte *at, const byte *end,
                              uint32_t *class_) {
    uint32_t code;
    at = read_char(at, end, &code);
    *class_ = class_of(classes, code);
    return at;
}

/* ---- One call of sf_bpe_encode ------------------------------------------------------------- */

enum { ALIGNMENT = sizeof(uint64_t) };

typedef struct {
    const sf_bpe *bpe;
    unsigned flags;
    int error;       /* the first error, after which every loop stops */
    int is_at_start; /* whether no added token has come yet */
    uint32_t *ids;
    size_t count, capacity;
    byte *free, *limit; /* the unused work area: text is put at `free`, arrays below `limit` */
} encoder;

static void run(encoder *e, const sf_bpe_step *step, const byte *at, const byte *end);

static void fail(encoder *e, int error) {
    if (!e->error) e->error = error;
}

static inline void emit(encoder *e, uint32_t id) {
    if (e->count < e->capacity) e->ids[e->count++] = id;
    else fail(e, SF_BPE_NO_ROOM);
}

static void append(encoder *e, const byte *text, size_t size) {
    if (size > (size_t)(e->limit - e->free)) {
        fail(e, SF_BPE_NO_WORK);
    } else if (size) {
        memcpy(e->free, text, size);
        e->free += size;
    }
}

/* Runs `step` on the text that was appended since `start`, and gives its room back. */
static void run_appended(encoder *e, const sf_bpe_step *step, byte *start) {
    run(e, step, start, e->free);
    e->free = start;
}

/* Takes aligned room for an array from the work area. Returns NULL if there is too little. */
static inline void *take_array(encoder *e, uint64_t count, uint32_t item_size) {
    uint64_t size = (count * item_size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (count >= UINT32_MAX || size > (size_t)(e->limit - e->free)) {
        fail(e, SF_BPE_NO_WORK);
        return NULL;
    }
    return e->limit -= (size_t)size;
}

/* ---- Looking up words and merges ----------------------------------------------------------- */

enum { WHOLE_ONLY = 1 << BITS, LENGTH_SHIFT = BITS + 1, LONGEST_WORD = 1023 };
#define NO_RANK UINT32_MAX

static inline uint64_t mix(uint64_t value) {
    return (value ^ value >> 32) * UINT64_C(0x9E3779B97F4A7C15);
}

static inline uint32_t scale(uint64_t hash, uint32_t count) {
    return (uint32_t)((hash >> 32) * count >> 32);
}

/* Returns the only slot that can hold a key with this hash, since the table's hash is perfect. */
static inline const byte *slot_of(const sf_bpe_table *table, uint64_t hash) {
    uint32_t pilot = item16(table->pilots, scale(hash, table->pilots.count));
    return table->slots.items + 8 * (size_t)scale(mix(hash + pilot), table->slots.count);
}

/* Loads 1 to 8 bytes as one number. The reads overlap, so that there is no loop. */
static inline uint64_t load_few(const byte *at, size_t size) {
    size_t middle = size / 2, last = size - 1;
    if (size == 8) return load64(at);
    if (size >= 4) return load32(at) | (uint64_t)load32(at + size - 4) * (1u << 8 * (size - 4));
    return at[0] | (uint32_t)at[middle] << 8 * middle | (uint32_t)at[last] << 8 * last;
}

/* Returns the id of a text that encodes to a single one, or SF_BPE_NO_ID.
 * `is_whole` says that the text is a whole piece, and not a fragment of one. */
static inline uint32_t find_word(const sf_bpe *bpe, const byte *at, const byte *end, int is_whole) {
    size_t size = (size_t)(end - at), done;
    uint64_t hash = mix(size), tail;
    const byte *slot, *word;
    uint32_t entry;
    if (size > LONGEST_WORD) return SF_BPE_NO_ID;
    for (done = 0; size - done > 8; done += 8) hash = mix(hash ^ load64(at + done));
    tail = load_few(at + done, size - done);
    slot = slot_of(&bpe->words, mix(hash ^ tail));
    entry = load32(slot + 4);
    if (entry >> LENGTH_SHIFT != size || (entry & WHOLE_ONLY && !is_whole)) return SF_BPE_NO_ID;
    word = bpe->strings.items + load32(slot);
    if (size <= 8 ? load_few(word, size) != tail : memcmp(word, at, size) != 0) return SF_BPE_NO_ID;
    return entry & MASK;
}

static inline uint32_t find_rank(const sf_bpe *bpe, uint32_t left, uint32_t right) {
    uint64_t pair = (uint64_t)left << BITS | right;
    uint64_t slot = load64(slot_of(&bpe->merges, mix(pair)));
    uint32_t is_another = (slot & (((uint64_t)1 << 2 * BITS) - 1)) != pair;
    /* This gives NO_RANK for another pair, without a branch that would often be mispredicted. */
    return (uint32_t)(slot >> 2 * BITS) | (0u - is_another);
}

/* ---- Merging ------------------------------------------------------------------------------- */

/* The symbols of a fragment form a list. Over it stands a tournament tree: leaf `count + i` is the
 * rank of merging symbol i with the next, above i itself, and each other node is the lesser of its
 * two children. So node 1 is the next merge, the leftmost among equals, at a cost of log(count). */
typedef struct {
    uint32_t id, previous, next;
} symbol;

enum { WORK_PER_SYMBOL = sizeof(symbol) + 2 * sizeof(uint64_t) };

static inline uint64_t leaf(uint32_t rank, uint32_t i) { return (uint64_t)rank << 32 | i; }
static inline uint64_t lesser(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline void set_rank(uint64_t *tree, uint32_t count, uint32_t i, uint32_t rank) {
    size_t node = (size_t)count + i;
    uint64_t best = tree[node] = leaf(rank, i);
    for (; node > 1; node /= 2) tree[node / 2] = best = lesser(best, tree[node ^ 1]);
}

/* Returns whether each of these bytes has a token to fall back on. */
static int has_byte_ids(const sf_bpe *bpe, const byte *at, const byte *end) {
    while (at < end && item32(bpe->byte_ids, *at) != SF_BPE_NO_ID) at++;
    return at == end;
}

/* Gives each character its id, and returns the count: at most one for each byte. */
static uint32_t first_symbols(const sf_bpe *bpe, const byte *at, const byte *end, symbol *symbols) {
    uint32_t count = 0, code;
    int owes_unknown = 0; /* as in tokenizers, the unknown id comes after any fallback bytes */
    while (at < end) {
        const byte *next = bpe->byte_level ? at + 1 : read_char(at, end, &code);
        uint32_t id = bpe->byte_level ? item32(bpe->byte_ids, *at) : find_word(bpe, at, next, 0);
        if (id != SF_BPE_NO_ID) {
            if (owes_unknown) symbols[count++].id = bpe->unknown;
            owes_unknown = 0;
            symbols[count++].id = id;
        } else if (has_byte_ids(bpe, at, next)) {
            for (; at < next; at++) symbols[count++].id = item32(bpe->byte_ids, *at);
        } else if (bpe->unknown != SF_BPE_NO_ID) {
            if (owes_unknown && !bpe->fuses_unknown) symbols[count++].id = bpe->unknown;
            owes_unknown = 1;
        }
        at = next;
    }
    if (owes_unknown) symbols[count++].id = bpe->unknown;
    return count;
}

static void merge_symbols(const sf_bpe *bpe, symbol *symbols, uint32_t count, uint64_t *tree) {
    uint32_t i, rank;
    for (i = 0; i < count; i++) {
        symbols[i].previous = i - 1;
        symbols[i].next = i + 1;
        rank = i + 1 < count ? find_rank(bpe, symbols[i].id, symbols[i + 1].id) : NO_RANK;
        tree[(size_t)count + i] = leaf(rank, i);
    }
    for (i = count - 1; i > 0; i--) tree[i] = lesser(tree[2 * (size_t)i], tree[2 * (size_t)i + 1]);

    while ((rank = (uint32_t)(tree[1] >> 32)) != NO_RANK) {
        uint32_t left = (uint32_t)tree[1], right = symbols[left].next;
        uint32_t before = symbols[left].previous, after = symbols[right].next;
        uint32_t id = item32(bpe->merged, rank);
        uint32_t rank_before = left > 0 ? find_rank(bpe, symbols[before].id, id) : NO_RANK;
        uint32_t rank_after = after < count ? find_rank(bpe, id, symbols[after].id) : NO_RANK;
        symbols[left].id = id;
        symbols[left].next = after;
        if (after < count) symbols[after].previous = left;
        set_rank(tree, count, right, NO_RANK);
        set_rank(tree, count, left, rank_after);
        if (left > 0) set_rank(tree, count, before, rank_before);
    }
}

static void merge_fragment(encoder *e, const byte *at, const byte *end) {
    byte *limit = e->limit;
    size_t size = (size_t)(end - at);
    uint64_t *tree = take_array(e, size, WORK_PER_SYMBOL);
    symbol *symbols;
    uint32_t count, i;
    if (!tree) return;
    symbols = (symbol *)(tree + 2 * size);
    count = first_symbols(e->bpe, at, end, symbols);
    if (count) merge_symbols(e->bpe, symbols, count, tree);
    for (i = 0; i < count; i = symbols[i].next) emit(e, symbols[i].id);
    e->limit = limit;
}

/* Cuts a piece wherever no merge joins two bytes. That changes no id, and keeps merging short. */
static void merge_piece(encoder *e, const byte *start, const byte *end) {
    const byte *at = start, *stop;
    for (; at < end && !e->error; at = stop) {
        uint32_t id = SF_BPE_NO_ID;
        for (stop = at + 1; stop < end && has_pair(e->bpe->joins, stop - 1);) stop++;
        if (at > start || stop < end) id = find_word(e->bpe, at, stop, 0);
        if (id != SF_BPE_NO_ID) emit(e, id);
        else merge_fragment(e, at, stop);
    }
}

static inline void encode_piece(encoder *e, const byte *at, const byte *end) {
    uint32_t id = find_word(e->bpe, at, end, 1);
    if (id != SF_BPE_NO_ID) emit(e, id);
    else merge_piece(e, at, end);
}

/* ---- The step that finds added tokens ------------------------------------------------------ */

/* A node of the trie is two uint32. The first has a byte in its low 8 bits, and above them the
 * index of the node's first child. The second has an id in its low bits, and these flags. */
enum {
    IS_TOKEN = 1 << 24,
    IS_SPECIAL = 1 << 25,
    IS_PASSED_OVER = 1 << 26,
    IS_SINGLE_WORD = 1 << 27,
    STRIPS_LEFT = 1 << 28,
    STRIPS_RIGHT = 1 << 29
};
enum { SPACE = 1, WORD = 2 }; /* the bits of a character's class */

static inline uint32_t first_child(sf_bpe_array nodes, size_t i) {
    return item32(nodes, 2 * i) >> 8;
}

static inline uint32_t token_of(sf_bpe_array nodes, size_t i) { return item32(nodes, 2 * i + 1); }

/* Returns the end of the longest token at `at`, and gives its id and flags. Or returns `at`. */
static const byte *longest_token(sf_bpe_array nodes, const byte *at, const byte *end,
                                 uint32_t *token) {
    const byte *longest = at;
    uint32_t node = 0;
    while (at < end) {
        uint32_t child = first_child(nodes, node), stop = first_child(nodes, node + 1);
        while (child < stop && nodes.items[8 * (size_t)child] != *at) child++;
        if (child >= stop) break;
        node = child;
        at++;
        if (token_of(nodes, node) & IS_TOKEN) {
            *token = token_of(nodes, node);
            longest = at;
        }
    }
    return longest;
}

/* Returns the end of the character at `at` if its class has this bit, and else NULL. */
static const byte *char_with(const sf_bpe_step *step, uint32_t bit, const byte *at,
                             const byte *end) {
    uint32_t class_;
    if (at == end) return NULL;
    at = read_class(&step->as.added.classes, at, end, &class_);
    return class_ & bit ? at : NULL;
}

static void find_added(encoder *e, const sf_bpe_step *step, const byte *start, const byte *end) {
    const sf_bpe_array starts = step->as.added.starts;
    uint32_t passed_over = IS_PASSED_OVER | (e->flags & SF_BPE_PLAIN_TEXT ? IS_SPECIAL : 0);
    const byte *at = start, *done = start;
    while (at < end && !e->error) {
        const byte *from, *to, *next;
        uint32_t token = 0;
        while (at + 1 < end && !has_pair(starts, at)) at++;
        from = at;
        to = longest_token(step->as.added.nodes, from, end, &token);
        at = token ? to : from + 1;
        if (!token || token & passed_over) continue;
        if (token & IS_SINGLE_WORD) {
            if (from > start && char_with(step, WORD, previous_char(start, from), end)) continue;
            if (char_with(step, WORD, to, end)) continue;
        }
        if (token & STRIPS_LEFT) {
            if (to <= done) continue; /* the last token has stripped it away */
            while (from > done && char_with(step, SPACE, previous_char(done, from), end))
                from = previous_char(done, from);
        }
        if (token & STRIPS_RIGHT && to < done) to = done; /* those spaces have been read */
        while (token & STRIPS_RIGHT && (next = char_with(step, SPACE, to, end)) != NULL) to = next;
        if (from > done) run(e, step + 1, done, from);
        emit(e, token & MASK);
        e->is_at_start = 0;
        done = to;
    }
    run(e, step + 1, done, end);
}

/* ---- The step that normalises Unicode ------------------------------------------------------ */

/* A mark's class, from 1, is its rank in the canonical order. Starters have these two classes. */
enum { STABLE = 0, UNSTABLE = 255 };
enum { ORDER_SHIFT = 24, WORK_PER_PART = 2 * sizeof(uint32_t) };

/* Returns the last number of the sorted triple that begins with these two, or 0 if none does. */
static uint32_t third_of(sf_bpe_array triples, uint32_t first, uint32_t second) {
    uint64_t key = (uint64_t)first << BITS | second;
    uint32_t low = 0, high = triples.count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        uint64_t triple = item64(triples, middle);
        if (triple >> BITS == key) return triple & MASK;
        if (triple >> BITS < key) low = middle + 1;
        else high = middle;
    }
    return 0;
}

/* Returns the character that two compose to, or 0. Hangul goes by arithmetic. */
static uint32_t composite_of(const sf_bpe_step *step, uint32_t first, uint32_t second) {
    enum { LEADS = 19, VOWELS = 21, TAILS = 28, SYLLABLE = 0xAC00 };
    uint32_t lead = first - 0x1100, vowel = second - 0x1161, tail = second - 0x11A7;
    uint32_t syllable = first - SYLLABLE;
    if (lead < LEADS && vowel < VOWELS) return SYLLABLE + (lead * VOWELS + vowel) * TAILS;
    if (tail > 0 && tail < TAILS && syllable < LEADS * VOWELS * TAILS && syllable % TAILS == 0)
        return first + tail;
    return third_of(step->as.normalize.pairs, first, second);
}

/* Returns the code point with its canonical order in the top byte. A starter's order is 0. */
static uint32_t with_order(const sf_bpe_step *step, uint32_t code) {
    uint32_t class_ = class_of(&step->as.normalize.classes, code);
    return (class_ == UNSTABLE ? 0 : class_) << ORDER_SHIFT | code;
}

/* Writes the text's decomposition to `parts`, and returns their count.
 * A character that the file does not list is its own only part. */
static size_t decompose(const sf_bpe_step *step, const byte *at, const byte *end, uint32_t *parts,
                        size_t capacity) {
    size_t count = 0;
    while (at < end) {
        uint32_t code, place = 0, part;
        at = read_char(at, end, &code);
        while (count < capacity && (part = third_of(step->as.normalize.parts, code, place)) != 0) {
            parts[count++] = with_order(step, part);
            place++;
        }
        if (count < capacity && place == 0) parts[count++] = with_order(step, code);
    }
    return count;
}

/* Sorts each run of marks by order, stably. One pass for each order in a run keeps it linear. */
static void sort_marks(const uint32_t *parts, size_t count, uint32_t *sorted) {
    size_t start = 0, stop, i;
    for (; start < count; start = stop) {
        uint32_t order = 0, next;
        for (stop = start + 1; stop < count && parts[stop] >> ORDER_SHIFT;) stop++;
        for (; order != UNSTABLE; order = next) {
            for (next = UNSTABLE, i = start; i < stop; i++) {
                uint32_t own = parts[i] >> ORDER_SHIFT;
                if (own == order) *sorted++ = parts[i];
                else if (own > order && own < next) next = own;
            }
        }
    }
}

/* Composes in place, and returns the new count. */
static size_t compose(const sf_bpe_step *step, uint32_t *parts, size_t count) {
    uint32_t *starter = NULL;
    size_t kept = 0, i;
    for (i = 0; i < count; i++) {
        uint32_t order = parts[i] >> ORDER_SHIFT, composite = 0;
        if (starter && (starter == &parts[kept - 1] || parts[kept - 1] >> ORDER_SHIFT < order))
            composite = composite_of(step, *starter, parts[i] & MASK);
        if (composite) {
            *starter = composite;
            continue;
        }
        if (order == 0) starter = &parts[kept];
        parts[kept++] = parts[i];
    }
    return kept;
}

static void append_normalized(encoder *e, const sf_bpe_step *step, const byte *at,
                              const byte *end) {
    byte *limit = e->limit, utf8[4];
    uint64_t capacity = (uint64_t)(end - at) * step->as.normalize.growth;
    uint32_t *parts = take_array(e, capacity, WORK_PER_PART), *sorted;
    size_t count, i;
    if (!parts) return;
    sorted = parts + (size_t)capacity;
    count = decompose(step, at, end, parts, (size_t)capacity);
    sort_marks(parts, count, sorted);
    count = compose(step, sorted, count);
    for (i = 0; i < count; i++) append(e, utf8, write_char(utf8, sorted[i] & MASK));
    e->limit = limit;
}

/* Only characters that are not stable can change, along with the one before them. */
static void normalize(encoder *e, const sf_bpe_step *step, const byte *start, const byte *end) {
    const sf_bpe_classes *classes = &step->as.normalize.classes;
    const byte *at = start, *done = start, *from, *next;
    byte *normalized = e->free;
    uint32_t class_;
    while (!e->error && (at = skip_ascii(at, end)) < end) {
        from = at;
        at = read_class(classes, at, end, &class_);
        if (class_ == STABLE) continue;
        if (from > done) from = previous_char(done, from);
        for (; at < end; at = next) {
            next = read_class(classes, at, end, &class_);
            if (class_ == STABLE) break;
        }
        append(e, done, (size_t)(from - done));
        append_normalized(e, step, from, at);
        done = at;
    }
    if (done == start) {
        run(e, step + 1, start, end);
    } else {
        append(e, done, (size_t)(end - done));
        run_appended(e, step + 1, normalized);
    }
}

/* ---- The step that prepends ---------------------------------------------------------------- */

enum { ALWAYS, IF_LACKING, IF_LACKING_AT_START };

static void prepend(encoder *e, const sf_bpe_step *step, const byte *at, const byte *end) {
    sf_bpe_array prefix = step->as.prepend.text;
    uint32_t when = step->as.prepend.when;
    size_t size = (size_t)(end - at);
    byte *prefixed = e->free;
    int is_lacking = size < prefix.count || memcmp(at, prefix.items, prefix.count) != 0;
    if (when == ALWAYS || (is_lacking && (when == IF_LACKING || e->is_at_start))) {
        append(e, prefix.items, prefix.count);
        append(e, at, size);
        run_appended(e, step + 1, prefixed);
    } else {
        run(e, step + 1, at, end);
    }
}

/* ---- The steps that look for a pattern ----------------------------------------------------- */

/* A state is the offset of its row of moves. A move is the next state, plus MATCHED if a match
 * ends just before the character that makes the move. The last column is the end of the piece. */
enum { DEAD = 0, MATCHED = 1 };

static inline uint32_t first_state(const sf_bpe_pattern *pattern) { return 2 * pattern->width; }

static inline uint32_t move_of(const sf_bpe_pattern *pattern, uint32_t state, uint32_t column) {
    return load16(pattern->moves.items + 2 * (size_t)column + state);
}

/* Returns the end of the character at `at`, and gives its column. */
static inline const byte *read_column(const sf_bpe_pattern *pattern, const byte *at,
                                      const byte *end, uint32_t *column) {
    uint32_t class_;
    if (*at < 0x80 || pattern->reads_bytes) {
        *column = pattern->classes.blocks.items[*at];
        return at + 1;
    }
    at = read_class(&pattern->classes, at, end, &class_);
    *column = class_;
    return at;
}

/* Returns the end of the match that begins at `at`, or `at` if none does. */
static inline const byte *match(const sf_bpe_pattern *pattern, const byte *at, const byte *end) {
    const byte *found = at;
    uint32_t state = first_state(pattern), column;
    while (at < end) {
        const byte *next = read_column(pattern, at, end, &column);
        uint32_t move = move_of(pattern, state, column);
        found = move & MATCHED ? at : found;
        if ((state = move & ~(uint32_t)MATCHED) == DEAD) return found;
        at = next;
    }
    return move_of(pattern, state, pattern->width - 1) & MATCHED ? end : found;
}

/* Given that no match begins at `at`, returns where the next one does, or `end`.
 * An attempt that falls in step with the failed one before it must fail too, and is not made.
 * That keeps a pattern such as \s+$ linear in a run of spaces. */
static const byte *skip_unmatched(const sf_bpe_pattern *pattern, const byte *at, const byte *end) {
    uint32_t start = first_state(pattern), failing = start, column;
    while (at < end) {
        const byte *next = read_column(pattern, at, end, &column);
        uint32_t move = move_of(pattern, start, column);
        if (move != move_of(pattern, failing, column) && match(pattern, at, end) > at) break;
        failing = move & ~(uint32_t)MATCHED;
        at = next;
    }
    return at;
}

static void replace(encoder *e, const sf_bpe_step *step, const byte *at, const byte *end) {
    const sf_bpe_pattern *pattern = &step->as.replace.pattern;
    const byte *stop;
    byte *replaced = e->free;
    for (; at < end && !e->error; at = stop) {
        if ((stop = match(pattern, at, end)) > at) {
            append(e, step->as.replace.text.items, step->as.replace.text.count);
        } else {
            stop = skip_unmatched(pattern, at, end);
            append(e, at, (size_t)(stop - at));
        }
    }
    run_appended(e, step + 1, replaced);
}

/* The text is a series of spans, each a match (1) or what lies between two (0). Bit `span` of
 * `keeps` says whether one is kept, and bit `2 * previous + span` of `joins` whether it is in one
 * piece with the span before it. */
static void split(encoder *e, const sf_bpe_step *step, const byte *at, const byte *end) {
    const sf_bpe_pattern pattern = step->as.split.pattern;
    const uint32_t keeps = step->as.split.keeps, joins = step->as.split.joins;
    const byte *piece = at, *stop;
    uint32_t previous = 0, span;
    for (; at < end && !e->error; at = stop, previous = span) {
        stop = match(&pattern, at, end);
        span = stop > at;
        if (!span) stop = skip_unmatched(&pattern, at, end);
        if (!(joins >> (2 * previous + span) & 1)) {
            run(e, step + 1, piece, at);
            piece = at;
        }
        if (!(keeps >> span & 1)) piece = stop;
    }
    run(e, step + 1, piece, end);
}

/* ---- Encoding ------------------------------------------------------------------------------ */

static void run_step(encoder *e, const sf_bpe_step *step, const byte *at, const byte *end) {
    switch (step->kind) {
    case ADDED: find_added(e, step, at, end); break;
    case NORMALIZE: normalize(e, step, at, end); break;
    case PREPEND: prepend(e, step, at, end); break;
    case REPLACE: replace(e, step, at, end); break;
    case SPLIT: split(e, step, at, end); break;
    }
}

/* Encodes a piece, from `step` on. */
static inline void run(encoder *e, const sf_bpe_step *step, const byte *at, const byte *end) {
    if (at == end) return;
    if (step == e->bpe->steps + e->bpe->step_count) encode_piece(e, at, end);
    else run_step(e, step, at, end);
}

/* Returns `base + count * each`, or SIZE_MAX if that overflows.
 * Adding by doubling needs no division and no wider type. */
static size_t grown(size_t base, size_t count, uint32_t each) {
    for (; each; each /= 2) {
        if (each % 2) base = count > SIZE_MAX - base ? SIZE_MAX : base + count;
        count = count > SIZE_MAX / 2 ? SIZE_MAX : 2 * count;
    }
    return base;
}

/* Returns the longest copy that a step can make of a text of this size, or 0 if it makes none. */
static size_t longest_copy(const sf_bpe_step *step, size_t size) {
    switch (step->kind) {
    case NORMALIZE: return grown(0, size, step->as.normalize.growth);
    case PREPEND: return grown(size, step->as.prepend.text.count, 1);
    case REPLACE: /* every byte may be a match, or none */
        return step->as.replace.text.count ? grown(0, size, step->as.replace.text.count) : size;
    default: return 0;
    }
}

size_t sf_bpe_work_size(const sf_bpe *bpe, size_t text_size) {
    size_t copies = 2 * ALIGNMENT; /* what aligning the area and an array may cost */
    uint32_t i;
    for (i = 0; i < bpe->step_count; i++) {
        size_t copy = longest_copy(&bpe->steps[i], text_size);
        copies = grown(copies, copy, 1);
        if (copy > text_size) text_size = copy;
    }
    /* One array is in use at a time, and none is larger than that of the symbols. */
    return grown(copies, text_size, WORK_PER_SYMBOL);
}

ptrdiff_t sf_bpe_encode(const sf_bpe *bpe, const char *text, size_t size, uint32_t *ids,
                        size_t capacity, void *work, size_t work_size, unsigned flags) {
    byte nothing = 0; /* stands in for a NULL, on which C allows no arithmetic */
    const byte *at = size ? (const byte *)text : &nothing;
    encoder e;
    if (!bpe->token_count) return SF_BPE_BAD_FILE; /* sf_bpe_open has refused it */
    if (flags & SF_BPE_ADD_BOS && bpe->bos == SF_BPE_NO_ID) return SF_BPE_BAD_ID;
    if (flags & SF_BPE_ADD_EOS && bpe->eos == SF_BPE_NO_ID) return SF_BPE_BAD_ID;
    if (!is_utf8(at, at + size)) return SF_BPE_BAD_TEXT;

    e.bpe = bpe;
    e.flags = flags;
    e.error = 0;
    e.is_at_start = 1;
    e.ids = ids;
    e.count = 0;
    e.capacity = capacity;
    e.free = e.limit = &nothing;
    if (work_size >= ALIGNMENT) {
        e.free = work;
        e.limit = e.free + work_size - ((uintptr_t)work + work_size) % ALIGNMENT;
    }
    if (flags & SF_BPE_ADD_BOS) emit(&e, bpe->bos);
    run(&e, bpe->steps, at, at + size);
    if (flags & SF_BPE_ADD_EOS) emit(&e, bpe->eos);
    return e.error ? e.error : (ptrdiff_t)e.count;
}

/* ---- Decoding ------------------------------------------------------------------------------ */

/* A token's entry has the offset of its bytes and two flags. The next entry gives their end. */
#define TOKEN_OFFSET 0x3FFFFFFFu
#define TOKEN_IS_SPECIAL 0x40000000u
#define TOKEN_IS_MISSING 0x80000000u

static ptrdiff_t token_in(const sf_bpe *bpe, sf_bpe_array tokens, uint32_t id, const char **bytes) {
    uint32_t start;
    if (id >= bpe->token_count || item32(tokens, id) & TOKEN_IS_MISSING) return SF_BPE_BAD_ID;
    start = item32(tokens, id) & TOKEN_OFFSET;
    *bytes = (const char *)bpe->strings.items + start;
    return (ptrdiff_t)((item32(tokens, id + 1) & TOKEN_OFFSET) - start);
}

ptrdiff_t sf_bpe_token(const sf_bpe *bpe, uint32_t id, const char **bytes) {
    return token_in(bpe, bpe->tokens, id, bytes);
}

ptrdiff_t sf_bpe_decode(const sf_bpe *bpe, const uint32_t *ids, size_t count, char *text,
                        size_t capacity, unsigned flags) {
    sf_bpe_array tokens = bpe->first_tokens.count ? bpe->first_tokens : bpe->tokens;
    uint32_t strip = bpe->strip;
    size_t length = 0, i;
    for (i = 0; i < count; i++) {
        const char *bytes = NULL;
        ptrdiff_t size = token_in(bpe, tokens, ids[i], &bytes);
        if (size < 0) return size;
        if (flags & SF_BPE_SKIP_SPECIAL && item32(tokens, ids[i]) & TOKEN_IS_SPECIAL) continue;
        tokens = bpe->tokens;
        for (; strip && size && *bytes == ' '; strip--, size--) bytes++;
        if (size == 0) continue;
        if ((size_t)size > capacity - length) return SF_BPE_NO_ROOM;
        memcpy(text + length, bytes, (size_t)size);
        length += (size_t)size;
        strip = 0;
    }
    return (ptrdiff_t)length;
}

/* ---- Opening ------------------------------------------------------------------------------- */

/* Reads the file's fields in turn. Once one is faulty, the rest read as 0 or empty. */
typedef struct {
    const byte *at, *end;
    int is_sound;
} parser;

static void require(parser *p, int condition) {
    if (!condition) p->is_sound = 0;
}

static uint32_t read_number(parser *p) {
    require(p, p->end - p->at >= 4);
    if (!p->is_sound) return 0;
    p->at += 4;
    return load32(p->at - 4);
}

static sf_bpe_array read_array(parser *p, uint32_t item_size, uint32_t fewest) {
    sf_bpe_array array;
    uint32_t count = read_number(p);
    uint64_t padded = ((uint64_t)count * item_size + 3) & ~(uint64_t)3;
    require(p, count >= fewest && padded <= (size_t)(p->end - p->at));
    array.items = p->at;
    array.count = p->is_sound ? count : 0;
    if (p->is_sound) p->at += (size_t)padded;
    return array;
}

static void require_id(parser *p, const sf_bpe *bpe, uint32_t id) {
    require(p, id < bpe->token_count);
}

static void require_id_or_none(parser *p, const sf_bpe *bpe, uint32_t id) {
    if (id != SF_BPE_NO_ID) require_id(p, bpe, id);
}

static sf_bpe_array read_tokens(parser *p, const sf_bpe *bpe, uint32_t fewest) {
    sf_bpe_array tokens = read_array(p, 4, fewest);
    uint32_t last = 0, i;
    for (i = 0; i < tokens.count; i++) {
        uint32_t offset = item32(tokens, i) & TOKEN_OFFSET;
        require(p, last <= offset && offset <= bpe->strings.count);
        last = offset;
    }
    return tokens;
}

static void read_table(parser *p, sf_bpe_table *table) {
    table->pilots = read_array(p, 2, 1);
    table->slots = read_array(p, 8, 1);
}

static void read_model(parser *p, sf_bpe *bpe) {
    uint32_t i;
    bpe->byte_level = read_number(p);
    require_id_or_none(p, bpe, bpe->unknown = read_number(p));
    bpe->fuses_unknown = read_number(p);
    bpe->byte_ids = read_array(p, 4, 256);
    for (i = 0; i < bpe->byte_ids.count; i++) require_id_or_none(p, bpe, item32(bpe->byte_ids, i));
    bpe->joins = read_array(p, 1, BYTE_PAIRS_SIZE);

    read_table(p, &bpe->words);
    for (i = 0; i < bpe->words.slots.count; i++) {
        uint64_t slot = item64(bpe->words.slots, i);
        require(p, (slot & UINT32_MAX) + (slot >> (32 + LENGTH_SHIFT)) <= bpe->strings.count);
        require_id(p, bpe, slot >> 32 & MASK);
    }
    read_table(p, &bpe->merges);
    bpe->merged = read_array(p, 4, 0);
    for (i = 0; i < bpe->merged.count; i++) require_id(p, bpe, item32(bpe->merged, i));
    for (i = 0; i < bpe->merges.slots.count; i++) {
        uint64_t slot = item64(bpe->merges.slots, i);
        require(p, slot == UINT64_MAX || slot >> 2 * BITS < bpe->merged.count);
    }
}

static void read_classes(parser *p, sf_bpe_classes *classes) {
    uint32_t i;
    classes->index = read_array(p, 2, 1);
    classes->blocks = read_array(p, 1, 256);
    for (i = 0; i < classes->index.count; i++)
        require(p, item16(classes->index, i) < classes->blocks.count / 256);
}

static void read_pattern(parser *p, sf_bpe_pattern *pattern) {
    uint32_t i;
    pattern->reads_bytes = read_number(p);
    pattern->width = read_number(p);
    require(p, pattern->width <= 257);
    read_classes(p, &pattern->classes);
    for (i = 0; i < pattern->classes.blocks.count; i++)
        require(p, pattern->classes.blocks.items[i] < pattern->width);
    pattern->moves = read_array(p, 2, 2 * pattern->width);
    for (i = 0; i < pattern->moves.count; i++)
        require(p, item16(pattern->moves, i) / 2 + pattern->width <= pattern->moves.count);
}

/* The last node only closes the list of the children of the one before it. */
static sf_bpe_array read_trie(parser *p, const sf_bpe *bpe) {
    sf_bpe_array nodes = read_array(p, 8, 2);
    uint32_t i;
    for (i = 0; i < nodes.count; i++) {
        require(p, first_child(nodes, i) < nodes.count);
        require_id(p, bpe, token_of(nodes, i) & MASK);
    }
    return nodes;
}

static void read_step(parser *p, const sf_bpe *bpe, sf_bpe_step *step) {
    switch (step->kind = read_number(p)) {
    case ADDED:
        step->as.added.starts = read_array(p, 1, BYTE_PAIRS_SIZE);
        step->as.added.nodes = read_trie(p, bpe);
        read_classes(p, &step->as.added.classes);
        break;
    case NORMALIZE:
        step->as.normalize.growth = read_number(p);
        require(p, step->as.normalize.growth >= 1 && step->as.normalize.growth <= 255);
        read_classes(p, &step->as.normalize.classes);
        step->as.normalize.parts = read_array(p, 8, 0);
        step->as.normalize.pairs = read_array(p, 8, 0);
        break;
    case PREPEND:
        step->as.prepend.when = read_number(p);
        require(p, step->as.prepend.when <= IF_LACKING_AT_START);
        step->as.prepend.text = read_array(p, 1, 0);
        break;
    case REPLACE:
        read_pattern(p, &step->as.replace.pattern);
        step->as.replace.text = read_array(p, 1, 0);
        break;
    case SPLIT:
        read_pattern(p, &step->as.split.pattern);
        step->as.split.keeps = read_number(p);
        step->as.split.joins = read_number(p);
        break;
    default:
        require(p, 0);
    }
}

/* Returns the CRC-32 that zlib gives. */
static uint32_t checksum(const byte *at, const byte *end) {
    uint32_t table[256], crc, i, bit;
    for (i = 0; i < 256; i++) {
        for (crc = i, bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
        table[i] = crc;
    }
    for (crc = UINT32_MAX; at < end; at++) crc = crc >> 8 ^ table[(crc ^ *at) & 0xFF];
    return ~crc;
}

int sf_bpe_open(sf_bpe *bpe, const void *file, size_t size) {
    const byte *header = file;
    parser p;
    uint32_t i;
    memset(bpe, 0, sizeof *bpe);
    if (size < HEADER_SIZE || memcmp(header, "SFEN", 4) != 0) return SF_BPE_BAD_FILE;
    if (load32(header + 4) > VERSION) return SF_BPE_NEWER_FILE;
    p.at = header + HEADER_SIZE;
    p.end = header + size;
    p.is_sound = load32(header + 4) == VERSION && load32(header + 8) == checksum(p.at, p.end);

    read_array(&p, 1, 0); /* what the file says about itself */
    bpe->strings = read_array(&p, 1, 0);
    bpe->tokens = read_tokens(&p, bpe, 2);
    bpe->token_count = bpe->tokens.count - 1;
    require(&p, bpe->token_count <= MASK); /* so no id is MASK, which marks an empty slot */
    bpe->first_tokens = read_tokens(&p, bpe, 0);
    require(&p, bpe->first_tokens.count == 0 || bpe->first_tokens.count == bpe->tokens.count);
    bpe->strip = read_number(&p);
    require_id_or_none(&p, bpe, bpe->bos = read_number(&p));
    require_id_or_none(&p, bpe, bpe->eos = read_number(&p));
    read_model(&p, bpe);
    bpe->step_count = read_number(&p);
    require(&p, bpe->step_count <= SF_BPE_MAX_STEPS);
    for (i = 0; p.is_sound && i < bpe->step_count; i++) read_step(&p, bpe, &bpe->steps[i]);
    if (p.is_sound && p.at == p.end) return 0;
    memset(bpe, 0, sizeof *bpe);
    return SF_BPE_BAD_FILE;
}

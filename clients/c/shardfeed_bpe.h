/* Encodes and decodes text with a tokenizer.enc.bin that shardfeed wrote.
 *
 * C99 and freestanding. Nothing is allocated, and nothing changes after sf_bpe_open, so any
 * number of threads may share one sf_bpe. Each call of sf_bpe_encode needs its own work area.
 */
#ifndef SHARDFEED_BPE_H
#define SHARDFEED_BPE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Flags. sf_bpe_encode ignores the flags for decoding, and sf_bpe_decode those for encoding. */
#define SF_BPE_ADD_BOS 1u      /* encoding: begin with the id `bos` */
#define SF_BPE_ADD_EOS 2u      /* encoding: end with the id `eos` */
#define SF_BPE_PLAIN_TEXT 4u   /* encoding: special tokens in the text are plain text */
#define SF_BPE_SKIP_SPECIAL 8u /* decoding: leave special tokens out */

/* Errors. */
#define SF_BPE_BAD_FILE (-1)   /* the file is cut, altered, or of another kind */
#define SF_BPE_NEWER_FILE (-2) /* the file needs a newer reader: run `shardfeed c-source` again */
#define SF_BPE_NO_ROOM (-3)    /* `capacity` is too small */
#define SF_BPE_NO_WORK (-4)    /* `work_size` is too small */
#define SF_BPE_BAD_TEXT (-5)   /* the text is not UTF-8 */
#define SF_BPE_BAD_ID (-6)     /* an id has no token, or a flag asks for one that is lacking */

#define SF_BPE_NO_ID 0xFFFFFFFFu
#define SF_BPE_MAX_STEPS 16

/* The parts of the file. They are here only so that a caller can allocate an sf_bpe. */
typedef struct {
    const unsigned char *items;
    uint32_t count;
} sf_bpe_array;

typedef struct {
    sf_bpe_array pilots, slots;
} sf_bpe_table;

typedef struct {
    sf_bpe_array index, blocks;
} sf_bpe_classes;

typedef struct {
    uint32_t reads_bytes, width;
    sf_bpe_classes classes;
    sf_bpe_array moves;
} sf_bpe_pattern;

typedef struct {
    uint32_t kind;
    union {
        struct { sf_bpe_array starts, nodes; sf_bpe_classes classes; } added;
        struct { uint32_t growth; sf_bpe_classes classes; sf_bpe_array parts, pairs; } normalize;
        struct { uint32_t when; sf_bpe_array text; } prepend;
        struct { sf_bpe_pattern pattern; sf_bpe_array text; } replace;
        struct { sf_bpe_pattern pattern; uint32_t keeps, joins; } split;
    } as;
} sf_bpe_step;

typedef struct {
    uint32_t token_count; /* no id from here on has a token */
    uint32_t bos, eos;    /* SF_BPE_NO_ID if the tokenizer has none */

    /* The rest is the reader's own. */
    uint32_t byte_level, unknown, fuses_unknown, strip, step_count;
    sf_bpe_array strings, tokens, first_tokens, byte_ids, joins, merged;
    sf_bpe_table words, merges;
    sf_bpe_step steps[SF_BPE_MAX_STEPS];
} sf_bpe;

/* Verifies the file's checksum and every bound. Returns 0, or an error.
 * The file is used in place, at any alignment: it must stay as it is while `bpe` is in use. */
int sf_bpe_open(sf_bpe *bpe, const void *file, size_t size);

/* Returns a size of work area that is enough for every text of up to `text_size` bytes, or
 * SIZE_MAX if that is too large to count. Most texts need only a few kilobytes, plus a copy of the
 * text for each step of the tokenizer that changes it. */
size_t sf_bpe_work_size(const sf_bpe *bpe, size_t text_size);

/* Writes the text's ids. Returns their count, or an error.
 * `work` needs no alignment and no clearing, and keeps nothing between calls. */
ptrdiff_t sf_bpe_encode(const sf_bpe *bpe, const char *text, size_t size, uint32_t *ids,
                        size_t capacity, void *work, size_t work_size, unsigned flags);

/* Writes the ids' text, with no NUL after it. Returns its length, or an error.
 * The bytes are raw: ids that stop within a character give a part of its UTF-8. */
ptrdiff_t sf_bpe_decode(const sf_bpe *bpe, const uint32_t *ids, size_t count, char *text,
                        size_t capacity, unsigned flags);

/* Points `bytes` into the file, at the bytes that one id decodes to in the middle of a text.
 * Returns the length, or SF_BPE_BAD_ID. */
ptrdiff_t sf_bpe_token(const sf_bpe *bpe, uint32_t id, const char **bytes);

#ifdef __cplusplus
}
#endif

#endif

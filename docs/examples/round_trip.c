/* Encodes standard input, prints its ids on one line, and prints their text after it.
 *
 *     shardfeed c-source reader
 *     cc -O2 -Ireader round_trip.c reader/shardfeed_bpe.c -o round_trip
 *     echo 'Hello, world' | ./round_trip data/tokenizer.enc.bin
 */
#include <stdio.h>
#include <stdlib.h>

#include "shardfeed_bpe.h"

static void die(const char *what, long error) {
    fprintf(stderr, error ? "cannot %s: error %ld\n" : "cannot %s\n", what, error);
    exit(1);
}

static void *resize(void *memory, size_t size) {
    if (!(memory = realloc(memory, size))) die("allocate memory", 0);
    return memory;
}

static char *read_all(FILE *stream, size_t *size) {
    char *data = NULL;
    if (!stream) die("open the encoder file", 0);
    *size = 0;
    for (size_t room = 4096; !feof(stream); room *= 2) {
        data = resize(data, room);
        *size += fread(data + *size, 1, room - *size, stream);
        if (ferror(stream)) die("read", 0);
    }
    fclose(stream);
    return data;
}

int main(int argc, char **argv) {
    if (argc != 2) die("run without one argument, the encoder file", 0);
    size_t file_size, text_size;
    char *file = read_all(fopen(argv[1], "rb"), &file_size);
    sf_bpe bpe;
    int error = sf_bpe_open(&bpe, file, file_size);
    if (error) die("use the encoder file", error);

    char *text = read_all(stdin, &text_size);
    size_t work_size = sf_bpe_work_size(&bpe, text_size);
    void *work = resize(NULL, work_size);
    uint32_t *ids = NULL;
    ptrdiff_t count = SF_BPE_NO_ROOM;
    for (size_t room = text_size / 2 + 1; count == SF_BPE_NO_ROOM; room *= 2) {
        ids = resize(ids, room * sizeof *ids);
        count = sf_bpe_encode(&bpe, text, text_size, ids, room, work, work_size, 0);
    }
    if (count < 0) die("encode", (long)count);
    for (ptrdiff_t i = 0; i < count; i++) printf(i ? " %lu" : "%lu", (unsigned long)ids[i]);
    putchar('\n');

    ptrdiff_t length = SF_BPE_NO_ROOM;
    for (size_t room = text_size + 1; length == SF_BPE_NO_ROOM; room *= 2) {
        text = resize(text, room);
        length = sf_bpe_decode(&bpe, ids, (size_t)count, text, room, 0);
    }
    if (length < 0) die("decode", (long)length);
    fwrite(text, 1, (size_t)length, stdout);

    free(ids);
    free(work);
    free(text);
    free(file);
    return 0;
}

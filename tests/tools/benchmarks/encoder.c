/* What the part `encoder` times: one call, and a fresh work area, for each text. */
#include <stdlib.h>

#include "shardfeed_bpe.h"

/* Returns the count of all the ids, or an error. */
ptrdiff_t encode_each(const sf_bpe *bpe, const char *const *texts, const size_t *sizes,
                      size_t count, uint32_t *ids, size_t capacity) {
    ptrdiff_t total = 0;
    for (size_t i = 0; i < count; i++) {
        size_t work_size = sf_bpe_work_size(bpe, sizes[i]);
        void *work = malloc(work_size);
        if (!work) return SF_BPE_NO_WORK;
        ptrdiff_t length =
            sf_bpe_encode(bpe, texts[i], sizes[i], ids, capacity, work, work_size, 0);
        free(work);
        if (length < 0) return length;
        total += length;
    }
    return total;
}

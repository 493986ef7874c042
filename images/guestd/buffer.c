/* Byte queues and message fields. Integers are little-endian, as are both architectures that Ramet runs on. */
#include "guestd.h"

void *must(void *allocation) {
    if (!allocation) die("allocate memory");
    return allocation;
}

uint8_t *buffer_reserve(struct buffer *b, size_t size) {
    if (b->memory && b->capacity - b->end >= size) return b->memory + b->end;
    size_t used = buffer_size(b);
    if (b->start) memmove(b->memory, b->memory + b->start, used);
    b->start = 0;
    b->end = used;
    /* Half stays free, so that a queue that is filled and drained in turn is rarely moved. */
    if (!b->memory || b->capacity < 2 * (used + size)) {
        b->capacity = 2 * (used + size) + 64;
        b->memory = must(realloc(b->memory, b->capacity));
    }
    return b->memory + b->end;
}

void buffer_drop(struct buffer *b, size_t size) {
    b->start += size;
    if (b->start == b->end) b->start = b->end = 0;
}

void buffer_free(struct buffer *b) {
    free(b->memory);
    *b = (struct buffer){0};
}

void put_raw(struct buffer *b, const void *data, size_t size) {
    if (!size) return;
    memcpy(buffer_reserve(b, size), data, size);
    b->end += size;
}

void put_u32(struct buffer *b, uint32_t value) { put_raw(b, &value, sizeof value); }
void put_u64(struct buffer *b, uint64_t value) { put_raw(b, &value, sizeof value); }

void put_text(struct buffer *b, const char *text) {
    size_t size = strlen(text);
    put_u32(b, (uint32_t)size);
    put_raw(b, text, size + 1);
}

const uint8_t *get_raw(struct reader *r, size_t size) {
    if (r->bad || size > r->left) {
        r->bad = true;
        return NULL;
    }
    const uint8_t *data = r->at;
    r->at += size;
    r->left -= size;
    return data;
}

uint32_t get_u32(struct reader *r) {
    uint32_t value = 0;
    const uint8_t *data = get_raw(r, sizeof value);
    if (data) memcpy(&value, data, sizeof value);
    return value;
}

uint64_t get_u64(struct reader *r) {
    uint64_t low = get_u32(r);
    return low | (uint64_t)get_u32(r) << 32;
}

const char *get_text(struct reader *r) {
    size_t size = get_u32(r);
    const uint8_t *data = get_raw(r, size + 1);
    if (data && memchr(data, 0, size + 1) == data + size) return (const char *)data;
    r->bad = true;
    return "";
}

/* Numbered, acknowledged and replayed frames. The host starts every connection with a HELLO, and that is all the link
 * knows of connections: a serial port may report a drop late, after data from the next connection, or not at all. */
#include "guestd.h"

#define MAGIC 0x31544d52u /* "RMT1" */
#define SEAL 0xa5c3f00d5a3c0ff1u
enum { ACK_AFTER_BYTES = 32 * 1024 };
enum capability { NEEDS_NO_PADDING = 1 };

struct header {
    uint32_t magic;
    uint8_t kind, channel;
    uint16_t reserved;
    uint32_t stream, size;
    uint64_t sequence, ack;
};
enum { FRAMING = sizeof(struct header) + sizeof(uint64_t) };

static struct buffer received;
static struct buffer greeting; /* the WELCOME, which goes ahead of the replay */
static struct buffer replay;   /* every frame that the host has not acknowledged */
static size_t written;         /* how much of `replay` this connection has carried */
static uint64_t session, last_sent, last_received, host_ack;
static size_t unacknowledged_bytes;

static void put_frame(struct buffer *b, struct header header, const void *payload, uint64_t trailer) {
    header.magic = MAGIC;
    header.ack = last_received;
    put_raw(b, &header, sizeof header);
    put_raw(b, payload, header.size);
    put_u64(b, trailer);
    unacknowledged_bytes = 0;
}

void link_send(enum kind kind, uint32_t stream, uint8_t channel, const void *payload, size_t size) {
    uint64_t sequence = kind == ACK ? 0 : ++last_sent;
    struct header header = {
        .kind = (uint8_t)kind, .channel = channel, .stream = stream, .size = (uint32_t)size, .sequence = sequence,
    };
    put_frame(&replay, header, payload, SEAL ^ session ^ sequence);
}

static void forget_acknowledged(void) {
    while (buffer_size(&replay)) {
        struct header header;
        memcpy(&header, buffer_data(&replay), sizeof header);
        size_t size = FRAMING + header.size;
        if (header.sequence > host_ack || size > written) return;
        buffer_drop(&replay, size);
        written -= size;
    }
}

static void greet(const struct header *hello, const uint8_t *payload) {
    struct reader r = {payload, hello->size, false};
    uint64_t epoch = get_u64(&r), wanted = get_u64(&r);
    if (r.bad) return;
    bool resumed = wanted == session;
    if (!resumed) {
        streams_reset();
        buffer_drop(&replay, buffer_size(&replay));
        session = wanted;
        last_sent = last_received = 0;
    }
    host_ack = hello->ack;
    written = buffer_size(&replay);
    forget_acknowledged();
    written = 0;

    struct buffer welcome = {0};
    put_u64(&welcome, epoch);
    put_u32(&welcome, PROTOCOL_VERSION);
    put_u32(&welcome, resumed);
    put_u64(&welcome, over_vsock ? NEEDS_NO_PADDING : 0);
    buffer_drop(&greeting, buffer_size(&greeting));
    struct header header = {.kind = WELCOME, .size = (uint32_t)buffer_size(&welcome)};
    put_frame(&greeting, header, buffer_data(&welcome), SEAL);
    buffer_free(&welcome);
}

static void accept_frame(const struct header *header, const uint8_t *payload) {
    uint64_t trailer;
    memcpy(&trailer, payload + header->size, sizeof trailer);
    if (header->kind == HELLO && trailer == SEAL) {
        greet(header, payload);
        return;
    }
    /* A torn frame was completed by the host's padding, so its trailer is wrong. It will be replayed. */
    if (!session || trailer != (SEAL ^ session ^ header->sequence)) return;
    if (header->ack > host_ack) host_ack = header->ack;
    forget_acknowledged();
    if (header->sequence != last_received + 1) return;
    last_received++;
    unacknowledged_bytes += FRAMING + header->size;
    streams_receive(header->kind, header->stream, payload, header->size);
    if (unacknowledged_bytes >= ACK_AFTER_BYTES) link_send(ACK, 0, 0, NULL, 0);
}

void link_receive(const uint8_t *data, size_t size) {
    put_raw(&received, data, size);
    while (buffer_size(&received) >= sizeof(struct header)) {
        struct header header;
        memcpy(&header, buffer_data(&received), sizeof header);
        if (header.magic != MAGIC || header.size > MAX_PAYLOAD) {
            const uint8_t *at = buffer_data(&received);
            const uint8_t *next = memchr(at + 1, MAGIC & 0xff, buffer_size(&received) - 1);
            buffer_drop(&received, next ? (size_t)(next - at) : buffer_size(&received));
            continue;
        }
        if (buffer_size(&received) < FRAMING + header.size) return;
        accept_frame(&header, buffer_data(&received) + sizeof header);
        buffer_drop(&received, FRAMING + header.size);
    }
}

void link_drop_torn_frame(void) {
    buffer_drop(&received, buffer_size(&received));
}

size_t link_pending(const uint8_t **data) {
    if (buffer_size(&greeting)) {
        *data = buffer_data(&greeting);
        return buffer_size(&greeting);
    }
    if (written == buffer_size(&replay)) return 0;
    *data = buffer_data(&replay) + written;
    return buffer_size(&replay) - written;
}

void link_written(size_t size) {
    if (buffer_size(&greeting)) {
        buffer_drop(&greeting, size);
        return;
    }
    written += size;
    forget_acknowledged();
}

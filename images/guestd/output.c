/* A process's output: passed to whoever listens, and otherwise kept for whoever comes next. */
#include "guestd.h"
#include <sys/ioctl.h>

enum { MOST_IN_A_TERMINAL = 256 * 1024 };

/* The slowest listener sets the pace. */
static size_t least_credit(const struct process *p, bool *heard) {
    int64_t least = MAX_PAYLOAD;
    *heard = false;
    EACH_LISTENER(s, p) {
        *heard = true;
        if (s->credit < least) least = s->credit;
    }
    return least > 0 ? (size_t)least : 0;
}

/* What is read just before a capture would be sent to a listener that a restored guest no longer has. */
static size_t readable(const struct output *o) {
    const struct process *p = o->process;
    bool heard;
    size_t most = least_credit(p, &heard);
    if (o->fd < 0 || workload_frozen || p->report >= 0 || (heard && buffer_size(&p->backlog))) return 0;
    return p->exited && !p->ended && o->owed < most ? o->owed : most;
}

struct chunk { uint32_t channel, size; };

static struct chunk oldest(const struct process *p) {
    struct chunk chunk;
    memcpy(&chunk, buffer_data(&p->backlog), sizeof chunk);
    return chunk;
}

static void keep(struct process *p, uint8_t channel, const uint8_t *data, size_t size) {
    while (buffer_size(&p->backlog) && buffer_size(&p->backlog) + size > p->max_backlog)
        buffer_drop(&p->backlog, sizeof(struct chunk) + oldest(p).size);
    put_raw(&p->backlog, &(struct chunk){channel, (uint32_t)size}, sizeof(struct chunk));
    put_raw(&p->backlog, data, size);
}

static void catch_up(struct process *p) {
    for (bool heard; buffer_size(&p->backlog);) {
        struct chunk chunk = oldest(p);
        if (least_credit(p, &heard) < chunk.size || !heard) return;
        EACH_LISTENER(s, p) stream_data(s, (uint8_t)chunk.channel, buffer_data(&p->backlog) + sizeof chunk, chunk.size);
        buffer_drop(&p->backlog, sizeof chunk + chunk.size);
    }
    buffer_free(&p->backlog);
}

static void on_output(void *owner) {
    struct output *o = owner;
    static uint8_t chunk[MAX_PAYLOAD];
    size_t most = readable(o);
    if (!most) return;
    ssize_t size = read(o->fd, chunk, most);
    if (size <= 0) {
        if (size == 0 || errno != EAGAIN) close_fd(&o->fd);
        o->owed = 0;
        return;
    }
    /* A child that outlives the command may go on printing. Closing the pipe would kill it with SIGPIPE. */
    if (o->process->ended) return;
    if (o->process->exited) o->owed -= (size_t)size;
    bool heard = false;
    EACH_LISTENER(s, o->process) {
        stream_data(s, o->channel, chunk, (size_t)size);
        heard = true;
    }
    if (!heard) keep(o->process, o->channel, chunk, (size_t)size);
}

/* The command's output is what its pipes hold now. Waiting for them to close would wait for its children. */
void output_settle(struct process *p) {
    for (struct output *o = p->outputs; o < p->outputs + 2; o++) {
        int held = 0;
        /* A terminal does not count what is still on its way through the kernel, so it is read until it is empty. */
        if (o->fd >= 0 && p->has_terminal) held = MOST_IN_A_TERMINAL;
        else if (o->fd >= 0) ioctl(o->fd, FIONREAD, &held);
        o->owed = (size_t)held;
    }
}

void output_advance(struct process *p) {
    catch_up(p);
    for (struct output *o = p->outputs; o < p->outputs + 2; o++) {
        while (o->owed && readable(o)) on_output(o);
        if (readable(o)) watch(o->fd, POLLIN, on_output, o);
    }
}

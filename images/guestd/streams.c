/* Requests, and the flow control that keeps one from starving or swamping the others. */
#include "guestd.h"
#include <sys/syscall.h>

struct stream *streams;
static struct buffer request; /* the OPEN_PART frames so far */
static bool request_too_large;

static void op_ping(struct stream *s, struct reader *r) {
    (void)r;
    stream_done(s, NULL);
}

static op_fn *const operations[] = {
    [OP_PING] = op_ping, [OP_WAKE] = op_wake, [OP_FREEZE] = op_freeze, [OP_SYNC] = op_sync,
    [OP_NETWORK] = op_network, [OP_SPAWN] = op_spawn, [OP_ATTACH] = op_attach, [OP_PROCESSES] = op_processes,
    [OP_SIGNAL] = op_signal, [OP_STDIN] = op_stdin, [OP_CLOSE_STDIN] = op_close_stdin, [OP_STAT] = op_stat,
    [OP_LIST] = op_list, [OP_MKDIR] = op_mkdir, [OP_MOVE] = op_move, [OP_REMOVE] = op_remove,
    [OP_READ] = op_read, [OP_WRITE] = op_write, [OP_CHMOD] = op_chmod, [OP_METRICS] = op_metrics,
    [OP_DIAL] = op_dial, [OP_RESIZE] = op_resize, [OP_WATCH] = op_watch, [OP_CHANGES] = op_changes,
    [OP_UNWATCH] = op_unwatch,
};

/* The memory is freed at the start of the next turn: this turn's callbacks may still point at it. */
static void finish(struct stream *s) {
    s->finished = true;
    s->process = NULL;
    watchers_stream_ended(s);
    close_fd(&s->source);
    close_fd(&s->sink);
    close_fd(&s->connecting);
    if (s->created) unlink(s->path);
    s->created = false;
}

static void send_done(struct stream *s, int error, const char *subject, const struct buffer *result) {
    char shortened[PATH_MAX];
    snprintf(shortened, sizeof shortened, "%s", subject);
    struct buffer message = {0};
    put_u32(&message, (uint32_t)error);
    put_text(&message, shortened);
    if (result) put_raw(&message, buffer_data(result), buffer_size(result));
    link_send(DONE, s->id, 0, buffer_data(&message), buffer_size(&message));
    buffer_free(&message);
    finish(s);
}

void stream_done(struct stream *s, struct buffer *result) {
    s->created = false;
    send_done(s, 0, "", result);
    if (result) buffer_free(result);
}

void stream_fail(struct stream *s, int error, const char *subject) {
    send_done(s, error, subject ? subject : "", NULL);
}

bool stream_malformed(struct stream *s, const struct reader *r) {
    if (r->bad) stream_fail(s, EPROTO, "request");
    return r->bad;
}

void stream_info(struct stream *s, struct buffer *info) {
    link_send(INFO, s->id, 0, buffer_data(info), buffer_size(info));
    buffer_free(info);
}

void stream_data(struct stream *s, uint8_t channel, const void *data, size_t size) {
    link_send(DATA, s->id, channel, data, size);
    s->credit -= (int64_t)size + DATA_OVERHEAD;
}

/* Slow work runs in a child, so that the loop goes on. Returns true in the child, which exits with an errno. */
bool stream_fork_worker(struct stream *s, int *output) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) {
        stream_fail(s, errno, "pipe");
        return false;
    }
    pid_t pid = fork();
    if (pid == 0) {
        /* A copy of a process's stdin, held here, would keep it from ever seeing the end of its input. */
        *output = dup2(ends[1], 3);
        syscall(SYS_close_range, 4, ~0u, 0);
        reset_signals();
        return true;
    }
    int error = errno;
    close(ends[1]);
    s->source = ends[0];
    fcntl(s->source, F_SETFL, O_NONBLOCK);
    s->worker = pid;
    s->answered = true;
    if (pid < 0) stream_fail(s, error, "fork");
    return false;
}

void streams_reaped(pid_t pid, int status) {
    for (struct stream *s = streams; s; s = s->next) {
        if (s->worker != pid) continue;
        s->worker = 0;
        s->error = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
    }
}

static size_t sendable(const struct stream *s) {
    return s->credit <= 0 ? 0 : s->credit < MAX_PAYLOAD ? (size_t)s->credit : MAX_PAYLOAD;
}

static void on_source(void *owner) {
    struct stream *s = owner;
    static uint8_t chunk[MAX_PAYLOAD];
    if (s->finished) return;
    ssize_t size = read(s->source, chunk, s->source_left < sendable(s) ? s->source_left : sendable(s));
    if (size < 0) {
        if (errno != EAGAIN) stream_fail(s, errno, s->path);
        return;
    }
    if (size) stream_data(s, 0, chunk, (size_t)size);
    if (!size || !(s->source_left -= (size_t)size)) close_fd(&s->source);
}

static void grant(struct stream *s, size_t size) {
    uint32_t credit = (uint32_t)size;
    link_send(CREDIT, s->id, 0, &credit, sizeof credit);
}

static void on_sink(void *owner) {
    struct stream *s = owner;
    if (s->finished) return;
    ssize_t size = write(s->sink, buffer_data(&s->inbox), buffer_size(&s->inbox));
    /* A terminal that nobody holds any more stays full, and reports no error. */
    struct pollfd sink = {s->sink, POLLOUT, 0};
    if (size < 0 && errno == EAGAIN && poll(&sink, 1, 0) > 0 && sink.revents & POLLHUP) errno = EPIPE;
    if (size < 0 && errno != EAGAIN && s->is_socket) {
        if (!s->error) s->error = errno;
        size = (ssize_t)buffer_size(&s->inbox);
    }
    if (size < 0 && errno != EAGAIN) stream_fail(s, errno, s->path);
    if (size <= 0) return;
    buffer_drop(&s->inbox, (size_t)size);
    if (!s->input_ended) grant(s, (size_t)size);
}

static void advance(struct stream *s) {
    while (buffer_size(&s->outbox) && sendable(s)) {
        size_t size = buffer_size(&s->outbox) < sendable(s) ? buffer_size(&s->outbox) : sendable(s);
        stream_data(s, 0, buffer_data(&s->outbox), size);
        buffer_drop(&s->outbox, size);
    }
    bool all_sent = s->answered && !buffer_size(&s->outbox) && s->source < 0 && !s->worker;
    bool all_written = s->sink >= 0 && s->input_ended && !buffer_size(&s->inbox);
    if (all_sent && s->error) stream_fail(s, s->error, s->path);
    else if (all_sent || all_written) stream_done(s, NULL);
}

void streams_watch(void) {
    for (struct stream **at = &streams, *s; (s = *at);) {
        if (!s->finished) (s->is_socket ? dial_advance : advance)(s);
        if (s->finished) {
            *at = s->next;
            buffer_free(&s->outbox);
            buffer_free(&s->inbox);
            buffer_free(&s->addresses);
            free(s->path);
            free(s);
            continue;
        }
        watch(s->connecting, POLLOUT, dial_ready, s);
        if (sendable(s)) watch(s->source, POLLIN, on_source, s);
        if (buffer_size(&s->inbox)) watch(s->sink, POLLOUT, on_sink, s);
        at = &s->next;
    }
}

static void open_stream(uint32_t id) {
    struct stream *s = must(malloc(sizeof *s));
    *s = (struct stream){
        .next = streams, .id = id, .credit = WINDOW, .source = -1, .source_left = UINT64_MAX, .sink = -1, .connecting = -1,
    };
    streams = s;
    struct reader r = {buffer_data(&request), buffer_size(&request), false};
    uint32_t op = get_u32(&r);
    if (request_too_large) stream_fail(s, E2BIG, "request");
    else if (op >= sizeof operations / sizeof *operations || !operations[op]) stream_fail(s, ENOSYS, "operation");
    else operations[op](s, &r);
    buffer_free(&request);
    request_too_large = false;
}

void streams_receive(enum kind kind, uint32_t id, const uint8_t *payload, size_t size) {
    if (kind == OPEN_PART || kind == OPEN) {
        if (buffer_size(&request) + size > MAX_REQUEST) request_too_large = true;
        else put_raw(&request, payload, size);
        if (kind == OPEN) open_stream(id);
        return;
    }
    struct stream *s = streams;
    while (s && (s->id != id || s->finished)) s = s->next;
    if (!s) return;
    struct reader r = {payload, size, false};
    bool takes_data = (s->sink >= 0 || s->connecting >= 0) && buffer_size(&s->inbox) + size <= WINDOW;
    if (kind == CREDIT) s->credit += get_u32(&r);
    else if (kind == END_OF_DATA) s->input_ended = true;
    else if (kind == CANCEL) finish(s);
    else if (kind == DATA && takes_data) put_raw(&s->inbox, payload, size);
    else stream_fail(s, EPROTO, "frame");
}

void streams_reset(void) {
    for (struct stream *s = streams; s; s = s->next) finish(s);
    buffer_free(&request);
    request_too_large = false;
}

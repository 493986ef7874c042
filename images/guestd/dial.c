/* TCP connections to servers in the guest, carried by a stream. Each direction ends by itself. */
#include "guestd.h"
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

union address { struct sockaddr any; struct sockaddr_in four; struct sockaddr_in6 six; };

static void try_next_address(struct stream *s) {
    while (buffer_size(&s->addresses)) {
        union address to;
        memcpy(&to, buffer_data(&s->addresses), sizeof to);
        buffer_drop(&s->addresses, sizeof to);
        s->connecting = socket(to.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (s->connecting < 0 && errno != EAFNOSUPPORT) {
            stream_fail(s, errno, s->path);
            return;
        }
        if (!connect(s->connecting, &to.any, sizeof to) || errno == EINPROGRESS) return;
        close_fd(&s->connecting);
    }
    stream_fail(s, ECONNREFUSED, s->path);
}

/* TCP lets a socket reach itself, if it happens to be given the port that it dials. */
static bool reached_a_server(int fd) {
    union address own = {0}, peer = {0};
    if (getpeername(fd, &peer.any, &(socklen_t){sizeof peer})) return false;
    return getsockname(fd, &own.any, &(socklen_t){sizeof own}) || own.four.sin_port != peer.four.sin_port;
}

void dial_ready(void *owner) {
    struct stream *s = owner;
    if (s->finished) return;
    if (!reached_a_server(s->connecting)) {
        close_fd(&s->connecting);
        try_next_address(s);
        return;
    }
    setsockopt(s->connecting, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    s->source = s->connecting;
    s->connecting = -1;
    if ((s->sink = fcntl(s->source, F_DUPFD_CLOEXEC, 3)) < 0) stream_fail(s, errno, s->path);
    else stream_info(s, &(struct buffer){0});
}

void dial_advance(struct stream *s) {
    if (s->connecting >= 0) return;
    if (s->sink >= 0 && s->input_ended && !buffer_size(&s->inbox)) {
        shutdown(s->sink, SHUT_WR);
        close_fd(&s->sink);
    }
    /* A failed write is told only now, since the server may have answered before it hung up. */
    if (s->source >= 0) return;
    if (!s->output_ended && s->error != ECONNRESET) link_send(END_OF_DATA, s->id, 0, NULL, 0);
    s->output_ended = true;
    if (s->error) stream_fail(s, s->error, s->path);
    else if (s->sink < 0) stream_done(s, NULL);
}

void op_dial(struct stream *s, struct reader *r) {
    uint16_t port = (uint16_t)get_u32(r);
    for (uint32_t count = get_u32(r); count && !r->bad; count--) {
        const char *written = get_text(r);
        union address to = {.six = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
        if (inet_pton(AF_INET, written, &to.four.sin_addr) == 1) to.any.sa_family = AF_INET;
        else if (inet_pton(AF_INET6, written, &to.six.sin6_addr) != 1) r->bad = true;
        put_raw(&s->addresses, &to, sizeof to);
    }
    if (stream_malformed(s, r)) return;
    char subject[16];
    snprintf(subject, sizeof subject, "port %u", port);
    s->path = must(strdup(subject));
    s->is_socket = true;
    try_next_address(s);
}

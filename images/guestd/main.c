/* The event loop. It sleeps with no timer unless a process has a deadline. */
#include "guestd.h"
#include <sys/signalfd.h>
#include <time.h>

struct callback { ready_fn *ready; void *owner; };

bool is_init;
static struct buffer polled, callbacks;
static uint64_t deadline_ms;
static int signals;

_Noreturn void die(const char *what) {
    fprintf(stderr, "guestd: %s: %s\n", what, strerror(errno));
    _exit(1);
}

void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

void watch(int fd, short events, ready_fn *ready, void *owner) {
    if (fd < 0) return;
    put_raw(&polled, &(struct pollfd){fd, events, 0}, sizeof(struct pollfd));
    put_raw(&callbacks, &(struct callback){ready, owner}, sizeof(struct callback));
}

void watch_deadline(uint64_t at_ms) {
    if (!deadline_ms || at_ms < deadline_ms) deadline_ms = at_ms;
}

void reset_signals(void) {
    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static void on_signal(void *unused) {
    (void)unused;
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) == sizeof info) {
        /* Only tests send this. It lets the leak checker run. */
        if (info.ssi_signo == SIGTERM && !is_init) exit(0);
        if (info.ssi_signo == SIGIO) transport_port_changed();
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        processes_reaped(pid, status);
        streams_reaped(pid, status);
    }
}

static void catch_signals(void) {
    sigset_t caught;
    sigemptyset(&caught);
    sigaddset(&caught, SIGCHLD);
    sigaddset(&caught, SIGIO);
    sigaddset(&caught, SIGTERM);
    sigprocmask(SIG_BLOCK, &caught, NULL);
    signal(SIGPIPE, SIG_IGN);
    signals = signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signals < 0) die("signalfd");
}

static void turn(void) {
    buffer_drop(&polled, buffer_size(&polled));
    buffer_drop(&callbacks, buffer_size(&callbacks));
    deadline_ms = 0;
    watch(signals, POLLIN, on_signal, NULL);
    kernel_log_watch();
    processes_watch();
    watchers_watch();
    streams_watch();
    transport_flush();
    transport_watch();

    int timeout_ms = -1;
    if (deadline_ms) {
        uint64_t now = now_ms(), left = deadline_ms > now ? deadline_ms - now : 0;
        timeout_ms = left < INT_MAX ? (int)left : INT_MAX;
    }
    struct pollfd *fds = (struct pollfd *)buffer_data(&polled);
    struct callback *waiting = (struct callback *)buffer_data(&callbacks);
    size_t count = buffer_size(&polled) / sizeof *fds;
    if (poll(fds, count, timeout_ms) <= 0) return;
    for (size_t i = 0; i < count; i++)
        if (fds[i].revents) waiting[i].ready(waiting[i].owner);
}

int main(int count, char **arguments) {
    bool listens = count == 3 && !strcmp(arguments[1], "--listen");
    is_init = !listens && getpid() == 1;
    if (!is_init && !listens) {
        fprintf(stderr, "usage: guestd --listen SOCKET (or run it as init)\n");
        return 2;
    }
    if (is_init) boot();
    catch_signals();
    const char *link = getenv("ramet_link"); /* from the kernel's command line */
    if (!is_init) transport_listen(arguments[2]);
    else if (link && !strcmp(link, "vsock")) transport_listen_vsock();
    else transport_open_port();
    for (;;) turn();
}

/* The processes that the host started: their output, their input, their end. */
#include "guestd.h"
#include <dirent.h>
#include <sys/ioctl.h>

enum {
    MAX_BACKLOG = 128 * 1024, /* under WINDOW, so that a new listener can take it all at once */
    KEPT_AFTER_END = 128,     /* how many ended processes can still be attached to */
};

static struct process *processes; /* newest first, by start or by end */

#define EACH_LISTENER(s, p) for (struct stream *s = streams; s; s = s->next) if (s->process == (p))

void processes_add(struct process *p) {
    p->next = processes;
    processes = p;
}

static void send_start(struct stream *s, const struct process *p) {
    struct buffer info = {0};
    put_u32(&info, (uint32_t)p->pid);
    stream_info(s, &info);
}

static void send_end(struct stream *s, const struct process *p) {
    struct buffer result = {0};
    put_u32(&result, (uint32_t)p->status);
    put_u32(&result, p->timed_out);
    stream_done(s, &result);
}

/* Signals the whole session, as a shell may have put its jobs in groups of their own. Who called setsid has left it. */
static void signal_session(pid_t leader, int number) {
    if (kill(-leader, number)) kill(leader, number);
    DIR *all = opendir("/proc");
    if (!all) return;
    for (struct dirent *entry; (entry = readdir(all));) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 1 && getsid(pid) == leader && getpgid(pid) != leader) kill(pid, number);
    }
    closedir(all);
}

static void on_report(void *owner) {
    struct process *p = owner;
    struct spawn_failure failure;
    ssize_t size = read(p->report, &failure, sizeof failure);
    if (size < 0 && errno == EAGAIN) return;
    close_fd(&p->report);
    p->stillborn = size == sizeof failure;
    EACH_LISTENER(s, p) {
        if (p->stillborn) stream_fail(s, failure.error, failure.in_cwd ? p->cwd : p->program);
        else send_start(s, p);
    }
}

/* The slowest listener sets the pace. With none, output flows freely into the backlog. */
static size_t readable(const struct output *o) {
    int64_t most = MAX_PAYLOAD;
    EACH_LISTENER(s, o->process) if (s->credit < most) most = s->credit;
    if (o->process->exited && !o->process->ended && (int64_t)o->owed < most) most = (int64_t)o->owed;
    return most > 0 ? (size_t)most : 0;
}

static size_t pop_backlog(struct process *p, uint8_t *channel, const uint8_t **data) {
    struct reader r = {buffer_data(&p->backlog), buffer_size(&p->backlog), false};
    *channel = (uint8_t)get_u32(&r);
    size_t size = get_u32(&r);
    *data = get_raw(&r, size);
    buffer_drop(&p->backlog, buffer_size(&p->backlog) - r.left);
    p->backlog_cost -= size + DATA_OVERHEAD;
    return size;
}

static void push_backlog(struct process *p, uint8_t channel, const uint8_t *data, size_t size) {
    uint8_t dropped_channel;
    const uint8_t *dropped;
    while (p->backlog_cost + size + DATA_OVERHEAD > MAX_BACKLOG) pop_backlog(p, &dropped_channel, &dropped);
    put_u32(&p->backlog, channel);
    put_u32(&p->backlog, (uint32_t)size);
    put_raw(&p->backlog, data, size);
    p->backlog_cost += size + DATA_OVERHEAD;
}

static void on_output(void *owner) {
    struct output *o = owner;
    static uint8_t chunk[MAX_PAYLOAD];
    size_t most = readable(o);
    if (!most) return;
    ssize_t size = read(o->fd, chunk, most);
    if (size < 0 && errno == EAGAIN && !o->owed) return;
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
    if (!heard) push_backlog(o->process, o->channel, chunk, (size_t)size);
}

void processes_reaped(pid_t pid, int status) {
    for (struct process **at = &processes, *p; (p = *at); at = &p->next) {
        if (p->pid != pid || p->exited) continue;
        p->exited = true;
        p->status = status;
        close_fd(&p->input);
        /* The command's output is what its pipes hold now. Waiting for them to close would wait for its children. */
        for (int i = 0; i < 2; i++) {
            int held = 0;
            if (p->outputs[i].fd >= 0) ioctl(p->outputs[i].fd, FIONREAD, &held);
            p->outputs[i].owed = (size_t)held;
        }
        *at = p->next;
        processes_add(p);
        return;
    }
}

static void advance(struct process *p) {
    if (!p->exited && p->deadline_ms && now_ms() >= p->deadline_ms) {
        signal_session(p->pid, SIGKILL);
        p->deadline_ms = 0;
        p->timed_out = true;
    }
    if (p->exited && !p->ended && p->report < 0 && !p->outputs[0].owed && !p->outputs[1].owed) {
        p->ended = true;
        EACH_LISTENER(s, p) send_end(s, p);
    }
}

static void release(struct process *p) {
    buffer_free(&p->backlog);
    free(p->tag);
    free(p->note);
    free(p->program);
    free(p->cwd);
    free(p);
}

void processes_watch(void) {
    size_t ended = 0;
    for (struct process **at = &processes, *p; (p = *at);) {
        advance(p);
        bool silent = p->outputs[0].fd < 0 && p->outputs[1].fd < 0;
        if (p->ended && silent && (p->stillborn || ++ended > KEPT_AFTER_END)) {
            *at = p->next;
            release(p);
            continue;
        }
        if (!p->exited && p->deadline_ms) watch_deadline(p->deadline_ms);
        watch(p->report, POLLIN, on_report, p);
        for (struct output *o = p->outputs; p->report < 0 && o < p->outputs + 2; o++)
            if (o->fd >= 0 && readable(o)) watch(o->fd, POLLIN, on_output, o);
        at = &p->next;
    }
}

/* Finds the process that a request selects, by pid or else by tag. */
static struct process *selected(struct stream *s, struct reader *r, bool even_if_exited) {
    pid_t pid = (pid_t)get_u32(r);
    const char *tag = get_text(r);
    if (stream_malformed(s, r)) return NULL;
    struct process *exited = NULL;
    for (struct process *p = processes; p; p = p->next) {
        if (p->stillborn || (pid ? p->pid != pid : !*tag || strcmp(p->tag, tag))) continue;
        if (!p->exited) return p;
        if (even_if_exited && !exited) exited = p;
    }
    if (!exited) stream_fail(s, ESRCH, "process");
    return exited;
}

void op_attach(struct stream *s, struct reader *r) {
    struct process *p = selected(s, r, true);
    if (!p) return;
    s->process = p;
    if (p->report < 0) send_start(s, p);
    while (p->backlog_cost) {
        uint8_t channel;
        const uint8_t *data;
        size_t size = pop_backlog(p, &channel, &data);
        stream_data(s, channel, data, size);
    }
    buffer_free(&p->backlog);
    if (p->ended) send_end(s, p);
}

void op_processes(struct stream *s, struct reader *r) {
    (void)r;
    for (struct process *p = processes; p; p = p->next) {
        if (p->exited || p->stillborn) continue;
        put_u32(&s->outbox, (uint32_t)p->pid);
        put_text(&s->outbox, p->tag);
        put_text(&s->outbox, p->note);
    }
    s->answered = true;
}

void op_signal(struct stream *s, struct reader *r) {
    int number = (int)get_u32(r);
    struct process *p = selected(s, r, false);
    if (!p) return;
    signal_session(p->pid, number);
    stream_done(s, NULL);
}

void op_stdin(struct stream *s, struct reader *r) {
    struct process *p = selected(s, r, false);
    if (!p) return;
    if (p->input < 0) stream_fail(s, EPIPE, "stdin");
    else if ((s->sink = fcntl(p->input, F_DUPFD_CLOEXEC, 3)) < 0) stream_fail(s, errno, "stdin");
}

void op_close_stdin(struct stream *s, struct reader *r) {
    struct process *p = selected(s, r, false);
    if (!p) return;
    close_fd(&p->input);
    stream_done(s, NULL);
}

/* The processes that the host started: their input, their signals, their end. */
#include "guestd.h"
#include <dirent.h>
#include <sys/ioctl.h>

/* How many ended processes can still be attached to, and how much of their output is kept. */
enum { KEPT_IF_HEARD = 128, KEPT_IF_UNHEARD = 1024, KEPT_BACKLOGS = 16 };

static struct process *processes; /* newest first, by start or by end */

void processes_add(struct process *p) {
    p->next = processes;
    processes = p;
}

static void send_start(struct stream *s, const struct process *p) {
    struct buffer info = {0};
    put_u32(&info, (uint32_t)p->pid);
    stream_info(s, &info);
}

static void put_end(struct buffer *b, const struct process *p) {
    put_u32(b, (uint32_t)p->status);
    put_u32(b, p->timed_out);
    put_u32(b, p->out_of_memory);
}

/* On no stream, since the host logs an end whether or not anybody listens. */
static void announce_end(const struct process *p) {
    struct buffer notice = {0};
    put_u32(&notice, (uint32_t)p->pid);
    put_text(&notice, p->program);
    put_end(&notice, p);
    link_send(INFO, 0, 0, buffer_data(&notice), buffer_size(&notice));
    buffer_free(&notice);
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

void processes_reaped(pid_t pid, int status) {
    for (struct process **at = &processes, *p; (p = *at); at = &p->next) {
        if (p->pid != pid || p->exited) continue;
        p->exited = true;
        p->status = status;
        close_fd(&p->input);
        /* A shell passes on the death of its child as a status. */
        bool by_sigkill = WIFEXITED(status) ? WEXITSTATUS(status) == 128 + SIGKILL : WTERMSIG(status) == SIGKILL;
        p->out_of_memory = by_sigkill && !p->killed && count_oom_kills(true) > p->earlier_oom_kills;
        output_settle(p);
        *at = p->next;
        processes_add(p);
        return;
    }
}

static void advance(struct process *p) {
    if (!p->exited && p->deadline_ms && now_ms() >= p->deadline_ms) {
        signal_session(p->pid, SIGKILL);
        p->deadline_ms = 0;
        p->timed_out = p->killed = true;
    }
    output_advance(p);
    if (p->exited && !p->ended && p->report < 0 && !p->outputs[0].owed && !p->outputs[1].owed) {
        p->ended = true;
        if (*p->note && !p->stillborn) announce_end(p);
        free(p->note);
        p->note = NULL;
        output_advance(p);
    }
    if (!p->ended || buffer_size(&p->backlog)) return;
    EACH_LISTENER(s, p) {
        struct buffer result = {0};
        put_end(&result, p);
        stream_done(s, &result);
        p->end_heard = true;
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

static bool is_listened_to(const struct process *p) {
    EACH_LISTENER(s, p) return true;
    return false;
}

void processes_watch(void) {
    size_t heard = 0, unheard = 0, kept_bytes = 0;
    for (struct process **at = &processes, *p; (p = *at);) {
        advance(p);
        if (p->ended && !is_listened_to(p)) {
            if ((kept_bytes += buffer_size(&p->backlog)) > KEPT_BACKLOGS * p->max_backlog) buffer_free(&p->backlog);
            bool silent = p->outputs[0].fd < 0 && p->outputs[1].fd < 0;
            if (silent && (p->stillborn || (p->end_heard ? ++heard > KEPT_IF_HEARD : ++unheard > KEPT_IF_UNHEARD))) {
                *at = p->next;
                release(p);
                continue;
            }
        }
        if (!p->exited && p->deadline_ms) watch_deadline(p->deadline_ms);
        watch(p->report, POLLIN, on_report, p);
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
    p->killed |= number == SIGKILL;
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
    if (p->has_terminal) {
        stream_fail(s, EINVAL, "terminal");
        return;
    }
    close_fd(&p->input);
    stream_done(s, NULL);
}

void op_resize(struct stream *s, struct reader *r) {
    struct winsize size = {0};
    size.ws_col = (unsigned short)get_u32(r);
    size.ws_row = (unsigned short)get_u32(r);
    struct process *p = selected(s, r, false);
    if (!p) return;
    if (!p->has_terminal || ioctl(p->input, TIOCSWINSZ, &size)) stream_fail(s, ENOTTY, "terminal");
    else stream_done(s, NULL);
}

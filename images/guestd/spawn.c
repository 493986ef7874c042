/* Starting a process. */
#include "guestd.h"
#include <grp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <termios.h>

enum { WANTS_STDIN = 1, WANTS_TERMINAL = 2, MAX_GROUPS = 256, USER_VARIABLES = 3 };
enum { STDOUT_CHANNEL = 1, STDERR_CHANNEL, TERMINAL_CHANNEL };
enum { IN, OUT, ERR, REPORT, PIPES };

struct launch {
    struct user user;
    gid_t groups[MAX_GROUPS];
    int group_count;
    char cwd[PATH_MAX];
    const char **arguments, **environment;
    uint32_t flags;
    struct winsize size;
    int pipes[PIPES][2];
};

static const char **get_list(struct reader *r, size_t spare) {
    size_t count = get_u32(r);
    if (count > r->left) {
        r->bad = true;
        count = 0;
    }
    const char **list = must(calloc(count + spare + 1, sizeof *list));
    for (size_t i = 0; i < count; i++) list[i] = get_text(r);
    return list;
}

static void set_default(const char **environment, char *storage, const char *prefix, const char *value) {
    for (; *environment; environment++)
        if (!strncmp(*environment, prefix, strlen(prefix))) return;
    snprintf(storage, PATH_MAX + 16, "%s%s", prefix, value);
    *environment = storage;
}

/* Moving a process into a cgroup waits for an RCU grace period. Being born there does not. */
static pid_t fork_into_workload(void) {
    struct {
        uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid, set_tid_size, cgroup;
    } arguments = {.flags = 0x200000000 /* CLONE_INTO_CGROUP */, .exit_signal = SIGCHLD};
    arguments.cgroup = (uint64_t)workload_cgroup;
    pid_t pid = workload_cgroup < 0 ? -1 : (pid_t)syscall(SYS_clone3, &arguments, sizeof arguments);
    return pid < 0 ? fork() : pid;
}

/* libc did not see this fork, so its wrappers that act on every thread must not be used. */
static bool become(const struct launch *l) {
    if (!is_init && l->user.uid == getuid()) return true;
    return !syscall(SYS_setgroups, l->group_count, l->groups) && !syscall(SYS_setgid, l->user.gid) &&
           !syscall(SYS_setuid, l->user.uid);
}

static _Noreturn void run_child(struct launch *l) {
    struct spawn_failure failure = {0};
    reset_signals();
    setsid();
    dup2(l->pipes[IN][0], 0);
    dup2(l->pipes[OUT][1], 1);
    dup2(l->pipes[ERR][1], 2);
    if (l->flags & WANTS_TERMINAL) ioctl(0, TIOCSCTTY, 0);
    /* Opening /dev/stdout checks the owner of the pipe behind it. */
    for (int pipe = IN; pipe <= ERR; pipe++)
        if (l->pipes[pipe][1] >= 0 && fchown(pipe, l->user.uid, l->user.gid)) break;
    if (become(l) && !(failure.in_cwd = chdir(l->cwd) != 0)) {
        environ = (char **)l->environment;
        execvp(l->arguments[0], (char **)l->arguments);
    }
    failure.error = errno;
    _exit(write(l->pipes[REPORT][1], &failure, sizeof failure) < 0 ? 126 : 127);
}

static int take(int *fd) {
    int taken = *fd;
    *fd = -1;
    if (taken >= 0) fcntl(taken, F_SETFL, O_NONBLOCK);
    return taken;
}

/* Its two sides stand in for the ends of the three pipes. */
static bool open_terminal(struct launch *l) {
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    struct termios modes;
    int outside = l->pipes[OUT][0] = open("/dev/ptmx", flags);
    if (outside < 0 || unlockpt(outside) || ioctl(outside, TIOCSWINSZ, &l->size)) return false;
    const char *name = ptsname(outside);
    int inside = l->pipes[IN][0] = name ? open(name, flags) : -1;
    if (inside < 0 || tcgetattr(inside, &modes)) return false;
    modes.c_iflag |= IUTF8;
    return !tcsetattr(inside, TCSANOW, &modes) && (l->pipes[IN][1] = fcntl(outside, F_DUPFD_CLOEXEC, 3)) >= 0 &&
           (l->pipes[OUT][1] = fcntl(inside, F_DUPFD_CLOEXEC, 3)) >= 0 &&
           (l->pipes[ERR][1] = fcntl(inside, F_DUPFD_CLOEXEC, 3)) >= 0;
}

static bool open_pipes(struct launch *l) {
    bool has_input = l->flags & WANTS_STDIN ? !pipe2(l->pipes[IN], O_CLOEXEC)
                                            : (l->pipes[IN][0] = open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0;
    return has_input && !pipe2(l->pipes[OUT], O_CLOEXEC) && !pipe2(l->pipes[ERR], O_CLOEXEC);
}

static struct process *launch(struct stream *s, struct launch *l) {
    struct process *p = NULL;
    bool has_terminal = l->flags & WANTS_TERMINAL;
    /* An image with no bash is asked for it at every command, which should not cost a fork. */
    if (l->arguments[0][0] == '/' && access(l->arguments[0], F_OK)) {
        stream_fail(s, errno, l->arguments[0]);
        return NULL;
    }
    memset(l->pipes, -1, sizeof l->pipes);
    bool ready = (has_terminal ? open_terminal(l) : open_pipes(l)) && !pipe2(l->pipes[REPORT], O_CLOEXEC);
    pid_t pid = ready ? fork_into_workload() : -1;
    if (pid == 0) run_child(l);
    if (pid < 0) {
        stream_fail(s, errno, "fork");
    } else {
        p = must(malloc(sizeof *p));
        *p = (struct process){
            .pid = pid,
            .program = must(strdup(l->arguments[0])),
            .cwd = must(strdup(l->cwd)),
            .report = take(&l->pipes[REPORT][0]),
            .input = take(&l->pipes[IN][1]),
            .outputs = {{p, take(&l->pipes[OUT][0]), has_terminal ? TERMINAL_CHANNEL : STDOUT_CHANNEL, 0},
                        {p, take(&l->pipes[ERR][0]), STDERR_CHANNEL, 0}},
            .has_terminal = has_terminal,
            .earlier_oom_kills = count_oom_kills(false),
        };
    }
    for (int i = 0; i < 2 * PIPES; i++) close_fd(&l->pipes[i / 2][i % 2]);
    return p;
}

void op_spawn(struct stream *s, struct reader *r) {
    static struct launch l;
    static char variables[USER_VARIABLES][PATH_MAX + 16];
    const char *user = get_text(r), *cwd = get_text(r), *tag = get_text(r), *note = get_text(r);
    l.flags = get_u32(r);
    l.size.ws_col = (unsigned short)get_u32(r);
    l.size.ws_row = (unsigned short)get_u32(r);
    uint32_t max_backlog = get_u32(r);
    uint64_t timeout_ms = get_u64(r);
    l.arguments = get_list(r, 0);
    l.environment = get_list(r, USER_VARIABLES);
    if (!l.arguments[0]) r->bad = true;

    if (!stream_malformed(s, r) && user_find(s, user, &l.user) && user_resolve(s, &l.user, cwd, l.cwd)) {
        /* Accounts such as nobody have a home that does not exist. */
        if (!*cwd && access(l.cwd, F_OK)) strcpy(l.cwd, "/");
        l.group_count = MAX_GROUPS;
        if (l.user.group_named || getgrouplist(l.user.name, l.user.gid, l.groups, &l.group_count) < 0) {
            l.groups[0] = l.user.gid;
            l.group_count = 1;
        }
        set_default(l.environment, variables[0], "HOME=", l.user.home);
        set_default(l.environment, variables[1], "USER=", l.user.name);
        set_default(l.environment, variables[2], "LOGNAME=", l.user.name);
        struct process *p = launch(s, &l);
        if (p) {
            p->tag = must(strdup(tag));
            p->note = must(strdup(note));
            p->max_backlog = max_backlog;
            p->deadline_ms = timeout_ms ? now_ms() + timeout_ms : 0;
            s->process = p;
            processes_add(p);
        }
    }
    free(l.arguments);
    free(l.environment);
}

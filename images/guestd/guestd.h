/* guestd: PID 1 of every sandbox. docs/guest-protocol.md describes what it speaks. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PROTOCOL_VERSION = 1,
    MAX_PAYLOAD = 64 * 1024,
    MAX_REQUEST = 4 * 1024 * 1024,
    WINDOW = 256 * 1024, /* the credit that a stream starts with, each way */
    DATA_OVERHEAD = 32,  /* what a DATA frame costs on top of its payload, so that tiny frames are bounded too */
};

/* Errors that have no errno. */
enum { E_NO_USER = 1000, E_WATCH_OVERFLOW, E_TOO_MANY_WATCHERS, E_TOO_MANY_DIRECTORIES };

enum kind { HELLO = 1, WELCOME, ACK, OPEN_PART, OPEN, INFO, DATA, CREDIT, END_OF_DATA, DONE, CANCEL };

enum op {
    OP_PING = 1, OP_WAKE, OP_FREEZE, OP_SYNC, OP_NETWORK, OP_METRICS, OP_DIAL,
    OP_SPAWN = 10, OP_ATTACH, OP_PROCESSES, OP_SIGNAL, OP_STDIN, OP_CLOSE_STDIN, OP_RESIZE,
    OP_STAT = 20, OP_LIST, OP_MKDIR, OP_MOVE, OP_REMOVE, OP_READ, OP_WRITE, OP_CHMOD,
    OP_WATCH = 30, OP_CHANGES, OP_UNWATCH,
};

/* buffer.c: a queue of bytes, and the fields that messages are made of. */
struct buffer { uint8_t *memory; size_t start, end, capacity; };
struct reader { const uint8_t *at; size_t left; bool bad; };

static inline size_t buffer_size(const struct buffer *b) { return b->end - b->start; }
static inline uint8_t *buffer_data(const struct buffer *b) { return b->memory ? b->memory + b->start : NULL; }
void *must(void *allocation);
uint8_t *buffer_reserve(struct buffer *b, size_t size);
void buffer_drop(struct buffer *b, size_t size);
void buffer_free(struct buffer *b);
void put_raw(struct buffer *b, const void *data, size_t size);
void put_u32(struct buffer *b, uint32_t value);
void put_u64(struct buffer *b, uint64_t value);
void put_text(struct buffer *b, const char *text);
/* Past the end of the input these return zero or "", and set `bad`. */
uint32_t get_u32(struct reader *r);
uint64_t get_u64(struct reader *r);
const char *get_text(struct reader *r);
const uint8_t *get_raw(struct reader *r, size_t size);

/* main.c: each turn of the loop, every part says what it waits for. */
typedef void ready_fn(void *owner);
void watch(int fd, short events, ready_fn *ready, void *owner);
void watch_deadline(uint64_t at_ms);
void close_fd(int *fd);
uint64_t now_ms(void);
void reset_signals(void);

/* link.c: frames that arrive once and in order, over a connection that may drop at any byte. */
void link_send(enum kind kind, uint32_t stream, uint8_t channel, const void *payload, size_t size);
void link_receive(const uint8_t *data, size_t size);
void link_drop_torn_frame(void);
size_t link_pending(const uint8_t **data);
void link_written(size_t size);

/* transport.c: the connection under the link. */
extern bool over_vsock;
void transport_open_port(void);
void transport_listen_vsock(void);
void transport_listen(const char *path);
void transport_watch(void);
void transport_flush(void);
void transport_port_changed(void);

/* streams.c: one request each, with its flow control. */
struct process;
struct stream {
    struct stream *next;
    uint32_t id;
    int64_t credit;
    bool finished;
    int source;           /* copied to the host */
    uint64_t source_left; /* how much more of it is wanted */
    struct buffer outbox; /* sent before the source */
    bool answered;        /* DONE follows once outbox, source and worker have ended */
    pid_t worker;
    int error;
    int sink; /* receives the host's data */
    struct buffer inbox;
    bool input_ended;
    char *path;       /* the file being read or written */
    bool created;     /* `path` is removed unless the write completes */
    struct process *process; /* the process listened to */
    bool is_socket, output_ended;
    int connecting;
    struct buffer addresses; /* left to try if `connecting` is refused */
};
extern struct stream *streams;
void streams_receive(enum kind kind, uint32_t id, const uint8_t *payload, size_t size);
void streams_reset(void);
void streams_watch(void);
void streams_reaped(pid_t pid, int status);
void stream_data(struct stream *s, uint8_t channel, const void *data, size_t size);
void stream_info(struct stream *s, struct buffer *info);
void stream_done(struct stream *s, struct buffer *result);
void stream_fail(struct stream *s, int error, const char *subject);
bool stream_malformed(struct stream *s, const struct reader *r);
bool stream_fork_worker(struct stream *s, int *output);

/* users.c */
struct user { uid_t uid; gid_t gid; bool group_named; char name[256], home[PATH_MAX]; };
bool user_find(struct stream *s, const char *name, struct user *user);
bool user_resolve(struct stream *s, const struct user *user, const char *path, char resolved[PATH_MAX]);
const char *user_name(uid_t uid);
const char *group_name(gid_t gid);

/* Operations. Each reads its arguments and ends the stream, now or later. */
typedef void op_fn(struct stream *s, struct reader *r);
op_fn op_wake, op_freeze, op_sync, op_network;                                     /* machine.c */
op_fn op_metrics;                                                                  /* metrics.c */
op_fn op_dial;                                                                     /* dial.c */
op_fn op_spawn;                                                                    /* spawn.c */
op_fn op_attach, op_processes, op_signal, op_stdin, op_close_stdin, op_resize;     /* processes.c */
op_fn op_stat, op_list, op_mkdir, op_move, op_remove, op_read, op_write, op_chmod; /* files.c */
op_fn op_watch, op_changes, op_unwatch;                                            /* watchers.c */

/* files.c, entries.c */
struct target { struct user user; char path[PATH_MAX]; };
/* Looking a name up reads a whole file, and neighbours mostly have the same owner. */
struct owner { bool known; uid_t uid; gid_t gid; const char *user, *group; };
bool get_target(struct stream *s, struct reader *r, struct target *t);
int put_entry(struct buffer *b, const char *path, struct stat *own, struct owner *last);
int replace_metadata(int fd, struct reader *r);

/* tree.c, watchers.c */
enum change { CREATED = 1, WRITTEN, REMOVED, RENAMED, ATTRIBUTES_CHANGED };
struct tree {
    int fd;
    char *root;
    bool recursive;
    size_t max_directories;
    struct buffer directories;
    int (*changed)(struct tree *t, enum change change, const char *name);
};
bool join_path(char joined[PATH_MAX], const char *directory, const char *name);
int tree_open(struct tree *t);
int tree_read(struct tree *t);
void tree_close(struct tree *t);
void watchers_watch(void);
void watchers_stream_ended(const struct stream *s);

/* dial.c */
ready_fn dial_ready;
void dial_advance(struct stream *s);

/* metrics.c */
void kernel_log_watch(void);
uint64_t count_oom_kills(bool up_to_date);

/* processes.c, output.c */
#define EACH_LISTENER(s, p) for (struct stream *s = streams; s; s = s->next) if (s->process == (p))
struct output { struct process *process; int fd; uint8_t channel; size_t owed; };
struct process {
    struct process *next;
    pid_t pid;
    char *tag, *note, *program, *cwd;
    int report; /* open until exec; carries a `spawn_failure` if the child does not get that far */
    int input;
    struct output outputs[2];
    struct buffer backlog; /* output that came while nobody listened */
    size_t max_backlog;
    uint64_t deadline_ms, earlier_oom_kills;
    bool has_terminal, exited, ended, end_heard, killed, timed_out, out_of_memory, stillborn;
    int status;
};
struct spawn_failure { int error; bool in_cwd; };
void processes_add(struct process *p);
void processes_watch(void);
void processes_reaped(pid_t pid, int status);
void output_settle(struct process *p);
void output_advance(struct process *p);

/* boot.c, machine.c */
extern bool is_init; /* false when run as an ordinary program, where the machine is not ours to change */
extern int workload_cgroup;
extern bool workload_frozen;
void boot(void);
_Noreturn void die(const char *what);

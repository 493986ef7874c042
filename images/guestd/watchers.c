/* Watchers queue the changes in a tree. One with a name is polled, and outlives sessions; the others have a stream. */
#include "guestd.h"
#include <sys/vfs.h>

enum { RECURSIVE = 1, WITH_ENTRIES = 2, EVEN_IF_REMOTE = 4 };

struct watcher {
    struct tree tree; /* first, so that a tree is its watcher */
    struct watcher *next;
    char *name;
    struct stream *stream;
    struct buffer queue;
    size_t max_queued, last_size;
    bool with_entries, removed;
    int error;
};

static struct watcher *watchers;

static int enqueue(struct tree *tree, enum change change, const char *name) {
    struct watcher *w = (struct watcher *)tree;
    struct buffer record = {0}, *queue = w->stream ? &w->stream->outbox : &w->queue;
    char path[PATH_MAX];
    put_u32(&record, change);
    put_text(&record, name);
    if (w->with_entries && change != REMOVED && change != RENAMED && join_path(path, tree->root, name))
        put_entry(&record, path, &(struct stat){0}, &(struct owner){0});
    size_t size = buffer_size(&record), queued = buffer_size(queue);
    /* As in the kernel's own queue, a change that repeats the last unread one adds nothing. */
    bool repeated = size == w->last_size && queued >= size &&
                    !memcmp(buffer_data(queue) + queued - size, buffer_data(&record), size);
    bool overflows = !repeated && queued + size > w->max_queued;
    if (!repeated && !overflows) {
        put_u32(queue, (uint32_t)size);
        put_raw(queue, buffer_data(&record), size);
        w->last_size = size;
    }
    buffer_free(&record);
    return overflows ? E_WATCH_OVERFLOW : 0;
}

static void on_changes(void *owner) {
    struct watcher *w = owner;
    if (w->removed || w->error || !(w->error = tree_read(&w->tree))) return;
    tree_close(&w->tree);
    buffer_free(&w->queue);
    if (!w->stream) return;
    w->stream->error = w->error;
    w->stream->answered = true;
}

void watchers_stream_ended(const struct stream *s) {
    for (struct watcher *w = watchers; w; w = w->next) {
        if (w->stream != s) continue;
        w->stream = NULL;
        w->removed = true;
    }
}

void watchers_watch(void) {
    for (struct watcher **at = &watchers, *w; (w = *at);) {
        if (!w->removed) {
            watch(w->tree.fd, POLLIN, on_changes, w);
            at = &w->next;
            continue;
        }
        *at = w->next;
        tree_close(&w->tree);
        buffer_free(&w->queue);
        free(w->tree.root);
        free(w->name);
        free(w);
    }
}

/* A watcher that was abandoned overflows in the end, and then gives up its place. */
static bool make_room(size_t most) {
    struct watcher *failed = NULL;
    size_t count = 0;
    for (struct watcher *w = watchers; w; w = w->next) {
        count += !w->removed;
        if (!w->removed && w->error && !w->stream) failed = w;
    }
    if (count >= most && failed) failed->removed = true;
    return count < most || failed;
}

static bool is_remote(const char *path) {
    static const uint32_t kinds[] = {0x6969 /* NFS */, 0xff534d42 /* CIFS */, 0xfe534d42 /* SMB2 */, 0x65735546 /* FUSE */};
    struct statfs system;
    if (statfs(path, &system)) return false;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if ((uint32_t)system.f_type == kinds[i]) return true;
    return false;
}

void op_watch(struct stream *s, struct reader *r) {
    struct target t;
    const char *name = get_text(r);
    uint32_t flags = get_u32(r), max_watchers = get_u32(r), max_directories = get_u32(r), max_queued = get_u32(r);
    if (!get_target(s, r, &t)) return;
    int error = !(flags & EVEN_IF_REMOTE) && is_remote(t.path) ? EREMOTE : make_room(max_watchers) ? 0 : E_TOO_MANY_WATCHERS;
    if (error) {
        stream_fail(s, error, t.path);
        return;
    }
    struct watcher *w = must(malloc(sizeof *w));
    *w = (struct watcher){
        .tree = {.root = must(strdup(t.path)), .recursive = flags & RECURSIVE, .max_directories = max_directories,
                 .changed = enqueue},
        .next = watchers, .name = must(strdup(name)), .stream = *name ? NULL : s, .max_queued = max_queued,
        .with_entries = flags & WITH_ENTRIES,
    };
    watchers = w;
    error = tree_open(&w->tree);
    w->removed = error;
    if (error) stream_fail(s, error, t.path);
    else if (*name) stream_done(s, NULL);
    else stream_info(s, &(struct buffer){0});
}

static struct watcher *named(struct stream *s, struct reader *r) {
    const char *name = get_text(r);
    if (stream_malformed(s, r)) return NULL;
    for (struct watcher *w = watchers; w && *name; w = w->next)
        if (!w->removed && !strcmp(w->name, name)) return w;
    stream_fail(s, ESRCH, "watcher");
    return NULL;
}

void op_changes(struct stream *s, struct reader *r) {
    struct watcher *w = named(s, r);
    if (!w) return;
    on_changes(w);
    s->path = must(strdup(w->tree.root));
    s->error = w->error;
    s->outbox = w->queue;
    w->queue = (struct buffer){0};
    s->answered = true;
}

void op_unwatch(struct stream *s, struct reader *r) {
    struct watcher *w = named(s, r);
    if (!w) return;
    w->removed = true;
    stream_done(s, NULL);
}

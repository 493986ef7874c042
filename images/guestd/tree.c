/* A watched directory tree: which directories inotify covers, and its events turned into changes with whole names. */
#include "guestd.h"
#include <dirent.h>
#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/vfs.h>

enum { READS_PER_TURN = 256 };

struct directory { int id; char *name; /* relative to the root, which has "" */ };

static struct directory *directories(const struct tree *t) { return (struct directory *)buffer_data(&t->directories); }
static size_t count(const struct tree *t) { return buffer_size(&t->directories) / sizeof(struct directory); }

static int by_id(const void *a, const void *b) {
    return ((const struct directory *)a)->id - ((const struct directory *)b)->id;
}

/* The kernel hands out ids in rising order. */
static struct directory *find(const struct tree *t, int id) {
    struct directory wanted = {id, NULL};
    return count(t) ? bsearch(&wanted, directories(t), count(t), sizeof wanted, by_id) : NULL;
}

static void forget(struct tree *t, struct directory *d) {
    free(d->name);
    memmove(d, d + 1, (size_t)(directories(t) + count(t) - d - 1) * sizeof *d);
    t->directories.end -= sizeof *d;
}

static void forget_under(struct tree *t, const char *name) {
    size_t length = strlen(name);
    for (size_t i = count(t); i--;) {
        struct directory *d = directories(t) + i;
        if (strncmp(d->name, name, length) || (d->name[length] && d->name[length] != '/')) continue;
        inotify_rm_watch(t->fd, d->id);
        forget(t, d);
    }
}

bool join_path(char joined[PATH_MAX], const char *directory, const char *name) {
    return snprintf(joined, PATH_MAX, "%s%s%s", directory, *directory && *name ? "/" : "", name) < PATH_MAX;
}

static int add(struct tree *t, const char *name) {
    const uint32_t events = IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF;
    char path[PATH_MAX];
    struct statfs system;
    if (!join_path(path, t->root, name)) return ENAMETOOLONG;
    if (*name && !statfs(path, &system) && (system.f_type == PROC_SUPER_MAGIC || system.f_type == SYSFS_MAGIC)) return 0;
    int id = inotify_add_watch(t->fd, path, events | IN_ONLYDIR | IN_EXCL_UNLINK | (*name ? IN_DONT_FOLLOW : 0));
    /* One that has gone again is no error. */
    if (id < 0) return errno == ENOSPC ? E_TOO_MANY_DIRECTORIES : *name && (errno == ENOENT || errno == ENOTDIR) ? 0 : errno;
    if (find(t, id)) return 0;
    if (count(t) >= t->max_directories) return E_TOO_MANY_DIRECTORIES;
    put_raw(&t->directories, &(struct directory){id, must(strdup(name))}, sizeof(struct directory));
    return 0;
}

/* What a new directory got before it was covered has had no event, so with `announce` it is given one. */
static int cover(struct tree *t, const char *name, bool announce) {
    size_t next = count(t);
    int error = add(t, name);
    for (; t->recursive && !error && next < count(t); next++) {
        const char *parent = directories(t)[next].name;
        char path[PATH_MAX], child[PATH_MAX];
        DIR *listing = join_path(path, t->root, parent) ? opendir(path) : NULL;
        for (struct dirent *entry; listing && !error && (entry = readdir(listing));) {
            if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
            if (!join_path(child, parent, entry->d_name)) error = ENAMETOOLONG;
            if (!error && announce) error = t->changed(t, CREATED, child);
            if (!error && (entry->d_type == DT_DIR || entry->d_type == DT_UNKNOWN)) error = add(t, child);
        }
        if (listing) closedir(listing);
    }
    return error;
}

static int handle(struct tree *t, const struct inotify_event *event) {
    char name[PATH_MAX];
    uint32_t mask = event->mask;
    struct directory *d = find(t, event->wd);
    if (mask & IN_Q_OVERFLOW) return E_WATCH_OVERFLOW;
    if (d && mask & IN_IGNORED) forget(t, d);
    /* What happens to a subdirectory itself is told by its parent too. */
    if (!d || mask & IN_IGNORED || (!event->len && *d->name)) return 0;
    if (!join_path(name, d->name, event->len ? event->name : ".")) return ENAMETOOLONG;
    enum change change = mask & (IN_CREATE | IN_MOVED_TO)        ? CREATED
                         : mask & (IN_MOVED_FROM | IN_MOVE_SELF) ? RENAMED
                         : mask & IN_MODIFY                      ? WRITTEN
                         : mask & IN_ATTRIB                      ? ATTRIBUTES_CHANGED
                                                                 : REMOVED;
    int error = t->changed(t, change, name);
    if (error || !t->recursive || !(mask & IN_ISDIR)) return error;
    if (mask & IN_MOVED_FROM) forget_under(t, name);
    return change == CREATED ? cover(t, name, mask & IN_CREATE) : 0;
}

/* These two return an errno, after which the tree is of no more use. */
int tree_open(struct tree *t) {
    t->fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    return t->fd < 0 ? errno : cover(t, "", false);
}

int tree_read(struct tree *t) {
    static _Alignas(struct inotify_event) char events[16 * 1024];
    ssize_t size;
    for (int reads = 0; reads < READS_PER_TURN && (size = read(t->fd, events, sizeof events)) > 0; reads++) {
        for (char *at = events; at < events + size;) {
            const struct inotify_event *event = (const struct inotify_event *)at;
            int error = handle(t, event);
            if (error) return error;
            at += sizeof *event + event->len;
        }
    }
    return 0;
}

void tree_close(struct tree *t) {
    close_fd(&t->fd);
    for (size_t i = 0; i < count(t); i++) free(directories(t)[i].name);
    buffer_free(&t->directories);
}

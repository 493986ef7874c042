/* File operations. They run as root: the user picks the home directory and the owner of what is made. */
#include "guestd.h"
#include <dirent.h>
#include <ftw.h>

bool get_target(struct stream *s, struct reader *r, struct target *t) {
    const char *user = get_text(r), *path = get_text(r);
    if (stream_malformed(s, r) || !user_find(s, user, &t->user) || !user_resolve(s, &t->user, path, t->path)) return false;
    s->path = must(strdup(t->path));
    return true;
}

static void answer_with_entry(struct stream *s, const char *path) {
    struct buffer entry = {0};
    int error = put_entry(&entry, path, &(struct stat){0}, &(struct owner){0});
    if (error) stream_fail(s, error, path);
    else stream_done(s, &entry);
}

static int make_directory(const char *path, const struct user *user) {
    return mkdir(path, 0755) || chown(path, user->uid, user->gid) ? errno : 0;
}

static int make_parents(char *path, const struct user *user) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        if (!slash[strspn(slash, "/")]) break;
        *slash = 0;
        int error = make_directory(path, user);
        *slash = '/';
        if (error && error != EEXIST) return error;
    }
    return 0;
}

void op_stat(struct stream *s, struct reader *r) {
    struct target t;
    if (get_target(s, r, &t)) answer_with_entry(s, t.path);
}

void op_chmod(struct stream *s, struct reader *r) {
    struct target t;
    mode_t mode = get_u32(r);
    if (!get_target(s, r, &t)) return;
    if (chmod(t.path, mode)) stream_fail(s, errno, t.path);
    else stream_done(s, NULL);
}

void op_mkdir(struct stream *s, struct reader *r) {
    struct target t;
    struct stat existing;
    if (!get_target(s, r, &t)) return;
    int error = make_parents(t.path, &t.user);
    if (!error) error = make_directory(t.path, &t.user);
    if (error == EEXIST && (stat(t.path, &existing) || !S_ISDIR(existing.st_mode))) error = ENOTDIR;
    if (error) stream_fail(s, error, t.path);
    else answer_with_entry(s, t.path);
}

void op_move(struct stream *s, struct reader *r) {
    struct target t;
    char destination[PATH_MAX];
    if (!get_target(s, r, &t)) return;
    const char *wanted = get_text(r);
    if (stream_malformed(s, r) || !user_resolve(s, &t.user, wanted, destination)) return;
    if (lstat(t.path, &(struct stat){0})) {
        stream_fail(s, errno, t.path);
        return;
    }
    int error = make_parents(destination, &t.user);
    if (!error && rename(t.path, destination)) error = errno;
    if (error) stream_fail(s, error, destination);
    else answer_with_entry(s, destination);
}

static int by_name(const struct dirent **a, const struct dirent **b) { return strcmp((*a)->d_name, (*b)->d_name); }

static int list_into(FILE *out, char path[PATH_MAX], uint32_t depth, struct owner *last) {
    struct dirent **names;
    int count = scandir(path, &names, NULL, by_name);
    if (count < 0) return errno;
    size_t length = strlen(path);
    struct buffer entry = {0};
    for (int i = 0; i < count; free(names[i++])) {
        const char *name = names[i]->d_name;
        struct stat own;
        if (!strcmp(name, ".") || !strcmp(name, "..") || length + strlen(name) + 2 > PATH_MAX) continue;
        sprintf(path + length, "/%s", name);
        /* Entries come and go while we look. One that has gone is no error. */
        if (put_entry(&entry, path, &own, last)) continue;
        fwrite(buffer_data(&entry), 1, buffer_size(&entry), out);
        buffer_drop(&entry, buffer_size(&entry));
        if (depth > 1 && S_ISDIR(own.st_mode)) list_into(out, path, depth - 1, last);
    }
    path[length] = 0;
    buffer_free(&entry);
    free(names);
    return 0;
}

void op_list(struct stream *s, struct reader *r) {
    struct target t;
    int output;
    uint32_t depth = get_u32(r);
    if (!get_target(s, r, &t) || !stream_fork_worker(s, &output)) return;
    FILE *out = must(fdopen(output, "w"));
    int error = list_into(out, t.path, depth, &(struct owner){0});
    _exit(fflush(out) ? errno : error);
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *position) {
    (void)status, (void)type, (void)position;
    return remove(path) && errno != ENOENT ? errno : 0;
}

void op_remove(struct stream *s, struct reader *r) {
    struct target t;
    int output;
    if (!get_target(s, r, &t)) return;
    if (!remove(t.path) || errno == ENOENT) {
        stream_done(s, NULL);
    } else if (errno != ENOTEMPTY) {
        stream_fail(s, errno, t.path);
    } else if (stream_fork_worker(s, &output)) {
        int error = nftw(t.path, remove_one, 64, FTW_DEPTH | FTW_PHYS);
        _exit(error < 0 ? errno : error);
    }
}

/* Sends `length` bytes from `start`, which counts from the end if it is negative. */
void op_read(struct stream *s, struct reader *r) {
    struct target t;
    struct stat status;
    int64_t start = (int64_t)get_u64(r);
    uint64_t length = get_u64(r);
    if (!get_target(s, r, &t)) return;
    s->source = open(t.path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    int error = s->source < 0 || fstat(s->source, &status) ? errno : 0;
    if (!error && !S_ISREG(status.st_mode)) error = S_ISDIR(status.st_mode) ? EISDIR : ENXIO;
    if (error) {
        stream_fail(s, error, t.path);
        return;
    }
    /* A file in /proc or /sys has no blocks, and a size that means nothing. Such a file is sent whole. */
    int64_t size = status.st_blocks || status.st_size > 64 * 1024 ? status.st_size : 0;
    if (size) {
        if (start < 0) start = size + start < 0 ? 0 : size + start;
        if (start > size) start = size;
        s->source_left = length < (uint64_t)(size - start) ? length : (uint64_t)(size - start);
        lseek(s->source, start, SEEK_SET);
    }
    struct buffer info = {0};
    put_text(&info, t.path);
    put_u64(&info, (uint64_t)size);
    stream_info(s, &info);
    s->answered = true;
}

/* The content goes last, so that a file is still whole if its metadata is refused. */
static int start_over(struct stream *s, const struct user *user, struct reader *metadata) {
    struct stat status;
    if (fstat(s->sink, &status)) return errno;
    if (!S_ISREG(status.st_mode)) return 0;
    int error = replace_metadata(s->sink, metadata);
    if (error) return error;
    /* Files in /proc and /sys have no owner to set. */
    if (fchown(s->sink, user->uid, user->gid) && s->created) return errno;
    return status.st_size && ftruncate(s->sink, 0) ? errno : 0;
}

void op_write(struct stream *s, struct reader *r) {
    const int flags = O_WRONLY | O_CREAT | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    struct target t;
    struct reader metadata = *r;
    for (uint64_t texts = 2 * (uint64_t)get_u32(r); texts && !r->bad; texts--) get_text(r);
    if (!get_target(s, r, &t)) return;
    int error = make_parents(t.path, &t.user);
    if (!error) {
        s->sink = open(t.path, flags | O_EXCL, 0644);
        s->created = s->sink >= 0;
        if (s->sink < 0 && errno == EEXIST) s->sink = open(t.path, flags, 0644);
        error = s->sink < 0 ? errno : start_over(s, &t.user, &metadata);
    }
    if (error) {
        stream_fail(s, error, t.path);
        return;
    }
    struct buffer info = {0};
    put_text(&info, t.path);
    stream_info(s, &info);
}

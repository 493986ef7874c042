/* Reads records, and makes what each describes. On a failure it prints the errno and the path, and exits with 1. */
#include "unpacker.h"
#include <linux/limits.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

enum { END, REGULAR, DIRECTORY, SYMLINK, HARD_LINK, FIFO, CHARACTER, BLOCK, WHITEOUT, OPAQUE };
enum { KEEP_EXISTING = 1, OPEN_TREE_CLONE = 1 };

/* After it come the path, the target, for a regular file its pieces, and the extended attributes. */
static struct {
    uint32_t kind, flags, mode, uid, gid, major, minor, attributes;
    int64_t seconds, nanoseconds, size;
} record;

bool is_layer;
static char path[PATH_MAX], target[PATH_MAX];
static char input[1 << 18];
static size_t input_at, input_end;

void fail(void) {
    printf("%d %s", errno, path);
    exit(1);
}

/* Up to `most` bytes of the input, and at least one. */
static size_t take(const char **data, size_t most) {
    if (input_at == input_end) {
        errno = EPIPE;
        ssize_t size = read(0, input, sizeof input);
        if (size <= 0) fail();
        input_at = 0;
        input_end = (size_t)size;
    }
    if (most > input_end - input_at) most = input_end - input_at;
    *data = input + input_at;
    input_at += most;
    return most;
}

static void get(void *into, size_t size) {
    for (size_t done = 0; done < size;) {
        const char *data;
        size_t part = take(&data, size - done);
        memcpy((char *)into + done, data, part);
        done += part;
    }
}

static size_t get_text(char *into, size_t room) {
    uint32_t size;
    get(&size, sizeof size);
    errno = ENAMETOOLONG;
    if (size >= room) fail();
    get(into, size);
    into[size] = 0;
    return size;
}

/* With no file, the pieces are dropped. */
static void copy_pieces(int fd) {
    int64_t end = 0;
    for (struct { int64_t at, size; } piece; get(&piece, sizeof piece), piece.size; end = piece.at) {
        while (piece.size) {
            const char *data;
            ssize_t left = (ssize_t)take(&data, (size_t)piece.size);
            for (ssize_t done; left; left -= done, data += done, piece.at += done, piece.size -= done)
                if ((done = fd < 0 ? left : pwrite(fd, data, (size_t)left, piece.at)) < 0) fail();
        }
    }
    if (fd >= 0 && ((end < record.size && ftruncate(fd, record.size)) || close(fd))) fail();
}

/* With no name, they are dropped. So are those that Linux has no place for, such as macOS's. */
static void copy_attributes(const char *name) {
    static char key[XATTR_NAME_MAX + 1], value[XATTR_SIZE_MAX + 1];
    for (uint32_t i = 0; i < record.attributes; i++) {
        get_text(key, sizeof key);
        size_t size = get_text(value, sizeof value);
        if (name && lsetxattr(name, key, value, size, 0) && errno != ENOTSUP && errno != EPERM) fail();
    }
}

static void clear_attributes(const char *name) {
    static char keys[XATTR_LIST_MAX];
    ssize_t size = llistxattr(name, keys, sizeof keys);
    for (char *key = keys; key < keys + size; key += strlen(key) + 1)
        if (lremovexattr(name, key)) fail();
}

/* In this order, since a change of owner clears the setuid bit and capabilities. */
static void set_metadata(const char *name) {
    struct timespec time = {record.seconds, record.nanoseconds};
    if (lchown(name, record.uid, record.gid) || (record.kind != SYMLINK && chmod(name, record.mode))) fail();
    copy_attributes(name);
    if (utimensat(AT_FDCWD, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW)) fail();
}

/* A descriptor for a regular file, else 0, or -1. Never replaces or follows what has that name. */
static int create(const char *name) {
    switch (record.kind) {
    case REGULAR: return open(name, O_WRONLY | O_CREAT | O_EXCL, 0600);
    case DIRECTORY: return mkdir(name, 0700);
    case SYMLINK: return symlink(target, name);
    case HARD_LINK: return link(target, name);
    case FIFO: return mkfifo(name, 0600);
    default: return mknod(name, record.kind == BLOCK ? S_IFBLK : S_IFCHR, makedev(record.major, record.minor));
    }
}

static void merge_directory(const char *name) {
    static char inside[PATH_MAX + 2]; /* so that a link to the directory is followed */
    snprintf(inside, sizeof inside, "%s/.", name);
    if (is_layer) clear_attributes(inside);
    if (record.flags & KEEP_EXISTING) copy_attributes(NULL);
    else set_metadata(inside);
}

static bool is_the_target(const struct stat *status) {
    struct stat other;
    return !lstat(target, &other) && other.st_ino == status->st_ino && other.st_dev == status->st_dev;
}

static void add(const char *name) {
    struct stat old;
    if (is_layer) note_new(name);
    int made = create(name);
    if (made < 0) {
        if (errno != EEXIST || lstat(name, &old)) fail();
        bool leads_to_directory = !is_layer && record.kind == DIRECTORY && !stat(name, &old) && S_ISDIR(old.st_mode);
        if (record.kind == DIRECTORY && (S_ISDIR(old.st_mode) || leads_to_directory)) return merge_directory(name);
        errno = EISDIR;
        if (S_ISDIR(old.st_mode) && !is_layer) fail();
        bool replace = !(record.kind == HARD_LINK && is_the_target(&old)) && remove_all(name);
        if (replace && (made = create(name)) < 0) fail();
    }
    if (record.kind == REGULAR) copy_pieces(made);
    if (made < 0 || record.kind == HARD_LINK) copy_attributes(NULL);
    else set_metadata(name);
}

static void apply(void) {
    static char parent[PATH_MAX];
    char *name = strrchr(path, '/') + 1;
    snprintf(parent, sizeof parent, "%.*s", (int)(name - path), path);
    if (record.kind == OPAQUE) {
        if (enter(path, false)) remove_old_children();
    } else if (record.kind == WHITEOUT) {
        if (enter(parent, false)) remove_old(name);
    } else if (!*name) {
        leave();
        merge_directory("");
    } else {
        enter(parent, true);
        add(name);
    }
}

int main(int count, char **arguments) {
    unlink(arguments[0]);
    umask(0);
    is_layer = count > 1 && !strcmp(arguments[1], "layer");
    /* A layer sees the disk alone: a copy of its mount has no /proc, /sys, /dev or /run on top. */
    int disk = is_layer ? (int)syscall(SYS_open_tree, AT_FDCWD, "/", OPEN_TREE_CLONE) : -1;
    if (is_layer && (disk < 0 || fchdir(disk) || chroot("."))) fail();
    while (get(&record, sizeof record), record.kind != END) {
        get_text(path, sizeof path);
        get_text(target, sizeof target);
        apply();
    }
    leave();
    if (is_layer && syncfs(open("/", O_RDONLY))) fail();
    return 0;
}

/* Walking to directories, and removing what lower layers left in them. */
#include "unpacker.h"
#include <dirent.h>

enum { MAX_LINKS = 40 };

static char entered[PATH_MAX];
static bool is_entered;
static struct stat here;

/* Hashes of the names that this layer has made, as its whiteouts hide only those of lower layers. 0 is a free slot. */
static uint64_t *made;
static size_t made_slots, made_count;

static uint64_t hash_of(ino_t directory, const char *name) {
    uint64_t hash = directory * 0x9e3779b97f4a7c15;
    for (; *name; name++) {
        hash = (hash ^ (unsigned char)*name) * 0xff51afd7ed558ccd;
        hash ^= hash >> 32;
    }
    return hash ? hash : 1;
}

static uint64_t *slot_of(uint64_t hash) {
    size_t at = hash % made_slots;
    while (made[at] && made[at] != hash) at = (at + 1) % made_slots;
    return &made[at];
}

void note_new(const char *name) {
    if (2 * ++made_count > made_slots) {
        uint64_t *old = made;
        size_t old_slots = made_slots;
        made_slots = 4 * made_count;
        if (!(made = calloc(made_slots, sizeof *made))) fail();
        for (size_t i = 0; i < old_slots; i++)
            if (old[i]) *slot_of(old[i]) = old[i];
        free(old);
    }
    uint64_t hash = hash_of(here.st_ino, name);
    *slot_of(hash) = hash;
}

/* A layer gives each directory its time before the files in it, which would change it. */
static void restore_time(const struct stat *before) {
    if (is_layer && utimensat(AT_FDCWD, ".", (struct timespec[]){before->st_atim, before->st_mtim}, 0)) fail();
}

static void descend_creating(char *path, int links_left) {
    if (*path == '/' && chdir("/")) fail();
    for (char *name; (name = strsep(&path, "/"));) {
        if (!*name || !chdir(name)) continue;
        bool in_the_way = errno == ENOTDIR && is_layer;
        if (errno != ENOENT && !in_the_way) fail();
        char target[PATH_MAX + 1] = "";
        if (!in_the_way && readlink(name, target, PATH_MAX) > 0) {
            errno = ELOOP;
            if (!links_left) fail();
            descend_creating(target, links_left - 1);
            continue;
        }
        struct stat before;
        if (stat(".", &before) || (in_the_way && unlink(name)) || mkdir(name, 0755)) fail();
        restore_time(&before);
        if (chdir(name)) fail();
    }
}

void leave(void) {
    if (is_entered) restore_time(&here);
    is_entered = false;
}

/* Links on the way are followed. They cannot lead out of the root, which the kernel sees to. */
bool enter(const char *directory, bool create) {
    if (is_entered && !strcmp(entered, directory)) return true;
    leave();
    if (chdir(directory)) {
        if (!create) return false;
        descend_creating(strcpy(entered, directory), MAX_LINKS);
    }
    if (stat(".", &here)) fail();
    strcpy(entered, directory);
    return is_entered = true;
}

static bool prune(int parent, ino_t parent_inode, const char *name, bool spare_new);

static void prune_children(int parent, const char *name, bool spare_new) {
    struct stat before;
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *listing = fd < 0 || fstat(fd, &before) ? NULL : fdopendir(fd);
    if (!listing) fail();
    for (struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) prune(fd, before.st_ino, entry->d_name, spare_new);
    if (futimens(fd, (struct timespec[]){before.st_atim, before.st_mtim})) fail();
    closedir(listing);
}

/* Says whether the name is gone. A directory stays if it holds something new, or is one that guestd has mounted on. */
static bool prune(int parent, ino_t parent_inode, const char *name, bool spare_new) {
    struct stat status;
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW)) {
        if (errno != ENOENT) fail();
        return true;
    }
    if (S_ISDIR(status.st_mode)) prune_children(parent, name, spare_new);
    if (spare_new && made && *slot_of(hash_of(parent_inode, name))) return false;
    if (!unlinkat(parent, name, S_ISDIR(status.st_mode) ? AT_REMOVEDIR : 0)) return true;
    if (errno != ENOTEMPTY && errno != EBUSY) fail();
    return false;
}

bool remove_all(const char *name) { return prune(AT_FDCWD, here.st_ino, name, false); }

void remove_old(const char *name) { prune(AT_FDCWD, here.st_ino, name, true); }

void remove_old_children(void) { prune_children(AT_FDCWD, ".", true); }

/* What the host is told about a file, and the metadata that is kept in its extended attributes. */
#include "guestd.h"
#include <linux/limits.h>
#include <sys/xattr.h>

#define PREFIX "user.e2b."
enum { PREFIX_SIZE = sizeof PREFIX - 1, MAX_METADATA = 16 * 1024 /* so that an entry fits in a frame */ };

static char names[64 * 1024]; /* the most that the kernel lists */

#define EACH_NAME(name, size) for (char *name = names; name < names + ((size) < 0 ? 0 : (size)); name += strlen(name) + 1)

static void put_metadata(struct buffer *b, const char *path) {
    static char value[MAX_METADATA];
    struct buffer pairs = {0};
    uint32_t count = 0;
    ssize_t listed = listxattr(path, names, sizeof names);
    EACH_NAME(name, listed) {
        ssize_t size = strncmp(name, PREFIX, PREFIX_SIZE) ? -1 : getxattr(path, name, value, sizeof value - 1);
        if (size < 0 || buffer_size(&pairs) + (size_t)size > MAX_METADATA) continue;
        value[size] = 0;
        put_text(&pairs, name + PREFIX_SIZE);
        put_text(&pairs, value);
        count++;
    }
    put_u32(b, count);
    put_raw(b, buffer_data(&pairs), buffer_size(&pairs));
    buffer_free(&pairs);
}

/* Reads a count and that many keys and values. Returns an errno. */
int replace_metadata(int fd, struct reader *r) {
    ssize_t listed = flistxattr(fd, names, sizeof names);
    EACH_NAME(name, listed) if (!strncmp(name, PREFIX, PREFIX_SIZE) && fremovexattr(fd, name)) return errno;
    for (uint32_t count = get_u32(r); count; count--) {
        char name[XATTR_NAME_MAX + 1];
        const char *key = get_text(r), *value = get_text(r);
        if (r->bad || snprintf(name, sizeof name, PREFIX "%s", key) > XATTR_NAME_MAX) return EPROTO;
        if (fsetxattr(fd, name, value, strlen(value), 0)) return errno;
    }
    return 0;
}

int put_entry(struct buffer *b, const char *path, struct stat *own, struct owner *last) {
    struct stat followed;
    char target[PATH_MAX] = "";
    if (lstat(path, own)) return errno;
    followed = *own;
    if (S_ISLNK(own->st_mode) && (stat(path, &followed) || !realpath(path, target))) {
        followed.st_mode = 0;
        ssize_t size = readlink(path, target, sizeof target - 1);
        target[size < 0 ? 0 : size] = 0;
    }
    if (!last->known || last->uid != own->st_uid || last->gid != own->st_gid)
        *last = (struct owner){true, own->st_uid, own->st_gid, user_name(own->st_uid), group_name(own->st_gid)};
    put_text(b, path);
    put_u32(b, own->st_mode);
    put_u32(b, followed.st_mode);
    put_u64(b, (uint64_t)own->st_size);
    put_u64(b, (uint64_t)own->st_mtim.tv_sec);
    put_u32(b, (uint32_t)own->st_mtim.tv_nsec);
    put_text(b, last->user);
    put_text(b, last->group);
    put_text(b, target);
    put_metadata(b, path);
    return 0;
}

/* Accounts, read from the image's own /etc/passwd and /etc/group. */
#include "guestd.h"
#include <grp.h>
#include <pwd.h>

bool user_find(struct stream *s, const char *name, struct user *user) {
    struct passwd *entry = getpwnam(name);
    /* Root needs no entry: an image may have no /etc/passwd at all. */
    if (!entry && strcmp(name, "root")) {
        stream_fail(s, E_NO_USER, name);
        return false;
    }
    user->uid = entry ? entry->pw_uid : 0;
    user->gid = entry ? entry->pw_gid : 0;
    snprintf(user->name, sizeof user->name, "%s", name);
    snprintf(user->home, sizeof user->home, "%s", entry ? entry->pw_dir : "/");
    return true;
}

bool user_resolve(struct stream *s, const struct user *user, const char *path, char resolved[PATH_MAX]) {
    int size = path[0] == '/' ? snprintf(resolved, PATH_MAX, "%s", path)
                              : snprintf(resolved, PATH_MAX, "%s%s%s", user->home, *path ? "/" : "", path);
    if (size >= PATH_MAX) stream_fail(s, ENAMETOOLONG, path);
    return size < PATH_MAX;
}

const char *user_name(uid_t uid) {
    static char name[256];
    struct passwd *entry = getpwuid(uid);
    if (entry) snprintf(name, sizeof name, "%s", entry->pw_name);
    else snprintf(name, sizeof name, "%u", uid);
    return name;
}

const char *group_name(gid_t gid) {
    static char name[256];
    struct group *entry = getgrgid(gid);
    if (entry) snprintf(name, sizeof name, "%s", entry->gr_name);
    else snprintf(name, sizeof name, "%u", gid);
    return name;
}

/* Accounts, read from the image's own /etc/passwd and /etc/group. */
#include "guestd.h"
#include <grp.h>
#include <pwd.h>

static bool as_id(const char *text, uint32_t *id) {
    if (!*text || text[strspn(text, "0123456789")]) return false;
    unsigned long long value = strtoull(text, NULL, 10);
    *id = (uint32_t)value;
    return value < UINT32_MAX;
}

/* Root and numbers need no entry: an image may have no /etc/passwd at all. */
static bool find_account(const char *name, struct user *user) {
    uint32_t uid = 0;
    bool numeric = as_id(name, &uid);
    struct passwd *entry = numeric ? getpwuid(uid) : getpwnam(name);
    if (!entry && !numeric && strcmp(name, "root")) return false;
    user->uid = entry ? entry->pw_uid : uid;
    user->gid = entry ? entry->pw_gid : 0;
    snprintf(user->name, sizeof user->name, "%s", entry ? entry->pw_name : uid ? name : "root");
    snprintf(user->home, sizeof user->home, "%s", entry && *entry->pw_dir ? entry->pw_dir : "/");
    return true;
}

static bool find_group(const char *name, gid_t *gid) {
    if (as_id(name, gid)) return true;
    struct group *entry = getgrnam(name);
    *gid = entry ? entry->gr_gid : 0;
    return entry || !strcmp(name, "root");
}

/* Takes what Docker's USER does: a name or a number, and maybe a colon and a group. */
bool user_find(struct stream *s, const char *wanted, struct user *user) {
    size_t length = strcspn(wanted, ":");
    const char *group = wanted + length + (wanted[length] == ':');
    char *name = must(strndup(wanted, length));
    user->group_named = *group;
    bool found = find_account(length ? name : "root", user) && (!*group || find_group(group, &user->gid));
    free(name);
    if (!found) stream_fail(s, E_NO_USER, wanted);
    return found;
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

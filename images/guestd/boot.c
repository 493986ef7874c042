/* From the initramfs to the image's root, with the filesystems that programs expect. */
#include "guestd.h"
#include <glob.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void mount_at(const char *type, const char *path, unsigned long flags, const char *options) {
    mkdir(path, 0755);
    if (mount(type, path, type, flags, options)) die(path);
}

/* The host names the modules so that they sort in the order they depend on each other. */
static void load_modules(void) {
    glob_t modules;
    if (glob("/modules/*", 0, NULL, &modules)) return;
    for (size_t i = 0; i < modules.gl_pathc; i++) {
        int fd = open(modules.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        if (syscall(SYS_finit_module, fd, "", 0)) die(modules.gl_pathv[i]);
        close(fd);
        unlink(modules.gl_pathv[i]);
    }
    globfree(&modules);
}

static void enter_root_disk(void) {
    for (int tries = 0; tries < 5000 && access("/dev/vda", F_OK); tries++) usleep(2000);
    mkdir("/disk", 0755);
    if (mount("/dev/vda", "/disk", "ext4", MS_NOATIME, "noinit_itable")) die("mount /dev/vda");
    mkdir("/disk/dev", 0755);
    if (mount("/dev", "/disk/dev", NULL, MS_MOVE, NULL) || chdir("/disk") || mount(".", "/", NULL, MS_MOVE, NULL) ||
        chroot(".") || chdir("/"))
        die("switch to the root disk");
}

void boot(void) {
    const unsigned long inert = MS_NOSUID | MS_NODEV;
    umask(022);
    mount_at("devtmpfs", "/dev", MS_NOSUID, "mode=755");
    /* With no console the kernel leaves 0, 1 and 2 closed, and pipes would land on them. */
    for (int fd; (fd = open("/dev/null", O_RDWR)) >= 0;)
        if (fd > 2 && !close(fd)) break;
    load_modules();
    enter_root_disk();
    mount_at("proc", "/proc", inert | MS_NOEXEC, NULL);
    mount_at("sysfs", "/sys", inert | MS_NOEXEC, NULL);
    mount_at("cgroup2", "/sys/fs/cgroup", inert | MS_NOEXEC, NULL);
    mount_at("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666");
    mount_at("tmpfs", "/dev/shm", inert, "mode=1777");
    mount_at("tmpfs", "/run", inert, "mode=755");
    if (symlink("/proc/self/fd", "/dev/fd") || symlink("fd/0", "/dev/stdin") || symlink("fd/1", "/dev/stdout") ||
        symlink("fd/2", "/dev/stderr") || mkdir("/run/lock", 0) || chmod("/run/lock", 01777))
        die("populate /dev and /run");
    mkdir("/sys/fs/cgroup/workload", 0755);
    workload_cgroup = open("/sys/fs/cgroup/workload", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (workload_cgroup < 0) die("make the workload's cgroup");
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){65536, 1048576});
}

/* From the initramfs to the image's root, with the filesystems that programs expect. */
#include "guestd.h"
#include <glob.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)

/* An image may lack a mount point, or have a file or a link in its place. */
static void make_mount_point(const char *path) {
    struct stat status;
    if (!lstat(path, &status) && !S_ISDIR(status.st_mode)) unlink(path);
    mkdir(path, 0755);
}

static void mount_at(const char *type, const char *path, unsigned long flags, const char *options) {
    make_mount_point(path);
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

/* The disk's size is chosen when a sandbox is created, and the file system's when its template is built. */
static void grow_root_disk(void) {
    enum { SUPERBLOCK_AT = 1024, BLOCKS_LOW = 1, LOG_BLOCK_SIZE = 6, BLOCKS_HIGH = 84 };
    uint32_t words[BLOCKS_HIGH + 1];
    int device = open("/dev/vda", O_RDONLY | O_CLOEXEC), root = open("/disk", O_RDONLY | O_CLOEXEC);
    off_t bytes = lseek(device, 0, SEEK_END);
    if (bytes > 0 && pread(device, words, sizeof words, SUPERBLOCK_AT) == sizeof words) {
        uint64_t wanted = (uint64_t)bytes >> (10 + words[LOG_BLOCK_SIZE]);
        uint64_t blocks = (uint64_t)words[BLOCKS_HIGH] << 32 | words[BLOCKS_LOW];
        if (wanted > blocks && ioctl(root, EXT4_IOC_RESIZE_FS, &wanted)) perror("guestd: grow the root file system");
    }
    close(device);
    close(root);
}

static void mount_run(unsigned long flags) {
    char real[PATH_MAX];
    /* Container images keep files there, which a tmpfs would hide. */
    if (!access("/run/.on-disk", F_OK)) return;
    /* Old ones keep the directory in /var/run, and link to it from here. */
    bool elsewhere = realpath("/run", real) && !strcmp(real, "/var/run");
    mount_at("tmpfs", elsewhere ? real : "/run", flags, "mode=755");
}

static void enter_root_disk(void) {
    for (int tries = 0; tries < 5000 && access("/dev/vda", F_OK); tries++) usleep(2000);
    mkdir("/disk", 0755);
    if (mount("/dev/vda", "/disk", "ext4", MS_NOATIME, "noinit_itable")) die("mount /dev/vda");
    grow_root_disk();
    make_mount_point("/disk/dev");
    if (mount("/dev", "/disk/dev", NULL, MS_MOVE, NULL) || chdir("/disk") || mount(".", "/", NULL, MS_MOVE, NULL) ||
        chroot(".") || chdir("/"))
        die("switch to the root disk");
}

/* The default follows the size of memory, and in a small guest one node_modules is past it. */
static void allow_many_watches(void) {
    int fd = open("/proc/sys/fs/inotify/max_user_watches", O_WRONLY | O_CLOEXEC);
    if (dprintf(fd, "%d", 1 << 20) < 0) perror("guestd: raise max_user_watches");
    close(fd);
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
    mount_run(inert);
    if (!mkdir("/run/lock", 0)) chmod("/run/lock", 01777);
    if (!mkdir("/tmp", 0)) chmod("/tmp", 01777);
    if (symlink("/proc/self/fd", "/dev/fd") || symlink("fd/0", "/dev/stdin") || symlink("fd/1", "/dev/stdout") ||
        symlink("fd/2", "/dev/stderr"))
        die("populate /dev");
    mkdir("/sys/fs/cgroup/workload", 0755);
    workload_cgroup = open("/sys/fs/cgroup/workload", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (workload_cgroup < 0) die("make the workload's cgroup");
    allow_many_watches();
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){65536, 1048576});
}

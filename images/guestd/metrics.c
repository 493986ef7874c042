/* What the guest uses of its processors, its memory and its disk, and when its memory has run out. */
#include "guestd.h"
#include <sys/statvfs.h>

static int kernel_log = -1;
static uint64_t oom_kills;

/* Following the kernel's log costs nothing until it says something. Reading a counter would cost every command. */
static void on_kernel_log(void *unused) {
    (void)unused;
    char record[8192];
    for (ssize_t size; (size = read(kernel_log, record, sizeof record - 1)) > 0 || (size < 0 && errno == EPIPE);) {
        record[size < 0 ? 0 : size] = 0;
        oom_kills += strstr(record, ": Killed process ") != NULL;
    }
}

void kernel_log_watch(void) {
    if (is_init && kernel_log < 0 && (kernel_log = open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC)) >= 0)
        lseek(kernel_log, 0, SEEK_END);
    watch(kernel_log, POLLIN, on_kernel_log, NULL);
}

uint64_t count_oom_kills(bool up_to_date) {
    if (up_to_date) on_kernel_log(NULL);
    return oom_kills;
}

static bool read_small_file(const char *path, char *text, size_t capacity) {
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    size_t size = 0;
    for (ssize_t more; fd >= 0 && (more = read(fd, text + size, capacity - 1 - size)) > 0;) size += (size_t)more;
    text[size] = 0;
    close_fd(&fd);
    return size;
}

static uint64_t bytes_of(const char *meminfo, const char *name) {
    const char *found = strstr(meminfo, name);
    return found ? 1024 * strtoull(found + strlen(name), NULL, 10) : 0;
}

void op_metrics(struct stream *s, struct reader *r) {
    enum { IDLE = 3, IOWAIT, COLUMNS = 8 }; /* the columns after these are counted in the first two already */
    (void)r;
    char line[256], *at = line + strlen("cpu");
    struct statvfs disk;
    if (!read_small_file("/proc/stat", line, sizeof line) || strncmp(line, "cpu", 3) || statvfs("/", &disk)) {
        stream_fail(s, EIO, "/proc/stat");
        return;
    }
    uint64_t busy = 0, total = 0;
    for (int column = 0; column < COLUMNS; column++) {
        uint64_t ticks = strtoull(at, &at, 10);
        total += ticks;
        if (column != IDLE && column != IOWAIT) busy += ticks;
    }
    char meminfo[1024];
    read_small_file("/proc/meminfo", meminfo, sizeof meminfo);
    struct buffer result = {0};
    put_u64(&result, busy);
    put_u64(&result, total);
    put_u64(&result, bytes_of(meminfo, "MemTotal:"));
    put_u64(&result, bytes_of(meminfo, "MemTotal:") - bytes_of(meminfo, "\nMemAvailable:"));
    put_u64(&result, bytes_of(meminfo, "\nCached:"));
    put_u64(&result, (uint64_t)disk.f_frsize * disk.f_blocks);
    put_u64(&result, (uint64_t)disk.f_frsize * (disk.f_blocks - disk.f_bfree));
    stream_done(s, &result);
}

/* What the guest uses of its processors, its memory and its disk. */
#include "guestd.h"
#include <sys/statvfs.h>

uint64_t read_counter(const char *path, const char *name) {
    char text[16 * 1024];
    const char *found = read_small_file(path, text, sizeof text) ? strstr(text, name) : NULL;
    return found ? strtoull(found + strlen(name), NULL, 10) : 0;
}

bool read_small_file(const char *path, char *text, size_t capacity) {
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    size_t size = 0;
    for (ssize_t more; fd >= 0 && (more = read(fd, text + size, capacity - 1 - size)) > 0;) size += (size_t)more;
    text[size] = 0;
    close_fd(&fd);
    return size;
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
    uint64_t memory_kib = read_counter("/proc/meminfo", "MemTotal:");
    struct buffer result = {0};
    put_u64(&result, busy);
    put_u64(&result, total);
    put_u64(&result, 1024 * memory_kib);
    put_u64(&result, 1024 * (memory_kib - read_counter("/proc/meminfo", "\nMemAvailable:")));
    put_u64(&result, 1024 * read_counter("/proc/meminfo", "\nCached:"));
    put_u64(&result, (uint64_t)disk.f_frsize * disk.f_blocks);
    put_u64(&result, (uint64_t)disk.f_frsize * (disk.f_blocks - disk.f_bfree));
    stream_done(s, &result);
}

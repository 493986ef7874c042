/* Operations on the machine as a whole: around captures and restores, and its network. */
#include "guestd.h"
#include <arpa/inet.h>
#include <linux/random.h>
#include <net/if.h>
#include <net/route.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>

enum { ENTROPY_SIZE = 32 };

int workload_cgroup = -1;
bool workload_frozen;

static bool refused(struct stream *s, const struct reader *r) {
    if (stream_malformed(s, r)) return true;
    if (!is_init) stream_fail(s, EPERM, "guestd is not init");
    return !is_init;
}

/* Once this is written no task of the cgroup returns to user space, so there is nothing to wait for. */
static bool set_frozen(bool frozen) {
    static int control = -1;
    if (control < 0) control = openat(workload_cgroup, "cgroup.freeze", O_WRONLY | O_CLOEXEC);
    if (pwrite(control, frozen ? "1" : "0", 1, 0) != 1) return false;
    workload_frozen = frozen;
    return true;
}

static bool reseed(const uint8_t *entropy) {
    static int device = -1;
    if (device < 0) device = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    struct { int bits, size; uint8_t data[ENTROPY_SIZE]; } pool = {8 * ENTROPY_SIZE, ENTROPY_SIZE, {0}};
    memcpy(pool.data, entropy, ENTROPY_SIZE);
    /* Adding entropy alone changes nothing that is read until the generator's next scheduled reseed. */
    return !ioctl(device, RNDADDENTROPY, &pool) && !ioctl(device, RNDRESEEDCRNG);
}

void op_freeze(struct stream *s, struct reader *r) {
    if (refused(s, r)) return;
    if (set_frozen(true)) stream_done(s, NULL);
    else stream_fail(s, errno, "freeze");
}

void op_wake(struct stream *s, struct reader *r) {
    uint64_t now_ns = get_u64(r);
    const uint8_t *entropy = get_raw(r, ENTROPY_SIZE);
    const char *hostname = get_text(r);
    if (refused(s, r)) return;
    struct timespec now = {(time_t)(now_ns / 1000000000), (long)(now_ns % 1000000000)};
    if (clock_settime(CLOCK_REALTIME, &now)) stream_fail(s, errno, "clock");
    else if (!reseed(entropy)) stream_fail(s, errno, "/dev/urandom");
    else if (*hostname && sethostname(hostname, strlen(hostname))) stream_fail(s, errno, "hostname");
    else if (!set_frozen(false)) stream_fail(s, errno, "thaw");
    else stream_done(s, NULL);
}

void op_sync(struct stream *s, struct reader *r) {
    int output;
    if (refused(s, r) || !stream_fork_worker(s, &output)) return;
    _exit(syncfs(open("/", O_RDONLY)) ? errno : 0);
}

static struct sockaddr inet(in_addr_t address) {
    struct sockaddr_in typed = {.sin_family = AF_INET, .sin_addr.s_addr = address};
    struct sockaddr generic;
    memcpy(&generic, &typed, sizeof generic);
    return generic;
}

static bool bring_up(int control, struct ifreq request) {
    request.ifr_flags = IFF_UP;
    return !ioctl(control, SIOCSIFFLAGS, &request);
}

void op_network(struct stream *s, struct reader *r) {
    in_addr_t address = inet_addr(get_text(r)), mask = inet_addr(get_text(r)), gateway = inet_addr(get_text(r));
    if (refused(s, r)) return;
    int control = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq with_address = {.ifr_name = "eth0", .ifr_addr = inet(address)};
    struct ifreq with_mask = {.ifr_name = "eth0", .ifr_netmask = inet(mask)};
    struct rtentry route = {
        .rt_dst = inet(0), .rt_genmask = inet(0), .rt_gateway = inet(gateway), .rt_flags = RTF_UP | RTF_GATEWAY,
    };
    if (!bring_up(control, (struct ifreq){.ifr_name = "lo"}) || ioctl(control, SIOCSIFADDR, &with_address) ||
        ioctl(control, SIOCSIFNETMASK, &with_mask) || !bring_up(control, with_address) ||
        ioctl(control, SIOCADDRT, &route))
        stream_fail(s, errno, "eth0");
    else
        stream_done(s, NULL);
    close(control);
}

/* The connection to the host: a virtio-serial port or vsock in a VM, or a Unix socket outside one. */
#include "guestd.h"
#include <glob.h>
#include <sys/socket.h>
#include <linux/vm_sockets.h>
#include <sys/un.h>

enum { READS_PER_TURN = 64, VSOCK_PORT = 52 };

static int listener = -1, connection = -1;
static bool port_unplugged;
bool over_vsock;

void transport_open_port(void) {
    /* The port's node appears some time after its driver has loaded. */
    for (int tries = 0; tries < 5000 && connection < 0; tries++) {
        glob_t found;
        if (glob("/dev/vport*", 0, NULL, &found) == 0) {
            connection = open(found.gl_pathv[0], O_RDWR | O_NONBLOCK | O_CLOEXEC);
            globfree(&found);
        }
        if (connection < 0) usleep(2000);
    }
    if (connection < 0) die("open the virtio-serial port");
    fcntl(connection, F_SETOWN, getpid());
}

void transport_listen(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4)) die(path);
}

void transport_listen_vsock(void) {
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_port = VSOCK_PORT, .svm_cid = VMADDR_CID_ANY};
    listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4)) die("listen on vsock");
    over_vsock = true;
}

void transport_port_changed(void) {
    struct pollfd port = {connection, POLLIN, 0};
    if (!port_unplugged || (poll(&port, 1, 0) > 0 && port.revents & POLLHUP)) return;
    port_unplugged = false;
    fcntl(connection, F_SETFL, O_NONBLOCK);
}

static void dropped(void) {
    if (listener >= 0) {
        close_fd(&connection);
        return;
    }
    /* An unplugged port is always ready, so polling it would spin. It sends SIGIO when the host comes back. */
    port_unplugged = true;
    fcntl(connection, F_SETFL, O_NONBLOCK | O_ASYNC);
    transport_port_changed();
}

static void on_listener(void *unused) {
    (void)unused;
    struct sockaddr_vm peer = {0};
    socklen_t size = sizeof peer;
    int accepted = accept4(listener, (struct sockaddr *)&peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (accepted < 0) return;
    /* Any user in the guest can dial the guest's own address, and must not become root that way. */
    if (over_vsock && peer.svm_cid != VMADDR_CID_HOST) {
        close(accepted);
        return;
    }
    dropped();
    if (over_vsock) link_drop_torn_frame();
    connection = accepted;
}

static void on_connection(void *unused) {
    (void)unused;
    static uint8_t chunk[MAX_PAYLOAD];
    for (int reads = 0; reads < READS_PER_TURN; reads++) {
        ssize_t size = read(connection, chunk, sizeof chunk);
        if (size < 0 && errno == EAGAIN) return;
        if (size <= 0) {
            dropped();
            return;
        }
        link_receive(chunk, (size_t)size);
    }
}

void transport_flush(void) {
    const uint8_t *data;
    for (size_t size; (size = link_pending(&data));) {
        ssize_t done = write(connection, data, size);
        if (done <= 0) return;
        link_written((size_t)done);
    }
}

void transport_watch(void) {
    const uint8_t *data;
    if (!port_unplugged) watch(connection, link_pending(&data) ? POLLIN | POLLOUT : POLLIN, on_connection, NULL);
    watch(listener, POLLIN, on_listener, NULL);
}

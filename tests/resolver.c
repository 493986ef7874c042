/* Preloaded into a client: names under localhost are this machine, and no other name exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>
#include <strings.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    typeof(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    const char *dot = name ? strrchr(name, '.') : NULL;
    if (name && strcmp(name, "127.0.0.1") && strcasecmp(dot ? dot + 1 : name, "localhost")) return EAI_NONAME;
    return real(name ? "127.0.0.1" : NULL, service, hints, found);
}

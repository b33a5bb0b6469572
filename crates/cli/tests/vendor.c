/* Preloaded by scripts/rdma-tests. Scenarios fork their peers, and vendors' libraries do not survive a fork,
 * so each child is given a copy of its own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *dlopen(const char *path, int flags) {
    static pid_t owner;
    static void *vendor;
    void *(*real)(const char *, int) = (void *(*)(const char *, int))dlsym(RTLD_NEXT, "dlopen");
    const char *wanted = getenv("RIPSTOP_BRIDGE_LIBRARY");
    if (!path || !wanted || strcmp(path, wanted)) return real(path, flags);
    if (owner != getpid()) vendor = owner ? dlmopen(LM_ID_NEWLM, path, RTLD_NOW) : real(path, flags);
    owner = getpid();
    return vendor;
}

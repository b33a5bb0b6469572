/* The life of an entry's nic. It prints the first entry, from a copy that has outlived it. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define API FI_VERSION(1, 17)

static int closed;

static int count_close(struct fid *fid) {
    (void)fid;
    return ++closed, 0;
}

static int share(struct fid *fid, int command, void *out) {
    assert(command == FI_DUP);
    *(struct fid **)out = fid;
    return 0;
}

/* A caller's own has only as much of a table as it likes. */
static void use_a_callers_nic(struct fi_info *entry) {
    struct fi_ops whole = {.size = sizeof whole, .close = count_close, .control = share};
    struct fi_ops cut = {.size = offsetof(struct fi_ops, close), .close = count_close, .control = share};
    struct fi_ops empty = {.size = sizeof empty}, *tables[] = {&whole, &cut, &empty, NULL};
    for (int i = 0; i < 4; i++) {
        struct fid_nic nic = {.fid = {.fclass = FI_CLASS_NIC, .ops = tables[i]}};
        struct fi_info *hints = fi_dupinfo(entry), *found;
        assert(!fi_close(&hints->nic->fid));
        hints->nic = &nic;
        assert(!fi_getinfo(API, NULL, NULL, 0, hints, &found) && found->nic && found->nic != &nic);
        assert(strstr(fi_tostr(hints, FI_TYPE_INFO), "    nic: 0x"));
        struct fi_info *copy = fi_dupinfo(hints);
        assert(copy->nic == (i ? NULL : &nic));
        fi_freeinfo(found), fi_freeinfo(copy), fi_freeinfo(hints);
        assert(closed == 2);
    }
}

int main(void) {
    struct fi_info *list;
    assert(!fi_getinfo(API, NULL, NULL, 0, NULL, &list));
    for (struct fi_info *entry = list; entry; entry = entry->next)
        assert(entry->nic->device_attr->name && entry->nic->bus_attr && entry->nic->link_attr->network_type);
    struct fi_info *copy = fi_dupinfo(list);
    fi_freeinfo(list);
    fputs(fi_tostr(copy, FI_TYPE_INFO), stdout);

    struct fid_nic *nic;
    assert(!fi_control(&copy->nic->fid, FI_DUP, &nic) && fi_control(&nic->fid, FI_ENABLE, NULL) == -FI_ENOSYS);
    free(nic->device_attr->name), nic->device_attr->name = strdup("renamed");
    free(nic->link_attr->address), nic->link_attr->address = NULL;
    assert(strstr(fi_tostr(nic, FI_TYPE_FID), "name: renamed\n") && strcmp(copy->nic->device_attr->name, "renamed"));
    char *small = strcpy(malloc(12), "a\n");
    assert(!nic->fid.ops->tostr(&nic->fid, small, 12) && !strcmp(small, "a\n    nic:\n"));
    assert(!fi_close(&nic->fid));
    free(small);

    use_a_callers_nic(copy);
    fi_freeinfo(copy);

    /* Its fi_freeinfo knows of no nic. */
    __typeof__(fi_getinfo) *old_getinfo = dlvsym(RTLD_DEFAULT, "fi_getinfo", "FABRIC_1.1");
    assert(!old_getinfo(API, NULL, NULL, 0, NULL, &list) && !list->nic);
    fi_freeinfo(list);
}

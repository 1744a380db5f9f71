/* Stands in for libnvidia-ml, so that the real bindings can run where there is no GPU.
   FAKE_CARDS lists the cards, each as NAME:TOTAL_MIB:RESERVED_MIB:USED_MIB:MAJOR:MINOR and a semicolon. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct card { char name[96]; unsigned long long total, reserved, used; int major, minor; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
static struct card cards[16];
static unsigned count;

int nvmlInitWithFlags(unsigned flags) {
    const char *text = getenv("FAKE_CARDS");
    if (text && !strcmp(text, "mismatch")) return 18; /* NVML_ERROR_LIB_RM_VERSION_MISMATCH */
    for (count = 0; text && *text; text = strchr(text, ';') + 1) {
        struct card *c = &cards[count++];
        sscanf(text, "%95[^:]:%llu:%llu:%llu:%d:%d", c->name, &c->total, &c->reserved, &c->used, &c->major, &c->minor);
    }
    return 0;
}
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !snprintf(out, size, "580.65"); }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **out) { *out = &cards[index]; return 0; }
int nvmlDeviceGetName(struct card *c, char *out, unsigned size) { return !snprintf(out, size, "%s", c->name); }
int nvmlDeviceGetUUID(struct card *c, char *out, unsigned size) {
    const char *node = getenv("FAKE_NODE");
    return !snprintf(out, size, "GPU-%s-%d-fake", node ? node : "local", (int)(c - cards));
}
int nvmlDeviceGetCudaComputeCapability(struct card *c, int *major, int *minor) {
    *major = c->major, *minor = c->minor;
    return 0;
}
int nvmlDeviceGetMemoryInfo_v2(struct card *c, struct memory *out) {
    out->total = c->total << 20, out->reserved = c->reserved << 20, out->used = c->used << 20;
    out->free = out->total - out->reserved - out->used;
    return 0;
}

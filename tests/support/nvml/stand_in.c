/* A stand-in for libnvidia-ml.so.1. Each call answers from the file that STAND_IN_STATE names.
 *
 * A line is "INDEX.KEY VALUE", with index -1 for the driver. A key that is absent is unsupported,
 * "error" is returned by every call, and "block" holds every call until it is removed.
 * With -DSPARSE, only what an old driver has for a consumer card is exported.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, WRONG_VERSION = 25 };
enum { DRIVER = -1, FIRST_MIG = 16, UNSIGNED_INT = 1, SIGNED_INT = 5, XID_EVENT = 8 };

typedef unsigned long long u64;
typedef struct { char unused; } *Handle;
typedef struct { unsigned version, sensor; int celsius; } Temperature;
typedef struct { unsigned version; int degrees; } Margin;
typedef struct { unsigned gpu, memory; } Load;
typedef struct { u64 total, free, used; } Memory;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; } Pci;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Handle gpu; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct {
    unsigned id, scope;
    long long time, latency;
    int type, result;
    union { double real; int integer; u64 wide; } value;
} Field;

static char slots[2 * FIRST_MIG];

static Handle handle(int index) { return (Handle)&slots[index]; }
static int index_of(Handle gpu) { return (char *)gpu - slots; }

static int find(int index, const char *key, char *value) {
    char prefix[64], line[160];
    int length = snprintf(prefix, sizeof prefix, "%d.%s ", index, key), found = 0;
    FILE *state = fopen(getenv("STAND_IN_STATE"), "r");
    while (state && !found && fgets(line, sizeof line, state))
        if ((found = !strncmp(line, prefix, length))) sscanf(line + length, "%95[^\n]", value);
    if (state) fclose(state);
    return found;
}

static int enter(int index) {
    char value[96];
    while (find(index, "block", value)) usleep(20000);
    return find(index, "error", value) ? atoi(value) : OK;
}

static int text(int index, const char *key, char *value) {
    int error = enter(index);
    return error ? error : find(index, key, value) ? OK : UNSUPPORTED;
}

static int wide(int index, const char *key, u64 *out) {
    char value[96];
    int error = text(index, key, value);
    if (!error) *out = strtoll(value, NULL, 10);
    return error;
}

static int number(Handle gpu, const char *key, void *out) {
    u64 value;
    int error = wide(gpu ? index_of(gpu) : DRIVER, key, &value);
    if (!error) *(int *)out = (int)value;
    return error;
}

static const char *numbered(const char *name, unsigned n) {
    static char key[32];
    snprintf(key, sizeof key, "%s%u", name, n);
    return key;
}

int nvmlInitWithFlags(unsigned flags) {
    puts("a banner, as NVIDIA's stub prints");
    fflush(stdout);
    return enter(DRIVER);
}
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return number(NULL, "count", count); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) {
    *gpu = handle(index);
    return enter(index);
}
int nvmlDeviceGetUUID(Handle gpu, char *out, unsigned size) { return text(index_of(gpu), "uuid", out); }
int nvmlDeviceGetTemperature(Handle gpu, int sensor, unsigned *out) {
    return number(gpu, "temperature", out);
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle gpu, u64 *out) {
    return wide(index_of(gpu), "throttle", out);
}

#ifndef SPARSE
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(DRIVER, "version", out); }
int nvmlDeviceGetName(Handle gpu, char *out, unsigned size) { return text(index_of(gpu), "name", out); }
int nvmlDeviceGetPciInfo_v3(Handle gpu, Pci *out) { return text(index_of(gpu), "pci", out->address); }
int nvmlDeviceGetCudaComputeCapability(Handle gpu, int *major, int *minor) {
    *minor = 0;
    return number(gpu, "capability", major);
}
int nvmlDeviceGetTemperatureV(Handle gpu, Temperature *out) {
    if (out->version != (1 << 24 | sizeof *out)) return WRONG_VERSION;
    return number(gpu, "temperature", &out->celsius);
}
int nvmlDeviceGetMarginTemperature(Handle gpu, Margin *out) {
    if (out->version != (1 << 24 | sizeof *out)) return WRONG_VERSION;
    return number(gpu, "margin", &out->degrees);
}
int nvmlDeviceGetTemperatureThreshold(Handle gpu, int kind, unsigned *out) {
    return number(gpu, numbered("threshold", kind), out);
}
int nvmlDeviceGetCurrentClocksEventReasons(Handle gpu, u64 *out) {
    return wide(index_of(gpu), "throttle", out);
}
int nvmlDeviceGetPowerUsage(Handle gpu, unsigned *out) { return number(gpu, "power", out); }
int nvmlDeviceGetEnforcedPowerLimit(Handle gpu, unsigned *out) { return number(gpu, "power_limit", out); }
int nvmlDeviceGetClockInfo(Handle gpu, int kind, unsigned *out) { return number(gpu, "clock", out); }
int nvmlDeviceGetMaxClockInfo(Handle gpu, int kind, unsigned *out) { return number(gpu, "max_clock", out); }
int nvmlDeviceGetUtilizationRates(Handle gpu, Load *out) {
    number(gpu, "memory_utilization", &out->memory);
    return number(gpu, "utilization", &out->gpu);
}
int nvmlDeviceGetMemoryInfo(Handle gpu, Memory *out) {
    wide(index_of(gpu), "memory_used", &out->used);
    return wide(index_of(gpu), "memory_total", &out->total);
}
int nvmlDeviceGetTotalEccErrors(Handle gpu, int kind, int counter, u64 *out) {
    return wide(index_of(gpu), "ecc", out);
}
int nvmlDeviceGetRemappedRows(Handle gpu, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    number(gpu, "remap_pending", pending);
    return number(gpu, "remap_failed", failed);
}
int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, Process *out) {
    unsigned pid = 0, room = *count;
    int error = number(gpu, "pid", &pid);
    *count = pid != 0;
    if (error || !pid) return error;
    if (!room) return TOO_SMALL;
    out->pid = pid;
    return OK;
}
int nvmlDeviceGetFieldValues(Handle gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->type = field->id >= 193 && field->id <= 196 ? SIGNED_INT : UNSIGNED_INT;
        field->result = number(gpu, numbered("field", field->id), &field->value.integer);
    }
    return enter(index_of(gpu));
}

/* A GPU has one MIG instance at most, whose keys are those of index + FIRST_MIG. */
int nvmlDeviceGetMigMode(Handle gpu, unsigned *now, unsigned *pending) { return number(gpu, "mig", now); }
int nvmlDeviceGetMaxMigDeviceCount(Handle gpu, unsigned *count) {
    *count = 7;
    return OK;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, unsigned slot, Handle *out) {
    *out = handle(index_of(gpu) + FIRST_MIG);
    return slot ? NOT_FOUND : OK;
}

/* Xids are the driver's keys xid0, xid1 and so on, each "INDEX CODE". */
static unsigned delivered;

int nvmlEventSetCreate(void **set) {
    *set = &delivered;
    return OK;
}
int nvmlDeviceRegisterEvents(Handle gpu, u64 types, void *set) { return enter(index_of(gpu)); }
int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout_ms) {
    char value[96];
    int index;
    if (!find(DRIVER, numbered("xid", delivered), value)) {
        usleep(timeout_ms * 1000);
        return TIMEOUT;
    }
    delivered++;
    sscanf(value, "%d %llu", &index, &event->data);
    event->gpu = handle(index);
    event->type = XID_EVENT;
    return OK;
}
#endif

/* Stands in for libnvidia-ml.so.1. Every call reads the file named by NVML_STATE, which has one
 * line for each GPU: utilisation, MiB in use, clock events, flags, and up to four process ids.
 * A utilisation of -1 is unsupported, and -2 is a GPU that is lost. A negative id is idle. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9, LOST = 15 };
enum { MIG = 1, COUNTERS = 2, TOTAL_MIB = 16000, RESERVED_MIB = 400 };
typedef unsigned long long u64;
typedef struct { int busy, used, events, flags, pids[4], count; } Gpu;
typedef struct { unsigned pid; u64 memory; unsigned instance, part; } Process;
typedef struct { unsigned pid; u64 stamp; unsigned sm, memory, encoder, decoder; } Activity;
typedef struct { unsigned id, result; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; void *first, *second; Metric metrics[2]; } Metrics;

static int load(size_t handle, Gpu *gpu) {
    char line[200];
    size_t count = 0;
    FILE *file = fopen(getenv("NVML_STATE"), "r");
    if (!file) return -1;
    while (fgets(line, sizeof line, file)) {
        if (++count != handle) continue;
        int *p = gpu->pids;
        gpu->count = sscanf(line, "%d %d %d %d %d %d %d %d", &gpu->busy, &gpu->used, &gpu->events,
                            &gpu->flags, p, p + 1, p + 2, p + 3) - 4;
    }
    fclose(file);
    return count;
}
#define GPU Gpu gpu = {0}; load(handle, &gpu); if (gpu.busy == -2) return LOST

int nvmlInitWithFlags(unsigned flags) { return load(0, NULL) < 0 ? NOT_LOADED : OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = load(0, NULL); return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "550.54"); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12040; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) { *handle = index + 1; return OK; }
int nvmlDeviceGetName(size_t handle, char *text, unsigned size) {
    strcpy(text, "Stand-in GPU");
    return OK;
}
int nvmlDeviceGetUUID(size_t handle, char *text, unsigned size) {
    sprintf(text, "GPU-%zu", handle - 1);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) {
    *major = 8, *minor = 6;
    return OK;
}
int nvmlDeviceGetMigMode(size_t handle, unsigned *now, unsigned *next) {
    GPU;
    *now = *next = gpu.flags & MIG;
    return OK;
}
int nvmlDeviceGetUtilizationRates(size_t handle, unsigned *rates) {
    GPU;
    rates[0] = rates[1] = gpu.busy;
    return gpu.busy < 0 ? UNSUPPORTED : OK;
}
int nvmlDeviceGetMemoryInfo(size_t handle, u64 *bytes) {
    GPU;
    bytes[0] = (u64)TOTAL_MIB << 20, bytes[2] = (u64)(gpu.used + RESERVED_MIB) << 20;
    bytes[1] = bytes[0] - bytes[2];
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(size_t handle, u64 *bytes) { /* After a version number. */
    GPU;
    bytes[1] = (u64)TOTAL_MIB << 20, bytes[2] = (u64)RESERVED_MIB << 20, bytes[4] = (u64)gpu.used << 20;
    bytes[3] = bytes[1] - bytes[2] - bytes[4];
    return OK;
}
int nvmlDeviceGetPowerUsage(size_t handle, unsigned *mw) { GPU; *mw = 120000; return OK; }
int nvmlDeviceGetMaxClockInfo(size_t handle, int kind, unsigned *mhz) { *mhz = 2000; return OK; }
int nvmlDeviceGetClockInfo(size_t handle, int kind, unsigned *mhz) {
    GPU;
    *mhz = gpu.events ? 1000 : 2000;
    return OK;
}
/* Only under its older name, as in drivers before 535. */
int nvmlDeviceGetCurrentClocksThrottleReasons(size_t handle, u64 *events) {
    GPU;
    *events = gpu.events;
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned *count, Process *list) {
    GPU;
    *count = gpu.count;
    if (!list) return gpu.count ? TOO_SMALL : OK;
    for (int n = 0; n < gpu.count; n++) list[n] = (Process){abs(gpu.pids[n]), 500 << 20};
    return OK;
}
int nvmlDeviceGetProcessUtilization(size_t handle, Activity *list, unsigned *count, u64 since) {
    GPU;
    *count = gpu.count;
    if (!list) return gpu.count ? TOO_SMALL : NOT_FOUND;
    for (int n = 0; n < gpu.count; n++)
        list[n] = (Activity){abs(gpu.pids[n]), since + 1, gpu.pids[n] > 0 ? 40 : 0};
    return OK;
}
int nvmlGpmQueryDeviceSupport(size_t handle, unsigned *support) {
    GPU;
    support[1] = (gpu.flags & COUNTERS) != 0;
    return OK;
}
int nvmlGpmSampleAlloc(void **sample) { *sample = malloc(1); return OK; }
int nvmlGpmSampleGet(size_t handle, void *sample) { GPU; return OK; }
int nvmlGpmMetricsGet(Metrics *request) {
    for (unsigned n = 0; n < request->count; n++)
        request->metrics[n].value = request->metrics[n].id == 2 ? 30 : 5;
    return OK;
}

// Stands in for the CUDA runtime, CUPTI and NVML. Device memory is host memory. See README.md.
#include <cupti.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

using Ns = int64_t;
using Lock = std::unique_lock<std::mutex>;
constexpr int MOST_DEVICES = 4, QUEUE_DEPTH = 1024;
constexpr Ns LAUNCH_LATENCY = 4000, KERNEL_GAP = 1000, BUCKET = 10'000'000;
constexpr size_t TOTAL_BYTES = 40ull << 30, CONTEXT_BYTES = 420 << 20;

static Ns now() {
    timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1'000'000'000 + t.tv_nsec;
}
static void spin_until(Ns at) {
    while (now() < at) sched_yield();
}
static int setting(const char* name, int usual) {
    return getenv(name) ? atoi(getenv(name)) : usual;
}
bool simgpu::paced() {
    static bool on = setting("SIMGPU_PACED", 0);
    return on;
}

static std::vector<int> visible() {
    std::vector<int> found;
    int count = setting("SIMGPU_DEVICES", 1);
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    for (int n = 0; !list && n < count; n++) found.push_back(n);
    for (; list && *list; list++)
        if (*list >= '0' && *list < '0' + count) found.push_back(*list - '0');
    return found;
}
static void uuid_of(int physical, char* bytes) { memset(bytes, 0x51 + physical, 16); }

// ---- Meters: what each process keeps on each device, in a file that NVML reads.
struct Meter {
    std::atomic<int> pid;
    int physical;
    size_t bytes;
    struct {
        Ns number, busy;
    } buckets[4096];
    void add(Ns start, Ns end) {
        for (Ns n = start / BUCKET; n <= end / BUCKET; n++) {
            auto& bucket = buckets[n % 4096];
            if (bucket.number != n) bucket = {n, 0};
            bucket.busy += std::min(end, (n + 1) * BUCKET) - std::max(start, n * BUCKET);
        }
    }
    double percent() {  // Over the last fifth of a second.
        Ns busy = 0, last = now() / BUCKET;
        for (Ns n = last - 20; n < last; n++)
            busy += buckets[n % 4096].number == n ? buckets[n % 4096].busy : 0;
        return 100.0 * busy / (20 * BUCKET);
    }
    bool alive() { return pid && kill(pid, 0) == 0; }
};
constexpr int METERS = 32;
static Meter* meters() {
    static Meter* all = [] {
        int file = open(getenv("SIMGPU_METERS"), O_RDWR);
        if (file < 0 || ftruncate(file, METERS * sizeof(Meter))) perror("simgpu: meters"), abort();
        void* mapped = mmap(0, METERS * sizeof(Meter), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        return (Meter*)mapped;
    }();
    return all;
}

// ---- Activity records, for CUPTI.
enum Kind { MARK, KERNEL, COPY, CALL };
struct Record {
    Kind kind;
    const char* name;
    Ns start, end;
    uint32_t correlation, device, stream, call, thread;
    size_t bytes;
    uint8_t direction, from, to;
    uint64_t external[2];
};
static std::atomic<bool> tracing;
static auto& records = *new std::vector<Record>;
static std::mutex records_lock;
static std::atomic<uint32_t> correlations;
static thread_local std::vector<uint64_t> externals[2];
static thread_local uint32_t correlation;
static thread_local cudaError_t last_error;
static cudaError_t fail(cudaError_t error) { return last_error = error; }

static void note(const Record& record) {
    Lock held(records_lock);
    records.push_back(record);
}
struct Call {  // Times one call of the runtime.
    Record record{CALL};
    explicit Call(int id) {
        record.call = id, record.start = now(), correlation = tracing ? ++correlations : 0;
    }
    ~Call() {
        if (!tracing || !correlation) return;
        record.end = now(), record.correlation = correlation, record.thread = pthread_self();
        for (int n : {0, 1}) record.external[n] = externals[n].empty() ? 0 : externals[n].back();
        note(record);
    }
};
#define CALL(name) Call call(CUPTI_RUNTIME_TRACE_CBID_##name)

// ---- Devices, streams and graphs.
using Mark =
    std::shared_ptr<std::atomic<Ns>>;  // When the device reached a point; zero until known.
struct Work {
    Record record;
    double modelled_ns;
    std::function<void()> run;
    Mark mark;
};
struct CUgraph_st {
    std::vector<Work> work;
    std::vector<CUstream_st*> streams;
    unsigned long long id;
    bool spoiled;
};
struct CUstream_st {
    int device;
    uint32_t id;
    Ns free_at = 0;
    CUgraph_st* capture = nullptr;
};
struct CUevent_st {
    Mark mark;
    CUgraph_st* capture = nullptr;
};
static std::atomic<int> captures;
static std::atomic<bool> broken;

struct Device {
    CUstream_st legacy;
    Meter* meter = nullptr;
    std::mutex lock;
    std::condition_variable arrived;
    std::deque<Work> queue;
    std::atomic<int> pending{0};
    Ns ends[QUEUE_DEPTH] = {}, free_at = 0, launches = 0;

    explicit Device(int index) : legacy{index, 7} {
        for (int n = 0; !meter; n = (n + 1) % METERS) {
            int old = meters()[n].pid;
            if (!meters()[n].alive() && meters()[n].pid.compare_exchange_strong(old, getpid()))
                meter = meters() + n;
        }
        meter->physical = visible()[index], meter->bytes = CONTEXT_BYTES;
        memset(meter->buckets, 0, sizeof meter->buckets);
        if (!simgpu::paced()) std::thread([this] { serve(); }).detach();
    }
    void finish(Work& work, Ns start, Ns end) {
        work.record.start = start, work.record.end = end;
        if (work.record.kind == KERNEL) meter->add(start, end);
        if (work.record.kind != MARK && work.record.correlation) note(work.record);
        if (work.mark) *work.mark = end;
    }
    void serve() {
        pthread_setname_np(pthread_self(), "simgpu");
        while (true) {
            for (Ns until = now() + 200'000; !pending && now() < until;) sched_yield();
            Lock held(lock);
            arrived.wait(held, [this] { return !queue.empty(); });
            Work work = std::move(queue.front());
            queue.pop_front();
            held.unlock();
            Ns start = now();
            try {
                if (work.run && !broken) work.run();
            } catch (const std::exception& error) {
                fprintf(stderr, "simgpu: %s failed: %.400s\n", work.record.name, error.what()),
                    broken = true;
            }
            work.run = nullptr;
            finish(work, start, now());
            pending--;
        }
    }
    void submit(CUstream_st* stream, Work work, bool in_graph = false) {
        work.record.correlation = correlation, work.record.device = stream->device,
        work.record.stream = stream->id;
        if (!simgpu::paced()) {
            while (!in_graph && pending >= QUEUE_DEPTH) sched_yield();
            Lock held(lock);
            queue.push_back(std::move(work)), pending++;
            return arrived.notify_one();
        }
        if (work.run) work.run();
        bool is_mark = work.record.kind == MARK;
        if (!in_graph && !is_mark) spin_until(ends[launches % QUEUE_DEPTH]);
        Lock held(lock);
        Ns start = is_mark ? std::max(now(), stream->free_at)
                           : std::max(now() + LAUNCH_LATENCY, stream->free_at + KERNEL_GAP);
        stream->free_at = start + work.modelled_ns, free_at = std::max(free_at, stream->free_at);
        if (!in_graph && !is_mark) ends[launches++ % QUEUE_DEPTH] = stream->free_at;
        finish(work, start, stream->free_at);
    }
    void drain() {
        while (pending) sched_yield();
        spin_until(free_at);
    }
};
static Device* devices[MOST_DEVICES];
static thread_local int current;
static Device& device(int index) {
    static std::mutex making;
    Lock held(making);
    return *(devices[index] ? devices[index] : devices[index] = new Device(index));
}
static CUstream_st* resolve(cudaStream_t stream) {
    return (size_t)stream > 2 ? stream : &device(current).legacy;
}
static cudaError_t status() { return broken ? fail(cudaErrorAssert) : cudaSuccess; }
static cudaError_t spoil(CUgraph_st* graph, cudaError_t error) {
    graph->spoiled = true;
    return fail(error);
}

static cudaError_t submit(cudaStream_t handle, Work work) {
    auto stream = resolve(handle);
    if (!stream->capture)
        return device(stream->device).submit(stream, std::move(work)), cudaSuccess;
    if (stream->capture->spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    return stream->capture->work.push_back(std::move(work)), cudaSuccess;
}
static Mark mark(cudaStream_t stream) {
    auto made = std::make_shared<std::atomic<Ns>>(0);
    return submit(stream, {{MARK}, 0, nullptr, made}), made;
}
static bool reached(const Mark& mark) { return !mark || (*mark && *mark <= now()); }
static cudaError_t wait(const Mark& mark) {
    while (!reached(mark)) sched_yield();
    return status();
}
cudaError_t simgpu::launch(cudaStream_t stream, const char* name, double modelled_ns,
                           std::function<void()> run) {
    CALL(cudaLaunchKernel_v7000);
    static bool blocking = setting("CUDA_LAUNCH_BLOCKING", 0);
    auto error = submit(stream, {{KERNEL, name}, modelled_ns, std::move(run)});
    if (blocking && !resolve(stream)->capture) drain();
    return error;
}
void simgpu::drain() { device(current).drain(); }

// ---- Memory.
struct Block {
    size_t bytes;
    int device;
};  // A device of -1 is pinned host memory.
static auto& blocks = *new std::map<const char*, Block>;
static std::mutex blocks_lock;
static const Block* block_of(const void* pointer) {
    Lock held(blocks_lock);
    auto found = blocks.upper_bound((const char*)pointer);
    if (found == blocks.begin()) return nullptr;
    return --found,
           (const char*)pointer < found->first + found->second.bytes ? &found->second : nullptr;
}
static cudaError_t allocate(void** pointer, size_t bytes, int owner) {
    spin_until(now() + 100'000 + bytes / (owner < 0 ? 5 : 500));
    *pointer = mmap(0, bytes + 1, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(*pointer, bytes + 1, MADV_DONTFORK);
    Lock held(blocks_lock);
    return blocks[(char*)*pointer] = {bytes + 1, owner}, cudaSuccess;
}
static cudaError_t release(void* pointer) {
    if (!pointer) return device(current), cudaSuccess;
    Block block = *block_of(pointer);
    device(block.device < 0 ? current : block.device).drain();
    if (block.device >= 0) device(block.device).meter->bytes -= block.bytes - 1;
    spin_until(now() + 100'000);
    Lock held(blocks_lock);
    return blocks.erase((char*)pointer), munmap(pointer, block.bytes), cudaSuccess;
}
static uint8_t memory_kind(const void* pointer) {
    auto block = block_of(pointer);
    return !block              ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
           : block->device < 0 ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                               : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
}

#define API extern "C" cudaError_t
API cudaMalloc(void** pointer, size_t bytes) {
    CALL(cudaMalloc_v3020);
    if (device(current).meter->bytes + bytes > TOTAL_BYTES) return fail(cudaErrorMemoryAllocation);
    return device(current).meter->bytes += bytes, allocate(pointer, bytes, current);
}
API cudaFree(void* pointer) {
    CALL(cudaFree_v3020);
    return release(pointer);
}
API cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    CALL(cudaHostAlloc_v3020);
    return device(current), allocate(pointer, bytes, -1);
}
API cudaFreeHost(void* pointer) { return release(pointer); }
API cudaMemGetInfo(size_t* free, size_t* total) {
    return *total = TOTAL_BYTES, *free = TOTAL_BYTES - device(current).meter->bytes, cudaSuccess;
}
API cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
    auto block = block_of(pointer);
    found->type = !block              ? cudaMemoryTypeUnregistered
                  : block->device < 0 ? cudaMemoryTypeHost
                                      : cudaMemoryTypeDevice;
    return found->device = block ? std::max(block->device, 0) : -2, cudaSuccess;
}
API cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    CALL(cudaMemcpyAsync_v3020);
    Work work{{COPY, "memcpy"}};
    auto& r = work.record;
    r.bytes = bytes, r.from = memory_kind(from), r.to = memory_kind(to);
    bool up = r.from != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
         down = r.to != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    bool pageable = r.from == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE ||
                    r.to == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    r.direction = up     ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                  : down ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                         : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    work.modelled_ns = 1500 + bytes / (pageable ? 8.0 : up || down ? 20.0 : 600.0);
    if (auto graph = resolve(stream)->capture; graph && pageable)
        return spoil(graph, cudaErrorStreamCaptureUnsupported);
    bool staged = pageable && up && bytes <= 65536;
    if (staged)
        work.run = [to, held = std::string((const char*)from, bytes)] {
            memcpy(to, held.data(), held.size());
        };
    else if (!simgpu::paced() || bytes <= 256 << 10)
        work.run = [=] { memcpy(to, from, bytes); };
    else if (down)
        work.run = [=] { memset(to, 0, bytes); };
    auto error = submit(stream, std::move(work));
    return pageable && !staged ? wait(mark(stream)) : error;
}
API cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, 0), wait(mark(0));
}
API cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
    return simgpu::launch(stream, "memset", 1500, [=] { memset(to, value, bytes); });
}

// ---- Devices.
API cudaGetDeviceCount(int* count) {
    return (*count = visible().size()) ? cudaSuccess : fail(cudaErrorNoDevice);
}
API cudaGetDevice(int* index) { return *index = current, cudaSuccess; }
API cudaSetDevice(int index) {
    return index >= (int)visible().size() ? fail(cudaErrorInvalidDevice)
                                          : (device(current = index), cudaSuccess);
}
API cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
API cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
API cudaDeviceGetStreamPriorityRange(int* least, int* most) {
    return *least = 0, *most = -5, cudaSuccess;
}
API cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 1, cudaSuccess; }
API cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
    *p = {};
    strcpy(p->name, "Simulated GPU"), uuid_of(visible().at(index), p->uuid.bytes);
    p->major = 8, p->totalGlobalMem = TOTAL_BYTES, p->multiProcessorCount = 108, p->warpSize = 32,
    p->l2CacheSize = 40 << 20;
    p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048,
    p->regsPerBlock = p->regsPerMultiprocessor = 65536;
    return p->sharedMemPerBlock = 49152,
           p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 167936, cudaSuccess;
}
API cudaDeviceSynchronize() {
    CALL(cudaDeviceSynchronize_v3020);
    return captures ? fail(cudaErrorStreamCaptureUnsupported) : (simgpu::drain(), status());
}
API cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
API cudaPeekAtLastError() { return last_error; }
API cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                     cudaDriverEntryPointQueryResult* found) {
    return *function = nullptr, *found = cudaDriverEntryPointSymbolNotFound, cudaSuccess;
}
static cudaError_t real_kernel() {
    return fputs("simgpu: this operator is not simulated\n", stderr), fail(cudaErrorNotSupported);
}
API __cudaPushCallConfiguration() { return real_kernel(); }
API cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
    return real_kernel();
}
CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* active) {
    return *flags = 0, *active = devices[index] != nullptr, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
    return *context = (CUcontext)devices[current], CUDA_SUCCESS;
}

// ---- Streams and events.
API cudaStreamCreateWithPriority(cudaStream_t* made, unsigned, int) {
    static std::atomic<uint32_t> ids{13};
    return device(current), *made = new CUstream_st{current, ids++}, cudaSuccess;
}
API cudaStreamCreateWithFlags(cudaStream_t* made, unsigned) {
    return cudaStreamCreateWithPriority(made, 0, 0);
}
API cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
API cudaStreamQuery(cudaStream_t s) {
    return device(resolve(s)->device).pending || resolve(s)->free_at > now()
               ? fail(cudaErrorNotReady)
               : status();
}
API cudaStreamSynchronize(cudaStream_t stream) {
    CALL(cudaStreamSynchronize_v3020);
    auto graph = resolve(stream)->capture;
    return graph ? spoil(graph, cudaErrorStreamCaptureUnsupported) : wait(mark(stream));
}
API cudaEventCreateWithFlags(cudaEvent_t* made, unsigned) {
    return *made = new CUevent_st, cudaSuccess;
}
API cudaEventCreate(cudaEvent_t* made) { return cudaEventCreateWithFlags(made, 0); }
API cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
API cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    CALL(cudaEventRecord_v3020);
    event->capture = resolve(stream)->capture;
    return event->mark = event->capture ? nullptr : mark(stream), cudaSuccess;
}
API cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}
API cudaEventQuery(cudaEvent_t event) {
    return event->capture         ? fail(cudaErrorCapturedEvent)
           : reached(event->mark) ? status()
                                  : fail(cudaErrorNotReady);
}
API cudaEventSynchronize(cudaEvent_t event) {
    CALL(cudaEventSynchronize_v3020);
    return event->capture ? fail(cudaErrorCapturedEvent) : wait(event->mark);
}
API cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
    if (!start->mark || !end->mark) return fail(cudaErrorInvalidResourceHandle);
    return reached(start->mark) && reached(end->mark)
               ? (*ms = (*end->mark - *start->mark) / 1e6, cudaSuccess)
               : fail(cudaErrorNotReady);
}
API cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    auto stream = resolve(handle);
    if (event->capture && stream->id == 7)
        return spoil(event->capture, cudaErrorStreamCaptureImplicit);
    if (stream->capture && event->mark)
        return spoil(stream->capture, cudaErrorStreamCaptureIsolation);
    if (event->capture && !stream->capture)
        (stream->capture = event->capture)->streams.push_back(stream);
    if (event->mark && simgpu::paced())
        stream->free_at = std::max<Ns>(stream->free_at, *event->mark);
    return cudaSuccess;
}

// ---- Graphs. They are never freed.
API cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
API cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
    static std::atomic<unsigned long long> ids{1};
    auto stream = resolve(handle);
    if (stream->id == 7 || stream->capture) return fail(cudaErrorStreamCaptureUnsupported);
    return stream->capture = new CUgraph_st{{}, {stream}, ids++, false}, captures++, cudaSuccess;
}
API cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* state,
                             unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                             const cudaGraphEdgeData**, size_t* dependencies) {
    auto capture = (size_t)stream > 2 ? stream->capture : nullptr;
    *state = !capture           ? cudaStreamCaptureStatusNone
             : capture->spoiled ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
    if (capture && id) *id = capture->id;
    if (graph) *graph = capture;
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
}
API cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
    return cudaStreamGetCaptureInfo(stream, state, 0, 0, 0, 0, 0);
}
API cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* made) {
    auto graph = resolve(stream)->capture;
    if (!graph) return fail(cudaErrorIllegalState);
    for (auto each : graph->streams) each->capture = nullptr;
    captures--, *made = graph->spoiled ? nullptr : graph;
    return graph->spoiled ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}
API cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return *count = graph->work.size(), cudaSuccess;
}
API cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
    return *made = (cudaGraphExec_t)graph, cudaSuccess;
}
API cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
API cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
API cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
    CALL(cudaGraphLaunch_v10000);
    auto stream = resolve(handle);
    if (stream->capture) return spoil(stream->capture, cudaErrorStreamCaptureUnsupported);
    auto& target = device(stream->device);
    while (target.pending >= 8 * QUEUE_DEPTH) sched_yield();
    spin_until(target.free_at - 200'000'000);
    for (auto& work : ((cudaGraph_t)graph)->work) target.submit(stream, work, true);
    return cudaSuccess;
}

// ---- CUPTI.
static CUpti_BuffersCallbackRequestFunc ask_for_buffer;
static CUpti_BuffersCallbackCompleteFunc hand_buffer_back;
static CUpti_TimestampCallbackFunc their_clock = [] {
    timespec t;
    return clock_gettime(CLOCK_REALTIME, &t), uint64_t(t.tv_sec * 1'000'000'000 + t.tv_nsec);
};
static uint8_t* buffer;
static size_t size, most;
static Ns ours_at_start;
static uint64_t theirs_at_start;
union alignas(8) Activity {
    CUpti_ActivityKernel10 kernel;
    CUpti_ActivityMemcpy6 copy;
    CUpti_ActivityAPI call;
    CUpti_ActivityExternalCorrelation link;
};

#define CUPTI(signature) \
    CUptiResult signature { return CUPTI_SUCCESS; }
CUPTI(cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t))
CUPTI(cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t))
CUPTI(cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t*, void*))
CUPTI(cuptiActivityEnableRuntimeApi(CUpti_CallbackId, uint8_t))
CUPTI(cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId))
CUPTI(cuptiEnableDomain(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain))
CUPTI(cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc, void*))
CUPTI(cuptiUnsubscribe(CUpti_SubscriberHandle))
CUPTI(cuptiFinalize())
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* count) {
    return *count = 0, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    return their_clock = clock, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc ask,
                                           CUpti_BuffersCallbackCompleteFunc hand_back) {
    return ask_for_buffer = ask, hand_buffer_back = hand_back, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) return CUPTI_SUCCESS;
    if (!buffer) ask_for_buffer(&buffer, &size, &most);  // Kineto flushes only if a buffer is out.
    return ours_at_start = now(), theirs_at_start = their_clock(), tracing = true, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind) { return tracing = false, CUPTI_SUCCESS; }
CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                   uint64_t id) {
    return externals[kind == CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM1].push_back(id), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t*) {
    auto& ids = externals[kind == CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM1];
    return ids.empty() ? CUPTI_SUCCESS : (ids.pop_back(), CUPTI_SUCCESS);
}
CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t bytes, CUpti_Activity** record) {
    auto next = *record ? (uint8_t*)*record + sizeof(Activity) : buffer;
    return next >= buffer + bytes ? CUPTI_ERROR_MAX_LIMIT_REACHED
                                  : (*record = (CUpti_Activity*)next, CUPTI_SUCCESS);
}
CUptiResult cuptiActivityFlushAll(uint32_t) {
    std::vector<Record> taken;
    {
        Lock held(records_lock);
        taken.swap(records);
    }
    Ns ours = now();
    double rate = double(their_clock() - theirs_at_start) / (ours - ours_at_start);
    auto stamp = [&](Ns at) { return theirs_at_start + Ns((at - ours_at_start) * rate); };
    size_t used = 0;
    auto next = [&]() -> Activity& {
        if (!buffer || used + sizeof(Activity) > size) {
            if (buffer) hand_buffer_back(nullptr, 0, buffer, size, used);
            ask_for_buffer(&buffer, &size, &most), used = 0;
        }
        return used += sizeof(Activity),
               *(Activity*)memset(buffer + used - sizeof(Activity), 0, sizeof(Activity));
    };
    auto place = [&](auto& a, const Record& r, CUpti_ActivityKind kind) {
        a.kind = kind, a.start = stamp(r.start), a.end = stamp(r.end),
        a.correlationId = r.correlation;
    };
    for (auto& r : taken)
        for (int n : {0, 1})
            if (r.external[n])
                next().link = {
                    CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
                    CUpti_ExternalCorrelationKind(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0 + n),
                    r.external[n], r.correlation};
    for (auto& r : taken) {
        if (r.kind == CALL) {
            auto& a = next().call;
            place(a, r, CUPTI_ACTIVITY_KIND_RUNTIME), a.cbid = r.call, a.processId = getpid(),
                                                      a.threadId = r.thread;
        } else if (r.kind == COPY) {
            auto& a = next().copy;
            place(a, r, CUPTI_ACTIVITY_KIND_MEMCPY), a.deviceId = r.device, a.streamId = r.stream,
                                                     a.contextId = 1;
            a.bytes = r.bytes, a.copyKind = r.direction, a.srcKind = r.from, a.dstKind = r.to;
        } else {
            auto& a = next().kernel;
            place(a, r, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL),
                a.deviceId = r.device, a.streamId = r.stream, a.contextId = 1;
            a.name = r.name, a.gridX = a.gridY = a.gridZ = a.blockY = a.blockZ = 1, a.blockX = 128,
            a.registersPerThread = 16;
        }
    }
    if (buffer) hand_buffer_back(nullptr, 0, std::exchange(buffer, nullptr), size, used);
    if (tracing) ask_for_buffer(&buffer, &size, &most);
    return CUPTI_SUCCESS;
}

// ---- NVML. A handle is the device's index plus one.
#define NVML extern "C" int
#define EACH_METER                                        \
    for (Meter* m = meters(); m < meters() + METERS; m++) \
        if (m->alive() && m->physical == int(handle - 1))
NVML nvmlInitWithFlags(unsigned) { return 0; }
NVML nvmlInit() { return 0; }
NVML nvmlShutdown() { return 0; }
NVML nvmlDeviceGetCount_v2(unsigned* count) { return *count = setting("SIMGPU_DEVICES", 1), 0; }
NVML nvmlSystemGetDriverVersion(char* text, unsigned) { return strcpy(text, "580.0"), 0; }
NVML nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = 13000, 0; }
NVML nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* handle) {
    return *handle = index + 1, 0;
}
NVML nvmlDeviceGetHandleByUUID(const char* text, size_t* handle) {
    return *handle = text[5] - '0', 0;
}
NVML nvmlDeviceGetName(size_t, char* text, unsigned) { return strcpy(text, "Simulated GPU"), 0; }
NVML nvmlDeviceGetCudaComputeCapability(size_t, int* major, int* minor) {
    return *major = 8, *minor = 0, 0;
}
NVML nvmlDeviceGetUUID(size_t handle, char* text, unsigned) {
    strcpy(text, "GPU-5x5x5x5x-5x5x-5x5x-5x5x-5x5x5x5x5x5x");
    for (; *text; text++) *text = *text == 'x' ? '0' + handle : *text;
    return 0;
}
NVML nvmlDeviceGetUtilizationRates(size_t handle, unsigned* rates) {
    double percent = 0;
    EACH_METER percent += m->percent();
    return rates[0] = std::min(percent + 0.5, 100.0), rates[1] = 0, 0;
}
NVML nvmlDeviceGetMemoryInfo(size_t handle, size_t* bytes) {
    bytes[0] = TOTAL_BYTES, bytes[2] = 0;
    EACH_METER bytes[2] += m->bytes;
    return bytes[1] = bytes[0] - bytes[2], 0;
}
struct Process {
    unsigned pid;
    size_t bytes;
    unsigned instance, part;
};
NVML nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned* count, Process* list) {
    unsigned room = list ? *count : 0, found = 0;
    EACH_METER if (found++ < room) list[found - 1] = {unsigned(m->pid), m->bytes};
    return *count = found, found > room ? 7 : 0;
}

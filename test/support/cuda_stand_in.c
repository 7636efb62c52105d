/* A stand-in for NVIDIA's driver. It records each call, and refuses what the driver API's
 * documentation forbids. It is compiled against the real cuda.h, so the signatures are the driver's.
 *
 * Work on a stream happens as late as it may, when somebody waits for it. A missing wait, or
 * staging memory that is used again too soon, therefore gives wrong values. Kernels are handed to
 * a function that the test supplies. Callers take turns: only the stack of contexts is per thread. */
#include <cuda.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* What tests set and read. */
int stand_in_devices = 1, stand_in_architecture = 90, stand_in_newest_ptx = 90;
int stand_in_skips_kernels, stand_in_refuses_graphs, stand_in_device_of_pointers;
size_t stand_in_free_bytes = 1 << 30;
CUresult stand_in_sticky_error;
void (*stand_in_kernel)(const char *ptx, const char *name, unsigned blocks, unsigned threads,
                        void *parameters, size_t size);

struct CUctx_st { int unused; };
struct CUmod_st { char *text; int is_unloaded; };
struct CUfunc_st { CUmodule module; char name[256]; size_t parameter_bytes; unsigned threads, shared_limit; int is_dynamic; };
struct CUevent_st { int tick; };

typedef struct {
    enum { COPY, FILL, LAUNCH, MARK } kind;
    void *to, *from;
    size_t count;
    unsigned value;
} Work;
typedef struct { Work *items; size_t count; } Queue;
struct CUstream_st { Queue pending; };
struct CUgraphNode_st { CUgraph graph; CUgraphNode dependency, older; Work work; size_t place; };
struct CUgraph_st { CUgraphNode newest; int is_destroyed; };
struct CUgraphExec_st { Queue work; CUgraph graph; };

typedef struct { char *start; size_t size; int on_host; } Block;

static struct CUctx_st primary;
static __thread CUcontext contexts[16];
static __thread int depth;
static Block blocks[1 << 14];
static CUstream streams[64];
static int block_count, stream_count, ticks;
static pid_t initialiser;

static void note(const char *format, ...) {
    static FILE *log;
    if (!log) log = fopen(getenv("STAND_IN_LOG"), "a");
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(log, "%s\n", line);
    fflush(log);
}

int stand_in_unexpected(const char *name) {
    note("VIOLATION %s is not a call that the stand-in knows", name);
    return CUDA_ERROR_NOT_SUPPORTED;
}

#define REQUIRE(condition, error) \
    if (!(condition)) return note("VIOLATION %s: %s", __func__, #condition), error
#define CALL(format, ...) \
    note("%s " format, __func__, ##__VA_ARGS__); \
    REQUIRE(initialiser == getpid(), CUDA_ERROR_NOT_INITIALIZED)
#define IN_CONTEXT(...) \
    CALL(__VA_ARGS__); \
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT); \
    if (stand_in_sticky_error) return stand_in_sticky_error

/* Devices and contexts */

CUresult cuInit(unsigned flags) {
    note("cuInit %d", getpid());
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!stand_in_devices || (visible && !*visible)) return CUDA_ERROR_NO_DEVICE;
    if (!initialiser) initialiser = getpid();
    /* The driver does not survive a fork. */
    return initialiser == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE         ? "no CUDA-capable device is detected"
            : error == CUDA_ERROR_OUT_OF_MEMORY   ? "out of memory"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                                  : "refused by the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { *version = 13000; return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) { CALL(""); *count = stand_in_devices; return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    CALL("%d", ordinal);
    REQUIRE(ordinal >= 0 && ordinal < stand_in_devices, CUDA_ERROR_INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "Stand-in %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    *major = stand_in_architecture / 10, *minor = stand_in_architecture % 10;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CUDA_ERROR_INVALID_VALUE);
    *value = 12;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    CALL("%d", device);
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context && depth < 16, CUDA_ERROR_INVALID_CONTEXT);
    contexts[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    *context = contexts[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = depth ? contexts[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

/* Memory. Freed addresses are never used again, and touching them is fatal. */

static CUresult allocate(void **start, size_t size, int on_host) {
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    if (!on_host && size > stand_in_free_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!on_host) stand_in_free_bytes -= size;
    *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(*start, 0xFF, size);
    blocks[block_count++] = (Block){*start, size, on_host};
    return CUDA_SUCCESS;
}

static Block *block_of(const void *start, size_t size, int on_host) {
    for (Block *block = blocks; block < blocks + block_count; block++)
        if (block->on_host == on_host && (char *)start >= block->start &&
            (char *)start + size <= block->start + block->size && size > 0)
            return block;
    return NULL;
}

#define ON_DEVICE(address, size) block_of((void *)(address), size, 0)
#define PAGE_LOCKED(address, size) block_of(address, size, 1)

static CUresult release(Block *block) {
    REQUIRE(block, CUDA_ERROR_INVALID_VALUE);
    if (!block->on_host) stand_in_free_bytes += block->size;
    mprotect(block->start, block->size, PROT_NONE);
    *block = blocks[--block_count];
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT("%zu", size);
    return allocate((void **)address, size, 0);
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
    IN_CONTEXT("%zu", size);
    return allocate(start, size, 1);
}

CUresult cuMemFree(CUdeviceptr address) { IN_CONTEXT(""); return release(ON_DEVICE(address, 1)); }
CUresult cuMemFreeHost(void *start) { IN_CONTEXT(""); return release(PAGE_LOCKED(start, 1)); }

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    IN_CONTEXT("");
    *available = stand_in_free_bytes, *total = 1 << 30;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    IN_CONTEXT("");
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(ON_DEVICE(address, 1), CUDA_ERROR_INVALID_VALUE);
    *(int *)value = stand_in_device_of_pointers;
    return CUDA_SUCCESS;
}

/* Streams */

static void append(Queue *queue, Work work) {
    queue->items = realloc(queue->items, (queue->count + 1) * sizeof work);
    queue->items[queue->count++] = work;
}

static CUresult enqueue(CUstream stream, Work work) {
    REQUIRE(stream, CUDA_ERROR_INVALID_HANDLE);  /* The default stream would stall all others. */
    append(&stream->pending, work);
    return CUDA_SUCCESS;
}

static void perform(Work work) {
    CUfunction function = work.to;
    switch (work.kind) {
    case COPY: memcpy(work.to, work.from, work.count); break;
    case FILL: for (size_t i = 0; i < work.count; i++) ((unsigned *)work.to)[i] = work.value; break;
    case MARK: ((CUevent)work.to)->tick = 1 + ticks; break;
    case LAUNCH:
        ticks++;
        if (function->module->is_unloaded) note("VIOLATION %s runs after its module", function->name);
        if (stand_in_skips_kernels) break;
        stand_in_kernel(function->module->text, function->name, work.count, work.value, work.from,
                        function->parameter_bytes);
    }
}

static CUresult drain(CUstream stream) {
    for (size_t i = 0; i < stream->pending.count; i++) perform(stream->pending.items[i]);
    stream->pending.count = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT("%u", flags);
    *stream = streams[stream_count++] = calloc(1, sizeof **stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT(""); return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT("");
    return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ? CUDA_SUCCESS : drain(stream);
}

CUresult cuCtxSynchronize(void) {
    IN_CONTEXT("");
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < stream_count && !result; i++) result = drain(streams[i]);
    return result;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    IN_CONTEXT("%zu", size);
    REQUIRE(ON_DEVICE(to, size), CUDA_ERROR_INVALID_VALUE);
    memcpy((void *)to, from, size);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT("%zu", size);
    REQUIRE(ON_DEVICE(to, size) && PAGE_LOCKED(from, size), CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, (Work){COPY, (void *)to, (void *)from, size});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT("%zu", size);
    REQUIRE(PAGE_LOCKED(to, size) && ON_DEVICE(from, size), CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, (Work){COPY, to, (void *)from, size});
}

static CUresult copy_of(Work *work, CUdeviceptr to, CUdeviceptr from, size_t size) {
    REQUIRE(ON_DEVICE(to, size) && ON_DEVICE(from, size), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(to + size <= from || from + size <= to, CUDA_ERROR_INVALID_VALUE);
    *work = (Work){COPY, (void *)to, (void *)from, size};
    return CUDA_SUCCESS;
}

static CUresult fill_of(Work *work, CUdeviceptr to, unsigned value, size_t count) {
    REQUIRE(ON_DEVICE(to, 4 * count) && to % 4 == 0, CUDA_ERROR_INVALID_VALUE);
    *work = (Work){FILL, (void *)to, NULL, count, value};
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT("%zu", size);
    Work work;
    return copy_of(&work, to, from, size) ?: enqueue(stream, work);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    IN_CONTEXT("%u", value);
    Work work;
    return fill_of(&work, to, value, count) ?: enqueue(stream, work);
}

/* Events. Each launch takes one millisecond. */

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT("");
    *event = calloc(1, sizeof **event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { CALL(""); return CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT("");
    return enqueue(stream, (Work){MARK, event});
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT("");
    REQUIRE(start->tick && end->tick, CUDA_ERROR_NOT_READY);
    *milliseconds = end->tick - start->tick;
    return CUDA_SUCCESS;
}

#undef cuEventElapsedTime  /* Drivers before 12.8 have only this first version. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

/* Kernels. A launch must pass exactly the parameters that the PTX declares. */

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    IN_CONTEXT("");
    char *log = NULL;
    size_t room = 0;
    for (unsigned i = 0; i < count; i++) {
        if (options[i] == CU_JIT_ERROR_LOG_BUFFER) log = values[i];
        else {
            REQUIRE(options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE);
            room = (size_t)values[i], values[i] = 0;
        }
    }
    const char *target = strstr(image, ".target sm_"), *version = strstr(image, ".version ");
    int major, minor, architecture;
    REQUIRE(target && sscanf(target, ".target sm_%d", &architecture) == 1, CUDA_ERROR_INVALID_IMAGE);
    REQUIRE(version && sscanf(version, ".version %d.%d", &major, &minor) == 2, CUDA_ERROR_INVALID_IMAGE);
    if (10 * major + minor > stand_in_newest_ptx) {
        snprintf(log, room, "Unsupported .version %d.%d", major, minor);
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
    if (architecture > stand_in_architecture) return CUDA_ERROR_INVALID_PTX;
    *module = calloc(1, sizeof **module);
    (*module)->text = strdup(image);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT("");
    REQUIRE(!module->is_unloaded, CUDA_ERROR_INVALID_HANDLE);
    module->is_unloaded = 1;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) {
    IN_CONTEXT("%s", name);
    CUfunction function = *found = calloc(1, sizeof *function);
    char heading[300];
    function->module = module;
    snprintf(function->name, sizeof function->name, "%s", name);
    snprintf(heading, sizeof heading, " %s_dynamic[]", name);
    function->is_dynamic = strstr(module->text, heading) != NULL;
    function->shared_limit = 48 << 10;
    snprintf(heading, sizeof heading, ".entry %s(", name);
    const char *place = strstr(module->text, heading);
    REQUIRE(place, CUDA_ERROR_NOT_FOUND);
    const char *end = strchr(place, ')'), *required = strstr(end, ".reqntid ");
    while ((place = strstr(place + 1, ".param .")) && place < end) {
        size_t size = atoi(place + strlen(".param .u")) / 8;
        function->parameter_bytes += size + -function->parameter_bytes % size;
    }
    REQUIRE(function->parameter_bytes <= 4096, CUDA_ERROR_INVALID_PTX);
    if (required && required < strchr(end, '{')) function->threads = atoi(required + strlen(".reqntid "));
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, CUDA_ERROR_INVALID_VALUE);
    *value = function->threads ? function->threads : 1024;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(value <= 99 << 10, CUDA_ERROR_INVALID_VALUE);
    function->shared_limit = value;
    return CUDA_SUCCESS;
}

/* The arguments are copied, so the caller may free them as soon as its call returns. */
static CUresult launch_of(Work *work, const CUDA_KERNEL_NODE_PARAMS *p) {
    CUfunction function = p->func;
    void **extra = p->extra;
    REQUIRE(function && !function->module->is_unloaded && !p->kern, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(p->gridDimX >= 1 && p->gridDimX < 1u << 31, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(p->blockDimX >= 1 && p->blockDimX <= 1024, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!function->threads || p->blockDimX == function->threads, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(p->gridDimY == 1 && p->gridDimZ == 1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(p->blockDimY == 1 && p->blockDimZ == 1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(p->sharedMemBytes <= function->shared_limit, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(function->is_dynamic == (p->sharedMemBytes > 0), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!p->kernelParams && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(extra[4] == CU_LAUNCH_PARAM_END, CUDA_ERROR_INVALID_VALUE);
    size_t size = *(size_t *)extra[3];
    REQUIRE(size == function->parameter_bytes, CUDA_ERROR_INVALID_VALUE);
    *work = (Work){LAUNCH, function, memcpy(malloc(size), extra[1], size), p->gridDimX, p->blockDimX};
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned x, unsigned y, unsigned z, unsigned shared, CUstream stream,
                        void **pointers, void **extra) {
    IN_CONTEXT("%s %u %u %u", function->name, grid_x, x, shared);
    CUDA_KERNEL_NODE_PARAMS p = {function, grid_x, grid_y, grid_z, x, y, z, shared, pointers, extra};
    Work work;
    return launch_of(&work, &p) ?: enqueue(stream, work);
}

/* Graphs. Nodes that no dependency orders run last one first. Nothing can be captured. */

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
    IN_CONTEXT("");
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    *graph = calloc(1, sizeof **graph);
    return CUDA_SUCCESS;
}

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                         Work work) {
    REQUIRE(count == 0 || (count == 1 && after[0]->graph == graph), CUDA_ERROR_INVALID_VALUE);
    CUgraphNode added = malloc(sizeof *added);
    *added = (struct CUgraphNode_st){graph, count ? after[0] : NULL, graph->newest, work};
    *node = graph->newest = added;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *p) {
    IN_CONTEXT("%s", p->func->name);
    Work work;
    return launch_of(&work, p) ?: add_node(node, graph, after, count, work);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMCPY3D *p, CUcontext context) {
    IN_CONTEXT("%zu", p->WidthInBytes);
    REQUIRE(context == &primary, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(p->srcMemoryType == CU_MEMORYTYPE_DEVICE, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(p->dstMemoryType == CU_MEMORYTYPE_DEVICE, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(p->Height == 1 && p->Depth == 1 && !p->reserved0 && !p->reserved1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!(p->srcXInBytes | p->srcY | p->srcZ | p->srcLOD | p->srcPitch), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!(p->dstXInBytes | p->dstY | p->dstZ | p->dstLOD | p->dstPitch), CUDA_ERROR_INVALID_VALUE);
    Work work;
    return copy_of(&work, p->dstDevice, p->srcDevice, p->WidthInBytes)
               ?: add_node(node, graph, after, count, work);
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS *p, CUcontext context) {
    IN_CONTEXT("%u", p->value);
    REQUIRE(context == &primary, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(p->elementSize == 4 && p->height == 1, CUDA_ERROR_INVALID_VALUE);
    Work work;
    return fill_of(&work, p->dst, p->value, p->width) ?: add_node(node, graph, after, count, work);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                   size_t count, CUevent event) {
    IN_CONTEXT("");
    return add_node(node, graph, after, count, (Work){MARK, event});
}

static void place(Queue *queue, CUgraphNode node) {
    if (!node || node->place) return;
    place(queue, node->dependency);
    append(queue, node->work);
    node->place = queue->count;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT("");
    REQUIRE(graph && flags == 0, CUDA_ERROR_INVALID_VALUE);
    if (stand_in_refuses_graphs) return CUDA_ERROR_OUT_OF_MEMORY;
    *made = calloc(1, sizeof **made);
    (*made)->graph = graph;
    for (CUgraphNode node = graph->newest; node; node = node->older) place(&(*made)->work, node);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *p) {
    IN_CONTEXT("%s", p->func->name);
    REQUIRE(node->graph == graph->graph && !node->graph->is_destroyed, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(node->work.kind == LAUNCH && node->work.to == p->func, CUDA_ERROR_INVALID_VALUE);
    return launch_of(&graph->work.items[node->place - 1], p);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    IN_CONTEXT("");
    REQUIRE(graph->work.items && stream, CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < graph->work.count; i++) enqueue(stream, graph->work.items[i]);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { CALL(""); graph->is_destroyed = 1; return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { CALL(""); graph->work.items = NULL; return CUDA_SUCCESS; }

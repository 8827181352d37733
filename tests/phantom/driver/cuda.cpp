// A stand-in for the CUDA runtime, the driver, cuBLAS and NVML. It hands out memory and accepts launches, but runs no
// kernel. Device addresses fault when the host touches them. Their bytes lie at a fixed distance, where memory.py can
// reach them.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "phantom.h"

namespace {
constexpr size_t kSpace = size_t(1) << 43, kPage = 2 << 20;
constexpr size_t kTotal = size_t(81079) << 20, kContext = size_t(527) << 20;
struct Block {
  size_t size;
  int device;
};
struct Stream {
  int device, priority;
};
std::mutex lock;
char* space;
size_t next_free, used[16];
auto& blocks = *new std::map<char*, Block>;
auto& pinned = *new std::map<char*, size_t>;
std::atomic<long> counts[8];
enum { kLaunches, kSyncs, kToHost, kToDevice, kPinned };
thread_local int current;
thread_local cudaError_t last_error;
thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;
std::atomic<bool> has_context[16];
std::atomic<unsigned long long> capture, captures;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int devices() {
  return getenv("CUDA_VISIBLE_DEVICES") && !*getenv("CUDA_VISIBLE_DEVICES") ? 0 : setting("PHANTOM_GPUS", 1);
}
size_t total() { return getenv("PHANTOM_MIB") ? size_t(setting("PHANTOM_MIB", 0)) << 20 : kTotal; }
cudaError_t fail(cudaError_t error) { return last_error = error; }
size_t rounded(size_t size) { return (size + kPage - 1) / kPage * kPage; }
void* anonymous(size_t size, int access) {
  return mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

char* reserve(size_t size) {
  std::lock_guard<std::mutex> held(lock);
  if (!space) {
    space = (char*)rounded((size_t)anonymous(2 * kSpace + kPage, PROT_NONE));
    mprotect(space + kSpace, kSpace, PROT_READ | PROT_WRITE);
    madvise(space + kSpace, kSpace, MADV_NOHUGEPAGE);
  }
  char* start = space + next_free;
  next_free += rounded(size) + kPage;
  blocks[start] = {size, current};
  return start;
}
bool charge(int device, size_t size) {
  std::lock_guard<std::mutex> held(lock);
  has_context[device] = true;
  return used[device] + size + kContext <= total() && (used[device] += size, true);
}
bool on_device(const void* at) { return space && (char*)at >= space && (char*)at < space + kSpace; }
int device_of(const void* at) {
  std::lock_guard<std::mutex> held(lock);
  return std::prev(blocks.upper_bound((char*)at))->second.device;
}
bool is_pinned(const void* at) {
  std::lock_guard<std::mutex> held(lock);
  auto found = pinned.upper_bound((char*)at);
  return found != pinned.begin() && (--found, (char*)at < found->first + found->second);
}
cudaError_t count_wait() { return capture ? fail(cudaErrorStreamCaptureUnsupported) : (counts[kSyncs]++, cudaSuccess); }
cudaError_t launch(dim3 grid, dim3 block, void* stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024)
    return fail(cudaErrorInvalidConfiguration);
  if ((size_t)stream > 2 && ((Stream*)stream)->device != current) return fail(cudaErrorInvalidResourceHandle);
  counts[kLaunches]++;
  return cudaSuccess;
}
int attribute(int which) {
  switch (which) {
    case 1:
    case 2:
    case 3:
      return 1024;  // Threads of a block.
    case 4:
      return 64;
    case 5:
      return 2147483647;  // Blocks of a grid.
    case 6:
    case 7:
      return 65535;
    case 8:
      return 49152;  // Shared memory.
    case 81:
      return 233472;
    case 97:
      return 232448;
    case 10:
      return 32;  // A warp.
    case 12:
    case 82:
      return 65536;  // Registers.
    case 13:
      return 1980000;  // Clocks, and the bus.
    case 36:
      return 2619000;
    case 37:
      return 5120;
    case 16:
      return 132;  // Multiprocessors.
    case 38:
      return 50 << 20;
    case 39:
      return 2048;
    case 75:
      return setting("PHANTOM_SM", 90) / 10;
    case 76:
      return setting("PHANTOM_SM", 90) % 10;
    case 41:
    case 95:
    case 102:
    case 103:
    case 120:
      return 1;  // Addressing, cooperative launches, mapping, clusters.
    default:
      return 0;
  }
}
int succeed() { return 0; }
}  // namespace

char* phantom_bytes(const void* at) { return (char*)at + (on_device(at) ? kSpace : 0); }
bool phantom_has_values() {
  static bool has_values = setting("PHANTOM_VALUES", 0);
  return has_values;
}
bool phantom_skips(size_t size) { return !phantom_has_values() && size > (8 << 20); }
int phantom_device() { return current; }
void phantom_charge(size_t size) { charge(current, size); }

extern "C" {
long phantom_count(int which) { return counts[which]; }
void phantom_add(int which, long amount) { counts[which] += amount; }
char* phantom_host_address(const void* at) { return phantom_bytes(at); }

// Devices and errors.
cudaError_t cudaGetDeviceCount(int* count) { return (*count = devices()) ? cudaSuccess : cudaErrorNoDevice; }
cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= devices()) return fail(cudaErrorInvalidDevice);
  has_context[current = device] = true;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  memset(p, 0, sizeof *p);
  snprintf(p->name, sizeof p->name, "%s",
           getenv("PHANTOM_NAME") ? getenv("PHANTOM_NAME") : "NVIDIA H100 80GB HBM3 (phantom)");
  p->uuid.bytes[0] = p->pciBusID = device;
  p->totalGlobalMem = total(), p->totalConstMem = 65536, p->major = attribute(75), p->minor = attribute(76);
  p->maxThreadsPerBlock = attribute(1), p->sharedMemPerBlock = attribute(8), p->warpSize = attribute(10);
  for (int axis = 0; axis < 3; axis++)
    p->maxThreadsDim[axis] = attribute(2 + axis), p->maxGridSize[axis] = attribute(5 + axis);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(12), p->multiProcessorCount = attribute(16),
  p->memoryBusWidth = attribute(37);
  p->l2CacheSize = attribute(38), p->maxThreadsPerMultiProcessor = attribute(39), p->maxBlocksPerMultiProcessor = 32;
  p->sharedMemPerMultiprocessor = attribute(81), p->sharedMemPerBlockOptin = attribute(97);
  p->unifiedAddressing = p->canMapHostMemory = p->cooperativeLaunch = p->clusterLaunch = p->hostRegisterSupported = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory.
cudaError_t cudaMalloc(void** at, size_t size) {
  if (!charge(current, rounded(size))) return fail(cudaErrorMemoryAllocation);
  *at = reserve(size);
  return cudaSuccess;
}
cudaError_t cudaFree(void* at) {
  has_context[current] = true;
  if (!at) return cudaSuccess;
  races::host_waits_for_device();
  std::lock_guard<std::mutex> held(lock);
  Block block = blocks.at((char*)at);
  used[block.device] -= rounded(block.size);
  madvise(phantom_bytes(at), rounded(block.size), MADV_DONTNEED);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* all) {
  *free = (*all = total()) - kContext - used[current];
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* at, size_t size, unsigned) {
  if (is_pinned(at) || is_pinned((char*)at + size - 1)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  std::lock_guard<std::mutex> held(lock);
  counts[kPinned] += pinned[(char*)at] = size;
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* at) {
  std::lock_guard<std::mutex> held(lock);
  if (!pinned.count((char*)at)) return fail(cudaErrorHostMemoryNotRegistered);
  counts[kPinned] -= pinned[(char*)at];
  pinned.erase((char*)at);
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** at, size_t size, unsigned) {
  return cudaHostRegister(*at = anonymous(size, PROT_READ | PROT_WRITE), size, 0);
}
cudaError_t cudaFreeHost(void* at) {
  size_t size = (std::lock_guard<std::mutex>(lock), pinned.at((char*)at));
  races::host_waits_for_device();
  cudaHostUnregister(at);
  munmap(at, size);
  return cudaSuccess;
}
cudaError_t cudaHostGetDevicePointer(void** out, void* at, unsigned) {
  *out = at;
  return cudaSuccess;
}
cudaError_t cudaGetSymbolAddress(void** at, const void*) { return cudaMalloc(at, 4096); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* at) {
  memset(out, 0, sizeof *out);
  out->type = on_device(at) ? cudaMemoryTypeDevice : is_pinned(at) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  out->device = on_device(at) ? device_of(at) : current;
  out->devicePointer = out->hostPointer = (void*)at;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  // The driver is done with pageable memory when the call returns.
  if (on_device(from) || is_pinned(from)) races::access(stream, from, size, false, "a copy");
  if (on_device(to) || is_pinned(to))
    races::access(stream, to, size, true, "a copy");
  else
    races::host_waits_for_stream(stream);
  if (on_device(to) == on_device(from))
    counts[kLaunches]++;
  else
    counts[on_device(to) ? kToDevice : kToHost] += size;
  if (!phantom_skips(size)) memmove(phantom_bytes(to), phantom_bytes(from), size);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, 0);
  return cudaStreamSynchronize(0);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  races::access(stream, to, size, true, "a memset");
  counts[kLaunches]++;
  if (!phantom_skips(size)) memset(phantom_bytes(to), value, size);
  return cudaSuccess;
}
cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, 0); }
CUresult cuMemAddressReserve(CUdeviceptr* at, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *at = (CUdeviceptr)reserve(size);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = 1024;
  return CUDA_SUCCESS;
}
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *size = kPage;
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* where,
                     unsigned long long) {
  if (!charge(where->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = (CUmemGenericAllocationHandle) new Block{size, where->location.id};
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  std::lock_guard<std::mutex> held(lock);
  used[((Block*)handle)->device] -= ((Block*)handle)->size;
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
  madvise(phantom_bytes((void*)at), size, MADV_DONTNEED);
  return CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute which, CUdeviceptr at) {
  if (!on_device((void*)at) && !is_pinned((void*)at)) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)out = at;
  return CUDA_SUCCESS;
}

// Streams, events and graphs. All work is complete as soon as it is issued.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = (cudaStream_t) new Stream{current, priority};
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = (size_t)stream > 2 ? ((Stream*)stream)->priority : 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  races::host_waits_for_device();
  return count_wait();
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  races::host_waits_for_stream(stream);
  return count_wait();
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  races::host_waits_for_event(event);
  return count_wait();
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  races::host_waits_for_stream(stream);
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return races::query(event) ? cudaSuccess : cudaErrorNotReady; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  races::record(event, stream);
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  races::forget(event);
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  races::stream_waits(stream, event);
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) {
  *ms = 50;
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* data) {
  function(data);
  return cudaSuccess;
}
cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data, unsigned) {
  function(stream, cudaSuccess, data);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  capture = ++captures;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capture = 0, *graph = (cudaGraph_t)malloc(8);
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = capture && stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  if (id) *id = capture;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  if (!phantom_skips(~size_t(0))) return fail(cudaErrorNotSupported);  // A replay would compute no values.
  counts[kLaunches]++;
  return cudaSuccess;
}

// Kernels.
void** __cudaRegisterFatBinary(void*) { return (void**)malloc(8); }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return 0;
}
int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}
int __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, void* stream) {
  return launch(grid, block, stream);
}
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(grid, block, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim, config->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  memset(out, 0, sizeof *out);
  out->maxThreadsPerBlock = 1024, out->numRegs = 32, out->ptxVersion = out->binaryVersion = setting("PHANTOM_SM", 90);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void*, int, size_t) {
  *count = 2;
  return cudaSuccess;
}
CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned,
                        CUstream stream, void**, void**) {
  return launch({x, y, z}, {bx, by, bz}, stream) ? (cudaGetLastError(), CUDA_ERROR_INVALID_VALUE) : CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, 0,
                        c->hStream, 0, 0);
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current;
  return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = has_context[device];
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "refused by the phantom GPU";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = devices();
  return 0;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = &space;
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}
}

// Calls that only succeed, those that make a handle, and those that count as a launch.
// clang-format off
#define OK(name) extern "C" int phantom_##name() __asm__(#name); \
  int phantom_##name() { return 0; }
#define NEW(name) extern "C" int phantom_##name(void**) __asm__(#name); \
  int phantom_##name(void** out) { *out = malloc(8); return 0; }
#define RUNS(name) extern "C" int name() { counts[kLaunches]++; return 0; }
OK(__cudaRegisterFatBinaryEnd) OK(__cudaRegisterFunction) OK(__cudaRegisterVar) OK(__cudaUnregisterFatBinary)
OK(__cudaInitModule) OK(cudaFuncSetAttribute) OK(cudaStreamDestroy) OK(cudaDeviceEnablePeerAccess) OK(cudaProfilerStart)
OK(cudaProfilerStop) OK(cudaThreadExchangeStreamCaptureMode) OK(cudaMemcpyToSymbol) OK(cudaGraphDestroy)
OK(cudaGraphExecDestroy) OK(cuInit) OK(cuLogsRegisterCallback) OK(cuLogsUnregisterCallback) OK(cuCtxSetCurrent)
OK(cuFuncSetAttribute) OK(cuFuncSetCacheConfig) OK(cuModuleUnload) OK(cuMemMap) OK(cuMemSetAccess) OK(cuMemAddressFree)
OK(cuTensorMapEncodeTiled) OK(cuCtxSetLimit) OK(cuMemExportToShareableHandle) OK(nvmlInit) OK(nvmlInit_v2)
OK(nvmlShutdown) OK(cublasDestroy_v2) OK(cublasSetMathMode) OK(cublasSetPointerMode_v2) OK(cublasSetStream_v2)
OK(cublasSetWorkspace_v2) OK(cublasGetMathMode) OK(cublasGetPointerMode_v2) OK(cublasSetSmCountTarget)
OK(cublasLtDestroy) OK(cudnnSetStream) OK(nvmlDeviceGetNvLinkRemoteDeviceType) OK(nvmlDeviceGetNvLinkRemotePciInfo_v2)
OK(nvmlSystemGetCudaDriverVersion_v2) OK(nvmlDeviceGetGpuFabricInfoV) OK(nvmlDeviceGetHandleByIndex_v2)
NEW(cudaEventCreate) NEW(cudaEventCreateWithFlags) NEW(cudaGraphInstantiateWithFlags) NEW(cudaGraphInstantiate)
NEW(cuModuleLoad) NEW(cuModuleLoadData) NEW(cuModuleLoadDataEx) NEW(cuModuleGetFunction) NEW(cuCtxGetCurrent)
NEW(cuDevicePrimaryCtxRetain) NEW(cublasCreate_v2) NEW(cublasLtCreate)
RUNS(cublasGemmEx) RUNS(cublasGemmStridedBatchedEx) RUNS(cublasSgemm_v2) RUNS(cublasSgemmEx)
RUNS(cublasSgemmStridedBatched) RUNS(cublasDgemm_v2) RUNS(cublasDgemmStridedBatched) RUNS(cublasSgemv_v2)
RUNS(cublasDgemv_v2) RUNS(cublasSdot_v2) RUNS(cublasDdot_v2) RUNS(cublasDotEx) RUNS(cublasLtMatmul) RUNS(cublasStrsm_v2)
RUNS(cublasStrsmBatched)
// clang-format on

// A stand-in for NCCL between the processes of one machine. Messages are files, and a call returns when its result is
// there. Where real ranks would hang or exchange garbage, because their calls differ, this one says so and fails.
#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "phantom.h"

namespace {
struct Id {
  char text[128];
};
struct Comm {
  std::string folder;
  int rank, size, splits = 0;
  std::vector<long> sent = std::vector<long>(size), received = sent;
  std::atomic<bool> aborted = false;
};
struct Header {
  char call[24];
  size_t bytes;
};
constexpr size_t kBuffers = size_t(512) << 20;  // Assumed, for each group of several ranks.
constexpr int kRemoteError = 6, kInvalidUsage = 5;
constexpr size_t kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
thread_local int depth;
thread_local std::vector<std::function<int()>> pending;  // In a group, all sends go before all receives.

std::string path(Comm* comm, int from, int to, long count) {
  return comm->folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(count);
}
void send(Comm* comm, int to, const char* call, const void* at, size_t bytes) {
  std::string name = path(comm, comm->rank, to, comm->sent[to]++);
  Header header{{}, bytes};
  strcpy(header.call, call);
  FILE* file = fopen((name + "~").c_str(), "wb");
  fwrite(&header, sizeof header, 1, file);
  if (!phantom_skips(bytes)) fwrite(phantom_bytes(at), 1, bytes, file);
  fclose(file);
  rename((name + "~").c_str(), name.c_str());
}
int receive(Comm* comm, int from, const char* call, void* at, size_t bytes) {
  std::string name = path(comm, from, comm->rank, comm->received[from]++);
  FILE* file;
  while (!(file = fopen(name.c_str(), "rb"))) {
    if (comm->aborted || (!access((comm->folder + "/aborted").c_str(), F_OK) && access(name.c_str(), F_OK)))
      return kRemoteError;
    usleep(300);
  }
  Header header;
  bool agrees = fread(&header, sizeof header, 1, file) && !strcmp(header.call, call) && header.bytes == bytes;
  if (!agrees)
    fprintf(stderr, "phantom: rank %d calls %s of %zu bytes, rank %d %s of %zu\n", comm->rank, call, bytes, from,
            header.call, header.bytes);
  else if (!phantom_skips(bytes))
    agrees = fread(phantom_bytes(at), 1, bytes, file) == bytes;
  fclose(file);
  unlink(name.c_str());
  return agrees ? 0 : kInvalidUsage;
}
// What a call reads and writes, for the check of races.
void note(const char* call, void* stream, const void* in, size_t read, void* out, size_t written) {
  if (in) races::access(stream, in, read, false, call);
  if (out) races::access(stream, out, written, true, call);
}
int later(std::function<int()> finish) { return depth ? (pending.push_back(finish), 0) : finish(); }

struct BFloat16 {
  uint16_t bits;
  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};
template <class Stored, class Wide>
void fold(char* out, const char* parts, size_t count, int ranks, int op) {
  for (size_t at = 0; at < count; at++) {
    Wide total = ((Stored*)parts)[at];
    for (int rank = 1; rank < ranks; rank++) {
      Wide value = ((Stored*)parts)[rank * count + at];
      total = op == 1   ? total * value
              : op == 2 ? std::max(total, value)
              : op == 3 ? std::min(total, value)
                        : total + value;
    }
    ((Stored*)out)[at] = Stored(op == 4 ? total / ranks : total);
  }
}
// Rank r gets the reduction of every rank's `count` values at `in + r * stride`.
int reduce(const char* call, const char* in, size_t stride, void* out, size_t count, int type, int op, Comm* comm,
           void* stream) {
  static decltype(&fold<float, float>) folds[] = {
      fold<int8_t, int>,    fold<uint8_t, int>,    fold<int32_t, long>, fold<uint32_t, long>, fold<long, long>,
      fold<size_t, size_t>, fold<_Float16, float>, fold<float, float>,  fold<double, double>, fold<BFloat16, float>};
  if (type > 9 || op > 4) return kInvalidUsage;
  size_t bytes = count * kWidths[type];
  note(call, stream, in, bytes + (comm->size - 1) * stride, out, bytes);
  for (int rank = 0; rank < comm->size; rank++) send(comm, rank, call, in + rank * stride, bytes);
  return later([=] {
    std::vector<char> parts(phantom_skips(bytes) ? 0 : comm->size * bytes);
    for (int rank = 0; rank < comm->size; rank++)
      if (int error = receive(comm, rank, call, parts.data() + rank * bytes, bytes)) return error;
    if (out && !parts.empty()) folds[type](phantom_bytes(out), parts.data(), count, comm->size, op);
    return 0;
  });
}
int exchange(const char* call, const char* in, size_t stride, char* out, size_t bytes, Comm* comm) {
  for (int rank = 0; rank < comm->size; rank++) send(comm, rank, call, in + rank * stride, bytes);
  return later([=] {
    for (int rank = 0; rank < comm->size; rank++)
      if (int error = receive(comm, rank, call, out + rank * bytes, bytes)) return error;
    return 0;
  });
}
Comm* join(const std::string& folder, int rank, int size) {
  mkdir(folder.c_str(), 0700);
  phantom_charge(size > 1 ? kBuffers : 0);
  return new Comm{folder, rank, size};
}
}  // namespace

extern "C" {
int ncclGetUniqueId(Id* id) {
  memset(id, 0, sizeof *id);
  snprintf(id->text, sizeof id->text, "%s/nccl-%u", getenv("PHANTOM_SCRATCH"), std::random_device()());
  return 0;
}
int ncclCommInitRank(Comm** comm, int size, Id id, int rank) {
  *comm = join(id.text, rank, size);
  return 0;
}
int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, void*) {
  return ncclCommInitRank(comm, size, id, rank);
}
int ncclCommSplit(Comm* comm, int color, int key, Comm** made, void*) {
  struct Place {
    int color, key;
  } own{color, key};
  std::vector<Place> all(comm->size);
  if (int error = exchange("split", (char*)&own, 0, (char*)all.data(), sizeof own, comm)) return error;
  int rank = 0, size = 0;
  for (int other = 0; other < comm->size; other++)
    if (all[other].color == color) size++, rank += std::pair(all[other].key, other) < std::pair(key, comm->rank);
  std::string folder = comm->folder + "." + std::to_string(comm->splits++) + "." + std::to_string(color);
  *made = color < 0 ? nullptr : join(folder, rank, size);
  return 0;
}
int ncclCommAbort(Comm* comm) {
  comm->aborted = true;
  if (FILE* file = fopen((comm->folder + "/aborted").c_str(), "w")) fclose(file);
  return 0;
}
int ncclCommDestroy(Comm*) { return 0; }
int ncclCommFinalize(Comm*) { return 0; }
int ncclCommRegister(Comm*, void*, size_t, void** handle) {
  *handle = &depth;
  return 0;
}
int ncclCommDeregister(Comm*, void*) { return 0; }
int ncclCommGetAsyncError(Comm*, int* error) { return *error = 0; }
int ncclCommCount(Comm* comm, int* size) {
  *size = comm->size;
  return 0;
}
int ncclCommUserRank(Comm* comm, int* rank) {
  *rank = comm->rank;
  return 0;
}
int ncclGroupStart() {
  depth++;
  return 0;
}
int ncclGroupEnd() {
  int error = 0;
  if (--depth) return 0;
  for (auto& finish : pending) error = error ? error : finish();
  pending.clear();
  return error;
}
int ncclSend(const void* in, size_t count, int type, int to, Comm* comm, void* stream) {
  note("send", stream, in, count * kWidths[type], nullptr, 0);
  send(comm, to, "send", in, count * kWidths[type]);
  return 0;
}
int ncclRecv(void* out, size_t count, int type, int from, Comm* comm, void* stream) {
  note("recv", stream, nullptr, 0, out, count * kWidths[type]);
  return later([=] { return receive(comm, from, "send", out, count * kWidths[type]); });
}
int ncclAllGather(const char* in, char* out, size_t count, int type, Comm* comm, void* stream) {
  size_t bytes = count * kWidths[type];
  note("all_gather", stream, in, bytes, out, comm->size * bytes);
  return exchange("all_gather", in, 0, out, bytes, comm);
}
int ncclAlltoAll(const char* in, char* out, size_t count, int type, Comm* comm, void* stream) {
  size_t bytes = count * kWidths[type];
  note("all_to_all", stream, in, comm->size * bytes, out, comm->size * bytes);
  return exchange("all_to_all", in, bytes, out, bytes, comm);
}
int ncclAllReduce(const char* in, void* out, size_t count, int type, int op, Comm* comm, void* stream) {
  return reduce("all_reduce", in, 0, out, count, type, op, comm, stream);
}
int ncclReduce(const char* in, void* out, size_t count, int type, int op, int root, Comm* comm, void* stream) {
  return reduce("reduce", in, 0, comm->rank == root ? out : nullptr, count, type, op, comm, stream);
}
int ncclReduceScatter(const char* in, void* out, size_t count, int type, int op, Comm* comm, void* stream) {
  return reduce("reduce_scatter", in, count * kWidths[type], out, count, type, op, comm, stream);
}
int ncclBroadcast(const void* in, void* out, size_t count, int type, int root, Comm* comm, void* stream) {
  size_t bytes = count * kWidths[type];
  bool is_root = comm->rank == root;
  note("broadcast", stream, is_root ? in : nullptr, bytes, is_root && in == out ? nullptr : out, bytes);
  for (int rank = 0; is_root && rank < comm->size; rank++) send(comm, rank, "broadcast", in, bytes);
  return later([=] { return receive(comm, root, "broadcast", out, bytes); });
}
int ncclBcast(void* at, size_t count, int type, int root, Comm* comm, void* stream) {
  return ncclBroadcast(at, at, count, type, root, comm, stream);
}
}

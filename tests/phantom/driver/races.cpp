// Finds accesses to the same bytes that no stream, event or wait of the host puts in order, with vector clocks.
// It goes by addresses, so it also sees a block that the allocator hands out while another stream still uses it.
// Each race is a line in the file races-PID of the scratch folder.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "phantom.h"

namespace {
using StreamId = std::pair<void*, int>;  // Default streams differ only by their device.
using Clock = std::map<StreamId, long>;  // How many of each stream's accesses are known to be over.
struct Access {
  StreamId stream;
  long tick;
  bool is_write;
  const std::string* name;
};
struct Span {
  uintptr_t end;
  std::vector<Access> accesses;  // The last write, and each stream's last read since.
};
struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point recorded;
};
constexpr std::chrono::seconds kPatience(3);
struct State {
  std::mutex lock;
  Clock host;  // All threads count as one host, since their locks and queues cannot be seen from here.
  std::map<StreamId, Clock> streams;
  std::map<void*, Event> events;
  std::map<uintptr_t, Span> spans;
  std::set<std::string> names;
};
State& state = *new State;  // It outlives the other libraries' destructors.
thread_local bool works;    // This thread has queued work.

StreamId id_of(void* stream) { return (size_t)stream > 2 ? StreamId{stream, 0} : StreamId{nullptr, phantom_device()}; }

void join(Clock& clock, const Clock& other) {
  for (auto& [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

// What is queued now starts after all that the host has waited for.
Clock& clock_of(void* stream) {
  Clock& clock = state.streams[id_of(stream)];
  join(clock, state.host);
  return clock;
}

void split_at(uintptr_t at) {
  auto found = state.spans.lower_bound(at);
  if (found != state.spans.begin() && (--found)->second.end > at) {
    state.spans[at] = found->second;
    found->second.end = at;
  }
}

// Reports the first earlier access to these bytes that `clock` does not come after.
void check(Clock& clock, uintptr_t start, uintptr_t end, bool is_write, const std::string& who) {
  auto span = state.spans.upper_bound(start);
  if (span != state.spans.begin() && std::prev(span)->second.end > start) --span;
  for (; span != state.spans.end() && span->first < end; ++span)
    for (Access& earlier : span->second.accesses)
      if ((is_write || earlier.is_write) && earlier.tick > clock[earlier.stream]) {
        std::string path = std::string(getenv("PHANTOM_SCRATCH")) + "/races-" + std::to_string(getpid());
        FILE* file = fopen(path.c_str(), "a");
        fprintf(file, "%s %s what %s on %s may still be %s\n", who.c_str(), is_write ? "writes" : "reads",
                earlier.name->c_str(), earlier.stream.first ? "a side stream" : "the default stream",
                earlier.is_write ? "writing" : "reading");
        fclose(file);
        return;
      }
}

void remember(uintptr_t start, uintptr_t end, Access access) {
  split_at(start), split_at(end);
  if (access.is_write) state.spans.erase(state.spans.lower_bound(start), state.spans.lower_bound(end));
  for (uintptr_t at = start; at < end;) {
    auto span = state.spans.lower_bound(at);
    if (span == state.spans.end() || span->first > at)
      span = state.spans.emplace(at, Span{span == state.spans.end() ? end : std::min(end, span->first), {}}).first;
    auto& own = span->second.accesses;
    auto is_superseded = [&](Access& each) { return !each.is_write && each.stream == access.stream; };
    own.erase(std::remove_if(own.begin(), own.end(), is_superseded), own.end());
    own.push_back(access);
    at = span->second.end;
  }
}
}  // namespace

#define WITH_STATE                   \
  if (!phantom_has_values()) return; \
  std::lock_guard<std::mutex> held(state.lock)

namespace races {
void access(void* stream, const void* at, size_t size, bool is_write, const char* name) {
  WITH_STATE;
  works = true;
  if (!size) return;
  Clock& clock = clock_of(stream);
  StreamId id = id_of(stream);
  uintptr_t start = (uintptr_t)at;
  check(clock, start, start + size, is_write,
        name + std::string(id.first ? " on a side stream" : " on the default stream"));
  remember(start, start + size, {id, ++clock[id], is_write, &*state.names.insert(name).first});
}

// It is over before anything that is queued later, so it need not be remembered.
void host_access(const void* at, size_t size, bool is_write, const char* name) {
  WITH_STATE;
  check(state.host, (uintptr_t)at, (uintptr_t)at + size, is_write, name + std::string(" on the host"));
}

void record(void* event, void* stream) {
  WITH_STATE;
  state.events[event] = {clock_of(stream), std::chrono::steady_clock::now()};
}

void forget(void* event) {
  WITH_STATE;
  state.events.erase(event);
}

void stream_waits(void* stream, void* event) {
  WITH_STATE;
  join(clock_of(stream), state.events[event].clock);
}

void host_waits_for_event(void* event) {
  WITH_STATE;
  join(state.host, state.events[event].clock);
}

void host_waits_for_stream(void* stream) {
  WITH_STATE;
  join(state.host, clock_of(stream));
}

void host_waits_for_device() {
  WITH_STATE;
  for (auto& [_, clock] : state.streams) join(state.host, clock);
}

// A thread that only polls, as NCCL's watchdog does, would learn at once that all is over, and so hide every race.
// It is told so only after a while, or if the host knows already.
bool query(void* event) {
  if (!phantom_has_values()) return true;
  std::lock_guard<std::mutex> held(state.lock);
  Event& own = state.events[event];
  auto is_known = [](auto& each) { return each.second <= state.host[each.first]; };
  bool is_recent = std::chrono::steady_clock::now() - own.recorded < kPatience;
  if (!works && is_recent && !std::all_of(own.clock.begin(), own.clock.end(), is_known)) return false;
  join(state.host, own.clock);
  return true;
}
}  // namespace races

extern "C" {
void phantom_kernel_access(void* stream, const void* at, size_t size, int is_write, const char* name) {
  races::access(stream, at, size, is_write, name);
}
void phantom_host_access(const void* at, size_t size, int is_write, const char* name) {
  races::host_access(at, size, is_write, name);
}
}

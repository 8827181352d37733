#pragma once
#include <cstddef>

// cuda.cpp
// Where the host can reach the bytes at an address, which may be a device's.
char* phantom_bytes(const void* at);
// Whether so many bytes are left uncopied, because no values are computed.
bool phantom_skips(size_t size);
bool phantom_has_values();
int phantom_device();
// Takes so many bytes of the current device for good.
void phantom_charge(size_t size);

// races.cpp. A null stream is the default one of the current device.
namespace races {
void access(void* stream, const void* at, size_t size, bool is_write, const char* name);
void host_access(const void* at, size_t size, bool is_write, const char* name);
void record(void* event, void* stream);
void forget(void* event);
void stream_waits(void* stream, void* event);
void host_waits_for_event(void* event);
void host_waits_for_stream(void* stream);
void host_waits_for_device();
// Whether the event is over, which the host then knows.
bool query(void* event);
}  // namespace races

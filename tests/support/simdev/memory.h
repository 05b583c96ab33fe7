// A caching allocator of device memory, and one of pinned host memory.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/util/llvmMathExtras.h>
#include <sys/mman.h>

#include <cstring>
#include <list>
#include <set>

#include "streams.h"

namespace simdev {

constexpr size_t SPAN = 1ull << 37, LARGEST = 1ull << 32;
std::atomic<size_t> reserved{0}, in_use{0};

char* reserve(int prot) {
  return (char*)mmap(nullptr, SPAN, prot, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// Tensors point into `front`, so a read by the host crashes. The bytes are at that offset in
// `back`.
char *const front = reserve(PROT_NONE), *const back = reserve(PROT_READ | PROT_WRITE);

// A block belongs to the stream `home`. Its `users` are the streams that record_stream has named.
struct Block {
  size_t offset, nbytes;
  Queue* home;
  std::set<Queue*> users;
  std::vector<Event> held;
};

// A freed block is poisoned on its own stream at once, unless its other users hold it back.
struct DeviceMemory : c10::Allocator {
  std::mutex mutex;
  std::multimap<std::pair<Queue*, size_t>, Block*> idle;
  std::list<Block*> waiting;

  void recycle(Block* block) {
    block->home->put(
        [offset = block->offset, nbytes = block->nbytes] { memset(back + offset, 0xA5, nbytes); });
    idle.insert({{block->home, block->nbytes}, block});
  }

  static void release(void* pointer);

  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device(SIM, device_now);
    if (!nbytes) return {nullptr, device};
    TORCH_CHECK_WITH(OutOfMemoryError, nbytes <= LARGEST, "sim out of memory");
    nbytes = (nbytes + 511) / 512 * 512;
    Queue* queue = current(-1);
    Lock lock(mutex);
    Block* block;
    waiting.remove_if([&](Block* freed) {
      for (auto& event : freed->held)
        if (!event.query()) return false;
      freed->held.clear();
      recycle(freed);
      return true;
    });
    if (auto it = idle.find({queue, nbytes}); it != idle.end()) {
      block = it->second;
      idle.erase(it);
    } else {
      block = new Block{reserved.fetch_add(nbytes), nbytes, queue};
      memset(back + block->offset, 0xA5, nbytes);
    }
    in_use += nbytes;
    return {front + block->offset, block, release, device};
  }

  void record(const c10::DataPtr& pointer, Queue* queue) {
    Lock lock(mutex);
    if (auto* block = (Block*)pointer.get_context(); block && queue != block->home)
      block->users.insert(queue);
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false); }
}& memory = *new DeviceMemory;

void DeviceMemory::release(void* pointer) {
  auto* block = (Block*)pointer;
  Lock lock(memory.mutex);
  in_use -= block->nbytes;
  for (auto* queue : block->users) block->held.push_back(mark(queue));
  block->users.clear();
  block->held.empty() ? memory.recycle(block) : memory.waiting.push_back(block);
}

// A queued copy shares the ownership of its pinned memory, which CUDA's allocator keeps by events.
auto& pins = *new std::map<const char*, std::pair<size_t, std::shared_ptr<void>>, std::greater<>>;

std::shared_ptr<void> pin_of(const void* pointer) {
  Lock lock(tables_mutex);
  auto it = pins.lower_bound((const char*)pointer);
  return it != pins.end() && pointer < it->first + it->second.first ? it->second.second : nullptr;
}

struct PinnedMemory : at::HostAllocator {
  static void release(void* pointer) {
    Lock lock(tables_mutex);
    pins.erase((char*)pointer);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    counts.pinned_allocations++;
    counts.pinned_kib += c10::llvm::PowerOf2Ceil(nbytes) / 1024;  // Torch rounds up like this.
    if (!contexts) open_context(-1);
    auto* pointer = (char*)memset(malloc(nbytes + 1), 0x5A, nbytes);
    Lock lock(tables_mutex);
    pins[pointer] = {nbytes + 1, std::shared_ptr<void>(pointer, free)};
    return {pointer, pointer, release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }

  bool record_event(void*, void*, c10::Stream) override { return true; }

  void empty_cache() override {}

  at::HostStats get_stats() override { return {}; }

  void reset_accumulated_stats() override {}

  void reset_peak_stats() override {}
};

auto& pinned = *new PinnedMemory;

}  // namespace simdev

// Streams and events. Each stream is a thread, so its jobs are really asynchronous.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <thread>

#include "context.h"
#include "controls.h"

namespace simdev {

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> jobs;
  uint64_t queued = 0, finished = 0;

  Queue() {
    std::thread([this] {
      for (Lock lock(mutex);;) {
        changed.wait(lock, [&] { return !jobs.empty(); });
        auto job = std::move(jobs.front());
        jobs.pop_front();
        lock.unlock();
        if (int lag_us = switches.lag_us)
          std::this_thread::sleep_for(std::chrono::microseconds(lag_us));
        job();
        job = nullptr;
        lock.lock();
        finished++;
        changed.notify_all();
      }
    }).detach();
  }

  void put(std::function<void()> job) {
    Lock lock(mutex);
    jobs.push_back(std::move(job));
    queued++;
    changed.notify_all();
  }
};

// An event has happened once its queue has finished that many jobs.
struct Event {
  Queue* queue = nullptr;
  uint64_t position = 0;

  bool query() const {
    if (!queue) return true;
    Lock lock(queue->mutex);
    return queue->finished >= position;
  }

  void sync() const {
    if (queue) {
      Lock lock(queue->mutex);
      queue->changed.wait(lock, [&] { return queue->finished >= position; });
    }
  }

  void sync_host() const {
    counts.waits++;
    sync();
  }

  void block(Queue* other) const {
    if (other != queue && !query()) other->put([event = *this] { event.sync(); });
  }
};

Event mark(Queue* queue) {
  Lock lock(queue->mutex);
  return {queue, queue->queued};
}

// Tables are never destroyed, because the streams' threads outlive static destructors.
std::mutex& tables_mutex = *new std::mutex;
auto& queues = *new std::map<std::pair<int, int64_t>, Queue*>;

Queue* queue_of(int device, int64_t id) {
  open_context(device);
  Lock lock(tables_mutex);
  auto& queue = queues[{checked(device), id}];
  return queue ? queue : queue = new Queue;
}

Queue* queue_of(const c10::Stream& s) { return queue_of(s.device_index(), s.id()); }

Queue* current(int device) { return queue_of(device, stream_now[checked(device)]); }

// A gate stops the stream that is current when it is made, until it is opened.
struct Gate {
  std::promise<void> opened;

  Gate() {
    current(-1)->put([opening = opened.get_future().share()] { opening.wait(); });
  }

  void open() { opened.set_value(); }
};

}  // namespace simdev

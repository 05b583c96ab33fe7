// The interface through which torch reaches devices, streams and events.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <vector>

#include "memory.h"

namespace simdev {

constexpr int POOL = 32;  // Streams are handed out in rotation from a pool for each priority.

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }

  c10::Device getDevice() const override { return c10::Device(SIM, device_now); }

  void setDevice(c10::Device device) const override {
    if (checked(device.index()) != device_now) open_context(device_now = device.index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    device_now = device.index();
  }

  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device.index(), stream_now[checked(device.index())]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream(device.index(), 0);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high) const override {
    static std::atomic<int> next[DEVICES][2];
    counts.streams_taken++;
    open_context(device.index());
    return stream(device.index(), 1 + high * POOL + next[checked(device.index())][high]++ % POOL);
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }

  c10::Stream exchangeStream(c10::Stream s) const override {
    auto old = getStream(s.device());
    stream_now[s.device_index()] = s.id();
    return old;
  }

  // A generic event sets its own device and then the earlier one, which opens a context there.
  static void switch_and_return(int device) {
    if (device != device_now) open_context(-1);
  }

  void destroyEvent(void* event, c10::DeviceIndex device) const noexcept override {
    if (event) switch_and_return(device);
    delete (Event*)event;
  }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    counts.events_recorded++;
    switch_and_return(s.device_index());
    if (!*event) *event = new Event;
    *(Event*)*event = mark(queue_of(s));
  }

  void block(void* event, const c10::Stream& s) const override {
    if (!event) return;
    switch_and_return(s.device_index());
    ((Event*)event)->block(queue_of(s));
  }

  bool queryEvent(void* event) const override {
    open_context(-1);
    TORCH_CHECK(!switches.failing_events, "the sim device has faulted");
    return !event || ((Event*)event)->query();
  }

  void synchronizeEvent(void* event) const override {
    if (event) ((Event*)event)->sync_host();
  }

  bool queryStream(const c10::Stream& s) const override { return mark(queue_of(s)).query(); }

  void synchronizeStream(const c10::Stream& s) const override { mark(queue_of(s)).sync_host(); }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    std::vector<Event> all;
    {
      Lock lock(tables_mutex);
      for (auto& [key, queue] : queues)
        if (key.first == checked(device)) all.push_back(mark(queue));
    }
    for (auto& event : all) event.sync_host();
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& s) const override {
    memory.record(pointer, queue_of(s));
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace simdev

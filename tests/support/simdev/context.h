// The devices, each thread's current device and stream, and which devices have a context.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <mutex>

namespace simdev {

using Lock = std::unique_lock<std::mutex>;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 2;

std::atomic<int> contexts{0};  // Each device has one bit here.
thread_local int device_now = 0;
thread_local int64_t stream_now[DEVICES] = {};

// A negative index stands for the current device.
int checked(int device) {
  device = device < 0 ? device_now : device;
  TORCH_CHECK(device < DEVICES, "invalid device ordinal");
  return device;
}

// This is called wherever CUDA would open a context.
void open_context(int device) { contexts |= 1 << checked(device); }

c10::Stream stream(int device, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(SIM, checked(device)), id);
}

}  // namespace simdev

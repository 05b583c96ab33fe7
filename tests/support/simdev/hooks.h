// What torch asks of a device plugin outside its operators.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "kernels.h"

namespace simdev {

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(c10::DeviceIndex device) const override { return contexts >> device & 1; }

  c10::DeviceIndex deviceCount() const override { return DEVICES; }

  c10::DeviceIndex getCurrentDevice() const override { return device_now; }

  bool isPinnedPtr(const void* pointer) const override { return bool(pin_of(pointer)); }

  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    grow(storage, nbytes);
  }
};

}  // namespace simdev

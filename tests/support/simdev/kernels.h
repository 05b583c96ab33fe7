// The device's operators. Copies, fills and concatenations of vectors are asynchronous.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "memory.h"

namespace simdev {

using at::Tensor;

// The alias that this returns does not keep the memory alive, just as a queued kernel does not.
Tensor host(const Tensor& tensor) {
  char* pointer = (char*)tensor.data_ptr();
  auto alias = at::from_blob(tensor.is_cpu() || !pointer ? pointer : back + (pointer - front),
                             tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// As on CUDA, a copy to the host blocks unless it is non-blocking and its target is pinned.
Tensor copy_from(const Tensor& src, const Tensor& dst, bool non_blocking) {
  if (!dst.numel()) return dst;
  c10::InferenceMode normal(false);
  TORCH_CHECK(!(dst.is_cpu() && switches.failing_copies), "the sim copy has failed");
  counts.copies_to_host += dst.is_cpu();
  counts.copies_to_device += src.is_cpu();
  Queue* queue = current((src.is_cpu() ? dst : src).device().index());
  Queue* other = src.is_cpu() || dst.is_cpu() ? queue : current(dst.device().index());
  auto pin = src.is_cpu() || dst.is_cpu() ? pin_of((src.is_cpu() ? src : dst).data_ptr()) : nullptr;
  bool staged = src.is_cpu() && non_blocking && !pin;
  mark(other).block(queue);
  queue->put(
      [to = host(dst), from = staged ? host(src).clone() : host(src), pin] { to.copy_(from); });
  mark(queue).block(other);
  if ((src.is_cpu() || dst.is_cpu()) && !staged && !(non_blocking && pin)) mark(queue).sync_host();
  return dst;
}

void grow(const c10::Storage& s, size_t nbytes) {
  c10::DeviceGuard on(s.device());
  auto fresh = memory.allocate(nbytes);
  if (size_t kept = std::min(nbytes, s.nbytes()))
    current(-1)->put([to = (char*)fresh.get() - front, from = (const char*)s.data() - front, kept] {
      memcpy(back + to, back + from, kept);
    });
  s.set_data_ptr_noswap(std::move(fresh));
  s.set_nbytes(nbytes);
}

void fit(const Tensor& tensor) {
  size_t nbytes = tensor.numel()
                      ? at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                         tensor.itemsize(), tensor.storage_offset())
                      : 0;
  if (nbytes > tensor.storage().nbytes()) grow(tensor.storage(), nbytes);
}

const Tensor& resize_in_place(const Tensor& tensor, c10::IntArrayRef size,
                              std::optional<c10::MemoryFormat>) {
  if (tensor.sizes() != size) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    fit(tensor);
  }
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage s, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  TORCH_CHECK(tensor.device() == s.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", s.device());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(s);
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  fit(tensor);
  return tensor;
}
template <class T>
using Opt = std::optional<T>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef size, Opt<at::ScalarType> dtype, Opt<at::Layout>,
             Opt<at::Device> device, Opt<bool>, Opt<at::MemoryFormat> format) {
  c10::DeviceGuard on(*device);
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Opt<at::ScalarType> dtype,
                     Opt<at::Layout>, Opt<at::Device> device, Opt<bool>) {
  c10::DeviceGuard on(*device);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS,
                                           c10::dtype_or_default(dtype));
}

Tensor& fill(Tensor& tensor, const at::Scalar& value) {
  c10::InferenceMode normal(false);
  if (tensor.numel())
    current(tensor.device().index())->put([to = host(tensor), value] { to.fill_(value); });
  return tensor;
}

Tensor& zero(Tensor& tensor) { return fill(tensor, 0); }

Tensor copy_and_resize(const Tensor& src, const Tensor& dst) {
  return copy_from(src, resize_in_place(dst, src.sizes(), {}), false);
}

at::Scalar item(const Tensor& tensor) {
  mark(current(tensor.device().index())).sync_host();
  return host(tensor).item();
}

void record_stream(Tensor& tensor, c10::Stream s) {
  memory.record(tensor.storage().data_ptr(), queue_of(s));
}

// Joining vectors is one kernel on CUDA, so here too it must neither block nor visit the host.
void cat(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto parts = torch::jit::peek(*stack, 0, 2).toTensorVector();
  int64_t length = 0, filled = 0;
  for (auto& part : parts) {
    if (part.dim() != 1 || part.options().dtype() != parts[0].dtype() ||
        part.device() != parts[0].device())
      return at::native::cpu_fallback(op, stack, true);
    length += part.numel();
  }
  auto whole = parts[0].new_empty({length});
  for (auto& part : parts) {
    copy_from(part, whole.narrow(0, filled, part.numel()), true);
    filled += part.numel();
  }
  torch::jit::drop(*stack, 2);
  torch::jit::push(*stack, whole);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_in_place);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("cat", torch::CppFunction::makeFromBoxedFunction<cat>());
  library.impl("fill_.Scalar", fill);
  library.impl("zero_", zero);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
}

// All other operators copy to the host and back on the current stream: ordered, but blocking.
void through_cpu(const c10::OperatorHandle& op, torch::jit::Stack* s) {
  at::native::cpu_fallback(op, s, true);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<through_cpu>());
}

// Without these, copying a conjugate or negated view recurses until the stack overflows.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace simdev

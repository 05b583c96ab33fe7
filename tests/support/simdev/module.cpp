// The Python module, and the one translation unit that includes every header.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "hooks.h"

using namespace simdev;

PYBIND11_MODULE(_simdev, module) {
  c10::SetAllocator(SIM, &memory);
  at::setHostAllocator(SIM, &pinned);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  module.def("has_context", [](int device) { return bool(contexts >> device & 1); });
  module.def("set_device", [](int device) { open_context(device_now = checked(device)); });
  module.def("current_device", [] { return device_now; });
  module.def("sleep", [](double seconds) {
    current(-1)->put(
        [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });
  module.def("reserved", [] { return reserved.load(); });
  module.def("allocated", [] { return in_use.load(); });
  module.def("backend",
             [](c10::intrusive_ptr<c10d::Backend> wire, std::chrono::milliseconds timeout,
                bool eager) -> c10::intrusive_ptr<c10d::Backend> {
               return c10::make_intrusive<Backend>(wire, timeout, eager);
             });
  // Like torch.cuda.Event, this leaves the thread's current device alone.
  pybind11::class_<Event>(module, "Event")
      .def(pybind11::init([](int device, int64_t id) {
        counts.events_recorded++;
        return mark(queue_of(device, id));
      }))
      .def("block", [](Event& event, int device, int64_t id) { event.block(queue_of(device, id)); })
      .def("query", [](Event& event) { return Guard().queryEvent(&event); });
  pybind11::class_<Gate>(module, "Gate").def(pybind11::init<>()).def("open", &Gate::open);

  module.def("set_lag", [](int microseconds) { switches.lag_us = microseconds; });
  module.def("set_switch", [](const std::string& name, bool is_on) {
    std::map<std::string, std::atomic<bool>*> by_name{
        {"unknown_op_type", &switches.unknown_op_type},
        {"null_future", &switches.null_future},
        {"failing_works", &switches.failing_works},
        {"stalled_works", &switches.stalled_works},
        {"aborted_works", &switches.aborted_works},
        {"timed_out_works", &switches.timed_out_works},
        {"failing_copies", &switches.failing_copies},
        {"failing_events", &switches.failing_events},
    };
    *by_name.at(name) = is_on;
  });
  module.def("counts", [] {
    return std::map<std::string, int>{
        {"pinned_allocations", counts.pinned_allocations},
        {"pinned_kib", counts.pinned_kib},
        {"copies_to_host", counts.copies_to_host},
        {"copies_to_device", counts.copies_to_device},
        {"streams_taken", counts.streams_taken},
        {"events_recorded", counts.events_recorded},
        {"launches", counts.launches},
        {"waits", counts.waits},
    };
  });
}

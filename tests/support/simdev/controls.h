// What a test can change about the device, and what it can count.
#pragma once

#include <atomic>

namespace simdev {

struct {
  std::atomic<int> lag_us{0};                // Every job on a stream starts this much later.
  std::atomic<bool> unknown_op_type{false};  // Works look like those of a third party's backend.
  std::atomic<bool> null_future{false};      // Works have the null future of torch 2.9.1's batches.
  std::atomic<bool> failing_works{false};    // Works run, and then report an error.
  std::atomic<bool> stalled_works{false};    // Works never end, and no watchdog notices.
  std::atomic<bool> aborted_works{false};    // Works end with no error, and have written nothing.
  std::atomic<bool> timed_out_works{false};  // The watchdog has marked the Works' shared result.
  std::atomic<bool> failing_copies{false};   // A copy to the host is refused when it is queued.
  std::atomic<bool> failing_events{false};   // Asking about an event reports an earlier fault.
} switches;

struct {
  std::atomic<int> pinned_allocations{0}, pinned_kib{0}, copies_to_host{0}, copies_to_device{0};
  std::atomic<int> streams_taken{0}, events_recorded{0}, launches{0};
  std::atomic<int> waits{0};  // How often the host has waited for a stream, even an idle one.
} counts;

}  // namespace simdev

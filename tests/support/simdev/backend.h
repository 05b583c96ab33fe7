// A backend with NCCL's rules over Gloo's wires. It takes device tensors only, has no tags, and
// matches by launch order. A Work's wait only orders a stream, its future is complete at launch,
// and a blocking call runs on the caller's stream.
#pragma once

#include <ATen/ops/zeros.h>
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "guard.h"
#include "kernels.h"

namespace simdev {

using c10d::OpType;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<Tensor>;

struct Outcome {
  std::exception_ptr error;
  std::atomic<bool> failed{false};
};

struct Work : c10d::Work {
  int device;
  bool is_stalled = switches.stalled_works, has_timed_out = switches.timed_out_works;
  Event end;
  std::shared_ptr<Outcome> outcome;
  c10::intrusive_ptr<c10::ivalue::Future> future;

  Work(int rank, OpType type)
      : c10d::Work(rank, switches.unknown_op_type ? OpType::UNKNOWN : type) {}

  bool isCompleted() override {
    open_context(-1);
    return !is_stalled && end.query();
  }

  bool wait(std::chrono::milliseconds) override {
    end.block(current(device));
    // Torch's own function reads these, so the spellings that count are the real ones.
    bool blocks = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
    TORCH_CHECK(!(blocks && is_stalled), "the sim Work has timed out");
    if (outcome->failed) std::rethrow_exception(outcome->error);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return switches.null_future ? nullptr : future;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    auto result = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
    if (has_timed_out) result->markCompleted(uint8_t(c10d::WorkResult::TIMEOUT));
    return result;
  }
};

struct Backend : c10d::Backend {
  c10::intrusive_ptr<c10d::Backend> wire;
  c10::intrusive_ptr<Options> options;
  bool eager;
  std::map<std::pair<int, int>, c10::Stream> lanes;

  Backend(c10::intrusive_ptr<c10d::Backend> gloo, std::chrono::milliseconds timeout, bool is_eager)
      : c10d::Backend(gloo->getRank(), gloo->getSize()),
        wire(gloo),
        options(c10::make_intrusive<Options>("simnccl", timeout)),
        eager(is_eager) {}

  const std::string getBackendName() const override { return "simnccl"; }

  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }

  void setSequenceNumberForGroup() override {}

  uint64_t getSequenceNumberForGroup() override { return 0; }

  void shutdown() override {
    for (auto& [_, lane] : lanes) mark(queue_of(lane)).sync();
  }

  ~Backend() override { shutdown(); }

  // A collective has a negative `peer`. Unless the backend is eager, as a group made with
  // `device_id` is, each pair has a communicator and stream of its own.
  WorkPtr launch(OpType type, Tensors all, size_t outputs, bool async, int peer,
                 std::function<WorkPtr(c10d::Backend&, Tensors&)> run) {
    c10::InferenceMode normal(false);
    int device = all[0].device().index();
    Tensors aliases;
    for (auto& tensor : all) {
      TORCH_CHECK_VALUE(tensor.is_privateuseone() && tensor.device().index() == device,
                        "Tensors must be on one sim device");
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      aliases.push_back(host(tensor));
    }
    std::pair key(device, eager ? -1 : peer);
    if (!lanes.count(key)) {
      // Making a communicator blocks the host until the other ranks come.
      if (!eager) {
        Tensors ours{at::zeros({1})}, theirs{at::zeros({1})};
        if (peer < 0)
          wire->barrier()->wait();
        else {
          auto sent = wire->send(ours, peer, 1);
          wire->recv(theirs, peer, 1)->wait();
          sent->wait();
        }
      }
      static std::atomic<int64_t> next{1000};
      lanes.emplace(key, stream(device, next++));
    }
    Queue *lane = queue_of(lanes.at(key)), *caller = current(device),
          *queue = async ? lane : caller;
    auto work = c10::make_intrusive<Work>(getRank(), type);
    counts.launches++;
    work->device = device;
    work->outcome = std::make_shared<Outcome>();
    mark(async ? caller : lane).block(queue);
    queue->put([wire = wire.get(), aliases, run, outcome = work->outcome,
                fails = switches.failing_works.load(),
                is_aborted = switches.aborted_works.load()]() mutable {
      if (is_aborted)
        for (auto& alias : aliases) alias = alias.clone();
      try {
        run(*wire, aliases)->wait();
        TORCH_CHECK(!fails, "the sim Work has failed");
      } catch (...) {
        outcome->error = std::current_exception();
        outcome->failed = true;
      }
    });
    work->end = mark(queue);
    work->end.block(lane);
    for (auto& tensor : all) memory.record(tensor.storage().data_ptr(), queue);
    c10::StreamGuard on(async ? lanes.at(key) : Guard().getStream(all[0].device()));
    work->future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::create(c10::TensorType::get()), std::vector{all[0].device()});
    work->future->markCompleted(Tensors(all.begin(), all.begin() + outputs));
    return work;
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    return launch(OpType::BROADCAST, tensors, 1, opts.asyncOp, -1,
                  [opts](auto& gloo, Tensors& on_host) { return gloo.broadcast(on_host, opts); });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return launch(OpType::ALLREDUCE, tensors, 1, opts.asyncOp, -1,
                  [opts](auto& gloo, Tensors& on_host) { return gloo.allreduce(on_host, opts); });
  }

  WorkPtr _allgather_base(Tensor& out, Tensor& in, const c10d::AllgatherOptions& opts) override {
    return launch(OpType::_ALLGATHER_BASE, {out, in}, 1, opts.asyncOp, -1,
                  [](auto& gloo, Tensors& on_host) {
                    auto all = on_host[0].view(-1), mine = on_host[1].clone().view(-1);
                    return gloo._allgather_base(all, mine);
                  });
  }

  WorkPtr allgather(std::vector<Tensors>& out, Tensors& in,
                    const c10d::AllgatherOptions& opts) override {
    Tensors all = out[0];
    all.push_back(in[0]);
    return launch(OpType::ALLGATHER, all, out[0].size(), opts.asyncOp, -1,
                  [](auto& gloo, Tensors& on_host) {
                    Tensors mine{on_host.back()};
                    std::vector<Tensors> rest{{on_host.begin(), on_host.end() - 1}};
                    return gloo.allgather(rest, mine);
                  });
  }

  WorkPtr alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& out_splits,
                        std::vector<int64_t>& in_splits,
                        const c10d::AllToAllOptions& opts) override {
    return launch(OpType::ALLTOALL_BASE, {out, in}, 1, opts.asyncOp, -1,
                  [out_splits, in_splits](auto& gloo, Tensors& on_host) mutable {
                    return gloo.alltoall_base(on_host[0], on_host[1], out_splits, in_splits);
                  });
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return launch(OpType::SEND, tensors, 1, true, peer,
                  [peer](auto& gloo, Tensors& on_host) { return gloo.send(on_host, peer, 0); });
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return launch(OpType::RECV, tensors, 1, true, peer,
                  [peer](auto& gloo, Tensors& on_host) { return gloo.recv(on_host, peer, 0); });
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override {
    Tensors tensors{
        at::zeros({1}, at::Device(SIM, lanes.empty() ? device_now : lanes.begin()->first.first))};
    auto work = allreduce(tensors, {});
    static_cast<Work&>(*work).end.sync();
    return work;
  }
};

}  // namespace simdev

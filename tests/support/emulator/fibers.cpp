// SPDX-License-Identifier: Apache-2.0
// Runs a grid on one CPU thread. Each CUDA thread is a fiber, and a warp's lanes take turns between exchanges.
// A warp runs all the way to a barrier before the next one starts, so a missing barrier gives a wrong result.
#undef _FORTIFY_SOURCE  // which refuses a longjmp to another stack
#include <fibers.h>
#include <setjmp.h>
#include <ucontext.h>

#include <deque>
#include <memory>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace emulator {

Lane lanes[1024];
int faults;

namespace {

struct Fiber {
  static constexpr int STACK = 64 * 1024;
  ucontext_t start;
  jmp_buf paused;
  bool has_started;
  std::unique_ptr<char[]> stack{new char[STACK]};
  enum { RUNNING, AT_BARRIER, DONE } state;
  std::function<bool()> may_go_on;
  std::deque<std::vector<std::function<void()>>> queues[2];
};

std::vector<Fiber> fibers;
jmp_buf scheduler;
std::function<void()> body;
int passes;

Fiber& self() { return fibers[threadIdx.x]; }

// A fiber starts through ucontext, and from then on switches by longjmp, which makes no system call.
void pause() {
  if (!_setjmp(self().paused)) _longjmp(scheduler, 1);
}

void resume() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(self().has_started, true)) _longjmp(self().paused, 1);
  setcontext(&self().start);
}

void run_thread() {
  body();
  self().state = Fiber::DONE;
  _longjmp(scheduler, 1);
}

bool run_warp(int warp) {
  bool ran = false;
  for (threadIdx.x = 32 * warp; threadIdx.x < 32u * (warp + 1); ++threadIdx.x)
    if (self().state == Fiber::RUNNING && (!self().may_go_on || self().may_go_on()))
      ran = true, resume();
  return ran;
}

void run_block(bool backwards) {
  for (Lane& lane : lanes) lane.exchanges = 0;
  for (Fiber& fiber : fibers) {
    fiber.has_started = false;
    fiber.start.uc_stack = {fiber.stack.get(), 0, Fiber::STACK};
    fiber.state = Fiber::RUNNING, fiber.may_go_on = nullptr;
    for (auto& groups : fiber.queues) groups.assign(1, {});
    makecontext(&fiber.start, run_thread, 0);
  }
  for (size_t waiting = 1, warps = fibers.size() / 32; waiting;) {
    for (bool ran = true; std::exchange(ran, false);)
      for (size_t warp = 0; warp < warps; ++warp)
        while (run_warp(backwards ? warps - 1 - warp : warp)) ran = true;
    waiting = 0;
    for (Fiber& fiber : fibers) {
      faults += fiber.state == Fiber::RUNNING;  // it waits for what will never come
      if (fiber.state == Fiber::AT_BARRIER) ++waiting, fiber.state = Fiber::RUNNING;
    }
    faults += waiting && waiting < fibers.size();
  }
}

}  // namespace

void run_twice() { passes = 2; }

void wait_at_barrier() { self().state = Fiber::AT_BARRIER, pause(); }

void wait_until(std::function<bool()> holds) {
  self().may_go_on = holds;
  pause();
  self().may_go_on = nullptr;
}

void offer(const void* data, int bytes) {
  Lane& own = lanes[threadIdx.x];
  std::memcpy(own.offered[++own.exchanges % 2], data, bytes);
  pause();
}

void defer(Queue queue, std::function<void()> work) { self().queues[queue].back().push_back(std::move(work)); }
void commit(Queue queue) { self().queues[queue].emplace_back(); }

void await(Queue queue, size_t pending_groups) {
  for (auto& groups = self().queues[queue]; groups.size() > pending_groups + 1; groups.pop_front())
    for (const auto& work : groups.front()) work();
}

int run_blocks(std::function<void()> thread, int threads, Index grid) {
  if (threads > 1024 || !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return -1;
  fibers.resize(threads);
  for (Fiber& fiber : fibers) getcontext(&fiber.start);
  body = thread, gridDim = grid, faults = 0, passes = 1;
  bool backwards = false;
  for (int pass = 0; pass < passes; ++pass)
    for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
      for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(backwards = !backwards);
  return faults;
}

}  // namespace emulator

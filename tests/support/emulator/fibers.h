// SPDX-License-Identifier: Apache-2.0
// Runs a grid on one CPU thread. Each CUDA thread is a fiber, and a warp's lanes take turns between exchanges.
// A warp runs all the way to a barrier before the next one starts, so a missing barrier gives a wrong result.
#pragma once
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

struct Index { unsigned x, y, z; };
inline Index threadIdx, blockIdx, gridDim;

namespace emulator {

struct Copy { void* to; const void* from; int bytes; };

struct Fiber {
  static constexpr int STACK = 64 * 1024;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK]};
  enum { RUNNING, AT_BARRIER, DONE } state;
  std::function<bool()> may_go_on;
  long exchanges;
  unsigned offered[2][8];  // a lane may be one exchange ahead of another
  std::deque<std::vector<Copy>> copies;
  std::deque<std::vector<std::function<void()>>> products;
};

inline std::vector<Fiber> fibers;
inline ucontext_t scheduler;
inline std::function<void()> body;
inline int faults;

inline Fiber& self() { return fibers[threadIdx.x]; }
inline void pause() { swapcontext(&self().context, &scheduler); }

inline void wait_until(std::function<bool()> holds) {
  self().may_go_on = holds;
  pause();
  self().may_go_on = nullptr;
}

inline void offer(const void* data, int bytes) {
  std::memcpy(self().offered[++self().exchanges % 2], data, bytes);
  pause();
}

inline const unsigned* offered_by(int lane) {
  const Fiber& other = fibers[threadIdx.x / 32 * 32 + lane];
  faults += other.exchanges < self().exchanges;  // the warp has diverged
  return other.offered[self().exchanges % 2];
}

inline bool run_warp(int warp) {
  bool ran = false;
  for (threadIdx.x = 32 * warp; threadIdx.x < 32u * (warp + 1); ++threadIdx.x)
    if (self().state == Fiber::RUNNING && (!self().may_go_on || self().may_go_on()))
      ran = true, swapcontext(&scheduler, &self().context);
  return ran;
}

inline void run_block(bool backwards) {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, Fiber::STACK};
    fiber.context.uc_link = &scheduler;
    fiber.state = Fiber::RUNNING, fiber.exchanges = 0, fiber.copies = {{}}, fiber.products = {{}};
    fiber.may_go_on = nullptr;
    makecontext(&fiber.context, [] { body(), self().state = Fiber::DONE; }, 0);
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

// Each argument lies in eight bytes.
template <class... Arguments, size_t... PLACES>
void call(void (*kernel)(Arguments...), long long* words, std::index_sequence<PLACES...>) {
  kernel((Arguments)words[PLACES]...);
}

template <class... Arguments>
int run_grid(void (*kernel)(Arguments...), int threads, Index grid, long long* words, size_t count) {
  if (count != sizeof...(Arguments) || !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return -1;
  fibers.resize(threads);
  body = [=] { call(kernel, words, std::index_sequence_for<Arguments...>()); };
  gridDim = grid, faults = 0;
  bool backwards = false;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(backwards = !backwards);
  return faults;
}

}  // namespace emulator

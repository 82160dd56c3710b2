// The subset of CUDA needed to run the project's kernels on one CPU thread.
//
// Each CUDA thread is a fiber that runs until it must wait. A warp continues until it ends or reaches
// a block barrier, so warps diverge as far as CUDA allows. Blocks, warps and lanes all run in
// ascending or all in descending order: results that differ between the two mean a race.
#pragma once
#include <setjmp.h>
#include <ucontext.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ [[gnu::section("shared_memory")]] static

// The linker's names for the bounds of that section, which is filled with garbage for each block.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_shared_memory[], __stop_shared_memory[];
__shared__ volatile char never_empty [[gnu::used]];

extern "C" { unsigned long long multiplications; }

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Status { SUCCESS, DIVERGENT_WARP, DIVERGENT_BLOCK, BAD_LAUNCH, BAD_ARGUMENT };
enum Wait { FOR_WARP, FOR_BLOCK, FOR_NOTHING };

struct Fiber {
  jmp_buf context;
  Wait wait;
  int line;                         // of the call in which it waits
  unsigned exchange_count;
  unsigned long long shared_values[2];  // double-buffered: lanes read one while others write the next
  alignas(64) char stack[1 << 16];
};

static Fiber fibers[1024];
static unsigned started;
static jmp_buf scheduler;
static std::function<void()> kernel;

[[gnu::noinline]] static void pause(Wait wait, int line) {
  Fiber& self = fibers[threadIdx.x];
  self.wait = wait, self.line = line;
  if (!_setjmp(self.context)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].context, 1);
}

// ucontext only gives a fiber its stack: switching with it would cost a system call each time.
[[gnu::noinline]] static void start(unsigned thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack;
  context.uc_stack.ss_size = sizeof fibers[thread].stack;
  makecontext(&context, [] { for (;;) pause(FOR_NOTHING, 0), kernel(); }, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static bool is_converged(unsigned first, unsigned count) {
  for (unsigned i = first; i < first + count; i++)
    if (fibers[i].wait != fibers[first].wait || fibers[i].line != fibers[first].line) return false;
  return true;
}

// CuPy compiles with -ftz=true, which flushes subnormal floats to zero.
struct FlushToZero {
#ifdef __SSE__
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | 0x8040); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

static Status run(unsigned blocks, unsigned threads, bool descending) {
  if (!blocks || blocks >> 31 || !threads || threads > 1024 || threads % 32) return BAD_LAUNCH;
  const auto get_index = [=](unsigned i, unsigned count) { return descending ? count - 1 - i : i; };
  while (started < threads) start(started++);
  const FlushToZero flush;
  gridDim.x = blocks, blockDim.x = threads;
  for (unsigned block = 0; block < blocks; block++) {
    blockIdx.x = get_index(block, blocks);
    std::memset(__start_shared_memory, 0xA5, __stop_shared_memory - __start_shared_memory);
    for (unsigned i = 0; i < threads; i++) fibers[i].exchange_count = 0;
    do {
      for (unsigned warp = 0; warp < threads / 32; warp++) {
        const unsigned first = 32 * get_index(warp, threads / 32);
        do {
          for (unsigned lane = 0; lane < 32; lane++) resume(first + get_index(lane, 32));
          if (!is_converged(first, 32)) return started = 0, DIVERGENT_WARP;
        } while (fibers[first].wait == FOR_WARP);
      }
      if (!is_converged(0, threads)) return started = 0, DIVERGENT_BLOCK;
    } while (fibers[0].wait == FOR_BLOCK);
  }
  return SUCCESS;
}

template <class... Args, size_t... I>
Status launch(void (*function)(Args...), std::index_sequence<I...>, unsigned blocks,
              unsigned threads, bool descending, void** values, const int* sizes, int count) {
  if (count != sizeof...(Args) || ((sizes[I] != sizeof(Args)) || ...)) return BAD_ARGUMENT;
  kernel = [=] { function(*static_cast<Args*>(values[I])...); };
  return run(blocks, threads, descending);
}

template <class... Args, class... Rest>
Status launch_kernel(void (*function)(Args...), Rest... rest) {
  return launch(function, std::index_sequence_for<Args...>(), rest...);
}

// Publishes `value` to the warp, and returns a function that reads any lane's value.
template <class T>
auto exchange(unsigned mask, T value, int line) {
  Fiber* const warp = fibers + threadIdx.x / 32 * 32;
  const unsigned turn = fibers[threadIdx.x].exchange_count++ % 2;
  std::memcpy(&fibers[threadIdx.x].shared_values[turn], &value, sizeof value);
  pause(FOR_WARP, mask == ~0u ? line : -(int)threadIdx.x);  // partial masks count as divergent
  return [=](unsigned lane) {
    T result;
    std::memcpy(&result, &warp[lane % 32].shared_values[turn], sizeof result);
    return result;
  };
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                                        \
  extern "C" int launch_##name(unsigned blocks, unsigned threads, int descending, void** values,  \
                               const int* sizes, int count) {                                      \
    return emulator::launch_kernel(name, blocks, threads, descending, values, sizes, count);       \
  }

#define CALLER int line = __builtin_LINE()
inline void __syncthreads(CALLER) { emulator::pause(emulator::FOR_BLOCK, line); }
inline void __syncwarp(CALLER) { emulator::pause(emulator::FOR_WARP, line); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, CALLER) {
  return emulator::exchange(mask, value, line)(lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, CALLER) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, CALLER) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= step ? step : 0), line);
}
inline unsigned __ballot_sync(unsigned mask, bool vote, CALLER) {
  const auto votes = emulator::exchange(mask, vote, line);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < 32; lane++) bits |= unsigned(votes(lane)) << lane;
  return bits;
}
inline bool __any_sync(unsigned mask, bool vote, CALLER) { return __ballot_sync(mask, vote, line); }

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T atomicAdd(T* target, T value) { return std::exchange(*target, *target + value); }
template <class T> T atomicMin(T* target, T value) { return std::exchange(*target, min(*target, value)); }
template <class T> T atomicCAS(T* target, T expected, T value) {
  return std::exchange(*target, *target == expected ? value : *target);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
// A value stored in a volatile is rounded, and so cannot be fused with another operation.
template <class T> T force_rounding(T value) { volatile T stored = value; return stored; }
inline float __fadd_rn(float a, float b) { return force_rounding(a) + force_rounding(b); }
inline float __fmul_rn(float a, float b) { return multiplications++, force_rounding(a * b); }
inline double __dmul_rn(double a, double b) { return force_rounding(a * b); }
inline float __fsqrt_rn(float value) { return std::sqrt(value); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }

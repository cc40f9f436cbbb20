// Checks the SIMT emulator against hand-written kernels.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

// Last, because it defines CUDA's keywords as macros.
#include "emulator/simt.h"

#ifdef __CUDA_ARCH__
#error "Kernels tell the emulator from a GPU by __CUDA_ARCH__."
#endif

namespace {

constexpr unsigned kFullMask = 0xffffffffU;

using EmulatedKernel = int (*)(void* const*, const long long*, long long, long long);

int Launch(EmulatedKernel kernel, long long blocks, const std::vector<void*>& pointers,
           const std::vector<long long>& sizes = {}) {
  return kernel(pointers.data(), sizes.data(), 0, blocks);
}

template <typename T>
std::vector<T> Iota(size_t count) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), T{0});
  return values;
}

__device__ __forceinline__ unsigned GlobalThread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ __noinline__ float WarpSum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(kFullMask, value, step);
  return value;
}

extern "C" __global__ void __launch_bounds__(64)
    shift(const float* __restrict__ in, int* __restrict__ out, long long count, long long offset) {
  const unsigned i = GlobalThread();
  if (i >= count) return;
  out[i] = static_cast<int>(in[i]) + static_cast<int>(offset);
}
KILN_EMULATE(shift, 64, 1)

TEST(Emulator, RunsEveryThreadOfTheGivenBlocksAndNoOther) {
  std::vector<float> in = Iota<float>(256);
  std::vector<int> out(256, -1);
  const std::array<void*, 2> pointers = {in.data(), out.data()};
  const std::array<long long, 2> sizes = {170, 1000};
  ASSERT_EQ(shift_emulated(pointers.data(), sizes.data(), 1, 3), 0);
  for (int i = 0; i < 256; ++i) EXPECT_EQ(out[i], i >= 64 && i < 170 ? i + 1000 : -1) << i;
}

#define TIMES_4(x) x, x, x, x
#define TIMES_256(x) TIMES_4(TIMES_4(TIMES_4(TIMES_4(x))))
extern "C" __global__ void many_parameters(TIMES_256(const float*), long long* out,
                                           TIMES_256(long long), long long last) {
  *out = last;
}
KILN_EMULATE(many_parameters, 32, 1)

TEST(Emulator, PassesHundredsOfParameters) {
  long long out = 0;
  std::vector<void*> pointers(257);
  pointers.back() = &out;
  ASSERT_EQ(Launch(many_parameters_emulated, 1, pointers, Iota<long long>(257)), 0);
  EXPECT_EQ(out, 256);
}

extern "C" __global__ void block_sum(const float* in, float* out) {
  __shared__ float partial[32];
  const float warp_sum = WarpSum(in[GlobalThread()]);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = warp_sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const float sum = WarpSum(partial[threadIdx.x]);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
KILN_EMULATE(block_sum, 1024, 1)

TEST(Emulator, ReducesThroughShufflesAndSharedMemory) {
  std::vector<float> in = Iota<float>(2048);
  std::vector<float> out(2);
  ASSERT_EQ(Launch(block_sum_emulated, 2, {in.data(), out.data()}), 0);
  EXPECT_EQ(out, (std::vector<float>{512 * 1023, 512 * 1023 + 1024 * 1024}));
}

extern "C" __global__ void shuffles(double* broadcast, long long* up, unsigned short* swapped) {
  const unsigned i = threadIdx.x;
  broadcast[i] = __shfl_sync(kFullMask, i + 0.1, 37);
  up[i] = __shfl_up_sync(kFullMask, static_cast<long long>(i) << 40, 3);
  swapped[i] = __shfl_xor_sync(kFullMask, static_cast<unsigned short>(i), 9);
}
KILN_EMULATE(shuffles, 64, 1)

TEST(Emulator, ShufflesStayInsideTheirWarp) {
  std::vector<double> broadcast(64);
  std::vector<long long> up(64);
  std::vector<unsigned short> swapped(64);
  ASSERT_EQ(Launch(shuffles_emulated, 1, {broadcast.data(), up.data(), swapped.data()}), 0);
  for (int i = 0; i < 64; ++i) {
    EXPECT_EQ(broadcast[i], (i < 32 ? 5 : 37) + 0.1) << i;
    EXPECT_EQ(up[i], static_cast<long long>(i % 32 < 3 ? i : i - 3) << 40) << i;
    EXPECT_EQ(swapped[i], i ^ 9) << i;
  }
}

// Thread `writer` hands a number that is unique to the block to all the others.
extern "C" __global__ void hand_over(int* wrong_reads, long long writer, long long use_barrier) {
  __shared__ unsigned mailbox[1];
  if (threadIdx.x == 0) mailbox[0] = 0;
  __syncthreads();
  if (threadIdx.x == writer) mailbox[0] = blockIdx.x + 1;
  WarpSum(0);  // Orders a warp's own lanes, but must not let other warps catch up.
  if (use_barrier != 0) __syncthreads();
  if (mailbox[0] != blockIdx.x + 1) atomicAdd(wrong_reads, 1);
}
KILN_EMULATE(hand_over, 64, 1)

TEST(Emulator, ExposesAMissingBarrierWhicheverWarpWrites) {
  for (const long long writer : {0, 63}) {
    for (const long long use_barrier : {0, 1}) {
      int wrong_reads = 0;
      ASSERT_EQ(Launch(hand_over_emulated, 2, {&wrong_reads}, {writer, use_barrier}), 0);
      EXPECT_EQ(wrong_reads, use_barrier != 0 ? 0 : 32) << "writer " << writer;
    }
  }
}

void LaunchOnFourHostThreads(EmulatedKernel kernel, long long blocks_each,
                             const std::vector<void*>& pointers,
                             const std::vector<long long>& sizes = {}) {
  std::array<std::jthread, 4> hosts;
  long long begin = 0;
  for (std::jthread& host : hosts) {
    host = std::jthread([&, begin] {
      EXPECT_EQ(kernel(pointers.data(), sizes.data(), begin, begin + blocks_each), 0);
    });
    begin += blocks_each;
  }
}

TEST(Emulator, HostThreadsDoNotShareSharedMemory) {
  int wrong_reads = 0;
  LaunchOnFourHostThreads(hand_over_emulated, 200, {&wrong_reads}, {0, 1});
  EXPECT_EQ(wrong_reads, 0);
}

template <typename T>
__device__ void IncrementByCas(T* address) {
  T assumed = 0;
  for (;;) {
    const T seen = atomicCAS(address, assumed, static_cast<T>(assumed + 1));
    if (seen == assumed) return;
    assumed = seen;
  }
}

struct Counters {
  float add_float;
  double add_double;
  int add_int;
  unsigned long long add_wide;
  unsigned short cas_short;
  unsigned cas_unsigned;
  unsigned long long cas_wide;
};

extern "C" __global__ void count_threads(Counters* counters, unsigned char* tickets_drawn) {
  tickets_drawn[static_cast<int>(atomicAdd(&counters->add_float, 1.0F))] = 1;
  atomicAdd(&counters->add_double, 1.0);
  atomicAdd(&counters->add_int, -1);
  atomicAdd(&counters->add_wide, 1ULL << 32);
  IncrementByCas(&counters->cas_short);
  IncrementByCas(&counters->cas_unsigned);
  IncrementByCas(&counters->cas_wide);
}
KILN_EMULATE(count_threads, 128, 1)

TEST(Emulator, AtomicsHoldAcrossHostThreads) {
  constexpr int kThreads = 4 * 100 * 128;
  Counters counters{};
  std::vector<unsigned char> tickets_drawn(kThreads);
  LaunchOnFourHostThreads(count_threads_emulated, 100, {&counters, tickets_drawn.data()});
  EXPECT_EQ(std::ranges::count(tickets_drawn, 1), kThreads);
  EXPECT_EQ(counters.add_float, kThreads);
  EXPECT_EQ(counters.add_double, kThreads);
  EXPECT_EQ(counters.add_int, -kThreads);
  EXPECT_EQ(counters.add_wide, kThreads * (1ULL << 32));
  EXPECT_EQ(counters.cas_short, kThreads);
  EXPECT_EQ(counters.cas_unsigned, unsigned{kThreads});
  EXPECT_EQ(counters.cas_wide, unsigned{kThreads});
}

struct __align__(16) Quad {
  float lanes[4];
};

extern "C" __global__ void misalignment(std::uintptr_t* low_bits) {
  __shared__ __align__(64) char tile[3];
  Quad local;
  // Through a volatile, so that the compiler cannot assume the answer.
  const volatile auto local_address = reinterpret_cast<std::uintptr_t>(&local);
  const volatile auto tile_address = reinterpret_cast<std::uintptr_t>(tile);
  __syncthreads();
  *low_bits |= local_address % 16 | tile_address % 64;
}
KILN_EMULATE(misalignment, 64, 1)

TEST(Emulator, AlignsStacksAndSharedMemory) {
  std::uintptr_t low_bits = 0;
  ASSERT_EQ(Launch(misalignment_emulated, 1, {&low_bits}), 0);
  EXPECT_EQ(low_bits, 0U);
}

TEST(Emulator, ProvidesBitCastsAndMath) {
  EXPECT_EQ(__float_as_uint(-0.0F), 0x80000000U);
  EXPECT_EQ(__uint_as_float(0x3fc00000U), 1.5F);
  EXPECT_EQ(__float_as_int(2.0F), 0x40000000);
  EXPECT_EQ(__int_as_float(0x7f800000), INFINITY);
  EXPECT_EQ(__double_as_longlong(1.0), 0x3ff0000000000000LL);
  EXPECT_EQ(__longlong_as_double(0x4000000000000000LL), 2.0);
  EXPECT_EQ(rsqrtf(4.0F), 0.5F);
  EXPECT_EQ(rsqrt(0.0625), 4.0);
  EXPECT_EQ(fmaf(expf(0.0F), 2.0F, erff(0.0F)), 2.0F);
}

extern "C" __global__ void fail_at(int* finished, long long culprit, long long use_barrier) {
  if (use_barrier != 0) __syncthreads();
  if (GlobalThread() == culprit) __assertfail("index out of range", "kernel", 7, "gather", 1);
  finished[GlobalThread()] = 1;
}
KILN_EMULATE(fail_at, 64, 1)

TEST(Emulator, AFailedAssertionStopsTheLaunch) {
  for (const long long use_barrier : {0, 1}) {
    for (const long long culprit : {0, 5, 32}) {
      std::vector<int> finished(128);
      testing::internal::CaptureStderr();
      EXPECT_EQ(Launch(fail_at_emulated, 2, {finished.data()}, {culprit, use_barrier}), 1);
      const std::string printed = testing::internal::GetCapturedStderr();
      EXPECT_NE(printed.find("index out of range"), std::string::npos);
      EXPECT_EQ(std::ranges::count(finished, 1), culprit);
      EXPECT_EQ(Launch(fail_at_emulated, 2, {finished.data()}, {-1, use_barrier}), 0);
    }
  }
}

enum Action : std::uint8_t { kExit, kBarrier, kShuffle, kShuffleUp, kShuffleXor, kActionCount };

// Threads in [begin, end) take one action, and the others another.
extern "C" __global__ void split(long long begin, long long end, long long inside,
                                 long long outside, long long barrier_first) {
  if (barrier_first != 0) __syncthreads();
  const long long action = threadIdx.x >= begin && threadIdx.x < end ? inside : outside;
  if (action == kBarrier) __syncthreads();
  if (action == kShuffle) __shfl_sync(kFullMask, 0, 0);
  if (action == kShuffleUp) __shfl_up_sync(kFullMask, 0, 1);
  if (action == kShuffleXor) __shfl_xor_sync(kFullMask, 0, 1);
}
KILN_EMULATE(split, 64, 1)

TEST(Emulator, ReportsLanesThatPartWays) {
  for (long long inside = 0; inside < kActionCount; ++inside) {
    for (long long outside = 0; outside < kActionCount; ++outside) {
      for (const long long lane : {0, 7, 63}) {
        for (const long long barrier_first : {0, 1}) {
          EXPECT_EQ(Launch(split_emulated, 2, {}, {lane, lane + 1, inside, outside, barrier_first}),
                    inside == outside ? 0 : -1)
              << "lane " << lane << " takes action " << inside << ", the others " << outside;
        }
      }
    }
  }
}

TEST(Emulator, WarpsMayPartWaysExceptAtABarrier) {
  EXPECT_EQ(Launch(split_emulated, 2, {}, {0, 32, kShuffle, kExit, 0}), 0);
  EXPECT_EQ(Launch(split_emulated, 2, {}, {0, 32, kShuffleUp, kShuffleXor, 1}), 0);
  EXPECT_EQ(Launch(split_emulated, 2, {}, {0, 32, kBarrier, kExit, 0}), -1);
  EXPECT_EQ(Launch(split_emulated, 2, {}, {0, 32, kShuffle, kBarrier, 1}), -1);
}

extern "C" __global__ void partial_mask() { __shfl_sync(0xffffU, 0, 0); }
KILN_EMULATE(partial_mask, 32, 1)

TEST(Emulator, RefusesAPartialMask) { EXPECT_EQ(Launch(partial_mask_emulated, 1, {}), -1); }

}  // namespace

// Arithmetic on the eight children of a tree node, in the 16-byte vectors that every x86-64 and
// ARM64 CPU has. Other processes write these words meanwhile. The hardware reads each aligned
// lane whole, which is all that a relaxed load of it would promise.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/layout.h"

namespace rb::lanes {

using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));

struct Group {
  Doubles pairs[4];
};

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, __builtin_assume_aligned(from, 16), sizeof value);
  return value;
}

// The masses of eight leaves, without their tags.
inline std::pair<Floats, Floats> masses(const atomic<u64>* leaves) {
  const auto four = [](const atomic<u64>* from) {
    return __builtin_shufflevector(load<Floats>(from), load<Floats>(from + 2), 0, 2, 4, 6);
  };
  return {four(leaves), four(leaves + 4)};
}

inline Group widen(Floats a, Floats b) {
#ifdef __SSE2__  // GCC would take the upper halves through the stack.
  return {{_mm_cvtps_pd(a), _mm_cvtps_pd(_mm_movehl_ps(a, a)), _mm_cvtps_pd(b),
           _mm_cvtps_pd(_mm_movehl_ps(b, b))}};
#else
  return {{Doubles{a[0], a[1]}, Doubles{a[2], a[3]}, Doubles{b[0], b[1]}, Doubles{b[2], b[3]}}};
#endif
}

inline double sum(const Group& group) {
  const auto& [a, b, c, d] = group.pairs;
  const Doubles halves = (a + b) + (c + d);
  return halves[0] + halves[1];
}

// The bits of the smallest positive lane, or 0 if there is none. Lanes are 0 or normal floats.
// Mirroring their bits reverses their order and turns 0 into -0, so that a maximum finds it.
inline u32 least_positive(Floats a, Floats b) {
  constexpr u32 kMirror = 1u << 31;
  const auto mirrored = [](Floats x) { return Floats(kMirror - Words(x)); };
  const auto larger = [](Floats x, Floats y) { return x > y ? x : y; };
  Floats most = larger(mirrored(a), mirrored(b));
  most = larger(most, __builtin_shufflevector(most, most, 2, 3, 0, 1));
  most = larger(most, __builtin_shufflevector(most, most, 1, 0, 3, 2));
  return kMirror - Words(most)[0];
}

// The mass before each child. They take their turns in the order 0, 2, 4, 6, 1, 3, 5, 7, so that
// both lanes work at once.
inline Group starts_of(const Group& group) {
  const auto& [a, b, c, d] = group.pairs;
  const Doubles ab = a + b, abc = ab + c, all = abc + d, start = {0, all[0]};
  return {{start, start + a, start + ab, start + abc}};
}

// Returns the child that `point` falls in and makes `point` relative to it, without a branch.
inline u64 pick(double& point, const Group& starts) {
  const auto& [a, b, c, d] = starts.pairs;
  const Doubles here = {point, point};
  const auto passed = ((a <= here) + (b <= here)) + ((c <= here) + (d <= here));
  const u64 turn = ~(passed[0] + passed[1]) & 7;  // Each comparison that holds gives -1.
  const u64 child = 0x75316420 >> 4 * turn & 7;
  double skipped;
  std::memcpy(&skipped, reinterpret_cast<const char*>(&starts) + child * sizeof skipped,
              sizeof skipped);
  point -= skipped;
  return child;
}

}  // namespace rb::lanes

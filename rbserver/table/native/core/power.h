// Powers to a float's precision, many at a time. libm picks its code by the CPU's features, so its
// last bit, and with it a seeded run, could differ between machines. It also takes twice as long.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <span>

#include "core/layout.h"

namespace rb {

// Replaces each value, which is finite and not negative, by its power. The loops have no branches
// and are short, so that they are vectorised and their turns overlap.
inline void raise_all(std::span<double> values, double exponent) {
  using std::bit_cast, std::numbers::ln2;
  constexpr double kRounder = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  constexpr u64 kOne = bit_cast<u64>(1.0), kHalfRoot = bit_cast<u64>(std::numbers::sqrt2 / 2);
  if (exponent == 1) return;
  if (exponent == 0) return std::ranges::fill(values, 1), void();

  constexpr size_t kAtOnce = 64;
  for (size_t first = 0; first < values.size(); first += kAtOnce) {
    double *const x = &values[first], logs[kAtOnce];
    const size_t count = std::min(kAtOnce, values.size() - first);
    u64 tiny = 0;                         // Its top bit says that some value is 0 or denormal.
    for (size_t i = 0; i < count; ++i) {  // x is 2^whole times `near_one`; atanh's series follows.
      const u64 bits = bit_cast<u64>(x[i]), biased = (bits + (kOne - kHalfRoot)) >> 52;
      const double whole = bit_cast<double>(bit_cast<u64>(kRounder) + biased) - (kRounder + 1023);
      const double near_one = bit_cast<double>(bits - (biased << 52) + kOne);
      const double t = (near_one - 1) / (near_one + 1), s = t * t;
      const double series = (1 + s * (1. / 3)) + s * s * (1. / 5 + s * (1. / 7) + s * s * (1. / 9));
      logs[i] = whole + t * (2 / ln2) * series;
      tiny |= (bits >> 52 & 0x7ff) - 1;
    }
    for (size_t i = 0; tiny >> 63 && i < count; ++i) {
      if (x[i] < DBL_MIN) logs[i] = x[i] ? std::log2(x[i]) : -HUGE_VAL;
    }
    for (size_t i = 0; i < count; ++i) logs[i] = std::min(logs[i] * exponent, 1000.0);
    for (size_t i = 0; i < count; ++i) logs[i] = std::max(logs[i], -1023.0);
    for (size_t i = 0; i < count; ++i) {  // The series of exp, scaled by a power of two or by 0.
      const double rounded = logs[i] + kRounder, t = (logs[i] - (rounded - kRounder)) * ln2;
      const double s = t * t, low = (1 + t) + s * (1. / 2 + t * (1. / 6));
      const double high = (1. / 24 + t * (1. / 120)) + s * (1. / 720 + t * (1. / 5040));
      x[i] = (low + s * s * high) * bit_cast<double>((bit_cast<u64>(rounded) << 52) + kOne);
    }
  }
}

}  // namespace rb

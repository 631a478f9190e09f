// Copies of plain bytes, specialised by their length and by which side is in the cache. For the
// short fields of a typical row, calling memcpy costs more than moving the bytes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace rb {

// Copies from kWidth to 2 * kWidth bytes as two moves that may overlap.
template <size_t kWidth>
inline void copy_ends(char* to, const char* from, size_t bytes) {
  std::memcpy(to, from, kWidth);
  std::memcpy(to + bytes - kWidth, from + bytes - kWidth, kWidth);
}

// Calls `use` with the fastest function that copies `bytes` bytes.
template <class Use>
[[gnu::always_inline]] inline void with_copier(size_t bytes, Use&& use) {
  if (bytes > 128) return use([=](char* to, const char* from) { std::memcpy(to, from, bytes); });
  if (bytes > 80) return use([=](char* to, const char* from) { copy_ends<64>(to, from, bytes); });
  if (bytes > 64) return use([=](char* to, const char* from) { copy_ends<48>(to, from, bytes); });
  if (bytes > 32) return use([=](char* to, const char* from) { copy_ends<32>(to, from, bytes); });
  if (bytes > 16) return use([=](char* to, const char* from) { copy_ends<16>(to, from, bytes); });
  if (bytes >= 8) return use([=](char* to, const char* from) { copy_ends<8>(to, from, bytes); });
  if (bytes >= 4) return use([=](char* to, const char* from) { copy_ends<4>(to, from, bytes); });
  if (bytes >= 2) return use([=](char* to, const char* from) { copy_ends<2>(to, from, bytes); });
  if (bytes == 1) return use([](char* to, const char* from) { *to = *from; });
}

// The address may lie beyond the array.
[[gnu::always_inline]] inline void prefetch_past(const char* start, size_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(start) + offset));
}

// One long copy from cold memory waits on one stream of cache misses at a time. Taking turns among
// several rows keeps several in flight, and about halves the time.
constexpr size_t kStreams = 4, kLongField = 1024;

inline void copy_in_turns(char* to, const char* const (&sources)[kStreams], size_t bytes) {
  constexpr size_t kLine = 64;
  // What is asked for beyond the end is mostly wasted, so short copies look less far.
  const size_t ahead = std::clamp<size_t>(bytes / 3, 512, 2048);
  const auto from = std::to_array(sources);  // A store could change the caller's.
  const auto copy_line = [&](size_t at) {
#pragma GCC unroll 4
    for (size_t i = 0; i < kStreams; ++i) {
      prefetch_past(from[i], at + ahead);
      std::memcpy(to + i * bytes + at, from[i] + at, kLine);
    }
  };
  for (size_t at = 0; at < bytes - kLine; at += kLine) copy_line(at);
  copy_line(bytes - kLine);
}

// From the cache to memory that is not there, for which memcpy asks too late.
inline void copy_to_cold(char* to, const char* from, size_t bytes) {
  constexpr size_t kLine = 64, kAhead = 1024;
  if (bytes < kLongField) return void(std::memcpy(to, from, bytes));
  for (size_t next = 0; next < bytes; next += kLine) {
    const size_t at = std::min(next, bytes - kLine);
    prefetch_past(to, at + kAhead);
    std::memcpy(to + at, from + at, kLine);
  }
}

// A frame, and the one or two places that it goes to.
struct FrameCopy {
  const char* from;
  char *to, *also;
};

inline void copy_frames(const std::vector<FrameCopy>& copies, size_t bytes) {
  constexpr size_t kLine = 64, kTurns = 2, kStoresAhead = 512;
  const size_t lead = std::min<size_t>(bytes, 3072);
  for (size_t first = 0; first < copies.size(); first += kTurns) {
    FrameCopy turn[kTurns];
    const char* following[kTurns];
    for (size_t i = 0; i < kTurns; ++i) {
      turn[i] = copies[std::min(first + i, copies.size() - 1)];
      following[i] = copies[std::min(first + kTurns + i, copies.size() - 1)].from;
    }
    for (size_t next = 0; next < bytes; next += kLine) {
      const size_t at = std::min(next, bytes - kLine), ahead = next + lead;
#pragma GCC unroll 4
      for (size_t i = 0; i < kTurns; ++i) {
        __builtin_prefetch(ahead < bytes ? turn[i].from + ahead : following[i] + (ahead - bytes));
        char line[kLine];
        std::memcpy(line, turn[i].from + at, kLine);
        std::memcpy(turn[i].to + at, line, kLine);
        prefetch_past(turn[i].to, next + kStoresAhead);
        if (!turn[i].also) continue;
        std::memcpy(turn[i].also + at, line, kLine);
        prefetch_past(turn[i].also, next + kStoresAhead);
      }
    }
  }
}

// An ordinary store first reads its cache line, which for a cold slot doubles the traffic.
inline void copy_past_cache(char* to, const char* from, size_t bytes) {
#ifdef __SSE2__
  const size_t head = -reinterpret_cast<uintptr_t>(to) % 64, end = bytes - (bytes - head) % 64;
  std::memcpy(to, from, head);
  for (size_t at = head; at < end; at += 64) {
    prefetch_past(from, at + 1024);
    for (size_t part = at; part < at + 64; part += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + part)));
    }
  }
  std::memcpy(to + end, from + end, bytes - end);
  _mm_sfence();  // Nothing else orders these stores before the publish.
#else
  std::memcpy(to, from, bytes);
#endif
}

}  // namespace rb

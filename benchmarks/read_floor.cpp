// The least that one core can take for a sample: it loads one byte from each cache line of random
// rows, several rows at a time, and copies nothing.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

template <size_t kRowBytes, size_t kRows, size_t kBatch, size_t kAtOnce>
void measure(const char* name, const char* table) {
  std::mt19937 random;
  std::vector<double> times;
  for (int turn = 0; turn < 2000; ++turn) {
    const char* rows[kBatch];
    for (const char*& row : rows) row = table + random() % kRows * kRowBytes;
    const auto started = std::chrono::steady_clock::now();
    for (size_t first = 0; first < kBatch; first += kAtOnce) {
      for (size_t at = 0; at < kRowBytes + 63; at += 64) {
        for (size_t i = 0; i < kAtOnce; ++i)
          *static_cast<const volatile char*>(rows[first + i] + std::min(at, kRowBytes - 1));
      }
    }
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  std::sort(times.begin(), times.end());
  std::printf("reading %zu %s rows, %zu at once: %.1f us\n", kBatch, name, kAtOnce,
              times[times.size() / 2] * 1e6);
}

int main() {
  constexpr size_t kPixelBytes = 2 * 4 * 84 * 84, kStateBytes = 192, kBytes = 20000 * kPixelBytes;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, kBytes, MADV_HUGEPAGE);
  const char* table = static_cast<char*>(std::memset(memory, 1, kBytes));
  measure<kPixelBytes, 20000, 32, 1>("pixel", table);
  measure<kPixelBytes, 20000, 32, 8>("pixel", table);
  measure<kStateBytes, 1000000, 256, 1>("state", table);
  measure<kStateBytes, 1000000, 256, 8>("state", table);
  constexpr size_t kSliceBytes = 64 * (kStateBytes + 32);  // With their links.
  measure<kSliceBytes, 1000000 / 64, 16, 1>("slices of 64 state", table);
  measure<kSliceBytes, 1000000 / 64, 16, 8>("slices of 64 state", table);
}

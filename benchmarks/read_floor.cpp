// The least that one core can take for "pixels: sample 32": it loads one byte from each cache line
// of 32 random rows, several rows at a time, and copies nothing.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

constexpr size_t kRowBytes = 2 * 4 * 84 * 84, kRows = 20000, kBatch = 32;

template <size_t kAtOnce>
void measure(const char* table) {
  std::mt19937 random;
  std::vector<double> times;
  for (int turn = 0; turn < 2000; ++turn) {
    const char* rows[kBatch];
    for (const char*& row : rows) row = table + random() % kRows * kRowBytes;
    const auto started = std::chrono::steady_clock::now();
    for (size_t first = 0; first < kBatch; first += kAtOnce) {
      for (size_t at = 0; at < kRowBytes; at += 64) {
        for (size_t i = 0; i < kAtOnce; ++i)
          *static_cast<const volatile char*>(rows[first + i] + at);
      }
    }
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  std::sort(times.begin(), times.end());
  std::printf("reading 32 pixel rows, %zu at once: %.0f us\n", kAtOnce,
              times[times.size() / 2] * 1e6);
}

int main() {
  const size_t bytes = kRows * kRowBytes;
  void* table = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (table == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(table, bytes, MADV_HUGEPAGE);
  std::memset(table, 1, bytes);
  measure<1>(static_cast<char*>(table));
  measure<4>(static_cast<char*>(table));
  measure<8>(static_cast<char*>(table));
}

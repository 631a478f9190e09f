// Memory for tensors and frames. Large blocks are kept for reuse: malloc gives them back to the
// system, and faulting fresh pages in costs more than the copy that fills them.
// Tensors are freed on any thread, and processes fork, so there is no lock.
#pragma once

#include <cstdlib>
#include <new>

#include "core/layout.h"
#include "platform/dlpack.h"

namespace rb::pool {

constexpr int kMaxDims = 34;  // Two batch axes and a field's own.

struct Block {
  dlpack::Owned owned;
  size_t bytes;
  i64 shape[kMaxDims], strides[kMaxDims];

  char* data() {
    return reinterpret_cast<char*>((reinterpret_cast<uintptr_t>(this + 1) + 63) & ~uintptr_t{63});
  }
};

constexpr size_t kSmallestKept = 64 << 10, kMostKept = 256 << 20, kShelves = 16;
inline atomic<Block*> shelves[kShelves];
inline atomic<size_t> shelf_bytes[kShelves];  // Hints: a block is read only once it is taken.
inline atomic<size_t> kept_bytes, next_shelf;

inline void discard(Block* block) {
  if (!block) return;
  kept_bytes -= block->bytes;
  std::free(block);
}

inline Block* take(size_t bytes) {
  for (size_t i = 0; bytes >= kSmallestKept && i < kShelves; ++i) {
    if (shelf_bytes[i].load(kRelaxed) != bytes || !shelves[i].load(kRelaxed)) continue;
    Block* block = shelves[i].exchange(nullptr);
    if (block && block->bytes == bytes) {
      kept_bytes -= bytes;
      return block;
    }
    discard(block);
  }
  auto* block = static_cast<Block*>(std::malloc(sizeof(Block) + 63 + bytes));
  if (!block) throw std::bad_alloc();
  block->bytes = bytes;
  return block;
}

inline void give_back(dlpack::Owned* owned) {
  auto* block = reinterpret_cast<Block*>(owned);
  const size_t bytes = block->bytes;
  if (bytes < kSmallestKept || bytes > kMostKept) return std::free(block);
  kept_bytes += bytes;
  for (size_t i = 0; i < kShelves && kept_bytes > kMostKept; ++i) {
    discard(shelves[next_shelf++ % kShelves].exchange(nullptr));
  }
  size_t shelf = 0;
  while (shelf < kShelves && shelves[shelf].load(kRelaxed)) ++shelf;
  if (shelf == kShelves) shelf = next_shelf++ % kShelves;
  shelf_bytes[shelf].store(bytes, kRelaxed);
  discard(shelves[shelf].exchange(block));
}

}  // namespace rb::pool

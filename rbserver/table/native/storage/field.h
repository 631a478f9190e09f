// Where a field's bytes are kept: in its row, in a ring of shared frames, or in the heap.
#pragma once

#include "core/layout.h"

namespace rb {

class Arena;
class FrameRing;
class Heap;
class Staging;

struct Field {
  size_t offset;  // Within the stored row.
  size_t bytes;   // As it is written and read.

  // A field with `frames` is stored as `stack` frame ids. Its bytes are `outer` times over a part
  // of each frame in turn.
  const FrameRing* frames = nullptr;
  size_t stack = 0, outer = 0;

  // A field with a `heap` is stored as `stack` positions there, of values of up to `most` bytes. It
  // is written as their addresses, and a read's view gives references into its `arena`.
  const Heap* heap = nullptr;
  size_t most = 0, heap_number = 0;
  bool shared = false;
  Arena* arena = nullptr;

  u64 late = 0;  // In a queue with tasks, its bit among a row's flags if it is filled afterwards.

  // In a mirror's view, a field with `staging` is read as a reference to its row.
  Staging* staging = nullptr;
  size_t own_bytes = 0;

  bool in_row() const { return !frames && !heap && !staging; }
  size_t stored_bytes() const { return staging ? own_bytes : frames ? stack * sizeof(i64) : bytes; }
};

}  // namespace rb

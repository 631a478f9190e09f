// Where a field's bytes are kept: in its row, or in a ring of shared frames.
#pragma once

#include "core/layout.h"

namespace rb {

class FrameRing;
class Staging;

struct Field {
  size_t offset;  // Within the stored row.
  size_t bytes;   // As it is written and read.

  // A field with `frames` is stored as `stack` frame ids. Its bytes are `outer` times over a part
  // of each frame in turn.
  const FrameRing* frames = nullptr;
  size_t stack = 0, outer = 0;

  // In a mirror's view, a field with `staging` is read as a reference to its row.
  Staging* staging = nullptr;
  size_t own_bytes = 0;

  bool in_row() const { return !frames && !staging; }
  size_t stored_bytes() const { return staging ? own_bytes : frames ? stack * sizeof(i64) : bytes; }
};

}  // namespace rb

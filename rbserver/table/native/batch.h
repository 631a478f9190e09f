// The batch that a read fills.
#pragma once

#include "ring.h"

namespace rb {

// Every pointer but `columns` may be null, and so may the column of a field that is not wanted.
struct Batch {
  char* const* columns = nullptr;
  size_t row_bytes = 0;  // Of the fields that are wanted.
  i64* slots = nullptr;
  i64* ids = nullptr;
  float* masses = nullptr;  // Of the drawn rows.
  bool* mask = nullptr;
  i64* anchor_ids = nullptr;
  float* discounts = nullptr;
  bool* relabelled = nullptr;

  size_t threads = 1;      // That may fill it.
  bool from_disk = false;  // Its rows are probably not in memory.

  // For a batch of only some fields: from now on, prefetch the stamp and the start of those.
  void choose_lines(const Ring& ring) {
    lines_[line_count_++] = 0;
    for (size_t i = 0; i < ring.fields.size(); ++i) {
      const Field& field = ring.fields[i];
      const size_t bytes = field.stored_bytes();
      for (size_t at = 0; columns[i] && bytes && line_count_ < std::size(lines_); at += 64) {
        lines_[line_count_++] = sizeof(Slot) + field.offset + std::min(at, bytes - 1);
        if (at + 1 >= bytes) break;
      }
    }
  }

  bool has_every_field() const { return line_count_ == 0; }

  [[gnu::always_inline]] void prefetch(const Ring& ring, u64 slot) const {
    if (has_every_field()) return ring.prefetch(slot);
    const char* start = reinterpret_cast<const char*>(&ring.at(slot));
    for (size_t i = 0; i < line_count_; ++i) __builtin_prefetch(start + lines_[i]);
  }

 private:
  size_t lines_[12];  // Offsets within a slot.
  size_t line_count_ = 0;
};

constexpr size_t kTaskBytes = 128 << 10;

inline size_t threads_for(const Batch& batch, size_t rows) {
  return std::clamp<size_t>(rows * batch.row_bytes / (4 * kTaskBytes), 1, batch.threads);
}

}  // namespace rb

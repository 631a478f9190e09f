// The batch that a read fills.
#pragma once

#include <concepts>

#include "core/filter.h"
#include "storage/staging.h"

namespace rb {

// Every pointer but `columns` may be null, and so may the column of a field that is not wanted.
struct Batch {
  char* const* columns = nullptr;
  size_t row_bytes = 0;  // Of the fields that are wanted.
  i64* slots = nullptr;
  i64* ids = nullptr;
  float* masses = nullptr;  // Of the drawn rows.

  // The window's own arrays, which are there if `ids` is.
  struct Info {
    char* data;
    size_t item_bytes;
  } infos[2] = {};
  template <class T>
  T* info(size_t number) const {
    return reinterpret_cast<T*>(infos[number].data);
  }

  const Filter* filter = nullptr;   // That each drawn row must match.
  bool in_order = true;             // Whether ids tell the order in which rows came.
  std::span<const size_t> repeats;  // As the window's.

  size_t threads = 1;      // That may fill it.
  bool from_disk = false;  // Its rows are probably not in memory.
  bool has_every_field = true;
};

// Prefetches what a batch wants of a slot: the stamp, and the start of its fields.
// Every helper that only prefetches must be inlined: GCC deletes calls that have no effect.
class Lines {
 public:
  // The count is the same for every row, however it lies, so that the loop's end is predicted.
  // `marks` are the offsets of what a window reads beside the batch's fields.
  Lines(const Ring& ring, const Batch& batch, auto marks)
      : slots_(ring.slots), stride_(ring.stride) {
    if (batch.has_every_field) {
      add(0, std::min<size_t>(stride_, 512));
      return;
    }
    add(0, 1);
    for (size_t i = 0; i < ring.fields.size(); ++i) {
      const Field& field = ring.fields[i];
      if (field.staging) mirrored_ = field.staging->stamps();
      const bool is_mark = std::ranges::count(marks, field.offset);
      if (is_mark || (batch.columns[i] && !field.staging))
        add(sizeof(Slot) + field.offset, field.stored_bytes() > 512 ? 1 : field.stored_bytes());
    }
  }

  [[gnu::always_inline]] void prefetch(std::convertible_to<u64> auto... slots) const {
    const char* const starts[] = {slots_ + slots * stride_...};
    for (size_t i = 0; i < count_; ++i) {
      for (const char* start : starts) __builtin_prefetch(start + offsets_[i]);
    }
    if (mirrored_) (__builtin_prefetch(mirrored_ + slots), ...);
  }

 private:
  void add(size_t first, size_t bytes) {
    const size_t last = first + bytes - 1;
    for (size_t at = first; bytes && count_ < std::size(offsets_); at += 64) {
      const size_t offset = std::min(at, last);
      if (!count_ || stride_ % 64 || offset / 64 != offsets_[count_ - 1] / 64)
        offsets_[count_++] = offset;
      if (offset == last) break;
    }
  }

  const char* slots_;
  const u64* mirrored_ = nullptr;
  size_t stride_, count_ = 0, offsets_[12];
};

constexpr size_t kTaskBytes = 128 << 10;

inline size_t threads_for(const Batch& batch, size_t rows) {
  return std::clamp<size_t>(rows * batch.row_bytes / (4 * kTaskBytes), 1, batch.threads);
}

}  // namespace rb

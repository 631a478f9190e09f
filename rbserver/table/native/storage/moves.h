// Copying short rows into a batch. Their fields are cut once into moves of a fixed width, so that
// the loop over rows has no decision to make.
#pragma once

#include <cstring>

#include "core/ring.h"

namespace rb {

class Moves {
 public:
  static constexpr size_t kRowsAtOnce = 4;

  // A null column is not wanted. The result is false unless the others are all short and plain.
  Moves(const Ring& ring, char* const* columns) : rows_(ring.row(0)), stride_(ring.stride) {
    size_t count = 0;
    for (size_t kind = 0; kind < std::size(kWidths); ends_[kind++] = count) {
      const size_t width = kWidths[kind], wider = kind ? kWidths[kind - 1] : SIZE_MAX;
      for (size_t i = 0; i < ring.fields.size(); ++i) {
        const Field& field = ring.fields[i];
        if (!columns[i] || field.bytes < width || field.bytes >= wider) continue;
        if (!field.in_row() || field.bytes > kLongest) return;
        for (size_t next = 0; next < field.bytes; next += width) {
          if (count == kMost) return;
          const size_t at = std::min(next, field.bytes - width);  // The last may overlap.
          moves_[count++] = {field.offset + at, field.bytes, columns[i] + at};
        }
      }
    }
    usable_ = true;
  }

  explicit operator bool() const { return usable_; }

  // Copies `count` rows to consecutive places.
  [[gnu::always_inline]] void copy(const Seen* rows, size_t count, size_t place) const {
    size_t i = 0;
    for (; i + kRowsAtOnce <= count; i += kRowsAtOnce) copy<kRowsAtOnce>(rows + i, place + i);
    for (; i < count; ++i) copy<1>(rows + i, place + i);
  }

 private:
  static constexpr size_t kWidths[] = {16, 8, 4, 1}, kMost = 48, kLongest = 256;

  struct Move {
    size_t offset, pitch;  // Within a row, and between places of its column.
    char* first;
  };

  template <size_t kRows>
  [[gnu::always_inline]] void copy(const Seen* rows, size_t place) const {
    const char* from[kRows];
    for (size_t i = 0; i < kRows; ++i) from[i] = rows_ + rows[i].slot * stride_;
    const Move* move = moves_;
    const auto of_kind = [&]<size_t kKind>() __attribute__((always_inline)) {
      for (const Move* end = moves_ + ends_[kKind]; move != end; ++move) {
        const auto [offset, pitch, first] = *move;
        char* to = first + place * pitch;
        for (size_t i = 0; i < kRows; ++i, to += pitch)
          std::memcpy(to, from[i] + offset, kWidths[kKind]);
        RB_STEP("field read");
      }
    };
    of_kind.template operator()<0>(), of_kind.template operator()<1>();
    of_kind.template operator()<2>(), of_kind.template operator()<3>();
  }

  const char* rows_;
  size_t stride_;
  Move moves_[kMost];
  size_t ends_[std::size(kWidths)] = {};
  bool usable_ = false;
};

}  // namespace rb

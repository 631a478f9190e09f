// Copying rows' fields between their columns and wherever the table stores them.
#pragma once

#include "storage/bytes.h"
#include "storage/frames.h"
#include "storage/heap.h"
#include "storage/staging.h"

namespace rb {

// A frame's id, or a value's position in the heap.
inline i64 position_in(const Field& field, const char* row, size_t index) {
  return load_unaligned<i64>(row + field.offset + index * sizeof(i64));
}

inline const char* frame_of(const Field& field, const char* row, size_t index) {
  return field.frames->frame(position_in(field, row, index));
}

// Calls `found(start, bytes)` for whatever a field keeps outside its row.
inline void each_part_elsewhere(const Field& field, const char* row, auto found) {
  for (size_t index = 0; field.frames && index < field.stack; ++index) {
    found(frame_of(field, row, index), field.frames->bytes);
  }
  for (size_t index = 0; field.heap && index < field.stack; ++index) {
    found(field.heap->address(position_in(field, row, index)), kPrefix);
  }
}

inline void repair_storage(const Field& field) {
  if (field.frames) field.frames->repair();
  if (field.heap) field.heap->repair();
}

inline void repair_values(const Field& field, const char* row, i64 id) {
  for (size_t index = 0; field.heap && index < field.stack; ++index)
    field.heap->adopt(position_in(field, row, index), field.most, id);
}

// Makes a row of `stack` frames of `bytes` each, which `frame(index)` finds.
inline void join_frames(size_t stack, size_t outer, size_t bytes, auto frame, char* __restrict to) {
  const size_t part = bytes / outer;
  size_t index = 0;
  for (; index + kStreams <= stack; index += kStreams) {
    const char* from[kStreams];
    for (size_t i = 0; i < kStreams; ++i) from[i] = frame(index + i);
    if (outer == 1 && bytes >= kLongField) {
      copy_in_turns(to + index * bytes, from, bytes);
    } else if (part == 1 && stack == kStreams) {  // Channels last. This loop is vectorised.
      const char *a = from[0], *b = from[1], *c = from[2], *d = from[3];
      for (size_t at = 0; at < bytes; ++at) {
        to[4 * at] = a[at], to[4 * at + 1] = b[at], to[4 * at + 2] = c[at], to[4 * at + 3] = d[at];
      }
    } else {
      break;
    }
  }
  with_copier(part, [&](auto copy) {
    for (; index < stack; ++index) {
      const char* from = frame(index);
      for (size_t at = 0; at < outer; ++at)
        copy(to + (at * stack + index) * part, from + at * part);
    }
  });
}

// Takes one frame out of such a row.
inline void split_frame(size_t stack, size_t outer, size_t bytes, const char* from, size_t index,
                        char* to) {
  const size_t part = bytes / outer;
  with_copier(part, [=](auto copy) {
    for (size_t at = 0; at < outer; ++at) copy(to + at * part, from + (at * stack + index) * part);
  });
}

inline void gather_frames(const Field& field, const char* row, char* to) {
  RB_STEP("about to read frames");
  const auto frame = [&](size_t index) { return frame_of(field, row, index); };
  join_frames(field.stack, field.outer, field.frames->bytes, frame, to);
}

inline bool scatter_frames(const Field& field, char* row, i64 row_id, const char* from) {
  const size_t bytes = field.frames->bytes;
  const std::unique_ptr<char[]> apart(field.outer > 1 ? new char[bytes] : nullptr);
  for (size_t index = 0; index < field.stack; ++index) {
    if (apart) split_frame(field.stack, field.outer, bytes, from, index, apart.get());
    const i64 id = field.frames->keep(apart ? apart.get() : from + index * bytes, row_id);
    if (id == kNoRow) return false;
    std::memcpy(row + field.offset + index * sizeof id, &id, sizeof id);
  }
  return true;
}

// A value is copied into the arena once, however many rows of the read have it.
[[gnu::noinline]] inline void gather_values(const Ring& ring, const Field& field, const Seen* rows,
                                            size_t count, char* to) {
  const std::span wanted(rows, field.arena ? count : 0);
  for (const Seen& row : wanted) {
    for (size_t index = 0; index < field.stack; ++index) {
      const char* const start = field.heap->address(position_in(field, ring.row(row.slot), index));
      for (size_t line = 0; line < 5; ++line) prefetch_past(start - kPrefix, 64 * line);
    }
  }
  for (const Seen& row : wanted) {
    for (size_t index = 0; index < field.stack; ++index, to += sizeof(i64)) {
      const i64 position = position_in(field, ring.row(row.slot), index);
      i64& known = field.arena->by_position[position + (field.heap_number << 56)];
      const i64 reference =
          known ? known : field.heap->copy_out(position, field.most, *field.arena);
      if (!known && ring.intact(row)) known = reference;
      std::memcpy(to, &reference, sizeof reference);
    }
  }
}

// Puts one row's values of a field into the heap, and their positions at `to`.
[[gnu::noinline]] inline bool scatter_values(const Field& field, Heap::Lease& lease, i64 row_id,
                                             const char* from, char* to) {
  for (size_t at = 0; at < field.bytes; at += sizeof(i64)) {
    const i64 position = lease.put(value_in(from + at), row_id, field.shared);
    if (position == kNoRow) return false;
    std::memcpy(to + at, &position, sizeof position);
  }
  return true;
}

// The most that the places from `first` to `end` of some fields' columns take of the heap.
inline i64 heap_bytes(std::span<const Field> fields, const char* const* columns, size_t first,
                      size_t end) {
  i64 bytes = 0;
  for (const Field& field : fields) {
    const char* const column = *columns++;
    for (size_t at = first * field.bytes; field.heap && at < end * field.bytes; at += sizeof(i64))
      bytes += kPrefix + value_in(column + at).size();
  }
  return bytes;
}

// Copies one field of `count` rows to consecutive places in its column, starting at `place`.
// A null column is not wanted.
inline void gather_field(const Ring& ring, const Field& field, const Seen* rows, size_t count,
                         char* column, size_t place) {
  if (!column) return;
  const size_t bytes = field.bytes, stride = ring.stride;
  const char* first = ring.row(0) + field.offset;
  if (field.staging) {
    for (size_t i = 0; i < count; ++i)
      reinterpret_cast<i64*>(column)[place + i] = field.staging->reference(rows[i]);
    return;
  }
  if (field.heap) return gather_values(ring, field, rows, count, column + place * bytes);
  for (; field.frames && count; --count) {
    gather_frames(field, ring.row(rows++->slot), column + place++ * bytes);
  }
  for (; bytes >= kLongField && count >= kStreams; count -= kStreams, place += kStreams) {
    const char* from[kStreams];
    for (const char*& source : from) source = first + rows++->slot * stride;
    copy_in_turns(column + place * bytes, from, bytes);
  }
  for (; bytes >= kStreams * kLongField && bytes % kStreams == 0 && count; --count, ++place) {
    const char* from[kStreams];
    for (size_t i = 0; i < kStreams; ++i)
      from[i] = first + rows->slot * stride + i * (bytes / kStreams);
    copy_in_turns(column + place * bytes, from, bytes / kStreams), ++rows;
  }
  with_copier(bytes, [=](auto copy) {
    char* to = column + place * bytes;
    for (size_t i = 0; i < count; ++i, to += bytes) copy(to, first + rows[i].slot * stride);
  });
  RB_STEP("field read");
}

// Copies `count` rows to consecutive places. A long frame that a row holds twice is read once.
inline void gather_rows(const Ring& ring, const Seen* rows, size_t count, char* const* columns,
                        size_t place) {
  constexpr size_t kLookBack = 16;
  const auto camera_of = [&](size_t i) {
    const Field& field = ring.fields[i];
    const bool long_frames = field.frames && field.outer == 1 && field.frames->bytes >= kLongField;
    return long_frames && columns[i] ? field.frames : nullptr;
  };
  std::vector<const FrameRing*> cameras;
  for (size_t i = 0; i < ring.fields.size(); ++i) {
    if (!camera_of(i)) {
      gather_field(ring, ring.fields[i], rows, count, columns[i], place);
    } else if (std::ranges::find(cameras, camera_of(i)) == cameras.end()) {
      cameras.push_back(camera_of(i));
    }
  }
  for (const FrameRing* camera : cameras) {
    RB_STEP("about to read frames");
    std::vector<FrameCopy> copies;
    copies.reserve(8 * count);
    for (size_t row = 0; row < count; ++row) {
      const size_t own = copies.size();
      for (size_t i = 0; i < ring.fields.size(); ++i) {
        const Field& field = ring.fields[i];
        for (size_t index = 0; camera_of(i) == camera && index < field.stack; ++index) {
          const char* from = frame_of(field, ring.row(rows[row].slot), index);
          char* to = columns[i] + (place + row) * field.bytes + index * camera->bytes;
          size_t same = std::max(own + kLookBack, copies.size()) - kLookBack;
          while (same < copies.size() && (copies[same].from != from || copies[same].also)) ++same;
          if (same == copies.size())
            __builtin_prefetch(from), copies.push_back({from, to, nullptr});
          else
            copies[same].also = to;
        }
      }
    }
    copy_frames(copies, camera->bytes);
  }
}

// On a disk, a store faults on each page that has been written back, and first reads any that is
// not cached. A system call does neither.
inline void store_field(const Ring& ring, const Field& field, char* row, const char* from) {
  constexpr size_t kLongCopy = 4096, kLongWrite = 16 << 10, kBeyondCaches = 64 << 20;
  if (field.bytes >= kLongCopy && ring.capacity * ring.stride >= kBeyondCaches) {
    if (field.bytes < kLongWrite || !ring.file.write(row + field.offset, from, field.bytes))
      copy_past_cache(row + field.offset, from, field.bytes);
  } else {
    with_copier(field.bytes, [&](auto copy) { copy(row + field.offset, from); });
  }
  RB_STEP("field written");
}

// Copies place `place` of every column into a slot that the caller holds for the row `id`.
// False if there is no room for a frame or a value. A table with a heap needs the `lease`.
inline bool scatter_row(const Ring& ring, u64 slot, i64 id, const char* const* columns,
                        size_t place, Heap::Lease* lease = nullptr) {
  char* row = ring.row(slot);
  for (const Field& field : ring.fields) {
    const char* from = *columns++ + place * field.bytes;
    if (!field.frames && !field.heap) {
      store_field(ring, field, row, from);
      continue;
    }
    if (!(field.heap ? scatter_values(field, *lease, id, from, row + field.offset)
                     : scatter_frames(field, row, id, from))) {
      return false;
    }
    RB_STEP("field written");
  }
  return true;
}

}  // namespace rb

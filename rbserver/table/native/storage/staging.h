// Reading for a mirror, which is a copy of the rows in other memory, such as a GPU's. A field is
// read as a reference to its row, and only a row that the mirror lacks is copied, to be sent there.
#pragma once

#include <span>
#include <unordered_map>

#include "core/ring.h"

namespace rb {

inline void gather_field(const Ring&, const Field&, const Seen*, size_t, char*, size_t);

class Staging {
 public:
  // `stamps` are those of the mirror's rows, by slot. No call here changes them.
  explicit Staging(std::span<const u64> stamps) : stamps_(stamps) {}

  const u64* stamps() const { return stamps_.data(); }

  bool suits(const Ring& ring) const {
    return stamps_.size() == ring.capacity && std::ranges::all_of(references, [&](size_t i) {
             return i < ring.fields.size() && !ring.fields[i].heap;
           });
  }

  void begin(const Ring& ring) {
    ring_ = &ring, row_bytes = ring.row_bytes;
    staged.clear(), rows.clear(), newest_.clear();
  }

  // Makes a copy of one of the ring's fields into a reference.
  void refer(Field& field) {
    field.own_bytes = field.stored_bytes(), field.staging = this;
    field.frames = nullptr, field.bytes = sizeof(i64);
  }

  // 1 + the slot if the mirror has this row, or else ~(its place among the staged ones). It is 0,
  // which stands for padding, only if the row is no longer intact, as the window will then find.
  i64 reference(const Seen& row) {
    return stamps_[row.slot] == row.stamp ? row.slot + 1 : staged_reference(row);
  }

  // Of the ids from `first` to `end`, those that are whole and that the mirror lacks.
  void stage_ids(i64 first, i64 end) {
    rows.reserve((end - first) * row_bytes);
    for (i64 id = first; id < end; ++id) {
      Seen row;
      if (ring_->see(ring_->slot_of(id), ring_->oldest(), row) && row.id == id &&
          stamps_[row.slot] != row.stamp)
        stage(row);
    }
  }

  std::vector<size_t> references;  // Places of fields.
  std::vector<Seen> staged;
  std::vector<char> rows;
  size_t row_bytes = 0;

 private:
  [[gnu::noinline]] i64 staged_reference(const Seen& row) {
    const auto known = newest_.find(row.slot);
    if (known != newest_.end() && staged[known->second].stamp == row.stamp) return ~known->second;
    return stage(row) ? ~(newest_[row.slot] = staged.size() - 1) : 0;
  }

  bool stage(const Seen& row) {
    const size_t start = rows.size();
    rows.resize(start + row_bytes);
    char* to = rows.data() + start;
    for (const Field& field : ring_->fields) {
      gather_field(*ring_, field, &row, 1, to, 0);
      to += field.bytes;
    }
    if (!ring_->intact(row)) return rows.resize(start), false;
    return staged.push_back(row), true;
  }

  std::span<const u64> stamps_;
  const Ring* ring_ = nullptr;
  std::unordered_map<u64, i64> newest_;
};

}  // namespace rb

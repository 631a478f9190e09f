// What a reader has learned of each slot's row, in a byte, so that most blind draws can be turned
// down without a cache miss. A note is only ever a reason to skip a row.
#pragma once

#include <tuple>
#include <unordered_map>

#include "core/ring.h"

namespace rb {

class Notes {
 public:
  static constexpr uint8_t kUnknown = 0;

  // One call at a time has them, and only while rows' marks are left alone. `subject` is what they
  // are about.
  class Use {
   public:
    Use(Notes& notes, const Ring& ring, bool wanted, u64 subject)
        : held_(wanted && !notes.busy_.exchange(true) ? &notes : nullptr) {
      if (held_) is_current_ = notes.catch_up(ring, subject);
    }
    Use(const Use&) = delete;
    ~Use() {
      if (held_) held_->busy_ = false;
    }
    Notes* get() const { return is_current_ ? held_ : nullptr; }

   private:
    Notes* held_;
    bool is_current_ = false;
  };

  uint8_t of(u64 slot) const { return notes_[slot]; }

  // For a row that has been read whole. A writer may be on its way to an older one's slot.
  void note(const Seen& row, uint8_t note) {
    if (row.id < cursor_ && row.id + i64(notes_.size()) >= cursor_) notes_[row.slot] = note;
  }

  // The note that stands for a value, while there are any left.
  uint8_t note_for(u64 value) {
    if (const auto known = numbers_.find(value); known != numbers_.end()) return known->second;
    if (values.size() == 255) return kUnknown;
    values.push_back(value);
    return numbers_[value] = values.size();
  }

  struct Run {
    i64 first_id;
    size_t steps;
  };

  std::vector<u64> values;            // That note 1 stands for, then 2, and so on.
  std::unordered_map<i64, Run> runs;  // By an episode's last id.

 private:
  bool catch_up(const Ring& ring, u64 subject) {
    constexpr u64 kCalmCalls = 4;  // Starting again costs a byte a slot, so it must pay.
    const std::tuple era{subject, ring.floor(), ring.control->mark_updates.load()};
    const i64 cursor = ring.control->cursor.load() & kIdMask, capacity = ring.capacity;
    if (era != era_) era_ = era, calls_ = 0;
    const u64 wait = kCalmCalls + (capacity >> 18);
    if (++calls_ < wait) return false;
    const bool is_full = values.size() == 255 && cursor - began_ >= capacity;
    if (calls_ == wait || is_full || cursor - cursor_ >= capacity || cursor < cursor_) {
      calls_ = 0;  // In case there is no memory.
      notes_.assign(capacity, kUnknown);
      values.clear(), numbers_.clear(), runs.clear();
      calls_ = wait, began_ = cursor_ = cursor;
    }
    const u64 first = ring.slot_of(cursor_), count = cursor - cursor_;
    cursor_ = cursor;
    const u64 before_the_end = std::min(count, capacity - first);
    std::fill_n(notes_.begin() + first, before_the_end, kUnknown);
    std::fill_n(notes_.begin(), count - before_the_end, kUnknown);
    if (runs.size() > notes_.size() / 8) runs.clear();
    return true;
  }

  std::vector<uint8_t> notes_;
  std::unordered_map<u64, uint8_t> numbers_;
  std::tuple<u64, i64, i64> era_;
  u64 calls_ = 0;
  i64 cursor_ = 0, began_ = 0;
  atomic<bool> busy_ = false;
};

}  // namespace rb

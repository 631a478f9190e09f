// Values of any size, outside a table: each is a u32 size and its bytes, one after another. An
// array refers to one by the offset of its bytes, and to an empty one by 0.
#pragma once

#include <cstdlib>
#include <new>
#include <string_view>

#include "storage/hash.h"
#include "storage/word_map.h"

namespace rb {

using Bytes = std::string_view;

constexpr size_t kPrefix = sizeof(u32);
constexpr i64 kDamaged = -1;  // A reference that no arena has.

template <class T>
T load_unaligned(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// False if the reference leads outside the arena.
inline bool find_value(Bytes arena, i64 reference, Bytes& value) {
  if (reference == 0) return value = {}, true;
  if (reference < i64(kPrefix) || u64(reference) > arena.size()) return false;
  const size_t size = load_unaligned<u32>(arena.data() + reference - kPrefix);
  value = arena.substr(reference, size);
  return value.size() == size;
}

// A checked value as one word, which is how the columns of a write hold it. Null is empty.
inline const char* word_for(Bytes value) { return value.empty() ? nullptr : value.data(); }

inline Bytes value_in(const char* column) {
  const char* data = load_unaligned<const char*>(column);
  return data ? Bytes(data, load_unaligned<u32>(data - kPrefix)) : Bytes();
}

class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() { std::free(data_); }

  Bytes bytes() const { return {data_, size_}; }

  // Adds a value that the caller fills, before any other is added.
  i64 add(u32 size, char*& to) {
    if (!size) return 0;
    expect(kPrefix + size);
    std::memcpy(data_ + size_, &size, kPrefix);
    to = data_ + size_ + kPrefix;
    size_ += kPrefix + size;
    return to - data_;
  }

  // A `shared` value that is here already is not added again.
  i64 add(Bytes value, bool shared) {
    if (value.empty()) return 0;
    i64* const known = shared ? &by_hash_[hash_bytes(value.data(), value.size())] : nullptr;
    if (Bytes found; known && find_value(bytes(), *known, found) && found == value) return *known;
    char* to = nullptr;
    const i64 reference = add(value.size(), to);
    std::memcpy(to, value.data(), value.size());
    return known ? *known = reference : reference;
  }

  void expect(size_t more) {
    if (size_ + more <= room_) return;
    const size_t room = std::max(size_ + more, 2 * room_);
    char* const moved = static_cast<char*>(std::realloc(data_, room));
    if (!moved) throw std::bad_alloc();
    data_ = moved, room_ = room;
  }

  WordMap by_position;  // The values that have been read from a heap.
  bool sealed = false;  // Its memory is lent, and so must not move.

 private:
  char* data_ = nullptr;
  size_t size_ = 0, room_ = 0;
  WordMap by_hash_;
};

}  // namespace rb

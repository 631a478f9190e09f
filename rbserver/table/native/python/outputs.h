// The arrays that a read fills, as Python gets them and as the windows see them.
#pragma once

#include "python/columns.h"
#include "window/base.h"

namespace rb {

inline PyTypeObject *sampled_type, *written_type, *chosen_type;

// A named tuple, made without a call to its type, which would cost a tenth of a small write.
nb::object named(PyTypeObject* type, const auto&... items) {
  nb::object made = nb::steal(PyType_GenericAlloc(type, sizeof...(items)));
  if (!made) throw nb::python_error();
  Py_ssize_t place = 0;
  (PyTuple_SetItem(made.ptr(), place++, Py_NewRef(items.ptr())), ...);
  return made;
}

// For a string literal.
inline nb::handle interned(const char* name) {
  static std::vector<std::pair<const char*, PyObject*>> known;
  for (const auto& [literal, object] : known) {
    if (literal == name) return object;
  }
  return known.emplace_back(name, PyUnicode_InternFromString(name)).second;
}

// The places in the schema of the fields that a call is about.
class Places {
 public:
  // `given` is None for every field. False unless it is a tuple of places, none of them twice.
  bool read(nb::handle given, size_t fields) {
    count_ = fields;
    if (given.is_none()) return true;
    if (!PyTuple_Check(given.ptr()) || !(count_ = PyTuple_GET_SIZE(given.ptr()))) return false;
    std::vector<bool> taken(fields);
    for (const nb::handle item : given) {
      size_t place;
      if (!nb::try_cast(item, place) || place >= fields || taken[place]) return false;
      taken[place] = true;
      listed_.push_back(place);
    }
    return true;
  }

  static Places all(size_t fields) {
    Places places;
    places.count_ = fields;
    return places;
  }

  bool every_field() const { return listed_.empty(); }
  size_t size() const { return count_; }
  size_t operator[](size_t i) const { return listed_.empty() ? i : listed_[i]; }

 private:
  size_t count_ = 0;
  std::vector<size_t> listed_;
};

// The caller's own arrays, for the fields that a read wants.
class Offer {
 public:
  // Of a list, those that fit exactly are taken. A tuple is taken whole or not at all, and only if
  // it needs no other check.
  bool read(nb::handle out, const std::vector<Column>& columns, const Places& places, Shape lead,
            bool as_torch) {
    if (out.is_none()) return true;
    const bool whole = PyTuple_Check(out.ptr());
    arrays_.reserve(places.size()), data_.reserve(places.size());
    for (const nb::handle array : out) {
      if (arrays_.size() == places.size()) return !whole;
      char* data = nullptr;
      const bool fits = columns[places[arrays_.size()]].holds(array, lead, data);
      if (whole && !(fits && is_plain(array, as_torch))) return false;
      arrays_.push_back(fits ? nb::borrow(array) : nb::object());
      data_.push_back(data);
    }
    if (!whole) return true;
    std::vector<char*> sorted = data_;
    std::ranges::sort(sorted);
    return arrays_.size() == places.size() && std::ranges::adjacent_find(sorted) == sorted.end();
  }

  // Null if there is none for that place.
  nb::object take(size_t place, char*& data) const {
    if (place >= arrays_.size()) return {};
    return data = data_[place], arrays_[place];
  }

 private:
  static bool is_plain(nb::handle array, bool as_torch) {
    if (Py_TYPE(array.ptr()) != (as_torch ? libraries.tensor : libraries.ndarray)) return false;
    return !as_torch || nb::getattr(array, libraries.requires_grad).is(Py_False);
  }

  std::vector<nb::object> arrays_;
  std::vector<char*> data_;
};

struct Outputs {
  Outputs(const Ring& ring, const std::vector<Column>& columns, const Places& places, Shape lead,
          bool as_torch, const Offer& offer, nb::handle arena)
      : ring(ring), pointers(columns.size()), as_torch(as_torch) {
    bool reads_heap = false;
    for (size_t i = 0; i < places.size(); ++i) {
      const Column& column = columns[places[i]];
      char*& pointer = pointers[places[i]];
      batch.row_bytes += ring.fields[places[i]].bytes;
      if (column.most) [[unlikely]] {
        reads_heap = true;
        arrays.append(named(indirect_type,
                            make_array(false, column.dtype, lead, column.shape, pointer), arena));
        continue;
      }
      const nb::object own = offer.take(i, pointer);
      arrays.append(own ? own : make_array(as_torch, column.dtype, lead, column.shape, pointer));
    }
    if (reads_heap) expect_values(*nb::inst_ptr<Arena>(arena), lead);
    batch.columns = pointers.data();
    batch.has_every_field = places.every_field();
  }

  // Room that is never touched costs nothing, and moving an arena that has run out costs a copy.
  void expect_values(Arena& arena, Shape lead) {
    constexpr size_t kMost = 16 << 20;
    value_bytes = ring.heap->shape.size / ring.capacity;
    size_t bytes = std::min(2 * value_bytes, kMost);
    for (const i64 size : lead) bytes = std::min(bytes * std::min<size_t>(size, kMost), kMost);
    arena.expect(bytes);
  }

  template <class T>
  void add(const char* name, const DType& dtype, Shape shape, T*& data) {
    info[interned(name)] = make_array(as_torch, dtype, shape, {}, data);
  }

  nb::object result(size_t rows) const { return named(sampled_type, arrays, info, nb::int_(rows)); }

  size_t row_cost() const { return sizeof(Slot) + batch.row_bytes + value_bytes; }

  const Ring& ring;
  size_t value_bytes = 0;  // An estimate, for each row.
  nb::list arrays;
  nb::dict info;
  std::vector<char*> pointers;
  Batch batch;
  bool as_torch;
};

}  // namespace rb

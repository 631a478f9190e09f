// The arrays that a read fills, as Python gets them and as the windows see them.
#pragma once

#include "columns.h"
#include "windows.h"

namespace rb {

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

struct Outputs {
  // A field goes into its array of `out`, a list or None, if that fits exactly.
  Outputs(const Ring& ring, const std::vector<Column>& columns, const Places& places, Shape lead,
          bool as_torch, nb::handle out)
      : pointers(columns.size()), as_torch(as_torch) {
    const size_t offered = out.is_none() ? 0 : nb::len(out);
    for (size_t i = 0; i < places.size(); ++i) {
      const Column& column = columns[places[i]];
      char*& pointer = pointers[places[i]];
      batch.row_bytes += ring.fields[places[i]].bytes;
      if (i < offered && column.holds(nb::object(out[i]), lead, pointer)) {
        arrays.append(out[i]);
      } else {
        arrays.append(make_array(as_torch, column.dtype, lead, column.shape, pointer));
      }
    }
    batch.columns = pointers.data();
    batch.has_every_field = places.every_field();
  }

  template <class T>
  void add(const DType& dtype, Shape shape, T*& data) {
    arrays.append(make_array(as_torch, dtype, shape, {}, data));
  }

  size_t row_cost() const { return sizeof(Slot) + batch.row_bytes; }

  nb::list arrays;
  std::vector<char*> pointers;
  Batch batch;
  bool as_torch;
};

}  // namespace rb

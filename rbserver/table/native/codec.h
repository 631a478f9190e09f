// Between arrays and the raw frames of a message, in which they lie one after another.
#pragma once

#include "columns.h"
#include "gil.h"

namespace rb {

class Codec {
 public:
  explicit Codec(std::vector<Column> columns) : columns_(std::move(columns)) {}

  // Returns (the batch axes' sizes, a copy of the bytes), or None for leaves that do not fit.
  nb::object pack(const nb::list& leaves, int axes, bool carriers) const {
    Inputs inputs;
    if (!inputs.match(columns_, leaves, axes, carriers)) return nb::none();
    size_t total = 0;
    for (const Column& column : columns_) total += column.bytes(inputs.lead());
    nb::object frame = nb::steal(PyBytes_FromStringAndSize(nullptr, total));
    if (!frame) throw nb::python_error();
    {
      char* to = PyBytes_AS_STRING(frame.ptr());
      const LongWork work(total);
      for (size_t i = 0; i < columns_.size(); ++i) {
        to = std::copy_n(inputs.pointers()[i], columns_[i].bytes(inputs.lead()), to);
      }
    }
    nb::list lead;
    for (const i64 size : inputs.lead()) lead.append(size);
    return nb::make_tuple(lead, frame);
  }

  // Returns arrays of the caller's own, or None unless the frames hold exactly these columns, none
  // of them split between two frames.
  nb::object unpack(const nb::list& frames, const std::vector<i64>& lead, bool as_torch) const {
    if (lead.size() > 2 || std::ranges::any_of(lead, [](i64 size) { return size < 0; })) {
      return nb::none();
    }
    nb::list arrays;
    std::optional<Memory> frame;
    size_t next_frame = 0, used = 0;
    for (const Column& column : columns_) {
      const size_t bytes = column.bytes(lead);
      while (bytes && (!frame || used == frame->size()) && next_frame < frames.size()) {
        frame.emplace(frames[next_frame++], 0, 1, PyBUF_SIMPLE);
        used = 0;
      }
      if (bytes && (!frame || bytes > frame->size() - used)) return nb::none();
      char* to;
      arrays.append(make_array(as_torch, column.dtype, lead, column.shape, to));
      const LongWork work(bytes);
      if (bytes) std::memcpy(to, frame->data() + used, bytes);
      used += bytes;
    }
    if (frame && used < frame->size()) return nb::none();
    return arrays;
  }

 private:
  std::vector<Column> columns_;
};

}  // namespace rb

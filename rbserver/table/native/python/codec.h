// Between arrays and the raw frames of a message, in which they lie one after another.
#pragma once

#include <nanobind/stl/vector.h>

#include "python/columns.h"
#include "python/gil.h"
#include "storage/copy.h"

namespace rb {

class Codec {
 public:
  explicit Codec(std::vector<Column> columns) : columns_(std::move(columns)) {}

  // Returns (the batch axes' sizes, the frames), or None for leaves that do not fit. The frames are
  // copies, as bytes, except that up to `lend` large leaves stand for themselves.
  nb::object pack(const nb::list& leaves, int axes, bool raw_bits, size_t lend) const {
    constexpr size_t kSmallestLent = 128 << 10;
    Inputs inputs;
    if (!inputs.match(columns_, leaves, axes, raw_bits)) return nb::none();
    nb::list frames, lead;
    size_t first = 0;
    for (size_t i = 0; lend && i < columns_.size(); ++i) {
      View view;
      if (columns_[i].bytes(inputs.lead()) < kSmallestLent || !view_array(leaves[i], view) ||
          view.data != inputs.pointers()[i]) {
        continue;
      }
      if (first < i) frames.append(joined(inputs, first, i));
      frames.append(leaves[i]);
      first = i + 1, --lend;
    }
    if (first < columns_.size()) frames.append(joined(inputs, first, columns_.size()));
    for (const i64 size : inputs.lead()) lead.append(size);
    return nb::make_tuple(lead, frames);
  }

  // The batch axes' sizes, if the leaves fit just as they are; or None.
  nb::object lead_of(const nb::list& leaves, int axes) const {
    Inputs inputs;
    if (!inputs.match(columns_, leaves, axes, false) || inputs.converted()) return nb::none();
    return nb::cast(std::vector(inputs.lead().begin(), inputs.lead().end()));
  }

  // Each of `rows` is a list of leaves with `axes` batch axes. Returns the columns in their NumPy
  // types, with the rows along a new first axis; or None unless all of them fit.
  nb::object stack(const nb::list& rows, int axes) const {
    nb::list arrays;
    std::vector<i64> lead;
    std::vector<char*> to(columns_.size());
    for (const nb::handle row : rows) {
      Inputs inputs;
      if (!nb::isinstance<nb::list>(row) ||
          !inputs.match(columns_, nb::borrow<nb::list>(row), axes, false)) {
        return nb::none();
      }
      if (lead.empty()) {
        lead.push_back(rows.size());
        lead.insert(lead.end(), inputs.lead().begin(), inputs.lead().end());
        for (size_t i = 0; i < to.size(); ++i) {
          arrays.append(make_array(false, columns_[i].dtype, lead, columns_[i].shape, to[i]));
        }
      }
      if (!std::ranges::equal(inputs.lead(), Shape(lead).subspan(1))) return nb::none();
      for (size_t i = 0; i < to.size(); ++i) {
        to[i] = std::copy_n(inputs.pointers()[i], columns_[i].bytes(inputs.lead()), to[i]);
      }
    }
    return arrays;
  }

  // Returns copies of the columns, or None unless the frame holds exactly them.
  nb::object unpack(nb::handle frame, const std::vector<i64>& lead, bool as_torch) const {
    const Memory memory(frame, 0, 1, PyBUF_SIMPLE);
    if (lead.size() > 2) return nb::none();
    nb::list arrays;
    size_t used = 0;
    for (const Column& column : columns_) {
      const size_t bytes = column.bytes(lead);
      if (bytes > memory.size() - used) return nb::none();
      char* to;
      arrays.append(make_array(as_torch, column.dtype, lead, column.shape, to));
      std::copy_n(memory.data() + used, bytes, to);
      used += bytes;
    }
    return used == memory.size() ? nb::object(arrays) : nb::none();
  }

  // Makes one batch of `parts`, each (places, columns), whose places are 0 to `count` - 1 in all.
  nb::list interleave(const nb::list& parts, i64 count, bool as_torch) const {
    nb::list arrays;
    std::vector<char*> to(columns_.size());
    for (size_t i = 0; i < to.size(); ++i) {
      arrays.append(make_array(as_torch, columns_[i].dtype, {&count, 1}, columns_[i].shape, to[i]));
    }
    for (const nb::handle part : parts) {
      const nb::object listed = part[0];
      View view;
      Inputs inputs;
      if (!view_ids(listed, view) ||
          !inputs.match(columns_, nb::cast<nb::list>(part[1]), 1, true)) {
        throw nb::value_error("a part does not fit");
      }
      const std::span places(reinterpret_cast<const u64*>(view.data), view.elements);
      if (std::ssize(places) > inputs.lead()[0] ||
          std::ranges::any_of(places, [&](u64 place) { return place >= u64(count); })) {
        throw nb::value_error("a place is out of range");
      }
      size_t row_bytes = 0;
      for (const Column& column : columns_) row_bytes += column.bytes();
      const LongWork work(places.size() * row_bytes);
      for (size_t i = 0; i < to.size(); ++i) {
        const size_t bytes = columns_[i].bytes();
        const char* from = inputs.pointers()[i];
        with_copier(bytes, [&](auto copy) {
          for (size_t row = 0; row < places.size(); ++row)
            copy(to[i] + places[row] * bytes, from + row * bytes);
        });
      }
    }
    return arrays;
  }

 private:
  nb::object joined(const Inputs& inputs, size_t first, size_t end) const {
    size_t total = 0;
    for (size_t i = first; i < end; ++i) total += columns_[i].bytes(inputs.lead());
    nb::object frame = nb::steal(PyBytes_FromStringAndSize(nullptr, total));
    if (!frame) throw nb::python_error();
    char* to = PyBytes_AS_STRING(frame.ptr());
    {
      const LongWork work(total);
      for (size_t i = first; i < end; ++i) {
        to = std::copy_n(inputs.pointers()[i], columns_[i].bytes(inputs.lead()), to);
      }
    }
    return frame;
  }

  std::vector<Column> columns_;
};

}  // namespace rb

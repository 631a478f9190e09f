// The bindings of Arena and Encoding. _native.pyi documents them.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <list>

#include "python/gil.h"
#include "python/outputs.h"
#include "storage/encoding.h"

namespace rb {

struct TypedEncoding : Encoding {
  Column column;
  DType int64;

  // The shape of an array's references, given that of its rows.
  std::vector<i64> reference_shape(Shape lead) const {
    std::vector<i64> shape(lead.begin(), lead.end());
    return shape.push_back(stack), shape;
  }
};

inline void make_encoding(TypedEncoding* self, const ColumnArgs& field, size_t stack, size_t outer,
                          bool has_length, bool shared, const std::string& codec, nb::bytes pad) {
  const Column column = columns_of({field})[0];
  const size_t bytes = column.bytes();
  const Compressor* const compressor = Compressor::named(codec);
  if (!bytes || !stack || !outer || bytes % stack || bytes / stack % outer ||
      bytes / stack > 1 << 30 ||
      (has_length && (column.shape.empty() || stack * outer > 1 || compressor))) {
    throw nb::value_error("a field cannot be cut so");
  }
  if (codec.size() && !compressor) throw nb::key_error(codec.c_str());
  const size_t item_bytes = has_length ? bytes / column.shape[0] : 0;
  const auto* element = static_cast<const uint8_t*>(pad.data());
  new (self) TypedEncoding{
      {bytes, stack, outer, item_bytes, shared, compressor, {element, element + pad.size()}},
      column,
      {kInt64, nb::module_::import_("numpy").attr("dtype")("int64")}};
}

inline Arena& growable(Arena& arena) {
  if (arena.sealed) throw nb::value_error("this arena has been read");
  return arena;
}

inline bool view_as(Converter& converter, nb::handle leaf, dlpack::Type type, bool raw_bits,
                    View& view) {
  return converter.view(leaf, view) && converter.bring_to(stood_for(type, view, raw_bits), view);
}

inline bool view_lengths(Converter& converter, nb::handle given, size_t rows, const char*& data) {
  View view;
  if (!view_as(converter, given, kInt64, false, view) || view.elements != rows) return false;
  return data = view.data, true;
}

inline size_t count_of(Shape shape) {
  size_t count = 1;
  for (const i64 size : shape) count *= size;
  return count;
}

inline nb::object encode(Arena& arena, const nb::list& jobs, bool raw_bits, size_t threads) {
  Converter converter;
  std::vector<Coded> arrays;
  nb::list references;
  size_t bytes = 0;
  for (const nb::handle job : jobs) {
    const TypedEncoding& own = nb::cast<const TypedEncoding&>(job[0]);
    const Shape rest = own.column.shape;
    View view;
    if (!view_as(converter, job[1], own.column.dtype.type, raw_bits, view) ||
        view.shape().size() < rest.size() || view.ndim >= pool::kMaxDims ||
        !std::ranges::equal(view.shape().last(rest.size()), rest)) {
      return nb::none();
    }
    const Shape lead = view.shape().first(view.ndim - rest.size());
    Coded& array =
        arrays.emplace_back(Coded{own, count_of(lead), own.bytes, view.data, nullptr, nullptr, {}});
    if (own.item_bytes && !view_lengths(converter, job[2], array.rows, array.lengths))
      return nb::none();
    references.append(
        make_array(false, own.int64, own.reference_shape(lead), {}, array.references));
    bytes += array.rows * own.bytes * (own.compressor ? 32 : 1);  // As long as such a copy takes.
  }
  bool fits;
  {
    Encoder encoder(growable(arena), std::max<size_t>(threads, 1));
    const LongWork work(bytes);
    fits = std::ranges::all_of(arrays, [&](const Coded& array) { return encoder.add(array); });
    if (fits) encoder.finish();
  }
  return fits ? nb::object(references) : nb::none();
}

// An Indirect and any lengths, as the rows that they stand for.
class CodedInput {
 public:
  bool read(const TypedEncoding& own, nb::handle indirect, nb::handle lengths) {
    arena_.emplace(indirect[1], 0, 1, PyBUF_SIMPLE);
    if (!view_as(converter_, indirect[0], kInt64, false, view_) || !view_.ndim ||
        view_.shape().back() != i64(own.stack) ||
        view_.ndim + own.column.shape.size() > pool::kMaxDims) {
      return false;
    }
    array.emplace(Coded{own,
                        count_of(lead()),
                        own.bytes,
                        nullptr,
                        nullptr,
                        view_.data,
                        {arena_->data(), arena_->size()}});
    return !own.item_bytes || view_lengths(converter_, lengths, array->rows, array->lengths);
  }

  Shape lead() const { return view_.shape().first(view_.ndim - 1); }
  std::optional<Coded> array;

 private:
  Converter converter_;
  View view_;
  std::optional<Memory> arena_;
};

inline nb::object decode(const nb::list& jobs, bool as_torch, size_t threads) {
  std::list<CodedInput> inputs;
  nb::list arrays;
  size_t bytes = 0;
  for (const nb::handle job : jobs) {
    const TypedEncoding& own = nb::cast<const TypedEncoding&>(job[0]);
    CodedInput& input = inputs.emplace_back();
    if (!input.read(own, job[1], job[2])) return nb::none();
    Coded& array = *input.array;
    Column column = own.column;
    nb::object out = job[3];
    if (i64 width; own.item_bytes && nb::try_cast(out, width, false)) {
      column.shape[0] = std::clamp<i64>(width, 0, column.shape[0]);
      array.row_bytes = column.bytes();
    }
    if (!column.holds(out, input.lead(), array.data))
      out = make_array(as_torch, column.dtype, input.lead(), column.shape, array.data);
    arrays.append(out);
    bytes += array.rows * array.row_bytes * (own.compressor ? 8 : 1);
  }
  bool whole;
  {
    Decoder decoder(threads);
    const LongWork work(bytes);
    whole = std::ranges::all_of(inputs, [&](auto& input) { return decoder.add(*input.array); }) &&
            decoder.finish();
  }
  return whole ? nb::object(arrays) : nb::none();
}

inline nb::object concatenate(const TypedEncoding& own, nb::handle indirect, nb::handle lengths,
                              bool as_torch) {
  CodedInput input;
  if (!own.item_bytes || !input.read(own, indirect, lengths)) return nb::none();
  std::vector<Bytes> values(input.array->rows);
  i64 total = 0;
  for (size_t row = 0; row < values.size(); ++row) {
    if (!input.array->find_items(row, values[row])) return nb::none();
    total += values[row].size() / own.item_bytes;
  }
  char* to;
  nb::object array =
      make_array(as_torch, own.column.dtype, {&total, 1}, Shape(own.column.shape).subspan(1), to);
  {
    const LongWork work(total * own.item_bytes);
    for (const Bytes value : values) to = std::ranges::copy(value, to).out;
  }
  return array;
}

// Each item is `bytes`, or an array of the encoding's items. Returns (references, lengths).
inline nb::object add_items(Arena& arena, const TypedEncoding& own, const nb::list& items,
                            bool raw_bits) {
  Converter converter;
  std::vector<Bytes> values;
  size_t bytes = 0;
  for (const nb::handle item : items) {
    View view;
    if (PyBytes_CheckExact(item.ptr())) {
      values.emplace_back(PyBytes_AS_STRING(item.ptr()), PyBytes_GET_SIZE(item.ptr()));
    } else if (view_as(converter, item, own.column.dtype.type, raw_bits, view) && view.ndim &&
               std::ranges::equal(view.shape().subspan(1), Shape(own.column.shape).subspan(1))) {
      values.emplace_back(view.data, view.elements * view.item_bytes());
    } else {
      return nb::none();
    }
    if (!own.item_bytes || values.back().size() > own.bytes ||
        values.back().size() % own.item_bytes)
      return nb::none();
    bytes += kPrefix + values.back().size();
  }
  const i64 count = values.size();
  i64 *references, *lengths;
  nb::object result = nb::make_tuple(make_array(false, own.int64, {&count, 1}, {}, references),
                                     make_array(false, own.int64, {&count, 1}, {}, lengths));
  growable(arena).expect(bytes);
  {
    const LongWork work(bytes);
    for (const Bytes value : values)
      *references++ = arena.add(value, own.shared), *lengths++ = value.size() / own.item_bytes;
  }
  return result;
}

// Copies the values that an Indirect refers to, each once, and returns their new references.
inline nb::object add_from(Arena& arena, nb::handle indirect, bool shared) {
  Converter converter;
  View view;
  const Memory source(indirect[1], 0, 1, PyBUF_SIMPLE);
  if (!view_as(converter, indirect[0], kInt64, false, view)) return nb::none();
  i64* to;
  const nb::object references =
      make_array(false, {kInt64, indirect[0].attr("dtype")}, view.shape(), {}, to);
  WordMap copied;
  size_t bytes = 0;  // Distinct values that overlap could come to far more than their arena.
  for (size_t i = 0; i < view.elements; ++i) {
    const i64 old = load_unaligned<i64>(view.data + i * sizeof(i64));
    i64& known = copied[old];
    Bytes value;
    if (!find_value({source.data(), source.size()}, old, value)) return nb::none();
    if (!known && (bytes += value.size()) > source.size()) return nb::none();
    to[i] = known ? known : known = growable(arena).add(value, shared);
  }
  return references;
}

// Its references must be distinct.
inline nb::object values_of(nb::handle indirect) {
  View view;
  const Memory arena(indirect[1], 0, 1, PyBUF_SIMPLE);
  if (!view_ids(indirect[0], view)) return nb::none();
  nb::list values;
  size_t bytes = 0;
  for (const i64 reference : std::span(reinterpret_cast<const i64*>(view.data), view.elements)) {
    Bytes value;
    if (!find_value({arena.data(), arena.size()}, reference, value)) return nb::none();
    if ((bytes += value.size()) > arena.size()) return nb::none();
    values.append(nb::bytes(value.data(), value.size()));
  }
  return values;
}

inline int lend_arena(PyObject* self, Py_buffer* view, int flags) {
  if (!nb::inst_ready(self)) return PyErr_SetString(PyExc_BufferError, "not made"), -1;
  Arena& arena = *nb::inst_ptr<Arena>(self);
  arena.sealed = true;
  const Bytes bytes = arena.bytes().empty() ? "" : arena.bytes();
  return PyBuffer_FillInfo(view, self, const_cast<char*>(bytes.data()), bytes.size(), 1, flags);
}

inline void bind_encoding(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(lend_arena)}, {}};
  nb::class_<TypedEncoding>(module, "Encoding").def("__init__", &make_encoding);
  nb::class_<Arena>(module, "Arena", nb::type_slots(slots))
      .def(nb::init<>())
      .def("__len__", [](const Arena& self) { return self.bytes().size(); })
      .def("encode", &encode)
      .def("add_items", &add_items)
      .def("add_from", &add_from);
  module.def("values", &values_of);
  module.def("decode", &decode);
  module.def("concatenate", &concatenate);
  module.def("compressed_bytes", &Compressor::most_bytes);
}

}  // namespace rb

// Matching the leaves of a write to the table's fields.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "python/conversions.h"
#include "storage/arena.h"

namespace rb {

inline PyTypeObject* indirect_type;

struct Column {
  DType dtype;
  std::vector<i64> shape;
  size_t most = 0;  // Unless it is 0, its leaves are Indirect, with values of up to so many bytes.

  // Of as many rows as `lead` says; SIZE_MAX if that overflows.
  size_t bytes(Shape lead = {}) const {
    size_t total = dtype.type.bits * dtype.type.lanes / 8;
    for (const Shape sizes : {lead, Shape(shape)}) {
      for (const i64 size : sizes) {
        if (size < 0 || __builtin_mul_overflow(total, size, &total)) return SIZE_MAX;
      }
    }
    return total;
  }

  // Whether `array` has exactly this type and shape; if so, `data` is its memory.
  bool holds(nb::handle array, Shape lead, char*& data) const {
    View view;
    if (!view_array(array, view) || view.read_only || view.type != dtype.type ||
        view.shape().size() != lead.size() + shape.size() ||
        !std::ranges::equal(view.shape().first(lead.size()), lead) ||
        !std::ranges::equal(view.shape().subspan(lead.size()), shape)) {
      return false;
    }
    return data = view.data, true;
  }
};

using ColumnArgs = std::tuple<std::tuple<uint8_t, uint8_t, uint16_t>, nb::object, std::vector<i64>>;

inline std::vector<Column> columns_of(const std::vector<ColumnArgs>& fields) {
  use_numpy();
  const nb::object numpy_dtype = nb::module_::import_("numpy").attr("dtype");
  std::vector<Column> columns;
  for (const auto& [type, numpy_type, shape] : fields) {
    const auto [code, bits, lanes] = type;
    const nb::object dtype = numpy_dtype(numpy_type);
    if (nb::cast<int>(dtype.attr("itemsize")) * 8 != bits * lanes) {
      throw nb::value_error("a field's two types differ in width");
    }
    if (shape.size() > pool::kMaxDims - 2) throw nb::value_error("a field has too many axes");
    columns.push_back({{{code, bits, lanes}, dtype}, shape});
  }
  return columns;
}

// With `raw_bits`, unsigned integers stand for the bits of any type of their width.
inline dlpack::Type stood_for(dlpack::Type wanted, const View& view, bool raw_bits) {
  const bool is_raw = raw_bits && view.type.code == dlpack::kUnsigned &&
                      view.type.bits == wanted.bits * wanted.lanes;
  return is_raw ? view.type : wanted;
}

// Replaces a reference by its value's address. False if the arena has no such value that fits.
inline bool resolve(char* word, Bytes arena, size_t most) {
  Bytes value;
  if (!find_value(arena, load_unaligned<i64>(word), value) || value.size() > most) return false;
  const char* const address = word_for(value);
  return std::memcpy(word, &address, sizeof address);
}

// The memory of a write's leaves, which all share the batch axes `lead()`.
class Inputs {
 public:
  bool match(const std::vector<Column>& columns, const nb::list& leaves, int axes, bool raw_bits) {
    if (leaves.size() != columns.size() || axes < 0 || axes > 2) return false;
    axes_ = axes;
    pointers_.resize(columns.size());
    for (size_t i = 0; i < columns.size(); ++i) {
      const nb::handle leaf = PyList_GET_ITEM(leaves.ptr(), i);
      const dlpack::Type wanted = columns[i].dtype.type;
      View view;
      if (columns[i].most && Py_TYPE(leaf.ptr()) != indirect_type) return false;
      if (!converter_.view(columns[i].most ? PyTuple_GET_ITEM(leaf.ptr(), 0) : leaf, view))
        return false;
      if (view.ndim < axes || !std::ranges::equal(view.shape().subspan(axes), columns[i].shape)) {
        return false;
      }
      if (i == 0) std::copy_n(view.dims, axes, lead_);
      if (!std::equal(lead_, lead_ + axes, view.dims)) return false;
      if (!converter_.bring_to(stood_for(wanted, view, raw_bits), view)) return false;
      if (columns[i].most && !find_values(leaf, columns[i].most, view)) return false;
      pointers_[i] = view.data;
    }
    return true;
  }

  const char* const* pointers() const { return pointers_.data(); }
  Shape lead() const { return {lead_, axes_}; }
  bool converted() const { return converter_.changed(); }

 private:
  struct Values {
    Values(nb::handle arena, const View& view)
        : arena(arena, 0, 1, PyBUF_SIMPLE), words(view.data, view.data + view.elements * 8) {}
    Memory arena;
    std::vector<char> words;
  };

  [[gnu::noinline]] bool find_values(nb::handle indirect, size_t most, View& view) {
    auto& [arena, words] = values_.emplace_back(PyTuple_GET_ITEM(indirect.ptr(), 1), view);
    view.data = words.data();
    for (size_t at = 0; at < words.size(); at += sizeof(i64)) {
      if (!resolve(&words[at], {arena.data(), arena.size()}, most)) return false;
    }
    return true;
  }

  Converter converter_;
  std::list<Values> values_;
  std::vector<const char*> pointers_;
  i64 lead_[2] = {};
  size_t axes_ = 0;
};

}  // namespace rb

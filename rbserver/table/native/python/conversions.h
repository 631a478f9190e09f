// Bringing the leaves that programs often give to a field's layout and type: Python numbers,
// strided arrays, and other real types. As in Python's casts, floats may change width and all else
// must lose nothing. What fails here is declined, and Python then looks at it.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <memory>
#include <vector>

#include "python/arrays.h"

namespace rb {
namespace cast {

struct Flag {
  unsigned char byte;
  explicit operator double() const { return byte != 0; }
};

struct BFloat {
  uint16_t bits;
  explicit operator double() const { return std::bit_cast<float>(u32{bits} << 16); }
};

// Each of these two says whether every value came through.
template <class T>
bool widen(const char* from, size_t count, double* to) {
  bool exact = true;
  for (size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, from + i * sizeof value, sizeof value);
    to[i] = static_cast<double>(value);
    if constexpr (std::is_integral_v<T> && sizeof(T) == 8) exact &= std::fabs(to[i]) < 0x1p53;
  }
  return exact;
}

template <class T>
bool narrow(const double* from, size_t count, bool may_round, char* to) {
  bool kept = true;
  for (size_t i = 0; i < count; ++i) {
    const double wide = from[i];
    T value;
    if constexpr (std::is_same_v<T, Flag>) {
      value.byte = wide != 0;
    } else if constexpr (std::is_integral_v<T>) {
      const bool inside =
          wide >= std::numeric_limits<T>::min() && wide < double(std::numeric_limits<T>::max()) + 1;
      value = inside ? wide : 0;
    } else if constexpr (std::is_same_v<T, BFloat>) {
      const u32 bits = std::bit_cast<u32>(static_cast<float>(wide));
      value.bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
      kept &= std::fabs(wide) <= 0x1.FEp127;
    } else {
      value = wide;
    }
    const double back = static_cast<double>(value);
    kept &= may_round ? std::isinf(back) == std::isinf(wide) : back == wide;
    std::memcpy(to + i * sizeof value, &value, sizeof value);
  }
  return kept;
}

// Environments give float64 and tables hold float32, so often that it has a loop of its own.
inline bool doubles_to_floats(const char* from, size_t count, char* to) {
  u32 infinite = 0;
  for (size_t i = 0; i < count; ++i) {
    double wide;
    std::memcpy(&wide, from + i * sizeof wide, sizeof wide);
    const float value = wide;
    infinite |= (std::bit_cast<u32>(value) & 0x7FFFFFFF) == 0x7F800000;
    std::memcpy(to + i * sizeof value, &value, sizeof value);
  }
  return !infinite;
}

struct Real {
  dlpack::Type type;
  bool (*widen)(const char*, size_t, double*);
  bool (*narrow)(const double*, size_t, bool, char*);

  bool is_float() const { return type.code == dlpack::kFloat || type.code == dlpack::kBFloat; }
};

template <class T>
constexpr Real real(uint8_t code) {
  return {{code, sizeof(T) * 8, 1}, widen<T>, narrow<T>};
}

inline const Real* find(dlpack::Type type) {
  using namespace dlpack;
  static constexpr Real kReals[] = {
      real<float>(kFloat),   real<double>(kFloat),      real<i64>(kInt),      real<Flag>(kBool),
      real<int32_t>(kInt),   real<uint8_t>(kUnsigned),  real<int8_t>(kInt),   real<int16_t>(kInt),
      real<u32>(kUnsigned),  real<uint16_t>(kUnsigned), real<u64>(kUnsigned), real<BFloat>(kBFloat),
      real<_Float16>(kFloat)};
  const Real* found = std::ranges::find(kReals, type, &Real::type);
  return found == std::end(kReals) ? nullptr : found;
}

}  // namespace cast

// Owns the memory of what it has converted.
class Converter {
 public:
  // The view may be strided.
  bool view(nb::handle leaf, View& view) {
    PyObject* object = leaf.ptr();
    if (PyFloat_CheckExact(object)) return hold(PyFloat_AS_DOUBLE(object), kFloat64, view);
    if (PyBool_Check(object)) return hold(object == Py_True, kBoolean, view);
    if (!PyLong_CheckExact(object)) return view_strided(leaf, view);
    int overflow;
    const i64 value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow && hold(value, kInt64, view);
  }

  // As `view`, and a list of Python's ints or of its floats counts as an array.
  bool view_listed(nb::handle given, View& view) {
    if (!PyList_CheckExact(given.ptr())) return this->view(given, view);
    const size_t count = PyList_GET_SIZE(given.ptr());
    const bool reals = count && PyFloat_CheckExact(PyList_GET_ITEM(given.ptr(), 0));
    view.data = scratch(count, 8);
    view.type = reals ? kFloat64 : kInt64, view.ndim = 1, view.dense = true;
    view.dims[0] = view.elements = count;
    for (size_t i = 0; i < count; ++i) {
      PyObject* item = PyList_GET_ITEM(given.ptr(), i);
      if (!(reals ? PyFloat_CheckExact(item) : PyLong_CheckExact(item))) return false;
      int overflow = 0;
      const i64 bits = reals ? std::bit_cast<i64>(PyFloat_AS_DOUBLE(item))
                             : PyLong_AsLongLongAndOverflow(item, &overflow);
      if (overflow) return false;
      std::memcpy(view.data + i * sizeof bits, &bits, sizeof bits);
    }
    return true;
  }

  // Points the view at contiguous elements of the type `wanted`.
  bool bring_to(dlpack::Type wanted, View& view) {
    if (view.type == wanted && view.dense) [[likely]]
      return true;
    const cast::Real *from = cast::find(view.type), *to = cast::find(wanted);
    if (view.type != wanted && !(from && to)) return false;
    if (!view.dense) make_dense(view);
    return view.type == wanted || convert(*from, *to, view);
  }

  bool changed() const { return small_used_ || !large_.empty(); }

 private:
  char* scratch(size_t count, size_t item_bytes) {
    if (count >> 56) throw std::bad_alloc();
    if (count * item_bytes <= 8 && small_used_ < std::size(small_)) {
      return reinterpret_cast<char*>(&small_[small_used_++]);
    }
    return large_.emplace_back(new char[count * item_bytes]).get();
  }

  template <class T>
  bool hold(T value, dlpack::Type type, View& view) {
    view.data = scratch(1, sizeof value);
    std::memcpy(view.data, &value, sizeof value);
    view.type = type, view.ndim = 0, view.elements = 1, view.dense = true;
    return true;
  }

  void make_dense(View& view) {
    i64 run = view.item_bytes();
    int axes = view.ndim;
    while (axes > 1 && view.strides[axes - 1] == run) run *= view.dims[--axes];
    char* dense = scratch(view.elements, view.item_bytes());
    if (view.elements) gather(view, 0, axes, run, view.data, dense);
    view.data = dense, view.dense = true;
  }

  static char* gather(const View& view, int axis, int axes, i64 run, const char* from, char* to) {
    const i64 count = view.dims[axis], stride = view.strides[axis];
    if (axis + 1 < axes) {
      for (i64 i = 0; i < count; ++i) to = gather(view, axis + 1, axes, run, from + i * stride, to);
      return to;
    }
    const auto copy = [&](auto bytes) {
      for (i64 i = 0; i < count; ++i) std::memcpy(to + i * bytes, from + i * stride, bytes);
      return to + count * bytes;
    };
    if (run == 1) return copy(std::integral_constant<i64, 1>{});
    if (run == 4) return copy(std::integral_constant<i64, 4>{});
    return run == 8 ? copy(std::integral_constant<i64, 8>{}) : copy(run);
  }

  bool convert(const cast::Real& from, const cast::Real& to, View& view) {
    constexpr size_t kRound = 256;
    const size_t from_bytes = view.item_bytes(), to_bytes = to.type.bits / 8;
    const bool may_round = from.is_float() && to.is_float();
    char* converted = scratch(view.elements, to_bytes);
    const bool done = from.type == kFloat64 && to.type == kFloat32 &&
                      cast::doubles_to_floats(view.data, view.elements, converted);
    for (size_t first = 0; !done && first < view.elements; first += kRound) {
      const size_t count = std::min(kRound, view.elements - first);
      double wide[kRound];
      if (!from.widen(view.data + first * from_bytes, count, wide) ||
          !to.narrow(wide, count, may_round, converted + first * to_bytes)) {
        return false;
      }
    }
    view.data = converted, view.type = to.type;
    return true;
  }

  u64 small_[16];
  size_t small_used_ = 0;
  std::vector<std::unique_ptr<char[]>> large_;
};

}  // namespace rb

// Between Python's arrays and plain memory. No address comes from Python: each is read from a
// live array here, along with its type and shape. Whatever is not exactly as expected is declined,
// and Python then converts it or explains the refusal.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "storage/pool.h"

namespace rb {

namespace nb = nanobind;
using Shape = std::span<const i64>;

constexpr dlpack::Type kInt64{dlpack::kInt, 64, 1}, kFloat32{dlpack::kFloat, 32, 1},
    kFloat64{dlpack::kFloat, 64, 1}, kBoolean{dlpack::kBool, 8, 1};

// An array in host memory. It is valid while the array is alive.
struct View {
  char* data;
  dlpack::Type type;
  int ndim;
  bool dense, read_only;
  i64 dims[pool::kMaxDims];
  i64 strides[pool::kMaxDims];  // In bytes, and set only if it is not dense.
  size_t elements;

  Shape shape() const { return {dims, static_cast<size_t>(ndim)}; }
  size_t item_bytes() const { return type.bits * type.lanes / 8; }
};

// Keeps a Python buffer mapped for as long as a kernel can reach it.
class Memory {
 public:
  Memory(nb::handle source, size_t bytes, size_t alignment = 128, int flags = PyBUF_WRITABLE) {
    if (PyObject_GetBuffer(source.ptr(), &buffer_, flags) != 0) throw nb::python_error();
    if (static_cast<size_t>(buffer_.len) >= bytes &&
        reinterpret_cast<uintptr_t>(data()) % alignment == 0) {
      return;
    }
    PyBuffer_Release(&buffer_);
    throw nb::value_error("a section is too small or misaligned");
  }
  ~Memory() { PyBuffer_Release(&buffer_); }
  Memory(const Memory&) = delete;

  char* data() const { return static_cast<char*>(buffer_.buf); }
  size_t size() const { return buffer_.len; }

 private:
  Py_buffer buffer_;
};

struct DType {
  dlpack::Type type;
  nb::object numpy;  // For a type that NumPy lacks, the unsigned integer that carries its bits.
};

// The array libraries that Python has loaded. These references last as long as the process.
struct Libraries {
  PyTypeObject *ndarray = nullptr, *numpy_scalar = nullptr, *tensor = nullptr, *parameter = nullptr;
  nb::handle numpy_empty, is_neg, is_conj, storage, storage_start, storage_bytes, requires_grad;
  const dlpack::Exchange* torch = nullptr;
};
inline Libraries libraries;

inline PyTypeObject* keep_type(nb::object type) {
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

inline void use_numpy() {
  if (libraries.ndarray) return;
  const nb::module_ numpy = nb::module_::import_("numpy");
  libraries.numpy_empty = nb::object(numpy.attr("empty")).release();
  libraries.numpy_scalar = keep_type(numpy.attr("generic"));
  libraries.ndarray = keep_type(numpy.attr("ndarray"));
}

inline bool use_torch(nb::handle tensor, nb::handle parameter, nb::handle storage) {
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return false;
  const auto* table =
      static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table->major != 1 || !table->lend || !table->adopt) return false;
  libraries.is_neg = nb::object(tensor.attr("is_neg")).release();
  libraries.is_conj = nb::object(tensor.attr("is_conj")).release();
  libraries.storage = nb::object(tensor.attr("untyped_storage")).release();
  libraries.storage_start = nb::object(storage.attr("data_ptr")).release();
  libraries.storage_bytes = nb::object(storage.attr("nbytes")).release();
  libraries.requires_grad = PyUnicode_InternFromString("requires_grad");
  libraries.torch = table;
  libraries.tensor = keep_type(nb::borrow(tensor));
  libraries.parameter = keep_type(nb::borrow(parameter));
  return true;
}

inline bool set_shape(View& view, int ndim, const auto* dims) {
  if (ndim > pool::kMaxDims) return false;
  view.ndim = ndim;
  view.elements = 1;
  for (int i = 0; i < ndim; ++i) view.elements *= view.dims[i] = dims[i];
  return true;
}

// A tensor's shape can outlive its memory: FSDP frees storages, and some tensors never have any.
inline bool within_storage(nb::handle tensor, const char* data, size_t bytes) {
  try {
    const nb::object storage = libraries.storage(tensor);
    const auto start = nb::cast<uintptr_t>(libraries.storage_start(storage));
    const auto size = nb::cast<size_t>(libraries.storage_bytes(storage));
    const size_t offset = reinterpret_cast<uintptr_t>(data) - start;
    return start != 0 && offset <= size && bytes <= size - offset;
  } catch (const nb::python_error&) {
    return false;
  }
}

inline bool view_tensor(nb::handle object, View& view) {
  dlpack::Tensor tensor;
  if (libraries.torch->lend(object.ptr(), &tensor) != 0) return PyErr_Clear(), false;
  if (tensor.device_type != dlpack::kCpu || !set_shape(view, tensor.ndim, tensor.shape))
    return false;
  view.type = tensor.type;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dense = true, view.read_only = false;
  if (view.elements == 0) return true;
  u64 dense = view.item_bytes(), extent = dense;
  for (int i = tensor.ndim - 1; i >= 0; dense *= tensor.shape[i--]) {
    u64 stride = dense, reach;
    if (tensor.strides && tensor.shape[i] != 1 &&
        __builtin_mul_overflow(tensor.strides[i], view.item_bytes(), &stride)) {
      return false;
    }
    view.strides[i] = stride;
    view.dense &= stride == dense;
    if (__builtin_mul_overflow(stride, tensor.shape[i] - 1, &reach) ||
        __builtin_add_overflow(extent, reach, &extent)) {
      return false;
    }
  }
  if (!within_storage(object, view.data, extent)) return false;
  // A lazily negated or conjugated tensor lends memory that does not hold its values.
  if (view.type.code == dlpack::kComplex && libraries.is_conj(object).is(Py_True)) return false;
  return view.type == kBoolean || !libraries.is_neg(object).is(Py_True);
}

inline bool view_numpy(nb::handle object, View& view) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    return PyErr_Clear(), false;
  }
  const char letter = buffer.format[buffer.format[0] == '='];  // NumPy's mark for unaligned.
  const int code = letter == '?'                  ? dlpack::kBool
                   : letter == 'Z'                ? dlpack::kComplex
                   : std::strchr("efd", letter)   ? dlpack::kFloat
                   : std::strchr("bhilq", letter) ? dlpack::kInt
                   : std::strchr("BHILQ", letter) ? dlpack::kUnsigned
                                                  : -1;
  view.type = {static_cast<uint8_t>(code), static_cast<uint8_t>(buffer.itemsize * 8), 1};
  view.data = static_cast<char*>(buffer.buf);
  const bool known =
      code >= 0 && buffer.itemsize <= 16 && set_shape(view, buffer.ndim, buffer.shape);
  view.dense = PyBuffer_IsContiguous(&buffer, 'C'), view.read_only = buffer.readonly;
  if (known && !view.dense) std::copy_n(buffer.strides, buffer.ndim, view.strides);
  PyBuffer_Release(&buffer);
  return known;
}

// Subclasses are declined: they may mean something other than their memory.
inline bool view_strided(nb::handle object, View& view) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (type == libraries.tensor || type == libraries.parameter) return view_tensor(object, view);
  if (type == libraries.ndarray) return view_numpy(object, view);
  return libraries.numpy_scalar && PyType_IsSubtype(type, libraries.numpy_scalar) &&
         view_numpy(object, view) && view.ndim == 0;
}

inline bool view_array(nb::handle object, View& view) {
  return view_strided(object, view) && view.dense;
}

inline bool view_ids(nb::handle ids, View& view) {
  return view_array(ids, view) && view.type == kInt64 &&
         reinterpret_cast<uintptr_t>(view.data) % alignof(i64) == 0;
}

// Makes an uninitialised array of shape `lead + rest`, and points `data` at its memory.
template <class T>
nb::object make_array(bool as_torch, const DType& dtype, Shape lead, Shape rest, T*& data) {
  const size_t ndim = lead.size() + rest.size();
  const auto dim = [&](size_t i) { return i < lead.size() ? lead[i] : rest[i - lead.size()]; };
  if (!as_torch) {
    nb::object shape = nb::steal(PyTuple_New(ndim));
    if (!shape) throw nb::python_error();
    for (size_t i = 0; i < ndim; ++i) {
      PyTuple_SET_ITEM(shape.ptr(), i, nb::int_(dim(i)).release().ptr());
    }
    nb::object array = nb::steal(PyObject_CallFunctionObjArgs(
        libraries.numpy_empty.ptr(), shape.ptr(), dtype.numpy.ptr(), nullptr));
    if (!array && PyErr_ExceptionMatches(PyExc_MemoryError)) {
      PyErr_Clear();
      throw std::bad_alloc();
    }
    if (!array) throw nb::python_error();
    Py_buffer buffer;
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_WRITABLE) != 0) throw nb::python_error();
    data = static_cast<T*>(buffer.buf);
    PyBuffer_Release(&buffer);
    return array;
  }

  if (!libraries.torch) throw nb::value_error("this torch has no DLPack exchange table");
  size_t bytes = dtype.type.bits * dtype.type.lanes / 8;
  for (size_t i = 0; i < ndim; ++i) {
    if (__builtin_mul_overflow(bytes, dim(i), &bytes) || bytes >> 56) throw std::bad_alloc();
  }
  pool::Block* block = pool::take(bytes);
  for (u64 i = ndim, dense = 1; i-- > 0; dense *= std::max<i64>(dim(i), 1)) {
    block->shape[i] = dim(i);
    block->strides[i] = dense;
  }
  const dlpack::Tensor tensor{
      block->data(), dlpack::kCpu,   0, static_cast<int32_t>(ndim), dtype.type,
      block->shape,  block->strides, 0};
  block->owned = {1, 0, nullptr, pool::give_back, 0, tensor};
  data = reinterpret_cast<T*>(block->data());
  void* object;
  if (libraries.torch->adopt(&block->owned, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace rb

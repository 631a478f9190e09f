// The parts of the DLPack 1.x ABI that the bindings use. Through its C exchange table, torch lends
// and adopts memory without this module linking to libtorch.
#pragma once

#include <cstdint>

namespace rb::dlpack {

enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
constexpr int32_t kCpu = 1;

struct Type {
  uint8_t code, bits;
  uint16_t lanes;
  bool operator==(const Type&) const = default;
};

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  Type type;
  int64_t* shape;
  int64_t* strides;  // In elements.
  uint64_t byte_offset;
};

struct Owned {
  uint32_t major, minor;
  void* context;
  void (*deleter)(Owned*);
  uint64_t flags;
  Tensor tensor;
};

// Each function returns 0, or sets a Python error.
struct Exchange {
  uint32_t major, minor;
  void* older_version;
  void* allocate;
  void* export_owned;
  int (*adopt)(Owned* tensor, void** object);
  int (*lend)(void* object, Tensor* tensor);
};

}  // namespace rb::dlpack

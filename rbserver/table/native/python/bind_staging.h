// The binding of Staging. _native.pyi documents it.
#pragma once

#include <nanobind/stl/vector.h>

#include "python/kernel.h"
#include "python/reader.h"

namespace rb {

// Returns (None,).
inline nb::object stage(Kernel& self, HeldStaging& staging, i64 first, i64 end) {
  if (const Status status = self.ready()) return fail(status);
  if (!staging.suits(self.ring) || first < 0 || end < first ||
      u64(end - first) > self.ring.capacity)
    return fail(kMismatch);
  {
    const LongWork work((end - first) * self.row_cost());
    staging.begin(self.ring);
    staging.stage_ids(first, end);
  }
  return nb::make_tuple(nb::none());
}

inline nb::object take_staged(HeldStaging& self) {
  const i64 dims[] = {std::ssize(self.staged), i64(self.row_bytes)};
  const nb::object dtype = nb::module_::import_("numpy").attr("dtype");
  i64 *slots, *stamps;
  char* rows;
  const DType whole{kInt64, dtype("int64")};
  nb::object taken = nb::make_tuple(make_array(false, whole, {dims, 1}, {}, slots),
                                    make_array(false, whole, {dims, 1}, {}, stamps),
                                    make_array(false, {kBoolean, dtype("uint8")}, dims, {}, rows));
  for (const Seen& row : self.staged) *slots++ = row.slot, *stamps++ = row.stamp;
  std::ranges::copy(self.rows, rows);
  self.staged = std::vector<Seen>(), self.rows = std::vector<char>();  // Frees them.
  return taken;
}

inline void bind_staging(nb::module_& module) {
  nb::class_<HeldStaging>(module, "Staging")
      .def(nb::init<nb::handle>())
      .def_prop_rw(
          "references", [](const HeldStaging& self) { return self.references; },
          [](HeldStaging& self, std::vector<size_t> places) { self.references = places; })
      .def("take", &take_staged);
}

}  // namespace rb

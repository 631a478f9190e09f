// A plain write as one call, from the user's tree to its slots.
#pragma once

#include "python/structure.h"
#include "python/write_calls.h"

namespace rb {

struct Appender {
  // None unless the rows are stored. The table's own `write` then waits, converts or refuses.
  nb::object append(nb::handle tree, nb::handle tensordict) const {
    static const nb::handle kernel_name = interned("_kernel"), writer_name = interned("_writer"),
                            streams_name = interned("streams");
    const nb::object leaves = structure.flatten(tree, tensordict);
    if (leaves.is_none()) return leaves;
    // Closing a table replaces its kernel, and each thread has streams of its own.
    const nb::object kernel = table.attr(kernel_name);
    const nb::object streams = linked ? table.attr(writer_name).attr(streams_name) : nb::none();
    const nb::object result =
        calls::write(nb::cast<Kernel&>(kernel), nb::borrow<nb::list>(leaves), env_axis, step_axis,
                     false, nb::cast<Streams*>(streams), nullptr, nb::none(), nb::none(),
                     !nb::len(unthrottled), false, as_torch);
    if (Py_TYPE(result.ptr()) != written_type) return nb::none();
    return nb::borrow(PyTuple_GET_ITEM(result.ptr(), 0));
  }

  Structure structure;
  nb::object table, unthrottled;
  bool env_axis, step_axis, linked, as_torch;
};

inline void bind_appender(nb::module_& module) {
  nb::class_<Appender>(module, "Appender")
      .def(nb::init<Structure, nb::object, nb::object, bool, bool, bool, bool>())
      .def("append", &Appender::append, nb::arg().none(), nb::arg().none());
}

}  // namespace rb

// The rows as one read sees them, where that is not as they are stored.
#pragma once

#include "python/kernel.h"

namespace rb {

// A window may give a field twice, or with an axis of steps. A mirror's read has references in
// place of some, and any read of a heap has an arena for its values.
struct ReadView {
  ReadView(const Kernel& kernel, const WindowSpec& spec)
      : ring(kernel.ring), columns(kernel.columns) {
    if (ring.heap) arena = nb::type<Arena>()();
    for (Field& field : ring.fields) field.arena = arena ? nb::inst_ptr<Arena>(arena) : nullptr;
    for (const size_t place : spec.aliases) {
      ring.fields.push_back(Field(ring.fields[place]));
      columns.push_back(kernel.columns[place]);
    }
  }

  [[nodiscard]] bool refer(const Kernel& kernel, Staging& staging) {
    if (!staging.suits(ring)) return false;
    staging.begin(kernel.ring);
    for (const size_t place : staging.references) {
      staging.refer(ring.fields[place]);
      columns[place] = {kernel.int64, {}};
    }
    return true;
  }

  void add_steps(const WindowSpec& spec) {
    for (size_t i = 0; i < spec.repeats.size(); ++i) {
      if (spec.repeats[i]) columns[i].shape.insert(columns[i].shape.begin(), spec.repeats[i]);
    }
  }

  Ring ring;
  std::vector<Column> columns;
  nb::object arena;
};

// For a read with no window: null unless it needs one.
inline std::unique_ptr<ReadView> view_of_rows(const Kernel& kernel) {
  return kernel.ring.heap ? std::make_unique<ReadView>(kernel, WindowSpec()) : nullptr;
}

}  // namespace rb

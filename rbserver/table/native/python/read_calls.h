// Python's calls that read rows: each checks its arguments, and makes the arrays that it fills.
#pragma once

#include "kernel.h"
#include "outputs.h"
#include "samplers.h"

namespace rb::calls {

inline std::unique_lock<Reader::Mutex> lock_with_gil(Reader& reader) {
  LongWork work(0);
  return reader.lock([&] { work.begin(); });
}

// `labelled` outputs have slots and row ids after the fields.
inline Outputs make_outputs(Kernel& self, const Places& places, Shape lead, bool labelled,
                            bool as_torch, const Offer& out = {}) {
  Outputs outputs(self.ring, self.columns, places, lead, as_torch, out);
  outputs.batch.from_disk = self.on_disk && self.coldness.cold();
  if (labelled) {
    outputs.add(self.int64, lead, outputs.batch.slots);
    outputs.add(self.int64, lead, outputs.batch.ids);
  }
  return outputs;
}

inline bool pass_is_over(Kernel& self, Reader& reader) {
  const auto lock = lock_with_gil(reader);
  return reader.pass.over(self.ring, reader.world_size);
}

inline nb::object take(Kernel& self, const Reader& reader, const Places& places, i64 count,
                       bool want_info, bool as_torch, const Offer& out) {
  if (count > self.queue()->limit) return fail(kTooLarge);
  Outputs outputs = make_outputs(self, places, {&count, 1}, want_info, as_torch, out);
  outputs.batch.threads = reader.threads;
  Status status;
  {
    const LongWork work(count * outputs.row_cost());
    status = dequeue(self.ring, *self.queue(), self.patience, outputs.batch, count);
  }
  if (status) return fail(status);
  meter::rows(self.ring, kReaders, count);
  return outputs.arrays;
}

// The fields go into the arrays of `given`, which is None or an Offer.
// Returns the fields at `wanted`, then with `want_info`: slots, row ids, weights (if
// prioritized), and the window's own (mask and anchor ids, discounts, or which are relabelled).
// With `one_pass`, the rows filled come last, or the list is empty if the pass was over.
inline nb::object sample(Kernel& self, Reader& reader, nb::handle wanted, i64 count, double beta,
                         bool one_pass, bool paced, bool want_info, bool as_torch,
                         nb::handle given) {
  if (const Status status = self.ready()) return fail(status);
  const bool prioritized = reader.kind == Reader::kPrioritized;
  Places places;
  if (count < 1 || (prioritized && !self.tree()) || !reader.window.suits(self.ring) ||
      !places.read(wanted, self.columns.size())) {
    return fail(kMismatch);
  }
  const WindowSpec& window = reader.window;
  const bool slices = window.kind == WindowSpec::kSlice;
  const i64 dims[] = {count, static_cast<i64>(window.length)};
  const Shape each_row(dims, slices ? 2 : 1), each_draw(dims, 1);
  Offer out;
  if (!out.read(given, self.columns, places, each_row, as_torch)) return fail(kMismatch);
  if (self.queue()) return take(self, reader, places, count, want_info, as_torch, out);
  if (one_pass && pass_is_over(self, reader)) return nb::list();
  if (const Status status = flow::admit_sample(self.ring, paced)) return fail(status);

  Outputs outputs = make_outputs(self, places, each_row, want_info, as_torch, out);
  outputs.batch.threads = reader.threads;
  if (want_info && prioritized) outputs.add(self.float32, each_draw, outputs.batch.masses);
  if (want_info && slices) {
    outputs.add(self.boolean, each_row, outputs.batch.mask);
    outputs.add(self.int64, each_draw, outputs.batch.anchor_ids);
  }
  if (want_info && window.kind == WindowSpec::kNStep) {
    outputs.add(self.float32, each_draw, outputs.batch.discounts);
  }
  const bool hindsight = window.kind == WindowSpec::kHindsight;  // An episode may be long.
  if (want_info && hindsight) outputs.add(self.boolean, each_draw, outputs.batch.relabelled);

  Request request{static_cast<size_t>(count), one_pass, {}};
  const size_t rows_each = slices ? window.length : 1;
  Status status;
  {
    LongWork work(outputs.batch.from_disk || hindsight ? SIZE_MAX
                                                       : count * rows_each * outputs.row_cost());
    const i64 disk_reads = self.on_disk ? os::disk_reads() : 0;
    request.before_long_work = [&work] { work.begin(); };
    request.go_on = [&work] { work.go_on(); };
    status = sample_rows(self.ring, prioritized ? self.tree() : nullptr, reader, outputs.batch,
                         request, beta);
    if (self.on_disk) self.coldness.note(os::disk_reads() != disk_reads);
    if (!status) flow::count_sample(self.ring, request.filled * rows_each, paced);
  }
  if (status) return fail(status);
  meter::rows(self.ring, kReaders, request.filled * rows_each);
  if (one_pass) outputs.arrays.append(request.filled);
  return outputs.arrays;
}

// Returns the fields of the rows in `slots`, or (status, the slot that holds no whole row).
inline nb::object read(Kernel& self, nb::handle slots, bool as_torch) {
  if (const Status status = self.ready()) return fail(status);
  View view;
  if (!view_ids(slots, view) || view.ndim > 2) return fail(kMismatch);
  meter::call(self.ring);
  std::vector<Draw> draws(view.elements);
  for (size_t i = 0; i < draws.size(); ++i) {
    draws[i].slot = reinterpret_cast<const i64*>(view.data)[i];
    if (draws[i].slot >= self.ring.capacity) return fail(kMismatch);
  }
  Outputs outputs =
      make_outputs(self, Places::all(self.columns.size()), view.shape(), false, as_torch);
  size_t whole;
  {
    LongWork work(draws.size() * self.row_cost());
    whole = read_slots(self.ring, draws, outputs.batch, [&] { work.go_on(); });
  }
  if (whole == draws.size()) return outputs.arrays;
  const u64 slot = draws[whole].slot;
  Seen seen;
  const bool busy = self.ring.being_written(slot) || self.ring.see(slot, self.ring.oldest(), seen);
  return nb::make_tuple(fail(busy ? kContended : kNoSuchRow), slot);
}

// Returns the fields, the slot and the row id of the newest row, or None.
inline nb::object latest(Kernel& self, i64 newer_than, bool as_torch) {
  if (const Status status = self.ready()) return fail(status);
  meter::call(self.ring);
  if (self.ring.head() - 1 <= newer_than) return nb::none();
  Outputs outputs = make_outputs(self, Places::all(self.columns.size()), {}, true, as_torch);
  bool found;
  {
    const LongWork work(self.row_cost());
    found = read_latest(self.ring, newer_than, outputs.batch);
  }
  return found ? nb::object(outputs.arrays) : nb::none();
}

}  // namespace rb::calls

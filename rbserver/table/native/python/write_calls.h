// Python's calls that change rows: each checks its arguments, and then does the work.
#pragma once

#include <functional>
#include <numeric>

#include "core/update.h"
#include "python/kernel.h"
#include "python/outputs.h"

namespace rb::calls {

// A receipt, in the table's files or else in private memory.
class HeldReceipt {
 public:
  HeldReceipt() : own_(std::make_unique<Receipt>()), receipt(*own_), number(0) {}
  HeldReceipt(nb::handle memory, u64 index)
      : memory_(std::in_place, memory, sizeof(Receipt), alignof(Receipt)),
        receipt(*reinterpret_cast<Receipt*>(memory_->data())),
        number(index % kMaxReceipts + 1) {}

 private:
  std::unique_ptr<Receipt> own_;
  std::optional<Memory> memory_;

 public:
  Receipt& receipt;
  const u64 number;
};

struct Priorities {
  std::vector<double> values;
  std::vector<float> masses;
};

// Takes one number, or numbers of shape `shape`, with or without a last axis of one.
inline Status read_priorities(Kernel& self, nb::handle priority, Shape shape, Priorities& out) {
  View view;
  Converter converter;
  if (!self.tree() || !converter.view_listed(priority, view)) return kMismatch;
  if (view.ndim == std::ssize(shape) + 1 && view.shape().back() == 1) --view.ndim;
  if (view.ndim && !std::ranges::equal(view.shape(), shape)) return kMismatch;
  const size_t count = std::reduce(shape.begin(), shape.end(), i64{1}, std::multiplies{});
  const cast::Real* real = cast::find(view.type);
  out.values.resize(count);
  out.masses.resize(count);
  if (!count) return kOk;
  if (!real || !converter.bring_to(view.type, view) ||
      !real->widen(view.data, view.elements, out.values.data())) {
    return kMismatch;
  }
  if (view.elements < count) {
    if (!self.tree()->masses_of({out.values.data(), 1}, out.masses.data())) return kBadPriority;
    std::ranges::fill(out.values, out.values[0]);
    std::ranges::fill(out.masses, out.masses[0]);
    return kOk;
  }
  return self.tree()->masses_of(out.values, out.masses.data()) ? kOk : kBadPriority;
}

// Refuses a slot or a row id that the table has never filled. Among ids, kNoRow is padding.
inline Status read_targets(Kernel& self, const View& view, bool by_slot, std::vector<i64>& out) {
  const i64* first = reinterpret_cast<const i64*>(view.data);
  out.assign(first, first + view.elements);
  const u64 limit =
      by_slot ? self.ring.length() : self.ring.control->cursor.load(kRelaxed) & kIdMask;
  for (const i64 target : out) {
    if (static_cast<u64>(target) >= limit && (by_slot || target != kNoRow)) return kNoSuchRow;
  }
  return kOk;
}

// The leaves' batch axes are [env] if `env_axis`, then [step] if `step_axis`.
inline nb::object write(Kernel& self, const nb::list& leaves, bool env_axis, bool step_axis,
                        bool raw_bits, Streams* streams, HeldReceipt* receipt, nb::handle env_ids,
                        nb::handle priority, bool paced, bool want_ids, bool as_torch) {
  if (const Status status = self.ready()) return fail(status);
  Inputs inputs;
  if (((self.queue() || self.board) && !receipt) || (self.keeper && streams))
    return fail(kMismatch);
  if (!inputs.match(self.columns, leaves, env_axis + step_axis, raw_bits)) return fail(kMismatch);
  const Shape lead = inputs.lead();
  const size_t envs = env_axis ? lead.front() : 1, steps = step_axis ? lead.back() : 1;

  Priorities priorities;
  if (!priority.is_none()) {
    if (const Status status = read_priorities(self, priority, lead, priorities))
      return fail(status);
  }
  std::vector<Stream*> selected;
  if (streams && envs && steps) {
    View ids;
    Converter listed;
    ids.data = nullptr;
    if (!env_ids.is_none()) {
      const bool viewed =
          view_ids(env_ids, ids) ||
          (PyList_Check(env_ids.ptr()) && listed.view_listed(env_ids, ids) && ids.type == kInt64);
      if (!viewed || ids.elements != envs) return fail(kMismatch);
    }
    if (!streams->select(reinterpret_cast<i64*>(ids.data), envs, selected))
      return fail(kBadStreams);
  }
  const bool begun = receipt && receipt->receipt.begun();
  if (const Status status = begun ? kOk : flow::admit_write(self.ring, paced)) return fail(status);
  const size_t values =
      self.ring.heap ? heap_bytes(self.ring.fields, inputs.pointers(), 0, envs * steps) : 0;
  if (self.ring.backing && !self.is_backed_for(envs * steps, envs * steps, values))
    return fail(kUnbacked);

  Write write{inputs.pointers(),
              envs,
              steps,
              selected.empty() ? nullptr : selected.data(),
              priorities.masses.empty() ? nullptr : priorities.masses.data(),
              paced,
              receipt ? &receipt->receipt : nullptr,
              receipt ? receipt->number : 0,
              nullptr,
              nullptr};
  const nb::object slots = make_array(as_torch, self.int64, lead, {}, write.slots);
  const nb::object ids =
      want_ids ? make_array(as_torch, self.int64, lead, {}, write.ids) : nb::none();
  Status status;
  {
    const bool scans = self.keeper && self.keeper->must_list();
    const LongWork work(envs * steps * self.row_cost() + values + scans * self.ring.capacity * 64);
    status = self.queue()  ? enqueue(self.ring, *self.queue(), write)
             : self.board  ? post_rows(*self.board, write)
             : self.keeper ? self.keeper->write(write)
                           : write_rows(self.ring, self.tree(), write);
  }
  if (status) return fail(status);
  meter::rows(self.ring, kWriters, envs * steps);
  if (write.masses) self.tree()->note_priority(std::ranges::max(priorities.values));
  if (write.streams && env_ids.is_none()) streams->unnamed_envs = envs;
  return named(written_type, slots, ids);
}

inline int update_priority(Kernel& self, nb::handle targets, bool by_slot, nb::handle priority) {
  if (const Status status = self.ready()) return status;
  View view;
  Priorities priorities;
  if (!view_ids(targets, view)) return kMismatch;
  if (const Status status = read_priorities(self, priority, view.shape(), priorities))
    return status;
  std::vector<i64> copied;
  if (const Status status = read_targets(self, view, by_slot, copied)) return status;
  meter::call(self.ring);
  const LongWork work(copied.size() * 64);
  update_masses(self.ring, *self.tree(), copied, by_slot, priorities.masses.data(),
                priorities.values.data());
  return kOk;
}

// The leaves are for the fields at `wanted`, and lead with the shape of `targets`.
inline int update(Kernel& self, nb::handle targets, bool by_slot, nb::handle wanted,
                  const nb::list& leaves, bool raw_bits) {
  if (const Status status = self.ready()) return status;
  View view;
  Places places;
  if (self.queue() || self.board || !view_ids(targets, view) ||
      !places.read(wanted, self.columns.size()))
    return kMismatch;
  std::vector<Column> columns;
  std::vector<Field> fields;
  size_t bytes = sizeof(Slot);
  bool rescores = false;
  for (size_t i = 0; i < places.size(); ++i) {
    rescores |= self.keeper && self.keeper->is_scored() && self.keeper->place == places[i];
    columns.push_back(self.columns[places[i]]);
    const Field& field = fields.emplace_back(self.ring.fields[places[i]]);
    if (field.frames || field.shared) return kMismatch;
    bytes += fields.back().bytes;
  }
  Inputs inputs;
  if (!inputs.match(columns, leaves, view.ndim, raw_bits) ||
      !std::ranges::equal(inputs.lead(), view.shape())) {
    return kMismatch;
  }
  std::vector<i64> copied;
  if (const Status status = read_targets(self, view, by_slot, copied)) return status;
  meter::call(self.ring);
  const size_t values = heap_bytes(fields, inputs.pointers(), 0, copied.size());
  if (values && self.ring.backing && !self.is_backed_for(0, 0, values)) return kUnbacked;
  const LongWork work(copied.size() * bytes + values);
  if (rescores) self.ring.control->rescored.fetch_add(1);  // At both ends, in case it dies.
  const Status status = update_rows(self.ring, {copied, by_slot, fields, inputs.pointers()});
  if (rescores) self.ring.control->rescored.fetch_add(1);
  return status;
}

// Removes the rows that match `where`, or if that is None, those of `targets`. Returns (how many,).
inline nb::object remove(Kernel& self, nb::handle targets, bool by_slot, nb::handle where) {
  if (const Status status = self.ready()) return fail(status);
  const Ring& ring = self.ring;
  View view;
  Filter filter;
  std::vector<i64> copied;
  if (!(where.is_none() ? view_ids(targets, view) : self.read_filter(where, filter)))
    return fail(kMismatch);
  if (const Status status = where.is_none() ? read_targets(self, view, by_slot, copied) : kOk)
    return fail(status);
  meter::call(ring);
  i64 count = 0;
  {
    const LongWork work;
    ring.control->update_count.fetch_add(1);  // At both ends, as in an update.
    const Remover remover(ring, self.tree(), self.queue(), self.by_age());
    for (const i64 target : copied) {
      const auto is_target = [&](const Seen& row) { return by_slot || row.id == target; };
      count += target != kNoRow && remover.remove(ring.slot_of(target), is_target);
    }
    const u64 slots = where.is_none() ? 0 : self.queue() ? ring.capacity : ring.length();
    for (u64 slot = 0; slot < slots; ++slot) {
      count += remover.remove(slot, [&](const Seen&) { return filter.matches(ring.row(slot)); });
    }
    ring.control->update_count.fetch_add(1);
    flow::wake(ring.control->futexes[kWriters]);
  }
  return nb::make_tuple(count);
}

// Ends the streams of the envs `env_ids`, or all of them if that is None.
inline int cut(Kernel& self, Streams& streams, nb::handle env_ids) {
  if (const Status status = self.ready()) return status;
  if (env_ids.is_none()) return streams.cut_all(self.ring), kOk;
  View ids;
  if (!view_ids(env_ids, ids)) return kMismatch;
  for (size_t i = 0; i < ids.elements; ++i)
    streams.cut(self.ring, reinterpret_cast<i64*>(ids.data)[i]);
  return kOk;
}

}  // namespace rb::calls

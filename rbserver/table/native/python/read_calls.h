// Python's calls that read rows: each checks its arguments, and makes the arrays that it fills.
#pragma once

#include "pick/lookup.h"
#include "python/kernel.h"
#include "python/outputs.h"
#include "python/reader.h"
#include "python/view.h"

namespace rb::calls {

// `labelled` outputs have slots and row ids in their info.
inline Outputs make_outputs(Kernel& self, const Places& places, Shape lead, bool labelled,
                            bool as_torch, const Offer& out = {}, const ReadView* view = nullptr) {
  Outputs outputs(view ? view->ring : self.ring, view ? view->columns : self.columns, places, lead,
                  as_torch, out, view ? nb::handle(view->arena) : nb::handle());
  outputs.batch.from_disk = self.on_disk && self.coldness.cold();
  if (labelled) {
    outputs.add("index", self.int64, lead, outputs.batch.slots);
    outputs.add("row_id", self.int64, lead, outputs.batch.ids);
  }
  return outputs;
}

inline nb::object take(Kernel& self, const Reader& reader, const Places& places, i64 count,
                       bool want_info, bool as_torch, const Offer& out, const ReadView* view) {
  if (count > self.queue()->limit) return fail(kTooLarge);
  Outputs outputs = make_outputs(self, places, {&count, 1}, want_info, as_torch, out, view);
  outputs.batch.threads = view ? 1 : reader.threads.load();
  Status status;
  {
    const LongWork work(count * outputs.row_cost());
    status = dequeue(outputs.ring, *self.queue(), self.patience, outputs.batch, count);
  }
  if (status) return fail(status);
  meter::rows(self.ring, kReaders, count);
  return outputs.result(count);
}

struct SampleArgs {
  i64 count;
  double beta;
  bool one_pass, paced, want_info, as_torch;
};

template <class Window, class Kind>
nb::object sample_with(Kernel& self, Reader& reader, Kind& sampler,
                       const typename Window::Spec& spec, nb::handle wanted, const SampleArgs& args,
                       nb::handle given, const Filter* filter) {
  using Spec = typename Window::Spec;
  const auto [count, beta, one_pass, paced, want_info, as_torch] = args;
  if ((Kind::kByMass && !self.tree()) || !spec.suits(self.ring)) return fail(kMismatch);
  const i64 dims[] = {count, static_cast<i64>(spec.length)};
  const bool joined = Spec::kStepAxis && reader.joins_steps;
  i64 steps = 0;
  if (joined && __builtin_mul_overflow(dims[0], dims[1], &steps)) return fail(kMismatch);
  const Shape each_step = joined ? Shape(&steps, 1) : Shape(dims, 1 + Spec::kStepAxis);
  const Shape each_draw(dims, 1);
  std::unique_ptr<ReadView> view;
  const bool is_rearranged = reader.staging || spec.aliases.size() || spec.repeats.size();
  if (is_rearranged || self.ring.heap) [[unlikely]] {
    view = std::make_unique<ReadView>(self, spec);
    if (reader.staging && !view->refer(self, nb::cast<HeldStaging&>(reader.staging)))
      return fail(kMismatch);
    view->add_steps(spec);
  }
  const std::vector<Column>& columns = view ? view->columns : self.columns;
  Places places;
  Offer out;
  if (!places.read(wanted, columns.size()) ||
      !out.read(given, columns, places, each_step, as_torch))
    return fail(kMismatch);
  if (self.queue() && (is_rearranged || filter)) return fail(kMismatch);
  if (self.queue()) return take(self, reader, places, count, want_info, as_torch, out, view.get());
  if (one_pass && (reader.lock_with_gil() && sampler.pass_is_over(self.ring, reader.pass))) {
    return named(sampled_type, nb::list(), nb::dict(), nb::int_(0));
  }
  if (const Status status = flow::admit_sample(self.ring, paced)) return fail(status);

  Outputs outputs = make_outputs(self, places, each_step, want_info, as_torch, out, view.get());
  Batch& batch = outputs.batch;
  batch.threads = reader.staging || self.ring.heap ? 1 : reader.threads.load();
  batch.in_order = self.by_age(), batch.filter = filter, batch.repeats = spec.repeats;
  if (spec.repeats.size()) {
    batch.has_every_field = false, batch.row_bytes = 0;
    for (size_t i = 0; i < places.size(); ++i) batch.row_bytes += columns[places[i]].bytes();
  }
  if (want_info) {
    if (Kind::kByMass) outputs.add("priority_weight", self.float32, each_draw, batch.masses);
    Batch::Info* next = batch.infos;
    spec.describe_info([&]<class T>(const char* name, T, InfoShape shape, i64 width) {
      const DType& dtype = sizeof(T) == 1   ? self.boolean
                           : sizeof(T) == 4 ? self.float32
                                            : self.int64;
      const i64 wide[] = {count, width};
      next->item_bytes = sizeof(T) * std::max<i64>(width, 1);
      outputs.add(name, dtype,
                  width                ? wide
                  : shape == kEachStep ? each_step
                                       : each_draw,
                  next++->data);
    });
  }

  const size_t rows_each = Spec::kStepAxis ? spec.length : 1;
  size_t filled;
  Status status;
  {
    LongWork work(batch.from_disk || spec.walks_far || reader.staging
                      ? SIZE_MAX
                      : count * (rows_each * outputs.row_cost() +
                                 (spec.length - rows_each + spec.behind) * 64));
    const i64 disk_reads = self.on_disk ? os::disk_reads() : 0;
    Call call{outputs.ring,
              Kind::kByMass ? self.tree() : nullptr,
              reader,
              size_t(count),
              one_pass,
              beta,
              [&work] { work.begin(); },
              [&work] { work.go_on(); }};
    status = sample_rows<Window>(call, sampler, spec, batch);
    filled = call.filled;
    if (self.on_disk) self.coldness.note(os::disk_reads() != disk_reads);
    if (!status) flow::count_sample(self.ring, filled * rows_each, paced);
  }
  if (status) return fail(status);
  meter::rows(self.ring, kReaders, filled * rows_each);
  return outputs.result(filled);
}

// The fields at `wanted` go into the arrays of `given`, which is None or an Offer. With `one_pass`,
// only the result's first `rows` are filled.
inline nb::object sample(Kernel& self, Reader& reader, nb::handle wanted, i64 count, double beta,
                         bool one_pass, bool paced, bool want_info, bool as_torch, nb::handle given,
                         nb::handle where) {
  if (const Status status = self.ready()) return fail(status);
  Filter filter;
  if (count < 1 || self.board || !(where.is_none() || self.read_filter(where, filter)))
    return fail(kMismatch);
  const SampleArgs args{count, beta, one_pass, paced, want_info, as_torch};
  const auto with = [&]<class Window>(auto& sampler, const Planned<Window>& window) {
    return sample_with<Window>(self, reader, sampler, window.spec, wanted, args, given,
                               where.is_none() ? nullptr : &filter);
  };
  return std::visit(with, reader.sampler, reader.window);
}

// The fields at `wanted` of the rows with these ids, and "valid".
inline nb::object get(Kernel& self, nb::handle ids, nb::handle wanted, bool as_torch) {
  if (const Status status = self.ready()) return fail(status);
  View view;
  Places places;
  if (!view_ids(ids, view) || view.ndim > 2 || !places.read(wanted, self.columns.size()))
    return fail(kMismatch);
  meter::call(self.ring);
  const i64* first = reinterpret_cast<const i64*>(view.data);
  const std::vector<i64> copied(first, first + view.elements);
  std::vector<i64> slots(copied.size()), found(copied.size());
  const auto rows = view_of_rows(self);
  Outputs outputs = make_outputs(self, places, view.shape(), false, as_torch, {}, rows.get());
  outputs.batch.slots = slots.data(), outputs.batch.ids = found.data();
  bool* valid;
  outputs.add("valid", self.boolean, view.shape(), valid);
  {
    LongWork work(copied.size() * outputs.row_cost());
    read_ids(outputs.ring, copied, outputs.batch, valid, [&] { work.go_on(); });
  }
  return outputs.result(copied.size());
}

// Returns (the share of the newest `last` rows, or of all the mass, that matches,). It is exact for
// a few rows, and otherwise never quite 0.
inline nb::object match_rate(Kernel& self, nb::handle where, bool by_mass, u64 last, u64 seed) {
  constexpr u64 kProbes = 4096;
  if (const Status status = self.ready()) return fail(status);
  const Ring& ring = self.ring;
  Filter filter;
  if (!self.read_filter(where, filter) || (by_mass && !self.tree())) return fail(kMismatch);
  const u64 length = ring.length(), rows = std::min(length, last), probes = std::min(rows, kProbes);
  const i64 first = rows < length ? ring.head() - rows : 0;
  Random random(seed, 0);
  double matching = rows > probes ? 0.5 : 0, all = 0;
  for (u64 i = 0; i < probes; ++i) {
    Draw draw{ring.slot_of(first + (rows > probes ? random.below(rows) : i)), 0};
    double point = by_mass ? random.fraction() * self.tree()->total() : 0, weight = 1;
    if (by_mass && rows > probes) self.tree()->descend({&point, 1}, &draw);
    if (by_mass && rows == probes) weight = leaf::mass(self.tree()->leaf_at(draw.slot));
    Seen row;
    all += weight;
    if (draw.slot < length && ring.see(draw.slot, ring.oldest(), row) &&
        filter.matches(ring.row(draw.slot)))
      matching += weight;
  }
  return nb::make_tuple(all > 0 ? matching / all : 0.0);
}

inline nb::object masses(Kernel& self, nb::handle targets, bool by_slot) {
  if (const Status status = self.ready()) return fail(status);
  View view;
  if (!self.tree() || !view_ids(targets, view)) return fail(kMismatch);
  float* out;
  nb::object result = make_array(false, self.float32, view.shape(), {}, out);
  for (const i64 target : std::span(reinterpret_cast<const i64*>(view.data), view.elements)) {
    *out++ = mass_of(self.ring, *self.tree(), target, by_slot);
  }
  return result;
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
  const auto rows = view_of_rows(self);
  Outputs outputs = make_outputs(self, Places::all(self.columns.size()), view.shape(), false,
                                 as_torch, {}, rows.get());
  size_t whole;
  {
    LongWork work(draws.size() * outputs.row_cost());
    whole = read_slots(outputs.ring, draws, outputs.batch, [&] { work.go_on(); });
  }
  if (whole == draws.size()) return outputs.arrays;
  const u64 slot = draws[whole].slot;
  Seen seen;
  const bool busy = self.ring.being_written(slot) || self.ring.see(slot, self.ring.oldest(), seen);
  return nb::make_tuple(fail(busy ? kContended : kNoSuchRow), slot);
}

// Returns the newest row, or None.
inline nb::object latest(Kernel& self, i64 newer_than, bool as_torch) {
  if (const Status status = self.ready()) return fail(status);
  meter::call(self.ring);
  if (self.ring.head() - 1 <= newer_than) return nb::none();
  const auto rows = view_of_rows(self);
  Outputs outputs =
      make_outputs(self, Places::all(self.columns.size()), {}, true, as_torch, {}, rows.get());
  bool found;
  {
    const LongWork work(outputs.row_cost());
    found = read_latest(outputs.ring, newer_than, outputs.batch);
  }
  return found ? outputs.result(1) : nb::none();
}

}  // namespace rb::calls

// One process's attachment to a table, as Python calls it. Calls that can fail return a Status,
// as a plain int, in place of their result.
#pragma once

#include <list>

#include "columns.h"
#include "gil.h"
#include "outputs.h"
#include "queueing.h"
#include "records.h"
#include "samplers.h"
#include "update.h"

namespace rb {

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

class Kernel {
 public:
  enum Kind { kReplay, kWaitingQueue, kDroppingQueue };

  Kernel(nb::handle control, nb::handle clients, u64 capacity, int kind) : kind_(kind) {
    if (capacity == 0 || capacity >> 41) throw nb::value_error("capacity out of range");
    ring.control = reinterpret_cast<Control*>(hold(control, sizeof(Control)));
    ring.clients = reinterpret_cast<Client*>(hold(clients, kMaxClients * sizeof(Client)));
    ring.capacity = capacity;
  }
  Kernel(const Kernel&) = delete;

  // `locks` owns the descriptors, and so outlives every call that could still hold a slot.
  void join(u64 number, int probe_fd, nb::object locks) {
    if (number >= kMaxClients) throw nb::value_error("client number out of range");
    if (left) return;
    locks_ = std::move(locks);
    ring.probe_fd = probe_fd;
    inherited_changes_ = ring.join(number);
    for (FrameRing& camera : frames_) camera.follow_join();
    joined = true;
    repair_inherited();
  }

  // A camera's memory, slots and bytes a frame; and for each of its fields: place, stack and outer.
  using Camera = std::tuple<nb::object, u64, size_t, std::vector<std::array<size_t, 3>>>;

  void map(nb::handle slots, nb::handle links, nb::handle tree, nb::handle verdicts, size_t stride,
           std::vector<Column> columns, const std::vector<Camera>& cameras, double alpha,
           double eps) {
    if (ring.slots) return;
    if (columns.empty()) throw nb::value_error("a row has no fields");
    std::vector<Field> fields;
    for (const Column& column : columns) {
      if (column.bytes() >> 56) throw nb::value_error("a field is too large");
      fields.push_back({0, column.bytes()});
    }
    std::list<FrameRing> frames;
    for (const auto& [memory, count, bytes, members] : cameras) {
      if (!count || !bytes || bytes > (u64{1} << 60) / count) throw nb::value_error("bad frames");
      frames.emplace_back(ring, hold(memory, FrameRing::bytes_for(count, bytes)), count, bytes);
      for (const auto& [place, stack, outer] : members) {
        Field& field = fields.at(place);
        if (field.bytes / bytes != stack || field.bytes % bytes || !outer || bytes % outer) {
          throw nb::value_error("a field is not a stack of its frames");
        }
        field.frames = &frames.back(), field.stack = stack, field.outer = outer;
      }
    }
    size_t row_bytes = 0, stored_bytes = 0, all_bytes;
    for (Field& field : fields) {
      field.offset = stored_bytes;
      stored_bytes += field.stored_bytes();
      row_bytes += field.bytes;
      if ((row_bytes | stored_bytes) >> 60) throw nb::value_error("a row is too large");
    }
    if (stride % 8 || stride < sizeof(Slot) + stored_bytes ||
        __builtin_mul_overflow(stride, ring.capacity, &all_bytes)) {
      throw nb::value_error("the rows do not fit their slots");
    }
    const nb::object dtype = nb::module_::import_("numpy").attr("dtype");
    DType int64{kInt64, dtype("int64")}, float32{kFloat32, dtype("float32")};
    DType boolean{kBoolean, dtype("bool")};
    if (ring.slots) return;  // Another thread may have run during the import.
    int64_ = int64, float32_ = float32, boolean_ = boolean;
    char* slot_memory = hold(slots, all_bytes);
    ring.links = reinterpret_cast<Links*>(hold(links, ring.capacity * sizeof(Links)));
    if (!tree.is_none())
      tree_.emplace(ring, hold(tree, Tree::bytes_for(ring.capacity)), alpha, eps);
    if (kind_ != kReplay) {
      queue_.emplace(ring, hold(verdicts, Queue::bytes_for(ring.capacity)),
                     kind_ == kDroppingQueue);
    }
    columns_ = std::move(columns);
    frames_ = std::move(frames);
    for (FrameRing& camera : frames_) camera.follow_join();
    ring.fields = std::move(fields);
    ring.stride = stride;
    ring.row_bytes = row_bytes;
    ring.slots = slot_memory;
    repair_inherited();
  }

  Status usable() const {
    if (left || ring.control->closed.load(kRelaxed)) return kClosed;
    return joined ? kOk : kForked;
  }

  // Until a queue's rows are mapped, its holes count too.
  u64 length() const {
    if (kind_ == kReplay) return std::clamp<i64>(ring.head() - ring.evicted(), 0, ring.length());
    const Queue::Span span = Queue::span(ring);
    return std::min<u64>(queue_ ? queue_->occupied(span) : span.cursor - span.tail, ring.capacity);
  }

  // The leaves' batch axes are [env] if `env_axis`, then [step] if `step_axis`. Returns
  // [slots] or, with `want_ids`, [slots, row ids].
  nb::object write(const nb::list& leaves, bool env_axis, bool step_axis, bool carriers,
                   Streams* streams, HeldReceipt* receipt, nb::handle env_ids, nb::handle priority,
                   bool paced, bool want_ids, bool as_torch) {
    if (const Status status = ready()) return fail(status);
    Inputs inputs;
    if (queue_ && !receipt) return fail(kMismatch);
    if (!inputs.match(columns_, leaves, env_axis + step_axis, carriers)) return fail(kMismatch);
    const Shape lead = inputs.lead();
    const size_t envs = env_axis ? lead.front() : 1, steps = step_axis ? lead.back() : 1;

    Priorities priorities;
    if (!priority.is_none()) {
      if (const Status status = read_priorities(priority, lead, priorities)) return fail(status);
    }
    std::vector<Stream*> selected;
    if (streams && envs && steps) {
      View ids;
      ids.data = nullptr;
      if (!env_ids.is_none() && !(view_ids(env_ids, ids) && ids.elements == envs)) {
        return fail(kMismatch);
      }
      if (!streams->select(reinterpret_cast<i64*>(ids.data), envs, selected))
        return fail(kBadStreams);
    }
    const bool begun = receipt && receipt->receipt.begun();
    if (const Status status = begun ? kOk : flow::admit_write(ring, paced)) return fail(status);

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
    nb::list result;
    result.append(make_array(as_torch, int64_, lead, {}, write.slots));
    if (want_ids) result.append(make_array(as_torch, int64_, lead, {}, write.ids));
    Status status;
    {
      const LongWork work(envs * steps * row_cost());
      status = queue_ ? enqueue(ring, *queue_, write) : write_rows(ring, tree(), write);
    }
    if (status) return fail(status);
    meter::rows(ring, kWriters, envs * steps);
    if (write.masses) tree_->note_priority(std::ranges::max(priorities.values));
    if (write.streams && env_ids.is_none()) streams->unnamed_envs = envs;
    return result;
  }

  // The fields go into those arrays of `out`, unless that is None, which fit exactly.
  // Returns the fields at `wanted`, then with `want_info`: slots, row ids, weights (if
  // prioritized), and the window's own (mask and anchor ids, discounts, or which are relabelled).
  // With `one_pass`, the rows filled come last, or the list is empty if the pass was over.
  nb::object sample(Reader& reader, nb::handle wanted, i64 count, double beta, bool one_pass,
                    bool paced, bool want_info, bool as_torch, nb::handle out) {
    if (const Status status = ready()) return fail(status);
    const bool prioritized = reader.kind == Reader::kPrioritized;
    Places places;
    if (count < 1 || (prioritized && !tree_) || !reader.window.suits(ring) ||
        !places.read(wanted, columns_.size())) {
      return fail(kMismatch);
    }
    if (queue_) return take(reader, places, count, want_info, as_torch, out);
    if (one_pass && reader.pass_is_over(ring)) return nb::list();
    if (const Status status = flow::admit_sample(ring, paced)) return fail(status);

    const WindowSpec& window = reader.window;
    const bool slices = window.kind == WindowSpec::kSlice;
    const i64 dims[] = {count, static_cast<i64>(window.length)};
    const Shape each_row(dims, slices ? 2 : 1), each_draw(dims, 1);
    Outputs outputs = make_outputs(places, each_row, want_info, as_torch, out);
    outputs.batch.threads = reader.threads;
    if (want_info && prioritized) outputs.add(float32_, each_draw, outputs.batch.masses);
    if (want_info && slices) {
      outputs.add(boolean_, each_row, outputs.batch.mask);
      outputs.add(int64_, each_draw, outputs.batch.anchor_ids);
    }
    if (want_info && window.kind == WindowSpec::kNStep) {
      outputs.add(float32_, each_draw, outputs.batch.discounts);
    }
    const bool hindsight = window.kind == WindowSpec::kHindsight;  // Episodes have no bound.
    if (want_info && hindsight) outputs.add(boolean_, each_draw, outputs.batch.relabelled);

    Request request{static_cast<size_t>(count), one_pass, {}};
    const size_t rows_each = slices ? window.length : 1;
    Status status;
    {
      LongWork work(outputs.batch.from_disk || hindsight ? SIZE_MAX
                                                         : count * rows_each * outputs.row_cost());
      const i64 disk_reads = on_disk ? os::disk_reads() : 0;
      request.before_long_work = [&work] { work.begin(); };
      status =
          sample_rows(ring, prioritized ? tree() : nullptr, reader, outputs.batch, request, beta);
      if (on_disk) coldness_.note(os::disk_reads() != disk_reads);
      if (!status) flow::count_sample(ring, request.filled * rows_each, paced);
    }
    if (status) return fail(status);
    meter::rows(ring, kReaders, request.filled * rows_each);
    if (one_pass) outputs.arrays.append(request.filled);
    return outputs.arrays;
  }

  // Returns the fields of the rows in `slots`, or (status, the slot that holds no whole row).
  nb::object read(nb::handle slots, bool as_torch) {
    if (const Status status = ready()) return fail(status);
    View view;
    if (!view_ids(slots, view) || view.ndim > 2) return fail(kMismatch);
    meter::call(ring);
    std::vector<Draw> draws(view.elements);
    for (size_t i = 0; i < draws.size(); ++i) {
      draws[i].slot = reinterpret_cast<const i64*>(view.data)[i];
      if (draws[i].slot >= ring.capacity) return fail(kMismatch);
    }
    Outputs outputs = make_outputs(every_field(), view.shape(), false, as_torch);
    size_t whole;
    {
      const LongWork work(draws.size() * row_cost());
      whole = read_slots(ring, draws, outputs.batch);
    }
    if (whole == draws.size()) return outputs.arrays;
    const u64 slot = draws[whole].slot;
    Seen seen;
    const bool busy = ring.being_written(slot) || ring.see(slot, ring.oldest(), seen);
    return nb::make_tuple(fail(busy ? kContended : kNoSuchRow), slot);
  }

  // Returns the fields, the slot and the row id of the newest row, or None.
  nb::object latest(i64 newer_than, bool as_torch) {
    if (const Status status = ready()) return fail(status);
    meter::call(ring);
    if (ring.head() - 1 <= newer_than) return nb::none();
    Outputs outputs = make_outputs(every_field(), {}, true, as_torch);
    bool found;
    {
      const LongWork work(row_cost());
      found = read_latest(ring, newer_than, outputs.batch);
    }
    return found ? nb::object(outputs.arrays) : nb::none();
  }

  int update_priority(nb::handle targets, bool by_slot, nb::handle priority) {
    if (const Status status = ready()) return status;
    View view;
    Priorities priorities;
    if (!view_ids(targets, view)) return kMismatch;
    if (const Status status = read_priorities(priority, view.shape(), priorities)) return status;
    std::vector<i64> copied;
    if (const Status status = read_targets(view, by_slot, copied)) return status;
    meter::call(ring);
    const LongWork work(copied.size() * 64);
    update_masses(ring, *tree_, copied, by_slot, priorities.masses.data(),
                  priorities.values.data());
    return kOk;
  }

  // The leaves are for the fields at `wanted`, and lead with the shape of `targets`.
  int update(nb::handle targets, bool by_slot, nb::handle wanted, const nb::list& leaves,
             bool carriers) {
    if (const Status status = ready()) return status;
    View view;
    Places places;
    if (queue_ || !view_ids(targets, view) || !places.read(wanted, columns_.size()))
      return kMismatch;
    std::vector<Column> columns;
    std::vector<Field> fields;
    size_t bytes = sizeof(Slot);
    for (size_t i = 0; i < places.size(); ++i) {
      columns.push_back(columns_[places[i]]);
      if (fields.emplace_back(ring.fields[places[i]]).frames) return kMismatch;
      bytes += fields.back().bytes;
    }
    Inputs inputs;
    if (!inputs.match(columns, leaves, view.ndim, carriers) ||
        !std::ranges::equal(inputs.lead(), view.shape())) {
      return kMismatch;
    }
    std::vector<i64> copied;
    if (const Status status = read_targets(view, by_slot, copied)) return status;
    meter::call(ring);
    const LongWork work(copied.size() * bytes);
    update_rows(ring, {copied, by_slot, fields, inputs.pointers()});
    return kOk;
  }

  // Returns (the new floor,).
  nb::object clear(i64 at_least, i64 reserved) {
    if (const Status status = usable()) return fail(status);
    i64 floor;
    {
      const LongWork work(tree_ ? ring.capacity * sizeof(u64) : 0);
      floor = clear_rows(ring, tree(), at_least & kIdMask, reserved & kIdMask);
    }
    return nb::make_tuple(floor);
  }

  // Fills `out` with the records of `count` slots, and returns (how many there were,).
  nb::object export_slots(u64 first, u64 count, nb::handle out) {
    if (const Status status = ready()) return fail(status);
    if (first > ring.capacity || count > ring.capacity - first) return fail(kMismatch);
    const Memory memory(out, count * (sizeof(Record) + ring.row_bytes), 1);
    size_t saved;
    {
      const LongWork work;
      saved = export_rows(ring, tree(), queue(), first, count, memory.data());
    }
    return nb::make_tuple(saved);
  }

  // Returns (the highest id written, plus one,), or (-1,) if other clients cut the load short.
  nb::object restore(const Translation& translation, nb::handle records, u32 count) {
    if (const Status status = ready()) return fail(status);
    bool fits = translation.offsets.size() == ring.fields.size() && count <= 1 << 20;
    for (size_t i = 0; fits && i < ring.fields.size(); ++i) {
      fits = translation.offsets[i] <= ring.row_bytes - ring.fields[i].bytes;
    }
    if (!fits) return fail(kMismatch);
    const Memory memory(records, count * (sizeof(Record) + ring.row_bytes), 1);
    i64 end_id;
    {
      const LongWork work;
      end_id = restore_rows(ring, tree(), queue(), translation, memory.data(), count);
    }
    return nb::make_tuple(end_id);
  }

  std::vector<u64> stuck_slots() const {
    if (ready()) return {};
    const LongWork work;
    return slots_of_stopped_writers(ring);
  }

  std::array<u64, 3> audit(bool repair) const {
    if (!ring.slots) return {};
    const LongWork work;
    return audit_slots(ring, tree(), repair);
  }

  // Ends the streams of the envs `env_ids`, or all of them if that is None.
  int cut(Streams& streams, nb::handle env_ids) {
    if (const Status status = ready()) return status;
    if (env_ids.is_none()) return streams.cut_all(ring), kOk;
    View ids;
    if (!view_ids(env_ids, ids)) return kMismatch;
    for (size_t i = 0; i < ids.elements; ++i)
      streams.cut(ring, reinterpret_cast<i64*>(ids.data)[i]);
    return kOk;
  }

  Status ready() const {
    const Status status = usable();
    return status || ring.slots ? status : kMismatch;
  }

  const Tree* tree() const { return tree_ ? &*tree_ : nullptr; }
  const Queue* queue() const { return queue_ ? &*queue_ : nullptr; }

  Ring ring;
  bool joined = false;
  bool on_disk = false;
  bool left = false;  // Closed by this process alone.

 private:
  struct Priorities {
    std::vector<double> values;
    std::vector<float> masses;
  };

  // `labelled` outputs have slots and row ids after the fields.
  Outputs make_outputs(const Places& places, Shape lead, bool labelled, bool as_torch,
                       nb::handle out = nb::none()) const {
    Outputs outputs(ring, columns_, places, lead, as_torch, out);
    outputs.batch.from_disk = on_disk && coldness_.cold();
    if (labelled) {
      outputs.add(int64_, lead, outputs.batch.slots);
      outputs.add(int64_, lead, outputs.batch.ids);
    }
    return outputs;
  }

  Places every_field() const { return Places::all(columns_.size()); }

  // Refuses a slot or a row id that the table has never filled. Among ids, kNoRow is padding.
  Status read_targets(const View& view, bool by_slot, std::vector<i64>& out) const {
    const i64* first = reinterpret_cast<const i64*>(view.data);
    out.assign(first, first + view.elements);
    const u64 limit = by_slot ? ring.length() : ring.control->cursor.load(kRelaxed) & kIdMask;
    for (const i64 target : out) {
      if (static_cast<u64>(target) >= limit && (by_slot || target != kNoRow)) return kNoSuchRow;
    }
    return kOk;
  }

  size_t row_cost() const { return sizeof(Slot) + ring.row_bytes; }

  static nb::object fail(Status status) { return nb::int_(static_cast<int>(status)); }

  nb::object take(const Reader& reader, const Places& places, i64 count, bool want_info,
                  bool as_torch, nb::handle out) {
    if (count > queue_->limit) return fail(kTooLarge);
    Outputs outputs = make_outputs(places, {&count, 1}, want_info, as_torch, out);
    outputs.batch.threads = reader.threads;
    Status status;
    {
      const LongWork work(count * outputs.row_cost());
      status = dequeue(ring, *queue_, patience_, outputs.batch, count);
    }
    if (status) return fail(status);
    meter::rows(ring, kReaders, count);
    return outputs.arrays;
  }

  char* hold(nb::handle source, size_t bytes) {
    return memory_.emplace_back(std::make_unique<Memory>(source, bytes))->data();
  }

  void repair_inherited() {
    if (!tree_ || !inherited_changes_) return;
    const u32 changes = std::exchange(inherited_changes_, 0);
    const LongWork work;
    tree_->repair_inherited(changes);
  }

  // Takes floats of shape `shape`, with or without a last axis of one.
  Status read_priorities(nb::handle priority, Shape shape, Priorities& out) const {
    View view;
    if (!tree_ || !view_array(priority, view)) return kMismatch;
    if (view.ndim == std::ssize(shape) + 1 && view.shape().back() == 1) --view.ndim;
    const bool wide = view.type == kFloat64;
    if ((!wide && view.type != kFloat32) || !std::ranges::equal(view.shape(), shape))
      return kMismatch;
    out.values.resize(view.elements);
    out.masses.resize(view.elements);
    for (size_t i = 0; i < view.elements; ++i) {
      float narrow;
      if (wide) {
        std::memcpy(&out.values[i], view.data + i * sizeof(double), sizeof(double));
      } else {
        std::memcpy(&narrow, view.data + i * sizeof narrow, sizeof narrow);
        out.values[i] = narrow;
      }
      if (std::isnan(out.masses[i] = tree_->mass_of(out.values[i]))) return kBadPriority;
    }
    return kOk;
  }

  nb::object locks_;
  std::vector<std::unique_ptr<Memory>> memory_;
  std::vector<Column> columns_;
  std::optional<Tree> tree_;
  const int kind_;
  std::optional<Queue> queue_;
  Patience patience_;
  std::list<FrameRing> frames_;
  Coldness coldness_;
  DType int64_, float32_, boolean_;
  u32 inherited_changes_ = 0;
};

}  // namespace rb

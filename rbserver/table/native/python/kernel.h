// One process's attachment to a table: its memory, and the views of it that the calls work on.
#pragma once

#include <nanobind/stl/tuple.h>

#include <list>

#include "core/keeping.h"
#include "core/queueing.h"
#include "core/removal.h"
#include "python/columns.h"
#include "python/gil.h"
#include "python/mapping.h"
#include "tasks/posting.h"
#include "window/fetching.h"

namespace rb {

// A call that can fail returns its Status, as a plain int, in place of its result.
inline nb::object fail(Status status) { return nb::int_(static_cast<int>(status)); }

class Kernel {
 public:
  enum Kind { kReplay, kWaitingQueue, kDroppingQueue, kKeeping, kTasks };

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
    if (keeper) keeper->after_fork();
    joined = true;
    repair_inherited();
  }

  // A camera's memory, slots and bytes a frame; and for each of its fields: place, stack and outer.
  using Camera = std::tuple<nb::object, u64, size_t, std::vector<std::array<size_t, 3>>>;

  // A heap's memory, bytes, shared values and block; and for each of its fields: place, the most
  // bytes of a value, and whether rows share them.
  using HeapArgs = std::tuple<nb::object, u64, u64, u64, std::vector<std::array<size_t, 3>>>;

  // Before `map`. `late` has each field's bit, or 0.
  void have_tasks(size_t count, u64 attempts, std::vector<u64> late) {
    if (!count || count > kMaxTasks) throw nb::value_error("too many tasks");
    if (!ring.slots) tasks_ = {count, attempts, std::move(late)};
  }

  // Before `map`. `file` owns the descriptor, which is -1 for private memory.
  void be_lazy(nb::handle data, int fd, nb::object file) {
    if (!ring.slots) lazy_ = {fd, hold(data, 0)}, file_ = std::move(file);
  }

  void map(nb::handle slots, nb::handle links, nb::handle tree, nb::handle verdicts, size_t stride,
           std::vector<Column> given, const std::vector<Camera>& cameras,
           const std::vector<HeapArgs>& heaps, double alpha, double eps, i64 score) {
    if (ring.slots) return;
    if (given.empty()) throw nb::value_error("a row has no fields");
    std::vector<Field> fields;
    for (const Column& column : given) {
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
    const bool has_tasks = kind_ == kTasks;
    if (has_tasks ? tasks_.late.size() != fields.size() || frames.size() || heaps.size() > 255
                  : heaps.size() > 1)
      throw nb::value_error("the fields do not suit this kind of table");
    std::list<Heap> values;
    for (const HeapArgs& heap : heaps) add_heap(values, heap, given, fields);
    for (size_t i = 0; has_tasks && i < fields.size(); ++i)
      fields[i].late = tasks_.late[i] % (1 << kMaxLateFields);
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
    const nb::object made[] = {dtype("int64"), dtype("float32"), dtype("bool")};
    if (ring.slots) return;  // Another thread may have run during the import.
    int64 = {kInt64, made[0]}, float32 = {kFloat32, made[1]}, boolean = {kBoolean, made[2]};
    char* slot_memory = hold(slots, all_bytes);
    ring.file = Mapping::file_behind(slots);
    ring.links = reinterpret_cast<Links*>(hold(links, ring.capacity * sizeof(Links)));
    if (!tree.is_none())
      tree_.emplace(ring, hold(tree, Tree::bytes_for(ring.capacity)), alpha, eps);
    if (is_queue()) {
      queue_.emplace(ring, hold(verdicts, Queue::bytes_for(ring.capacity)),
                     kind_ == kDroppingQueue);
    }
    if (has_tasks)
      board.emplace(ring, hold(verdicts, Board::bytes_for(ring.capacity, tasks_.count)),
                    tasks_.count, tasks_.attempts);
    columns = std::move(given);
    frames_ = std::move(frames);
    for (FrameRing& camera : frames_) camera.follow_join();
    heaps_ = std::move(values);
    ring.heap = heap_ = heaps_.empty() ? nullptr : &heaps_.front();
    ring.fields = std::move(fields);
    ring.stride = stride;
    ring.row_bytes = row_bytes;
    if (kind_ == kKeeping) {
      const std::optional<Number> number = number_at(score);
      if (!frames_.empty() || heap_ || (score >= 0 && !number)) throw nb::value_error("bad score");
      keeper.emplace(ring, this->tree(), number, score);
    }
    if (lazy_.start) back_lazily(slot_memory);
    ring.slots = slot_memory;
    repair_inherited();
  }

  Status usable() const {
    if (left || ring.control->closed.load(kRelaxed)) return kClosed;
    return joined ? kOk : kForked;
  }

  // Until a queue's rows are mapped, its holes count too.
  u64 length() const {
    if (kind_ == kTasks) return ring.slots ? board->length() : 0;
    if (!is_queue()) {
      const i64 rows = std::clamp<i64>(ring.head() - ring.evicted(), 0, ring.length());
      return std::max<i64>(rows - holes_in_length(ring, by_age()), 0);
    }
    const Queue::Span span = Queue::span(ring);
    return std::min<u64>(queue_ ? queue_->occupied(span) : span.cursor - span.tail, ring.capacity);
  }

  Status ready() const {
    const Status status = usable();
    return status || ring.slots ? status : kMismatch;
  }

  const Tree* tree() const { return tree_ ? &*tree_ : nullptr; }
  const Queue* queue() const { return queue_ ? &*queue_ : nullptr; }

  bool is_queue() const { return kind_ == kWaitingQueue || kind_ == kDroppingQueue; }
  bool by_age() const { return kind_ != kKeeping; }

  // Nothing, unless that field is one number that can be compared.
  std::optional<Number> number_at(u64 place) const {
    if (place >= columns.size() || !ring.fields[place].in_row()) return std::nullopt;
    const auto [code, bits, lanes] = columns[place].dtype.type;
    const Field& field = ring.fields[place];
    const bool is_float = code == kFloat32.code, is_signed = code == kInt64.code;
    const bool is_known = is_float ? bits >= 32 : is_signed || code == 1 || code == kBoolean.code;
    if (!is_known || field.bytes * 8 != bits) return std::nullopt;
    return Number{field.offset, field.bytes,
                  is_float    ? Number::kFloat
                  : is_signed ? Number::kSigned
                              : Number::kUnsigned};
  }

  // From a tuple of (place, lowest key, highest key).
  bool read_filter(nb::handle where, Filter& filter) const {
    if (!PyTuple_Check(where.ptr())) return false;
    for (const nb::handle item : where) {
      std::tuple<u64, u64, u64> range;
      if (!nb::try_cast(item, range)) return false;
      const std::optional<Number> number = number_at(get<0>(range));
      if (!number) return false;
      filter.ranges.push_back({*number, get<1>(range), get<2>(range)});
    }
    return filter.ranges.size();
  }

  // Whether a lazy table has memory for so many new slots, rows of frames, and bytes of values.
  bool is_backed_for(u64 slots, u64 rows, u64 bytes) {
    const i64 cursor = ring.control->cursor.load() & kIdMask;
    bool backed = ring.backing->has(std::max<i64>(cursor - ring.floor(), 0) + slots);
    for (FrameRing& camera : frames_) {
      u64 end = camera.ring().control->cursor.load() & kIdMask;
      for (const Field& field : ring.fields) end += (field.frames == &camera) * field.stack * rows;
      backed &= camera.ring().backing->has(end);
    }
    return (!heap_ || heap_->backing->has(heap_->cursor() + bytes)) && backed;
  }

  // For so many slots after a clear, and their share of the other rings, which do not start again.
  bool wants_room_to_load(u64 slots) {
    if (!ring.backing) return false;
    const auto has_share = [&](const Backing& backing, const Control& control, u64 units) {
      return backing.has((control.cursor.load() & kIdMask) + 1.0 * slots / ring.capacity * units);
    };
    bool backed = ring.backing->has(slots = std::min(slots, ring.capacity));
    for (FrameRing& camera : frames_)
      backed &= has_share(*camera.ring().backing, *camera.ring().control, camera.ring().capacity);
    if (heap_) backed &= has_share(*heap_->backing, heap_->control, heap_->shape.size);
    return !backed;
  }

  size_t row_cost() const { return sizeof(Slot) + ring.row_bytes; }

  Ring ring;
  std::vector<Column> columns;
  DType int64, float32, boolean;
  Patience patience;
  std::optional<Keeper> keeper;
  std::optional<Board> board;
  Coldness coldness;
  std::list<Backing> backings;
  bool joined = false;
  bool on_disk = false;
  bool left = false;  // Closed by this process alone.

 private:
  char* hold(nb::handle source, size_t bytes) {
    return memory_.emplace_back(std::make_unique<Memory>(source, bytes))->data();
  }

  void add_heap(std::list<Heap>& heaps, const HeapArgs& args, std::vector<Column>& given,
                std::vector<Field>& fields) {
    const auto& [memory, bytes, shared, block, members] = args;
    if ((bytes | shared | block) >> 56 || bool(block) != (kind_ == kTasks) ||
        (block && (shared || members.size() > 1)))
      throw nb::value_error("bad heap");
    const Heap::Shape shape(bytes, shared, block);
    const Heap& heap =
        heaps.emplace_back(ring, hold(memory, shape.index_bytes() + shape.size), shape);
    u64 row_bytes = 0;
    for (const auto& [place, most, is_shared] : members) {
      Field& field = fields.at(place);
      field.heap = &heap, field.heap_number = heaps.size() - 1;
      field.stack = field.bytes / sizeof(i64), field.shared = is_shared;
      field.most = given[place].most = most;
      if (given[place].dtype.type != kInt64 || field.frames || !most || most >> 32 ||
          field.stack >> 24 || (!is_shared && field.stack != 1) ||
          (row_bytes += field.stack * (kPrefix + most)) > bytes / 2) {
        throw nb::value_error("a field does not fit the heap");
      }
    }
  }

  void back_lazily(const char* slots) {
    const auto section = [&](const void* start, size_t bytes) {
      return Backing::Section{static_cast<const char*>(start) - lazy_.start, bytes};
    };
    const auto backing = [&](Control& control, u64 units, auto... sections) {
      return &backings.emplace_back(lazy_.fd, control.backed, units, std::vector{sections...});
    };
    ring.backing = backing(*ring.control, ring.capacity, section(slots, ring.stride),
                           section(ring.links, sizeof(Links)));
    for (FrameRing& camera : frames_) {
      Ring& own = camera.ring();
      own.backing = backing(*own.control, own.capacity, section(own.slots, own.stride));
    }
    if (heap_)
      heap_->backing = backing(heap_->control, heap_->shape.size, section(heap_->address(0), 1));
  }

  void repair_inherited() {
    if (!tree_ || !inherited_changes_) return;
    const u32 changes = std::exchange(inherited_changes_, 0);
    const LongWork work;
    tree_->repair_inherited(changes);
  }

  nb::object locks_, file_;
  struct {
    int fd;
    const char* start;
  } lazy_ = {};
  struct {
    size_t count;
    u64 attempts;
    std::vector<u64> late;
  } tasks_ = {};
  std::list<Heap> heaps_;  // With tasks, one for each field that needs one.
  Heap* heap_ = nullptr;
  std::vector<std::unique_ptr<Memory>> memory_;
  std::optional<Tree> tree_;
  const int kind_;
  std::optional<Queue> queue_;
  std::list<FrameRing> frames_;
  u32 inherited_changes_ = 0;
};

}  // namespace rb

// Reading many draws at once: asking the disk for all their pages, and copying on several threads.
#pragma once

#include "platform/thread_pool.h"
#include "window/base.h"

namespace rb {

// Asks for pages, joining ranges that touch. A hint costs a system call even for a cached page.
class PageHints {
 public:
  ~PageHints() { flush(); }

  void add(const void* start, size_t bytes) {
    const auto first = reinterpret_cast<uintptr_t>(start);
    if (first < first_ || first > end_ + 4096) flush(), first_ = first;
    end_ = std::max(end_, first + bytes);
  }

  void flush() {
    if (end_) os::will_need(first_, end_);
    end_ = 0;
  }

 private:
  uintptr_t first_ = 0, end_ = 0;
};

// Links and frame ids are followed unchecked: a wrong one only wastes a read.
template <class Spec>
void read_ahead(const Ring& ring, const WindowSpec& window, const Batch& batch,
                std::span<const Draw> draws) {
  PageHints hints;
  std::vector<u64> slots;
  for (const Draw& draw : draws) {
    if (Spec::kLinked) hints.add(&ring.links[draw.slot], sizeof(Links));
  }
  hints.flush();
  for (const Draw& draw : draws) {
    slots.push_back(draw.slot);
    for (size_t step = 1; step < std::min<u64>(window.length, ring.capacity); ++step) {
      const i64 next = ring.links[slots.back()].next.load(kRelaxed);
      if (next < 0 || !ring.is_backed(ring.slot_of(next))) break;
      slots.push_back(ring.slot_of(next));
    }
  }
  for (const u64 slot : slots) {
    hints.add(&ring.at(slot), batch.has_every_field ? ring.stride : sizeof(Slot));
    for (size_t i = 0; !batch.has_every_field && i < ring.fields.size(); ++i) {
      const Field& field = ring.fields[i];
      if (batch.columns[i]) hints.add(ring.row(slot) + field.offset, field.stored_bytes());
    }
  }
  hints.flush();
  for (const u64 slot : slots) {
    for (size_t i = 0; i < ring.fields.size(); ++i) {
      const auto hint = [&](const char* start, size_t bytes) { hints.add(start, bytes); };
      if (batch.columns[i]) each_part_elsewhere(ring.fields[i], ring.row(slot), hint);
    }
  }
}

// Tells whether a table in a file is being read from the disk, by this thread's own counts.
class Coldness {
 public:
  bool cold() const { return calls_left_.load(kRelaxed) > 0; }
  void note(bool read_disk) {
    if (read_disk || cold()) calls_left_.store(read_disk ? kCalls : calls_left_ - 1, kRelaxed);
  }

 private:
  static constexpr int kCalls = 4;
  atomic<int> calls_left_ = kCalls;
};

inline void move_row(const Ring& ring, const Batch& batch, size_t from, size_t to) {
  for (size_t i = 0; i < ring.fields.size(); ++i) {
    const size_t steps = i < batch.repeats.size() && batch.repeats[i] ? batch.repeats[i] : 1;
    const size_t bytes = ring.fields[i].bytes * steps;
    if (batch.columns[i])
      std::copy_n(batch.columns[i] + from * bytes, bytes, batch.columns[i] + to * bytes);
  }
  if (batch.ids) batch.slots[to] = batch.slots[from], batch.ids[to] = batch.ids[from];
  if (batch.masses) batch.masses[to] = batch.masses[from];
  for (const auto& [data, bytes] : batch.infos)
    std::copy_n(data + from * bytes, bytes, data + to * bytes);
}

// As `window.read`, with the same result. Each thread fills the places that its draws would have if
// all succeeded, and the rare gaps are closed afterwards. A slice shares out its own rows instead.
template <class Window>
size_t fetch(const Ring& ring, Window& window, std::span<Draw> draws, size_t place) {
  const Batch& batch = window.batch();
  if (batch.from_disk) read_ahead<typename Window::Spec>(ring, window.spec(), batch, draws);
  const size_t threads = threads_for(batch, draws.size());
  if (threads == 1 || Window::Spec::kStepAxis) return window.read(draws, place);

  const auto missing = [&](const Draw& draw) { return !window.present(draw); };
  draws = draws.first(std::remove_if(draws.begin(), draws.end(), missing) - draws.begin());
  const size_t each = std::clamp<size_t>(kTaskBytes / batch.row_bytes / kStreams * kStreams,
                                         batch.row_bytes > 1 << 20 ? 1 : kStreams, 256);
  const size_t tasks = (draws.size() + each - 1) / each;
  std::vector<Window> parts(tasks, window);
  for (Window& part : parts) part.forget_counts();
  std::vector<size_t> ends(tasks);
  ThreadPool::run(tasks, threads, [&](size_t task) {
    const size_t first = task * each;
    ends[task] =
        parts[task].read(draws.subspan(first, std::min(each, draws.size() - first)), place + first);
  });
  size_t filled = place;
  for (size_t task = 0; task < tasks; ++task) {
    window.absorb(parts[task]);
    for (size_t from = place + task * each; from < ends[task]; ++from, ++filled) {
      if (from != filled) move_row(ring, batch, from, filled);
    }
  }
  return filled;
}

}  // namespace rb

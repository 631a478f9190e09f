// What samplers have in common. A sampler derives from `Sampler`, and has a `kName`, the `Args`
// that Python makes it from, and `draw(call, window)`, which is written once for any window.
#pragma once

#include <functional>
#include <mutex>

#include "core/flow.h"
#include "core/random.h"
#include "window/fetching.h"

namespace rb {

// How far a handle has got through its passes.
struct Pass {
  u64 number = 0;
  u64 size = 0;  // The slots that it covers; 0 until it begins.
  u64 position = 0;
  i64 floor = 0;

  bool over(const Ring& ring, u64 world_size) const {
    return size && (position > size || size - position < world_size || floor != ring.floor() ||
                    size > ring.capacity);
  }
};

// One handle's progress through a table. Threads may share it.
struct Progress {
  u64 seed = 0;
  atomic<u64> calls = 0;
  atomic<u64> longest_run = 0;  // As of the last sample that found no slice.
  atomic<size_t> threads = 1;
  atomic<double> least_mass = 0;  // That the last importance weights were relative to.
  bool hasty = false;             // Give up, as kContended, where a call would begin to take long.
  Pass pass;
  Notes notes;

  // For `pass` and a sampler's own state, between this process's threads. Its holder may run a
  // signal handler, and so needs the GIL: `before_waiting` must let go of that.
  using Mutex = std::recursive_mutex;
  Mutex mutex;

  std::unique_lock<Mutex> lock(const auto& before_waiting) {
    std::unique_lock held(mutex, std::try_to_lock);
    if (!held) before_waiting(), held.lock();
    return held;
  }
};

// One sample.
struct Call {
  const Ring& ring;
  const Tree* tree;  // Only for a sampler that draws by mass.
  Progress& reader;
  size_t count;
  bool one_pass;  // Stop short when the pass ends, instead of running on into the next.
  double beta;
  std::function<void()> before_long_work;
  std::function<void()> go_on;  // As that, and it throws if a signal has ended the call.
  u64 number = 0;               // Among the reader's calls; it picks the random sequence.
  size_t filled = 0;            // Out.

  size_t left() const { return count - filled; }
};

struct Sampler {
  static constexpr bool kByMass = false;  // It needs the tree, and gives "priority_weight".

  bool pass_is_over(const Ring&, const Pass&) const { return false; }

  // Whether its draws depend on what it has learned in earlier calls.
  bool remembers() const { return false; }
  void forget(bool /* after_fork */) {}
};

constexpr size_t kDrawsAtOnce = 256;

// Why nothing could be drawn, given that no valid row was found.
inline Status explain_nothing(const Ring& ring, Status otherwise) {
  for (u64 slot = 0, length = ring.length(); slot < length; ++slot) {
    if (ring.being_written(slot)) return kContended;
  }
  return otherwise;
}

constexpr u64 kRowsBetweenChecks = 1 << 16, kBytesBetweenChecks = 1 << 20;

// In rows visited. It is less than the table's length if only a few new rows can be anchors.
u64 scan_cost(const Ring& ring, const auto& window) {
  const u64 anchors = ring.head() - window.first_anchor(), steps = window.spec().length;
  const u64 length = ring.length();
  return window.first_anchor() && anchors < length / steps ? anchors * steps : length;
}

template <class Window>
void scan(const Call& call, Window& window, auto take) {
  const Ring& ring = call.ring;
  const auto found = [&](u64 slot) {
    if (window.matches(slot)) take(slot);
  };
  if (const u64 length = ring.length(); scan_cost(ring, window) < length) {
    for (i64 id = window.first_anchor(), end = ring.head(); id < end; ++id) {
      if (window.rows_visited() > kRowsBetweenChecks) call.go_on();
      if (window.fits(ring.slot_of(id))) found(ring.slot_of(id));
    }
    return;
  }
  for (u64 first = 0, end = call.ring.length(); first < end; first += kRowsBetweenChecks) {
    if (first) call.go_on();
    window.scan(first, std::min(first + kRowsBetweenChecks, end), found);
  }
}

// Between the rounds of a batch.
template <class Window>
void go_on_if_long(const Call& call, const Window& window) {
  const Batch& batch = window.batch();
  const size_t bytes = call.filled * (window.spec().length + window.spec().behind) *
                       (sizeof(Slot) + batch.row_bytes);
  if (bytes >= kBytesBetweenChecks || batch.from_disk || window.spec().walks_far) call.go_on();
}

template <class Window>
Status sample_rows(Call& call, auto& sampler, const typename Window::Spec& spec,
                   const Batch& batch) {
  const Ring& ring = call.ring;
  Progress& reader = call.reader;
  if (Window::Spec::kLinked) {
    const i64 oldest = std::max<i64>(ring.floor(), ring.head() - ring.capacity);
    if (ring.control->unlinked_head.load(kRelaxed) > oldest) return kUnlinked;
  }
  Window window(ring, call.tree, spec, batch);
  const bool sifts = window.sifts();
  const Notes::Use notes(reader.notes, ring, sifts && batch.in_order, sifts ? window.subject() : 0);
  window.take_notes(notes.get());
  call.number = reader.calls.fetch_add(1, kRelaxed);
  window.salt = Random(~reader.seed, call.number).next();
  const auto give_number_back = [&] {  // So that waiting changes no later draw.
    u64 taken = call.number + 1;
    reader.calls.compare_exchange_strong(taken, call.number);
  };
  Status status;
  try {
    status = sampler.draw(call, window);
  } catch (const std::exception&) {
    give_number_back();
    throw;
  }
  if (status == kOk) return meter::ages(ring, batch.in_order ? window.ages : Ages{}), kOk;
  give_number_back();
  if (window.outdated() || (reader.hasty && status == kContended)) return kContended;
  reader.longest_run = window.longest_run;
  flow::forgive(ring);
  return status;
}

}  // namespace rb

// Samplers: which rows a batch is made of. Each is written once, for any window.
#pragma once

#include <array>
#include <functional>
#include <mutex>
#include <utility>

#include "fetching.h"
#include "flow.h"
#include "hindsight.h"
#include "random.h"
#include "remainder.h"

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

// One handle's way of reading a table. Threads may share it.
struct Reader {
  enum Kind { kUniform, kPrioritized, kPasses } kind = kUniform;
  WindowSpec window;
  u64 seed = 0;
  atomic<u64> calls = 0;
  atomic<u64> longest_run = 0;  // As of the last sample that found no slice.
  atomic<i64> last_repair_ms = 0;
  atomic<size_t> threads = 1;
  atomic<double> least_mass = 0;  // That the last importance weights were relative to.
  bool hasty = false;             // Give up, as kContended, where a call would begin to take long.

  // For kPasses.
  bool shuffle = true;
  u64 rank = 0, world_size = 1;
  Pass pass;

  std::unique_ptr<Remainder> remainder;  // For kPrioritized, once slices have been hard to find.

  // For `pass` and `remainder`, between this process's threads. Its holder may run a signal
  // handler, and so needs the GIL: `before_waiting` must let go of that.
  using Mutex = std::recursive_mutex;
  Mutex mutex;
  atomic<bool> has_remainder = false;

  std::unique_lock<Mutex> lock(const auto& before_waiting) {
    std::unique_lock held(mutex, std::try_to_lock);
    if (!held) before_waiting(), held.lock();
    return held;
  }
};

struct Request {
  size_t count;
  bool one_pass;  // Stop short when the pass ends, instead of running on into the next.
  std::function<void()> before_long_work;
  std::function<void()> go_on = {};  // As that, and it throws if a signal has ended the call.
  u64 number = 0;                    // Among the reader's calls; it picks the random sequence.
  size_t filled = 0;                 // Out.
};

// Why nothing could be drawn, given that no valid row was found.
inline Status explain_nothing(const Ring& ring, Status otherwise) {
  for (u64 slot = 0, length = ring.length(); slot < length; ++slot) {
    if (ring.being_written(slot)) return kContended;
  }
  return otherwise;
}

constexpr u64 kRowsBetweenChecks = 1 << 16, kBytesBetweenChecks = 1 << 20;

template <class Window>
void scan(const Ring& ring, Window& window, const Request& request, auto found) {
  for (u64 first = 0, end = ring.length(); first < end; first += kRowsBetweenChecks) {
    if (first) request.go_on();
    window.scan(first, std::min(first + kRowsBetweenChecks, end), found);
  }
}

// Between the rounds of a batch.
inline void go_on_if_long(const Batch& batch, const WindowSpec& window, const Request& request) {
  const size_t bytes = request.filled * window.length * (sizeof(Slot) + batch.row_bytes);
  if (bytes >= kBytesBetweenChecks || batch.from_disk || window.kind == WindowSpec::kHindsight)
    request.go_on();
}

// An exact list of the rows that can be drawn, for when blind draws rarely find one.
class Candidates {
 public:
  template <class Window>
  Status find(const Ring& ring, const Tree* tree, Window& window, const Request& request) {
    draws_.clear();
    totals_.clear();
    bool any = false;
    scan(ring, window, request, [&](u64 slot) {
      any = true;
      const u64 word = tree ? tree->leaf_at(slot).load(kRelaxed) : leaf::make(0, 1);
      if (!(leaf::mass(word) > 0)) return;
      draws_.push_back({slot, word});
      totals_.push_back((totals_.empty() ? 0 : totals_.back()) + leaf::mass(word));
    });
    return draws_.empty() ? explain_nothing(ring, any ? kNoMass : kStarved) : kOk;
  }

  bool empty() const { return draws_.empty(); }

  Draw draw(Random& random) const {
    const double point = random.fraction() * totals_.back();
    return draws_[std::upper_bound(totals_.begin(), totals_.end() - 1, point) - totals_.begin()];
  }

 private:
  std::vector<Draw> draws_;
  std::vector<double> totals_;
};

constexpr size_t kDrawsAtOnce = 256;

// Prioritized slices by way of the reader's Remainder, to which each short episode that is met is
// added. It stops short if draws keep missing for another reason, and is false if a hasty reader
// has given up.
inline bool draw_from_remainder(const Ring& ring, const Tree& tree, Reader& reader,
                                SliceWindow& window, Request& request, Random& random) {
  const auto lock = reader.lock(request.before_long_work);
  if (!reader.remainder || reader.remainder->outdated(ring)) {
    if (reader.hasty) return false;
    request.before_long_work();
    reader.remainder = std::make_unique<Remainder>(ring, tree);
    reader.has_remainder = true;
  }
  reader.remainder->catch_up(ring, tree);
  Draw draws[kDrawsAtOnce];
  for (u64 misses = 0, learned = 0; request.filled < request.count && misses < 4096;) {
    if (reader.hasty && misses + learned > kDrawsAtOnce) return false;
    if (!reader.remainder) break;  // A signal handler has dropped it.
    Remainder& remainder = *reader.remainder;
    const size_t wanted = request.count - request.filled;
    // The more there is to learn, the more draws share the cost of adding up again.
    const std::span round(draws, std::min(std::max(wanted, learned), kDrawsAtOnce));
    if (!remainder.draw(tree, random, round)) break;
    for (const Draw& draw : round) {
      if (request.filled < request.count &&
          window.read({&draw, 1}, request.filled) > request.filled) {
        ++request.filled, misses = 0;
        continue;
      }
      bool ended;
      const std::span<const Seen> rows = window.short_episode(draw.slot, ended);
      const bool news = remainder.exclude(ring, rows, ended);
      learned += news;
      misses = news ? 0 : misses + 1;
    }
    if (learned > kDrawsAtOnce) request.go_on();
    go_on_if_long(window.batch(), reader.window, request);
  }
  return true;
}

// Independent draws: uniform, or by mass if `tree` is set. Draws that miss are made again, until
// the misses have cost as much as a scan would.
template <class Window>
Status draw_independently(const Ring& ring, const Tree* tree, Reader& reader, Window& window,
                          Request& request) {
  constexpr int kFruitlessScans = 4;
  Random random(reader.seed, request.number);
  const u64 length = ring.length();
  Candidates candidates;
  Draw draws[kDrawsAtOnce];
  double points[kDrawsAtOnce];
  u64 wasted = 0;
  [[maybe_unused]] bool may_exclude = tree;
  for (int scans = 0; request.filled < request.count;) {
    if (request.filled) go_on_if_long(window.batch(), reader.window, request);
    if constexpr (std::is_same_v<Window, SliceWindow>) {
      const u64 patience = 4096 + 4 * request.count * reader.window.length;
      if (may_exclude && (reader.has_remainder.load(kRelaxed) || wasted > patience)) {
        if (!draw_from_remainder(ring, *tree, reader, window, request, random)) return kContended;
        may_exclude = false;
        continue;
      }
    }
    const size_t count = std::min(request.count - request.filled, kDrawsAtOnce);
    const double total = tree ? tree->total() : 0;
    if (!candidates.empty()) {
      for (size_t i = 0; i < count; ++i) draws[i] = candidates.draw(random);
    } else if (tree) {
      for (size_t i = 0; i < count; ++i) points[i] = random.fraction() * total;
      tree->descend({points, count}, draws);
    } else {
      for (size_t i = 0; i < count; ++i) draws[i] = {random.below(length), 0};
    }
    const u64 visited = window.rows_visited(), before = request.filled;
    request.filled = fetch(ring, window, {draws, count}, before);
    const u64 hits = request.filled - before;
    if (hits) scans = 0;
    wasted += (window.rows_visited() - visited) * (count - hits) / count;
    if (wasted > 4096 && reader.hasty) return kContended;
    if (wasted > 4096) request.go_on();
    if (wasted <= length + 16 || request.filled == request.count) continue;

    if (++scans > kFruitlessScans) return kContended;
    if (const Status status = candidates.find(ring, tree, window, request)) return status;
    wasted = 0;
  }
  return kOk;
}

// The next slots of this rank's share. Slots that fit are dealt to the ranks in turn, and a last
// round that would not reach every rank is dropped.
template <class Window>
size_t deal(const Reader& reader, Pass& pass, Window& window, Draw* draws, size_t count) {
  const Permutation shuffled(pass.size, Random(reader.seed, pass.number));
  size_t dealt = 0;
  for (u64 turn = 0; dealt < count && pass.position < pass.size;) {
    const u64 slot = reader.shuffle ? shuffled(pass.position) : pass.position;
    ++pass.position;
    if (reader.world_size > 1 && !window.fits(slot)) continue;
    if (turn == reader.rank) draws[dealt] = {slot, 0};
    if (++turn == reader.world_size) turn = 0, ++dealt;
  }
  return dealt;
}

// Each slot once a pass. A call that fails leaves the position as it was, so that ranks which
// waited and ranks which did not stay in step.
template <class Window>
Status draw_passes(const Ring& ring, Reader& reader, Window& window, Request& request) {
  const auto lock = reader.lock(request.before_long_work);
  Pass pass = reader.pass;  // A signal handler may save the reader's own meanwhile.
  Draw draws[kDrawsAtOnce];
  bool fruitless = false;  // Whether this call began the pass and has had nothing from it.
  while (request.filled < request.count) {
    if (pass.over(ring, reader.world_size)) {
      if (fruitless) break;
      if (request.one_pass) return reader.pass = pass, kOk;
      pass = {pass.number + 1};
    }
    if (pass.size == 0) {
      fruitless = true;
      pass.floor = ring.floor();
      if (!(pass.size = ring.length())) break;
    }
    const size_t wanted = std::min(request.count - request.filled, kDrawsAtOnce);
    const size_t filled =
        fetch(ring, window, {draws, deal(reader, pass, window, draws, wanted)}, request.filled);
    fruitless &= filled == request.filled;
    request.filled = filled;
    if (filled < request.count) go_on_if_long(window.batch(), reader.window, request);
    if (window.rows_visited() <= request.count * reader.window.length + 4096) continue;
    if (reader.hasty && request.filled < request.count) return kContended;
    request.go_on();
  }
  if (request.filled == request.count) return reader.pass = pass, kOk;
  if (reader.hasty) return kContended;
  u64 windows = 0;
  scan(ring, window, request, [&](u64) { ++windows; });
  return windows >= reader.world_size ? kContended : explain_nothing(ring, kStarved);
}

template <class Window>
Status draw_with(const Ring& ring, const Tree* tree, Reader& reader, const Batch& batch,
                 Request& request) {
  Window window(ring, tree, reader.window, batch);
  request.number = reader.calls.fetch_add(1, kRelaxed);
  window.salt = Random(~reader.seed, request.number).next();
  const auto give_number_back = [&] {  // So that waiting changes no later draw.
    u64 taken = request.number + 1;
    reader.calls.compare_exchange_strong(taken, request.number);
  };
  Status status;
  try {
    status = reader.kind == Reader::kPasses
                 ? draw_passes(ring, reader, window, request)
                 : draw_independently(ring, tree, reader, window, request);
  } catch (const std::exception&) {
    give_number_back();
    throw;
  }
  if (status == kOk) return meter::ages(ring, window.ages), kOk;
  give_number_back();
  if (window.outdated() || (reader.hasty && status == kContended)) return kContended;
  reader.longest_run = window.longest_run;
  flow::forgive(ring);
  return status;
}

inline bool holds_unlinked_rows(const Ring& ring) {
  const i64 oldest = std::max<i64>(ring.floor(), ring.head() - ring.capacity);
  return ring.control->unlinked_head.load(kRelaxed) > oldest;
}

// Fills the batch. `tree` is set only for a prioritized reader, whose importance weights replace
// `batch.masses`.
inline Status sample_rows(const Ring& ring, const Tree* tree, Reader& reader, const Batch& batch,
                          Request& request, double beta) {
  constexpr i64 kRepairEveryMs = 50;
  if (tree && os::coarse_clock_ms() - reader.last_repair_ms >= kRepairEveryMs) {
    reader.last_repair_ms = os::coarse_clock_ms();
    tree->repair_after_dead(request.before_long_work);
  }
  const WindowSpec::Kind kind = reader.window.kind;
  if (kind != WindowSpec::kRow && holds_unlinked_rows(ring)) return kUnlinked;
  static constexpr std::array kByKind{draw_with<RowWindow>, draw_with<SliceWindow>,
                                      draw_with<NStepWindow>, draw_with<HindsightWindow>};
  if (const Status status = kByKind[kind](ring, tree, reader, batch, request)) return status;
  if (!batch.masses) return kOk;

  // The tree may lag behind a leaf, so the batch's own masses bound the minimum too.
  float* masses = batch.masses;
  double least = *std::min_element(masses, masses + request.filled);
  if (const double in_tree = tree->least_mass(); in_tree > 0) least = std::min(least, in_tree);
  reader.least_mass.store(least, kRelaxed);
  for (size_t first = 0; first < request.filled; first += kDrawsAtOnce) {
    const size_t count = std::min(request.filled - first, kDrawsAtOnce);
    double weights[kDrawsAtOnce];
    for (size_t i = 0; i < count; ++i) weights[i] = least / masses[first + i];
    raise_all({weights, count}, beta);
    std::copy_n(weights, count, masses + first);
  }
  return kOk;
}

// Reads the rows in given slots. Returns the place of the first that holds none, or the count.
inline size_t read_slots(const Ring& ring, std::span<const Draw> draws, const Batch& batch,
                         const auto& go_on) {
  constexpr int kTries = 64;
  const WindowSpec spec;
  RowWindow window(ring, nullptr, spec, batch);
  const size_t each = std::max(16 * kBytesBetweenChecks / (64 + batch.row_bytes), kDrawsAtOnce);
  for (size_t first = 0; first < draws.size(); first += each) {
    if (first) go_on();
    const size_t end = std::min(first + each, draws.size());
    if (batch.from_disk) read_ahead(ring, spec, batch, draws.subspan(first, end - first));
    if (window.read(draws.subspan(first, end - first), first) == end) continue;
    for (size_t place = first; place < end; ++place) {
      for (int tries = 0; window.read(draws.subspan(place, 1), place) == place; os::yield()) {
        if (++tries == kTries) return place;
      }
    }
  }
  return draws.size();
}

// Reads the newest whole row whose id is above `newer_than`. `batch.ids` must be set.
inline bool read_latest(const Ring& ring, i64 newer_than, const Batch& batch) {
  constexpr int kTries = 16;
  const WindowSpec spec;
  RowWindow window(ring, nullptr, spec, batch);
  i64 head = ring.head();
  for (int tries = 0; tries < kTries; ++tries) {
    const i64 oldest = std::max<i64>({newer_than + 1, ring.floor(), head - i64(ring.capacity)});
    for (i64 id = head - 1; id >= oldest; --id) {
      const Draw draw{ring.slot_of(id), 0};
      Seen seen;
      if (ring.see(draw.slot, id, seen) && window.read({&draw, 1}, 0)) return true;
    }
    const i64 before = std::exchange(head, ring.head());
    if (before == head) break;
  }
  return false;
}

}  // namespace rb

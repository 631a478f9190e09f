// Writing rows, and changing their priorities.
#pragma once

#include <optional>

#include "core/flow.h"
#include "core/receipt.h"
#include "core/streams.h"
#include "core/tree.h"
#include "storage/copy.h"

namespace rb {

// A write of `steps` rows for each of `envs` envs, laid out [env, step] in every column.
struct Write {
  const char* const* columns;
  size_t envs, steps;
  Stream* const* streams;  // One for each env; null for unrelated rows.
  const float* masses;     // One for each row; null for the table's largest priority.
  bool paced;
  Receipt* receipt;    // May be null.
  u64 receipt_number;  // Plus one; 0 unless the receipt is in the table's files.
  i64* slots;          // Out.
  i64* ids;            // Out; may be null.

  void report(const Ring& ring, size_t place, i64 id) const {
    slots[place] = id == kNoRow ? kNoRow : ring.slot_of(id);
    if (ids) ids[place] = id;
  }
};

// Hands out slots that this writer holds, in rising order of id.
class Claims {
 public:
  Claims(const Ring& ring, i64 first_id, i64 count) : ring_(ring) { start(first_id, count); }

  // Gives up any id whose slot cannot be claimed. Fails only after finding every slot taken,
  // twice over; any rows that this writer had stored have then been replaced.
  bool next(i64 rows_left) {
    for (u64 failures = 0; failures < 2 * ring_.capacity + 8; ++failures) {
      if (next_id_ == end_id_) start(ring_.take_ids(rows_left), rows_left);
      id = next_id_++;
      slot = next_slot_;
      if (++next_slot_ == ring_.capacity) next_slot_ = 0;
      if (slot + kAhead < ring_.capacity) ring_.prefetch_to_write(slot + kAhead);
      if (!ring_.back(slot)) return false;
      if ((held = ring_.claim(slot, id))) return true;
    }
    return false;
  }

  i64 id = kNoRow;
  u64 slot = 0, held = 0;

 private:
  static constexpr u64 kAhead = 6;

  void start(i64 first_id, i64 count) {
    next_id_ = first_id;
    end_id_ = first_id + count;
    next_slot_ = ring_.slot_of(first_id);
  }

  const Ring& ring_;
  i64 next_id_, end_id_;
  u64 next_slot_;
};

inline void set_links(Links& links, i64 stream, i64 step, i64 previous, i64 next) {
  links.stream.store(stream, kRelaxed);
  links.step.store(step, kRelaxed);
  links.previous.store(previous, kRelaxed);
  links.next.store(next, kRelaxed);
}

// Goes over the rows that an earlier try stored before its process died, and returns how many.
// A row whose slot has passed to another since counts as stored, and as replaced.
inline i64 resume_write(const Ring& ring, const Write& write) {
  const i64 done = write.receipt->resume(write.envs * write.steps, [&](i64 id, u64 held) {
    return id == kNoRow || !held || ring.at(ring.slot_of(id)).stamp.load() != held;
  });
  for (i64 i = 0; i < done; ++i) {
    const i64 id = write.receipt->id_of(i);
    write.report(ring, i % write.envs * write.steps + i / write.envs, id);
    if (!write.streams) continue;
    Stream& stream = *write.streams[i % write.envs];
    Seen seen;
    if (id != kNoRow && ring.see(ring.slot_of(id), id, seen) && seen.id == id) {
      const Links& links = ring.links[seen.slot];
      const i64 stream_id = links.stream.load(kRelaxed), step = links.step.load(kRelaxed);
      const i64 previous = links.previous.load(kRelaxed);
      if (ring.unchanged(seen) || ring.see_again(seen)) {  // An update leaves the links alone.
        link_forward(ring, previous, id);
        stream.id = stream_id, stream.next_step = step + 1, stream.last_row = id;
        continue;
      }
    }
    stream.id = -1, stream.next_step = 0, stream.last_row = kNoRow;
  }
  return done;
}

// How far the tree can lag behind a long write, or a stopped one.
constexpr size_t kRowsPerPropagation = 256;

// Rows take ids step by step, across envs, so that the ring drops each env's oldest steps first.
inline Status write_rows(const Ring& ring, const Tree* tree, const Write& write) {
  const i64 count = write.envs * write.steps;
  if (count == 0) return kOk;
  std::optional<Tree::Change> change;
  std::vector<u64> touched;
  float default_mass = 0;
  Receipt* const receipt = write.receipt;
  i64 done = receipt ? resume_write(ring, write) : 0;
  // Rows that this same write would replace take ids but are never copied.
  const i64 skipped = std::max<i64>(count - ring.capacity, done);
  if (tree) {
    touched.reserve(std::min<size_t>(count, kRowsPerPropagation));
    default_mass = write.masses ? 0 : std::fmin(tree->mass_of(tree->max_priority()), FLT_MAX);
    change.emplace(*tree);
  }

  Heap::Lease lease(ring.heap);
  // A heap evicts by id, so ids must not run far ahead of the room that their rows take.
  const i64 at_once = ring.heap ? std::max<i64>(count / 16, 64) : count;
  const i64 first_count = std::min(count - skipped, at_once);
  const i64 first_id = ring.take_ids(skipped + first_count - done) - done;
  RB_STEP("ids taken");
  Claims claims(ring, first_id + skipped, first_count);
  if (done) claims.id = receipt->id_of(done - 1);
  for (size_t step = done / write.envs, env = done % write.envs; done < count; ++done) {
    const size_t place = env * write.steps + step;
    Stream* stream = write.streams ? write.streams[env] : nullptr;
    if (++env == write.envs) env = 0, ++step;
    if (stream && stream->id < 0) stream->id = ring.control->stream_count.fetch_add(1) & kIdMask;

    const bool stored = done >= skipped;
    if (stored && !claims.next(std::min(count - done, at_once))) break;
    const i64 id = stored ? claims.id : first_id + done;
    const u64 slot = stored ? claims.slot : ring.slot_of(id);
    if (receipt) receipt->attempt(done, id, stored ? claims.held : 0);
    if (stored) {
      if (!scatter_row(ring, slot, id, write.columns, place, &lease)) {
        if (receipt) receipt->settle(false);
        ring.abandon(slot, claims.held);
        break;
      }
      if (stream) {
        set_links(ring.links[slot], stream->id, stream->next_step, stream->last_row, open_end(id));
      }
      if (tree) {
        const float mass = write.masses ? write.masses[place] : default_mass;
        tree->leaf_at(slot).store(leaf::make(tree->tag_of(id), mass), kRelease);
        touched.push_back(slot);
      }
      ring.publish(slot, claims.held, stream != nullptr);
      if (stream) link_forward(ring, stream->last_row, id);
      if (touched.size() == kRowsPerPropagation) tree->propagate(touched), touched.clear();
    }
    if (receipt) receipt->settle(true);
    if (stream) stream->last_row = id, ++stream->next_step;
    write.slots[place] = slot;
    if (write.ids) write.ids[place] = id;
  }

  if (done == count) {
    if (!write.streams) raise_to(ring.control->unlinked_head, claims.id + 1);
    RB_STEP("about to raise head");
    raise_to(ring.control->head, claims.id + 1);
    RB_STEP("head raised");
  }
  if (tree) tree->propagate(touched);
  if (done == count) {
    if (!receipt || receipt->take_count())
      flow::count_write(ring, count, claims.id + 1, write.paced);
    return kOk;
  }
  if (receipt) receipt->restart();
  // The caller will write these steps again, and they must not follow their own first copies.
  for (size_t env = 0; write.streams && env < write.envs; ++env) {
    write.streams[env]->last_row = kNoRow;
  }
  return kContended;
}

// `targets` are row ids, or slots if `by_slot`. Updates for rows that are gone are counted.
inline void update_masses(const Ring& ring, const Tree& tree, std::span<const i64> targets,
                          bool by_slot, const float* masses, const double* priorities) {
  std::vector<u64> slots(targets.size());
  std::vector<u32> tags(targets.size());
  for (size_t i = 0; i < targets.size(); ++i) {
    const u64 slot = ring.slot_of(targets[i]), tag = tree.tag_of(targets[i]);  // One division.
    slots[i] = slot, tags[i] = tag;
    tree.prefetch_path(slots[i]);
  }
  const i64 floor = ring.oldest();
  const Tree::Change change(tree);
  double largest = -1;
  size_t applied = 0, padding = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i] == kNoRow) {
      ++padding;
      continue;
    }
    Seen seen{slots[i], 0, targets[i]};
    if (by_slot) {
      if (!ring.see(slots[i], floor, seen)) continue;
      tags[i] = tree.tag_of(seen.id);
    }
    if (seen.id < floor || !tree.set_if_tagged(slots[i], tags[i], masses[i])) continue;
    slots[applied++] = slots[i];
    largest = std::max(largest, priorities[i]);
  }
  if (const size_t stale = targets.size() - applied - padding)
    ring.control->stale_updates.fetch_add(stale);
  if (applied == 0) return;
  tree.note_priority(largest);
  slots.resize(applied);
  tree.propagate(slots);
}

// As Ring::raise_floor, and resets all that went with the old rows.
inline i64 clear_rows(const Ring& ring, const Tree* tree, i64 at_least, i64 reserved) {
  std::optional<Tree::Change> change;
  if (tree) change.emplace(*tree);
  const i64 floor = ring.raise_floor(at_least, reserved);
  RB_STEP("floor raised");
  ring.control->balance.store(0);
  ring.control->removed.store(0);
  ring.control->max_priority.store(0);
  ring.control->finished.store(0);
  if (tree) tree->rebuild();
  flow::wake_everyone(ring);
  return floor;
}

}  // namespace rb

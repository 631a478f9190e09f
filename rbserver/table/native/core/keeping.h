// Tables that keep the best rows, or an even sample of all, in place of the newest.
//
// They fill in order. After that a row takes a chosen slot, with the next id that belongs to it, so
// stamps, laps and the floor work as in a ring. The head stops at the first lap's end, and an offer
// goes by the floor that it began with, so one that a clear overtakes cannot make the table look
// full.
#pragma once

#include <mutex>

#include "core/filter.h"
#include "core/write.h"

namespace rb {

class Keeper {
 public:
  // With no `score`, it keeps a reservoir.
  Keeper(const Ring& ring, const Tree* tree, std::optional<Number> score, size_t place)
      : place(place), ring_(ring), tree_(tree), score_(score) {}

  bool is_scored() const { return score_.has_value(); }
  void after_fork() { new (&mutex_) std::mutex, new (&worst_) std::vector<Entry>, era_ = -1; }
  bool must_list() const { return score_ && era_ != era(); }

  // Stores place `at` of the columns, or not, and returns its id or kNoRow.
  // `before_publishing(id, held)` is called in either case.
  i64 offer(const char* const* columns, size_t at, float mass, auto before_publishing) {
    const i64 floor = ring_.floor();
    const Claim claim = score_ ? claim_by_score(floor, key_of(columns[place] + at * score_->bytes))
                               : claim_by_chance(floor, ring_.control->stream_count.fetch_add(1));
    before_publishing(claim.id, claim.held);
    if (!claim.held) return kNoRow;
    const u64 slot = ring_.slot_of(claim.id);
    scatter_row(ring_, slot, claim.id, columns, at);
    std::optional<Tree::Change> change;
    if (tree_) {
      change.emplace(*tree_);
      tree_->leaf_at(slot).store(leaf::make(tree_->tag_of(claim.id), mass), kRelease);
    }
    ring_.publish(slot, claim.held, false);
    raise_to(ring_.control->unlinked_head, claim.id + 1);
    raise_to(ring_.control->head, std::min<i64>(claim.id + 1, floor + ring_.capacity));
    if (tree_) {
      std::vector<u64> nodes{slot};
      tree_->propagate(nodes);
    }
    return claim.id;
  }

  Status write(const Write& write) {
    const i64 count = write.envs * write.steps;
    const auto place_of = [&](i64 i) { return i % write.envs * write.steps + i / write.envs; };
    Receipt* const receipt = write.receipt;
    i64 done = receipt ? resume_write(ring_, write) : 0;
    for (i64 i = 0; i < done; ++i) {
      if (receipt->id_of(i) == kIdMask) write.report(ring_, place_of(i), kNoRow);
    }
    const float usual = tree_ ? std::fmin(tree_->mass_of(tree_->max_priority()), FLT_MAX) : 0;
    for (; done < count; ++done) {
      const size_t at = place_of(done);
      const auto note = [&](i64 id, u64 held) {
        if (receipt) receipt->attempt(done, held ? id : kIdMask, held);
      };
      write.report(ring_, at,
                   offer(write.columns, at, write.masses ? write.masses[at] : usual, note));
      if (receipt) receipt->settle(true);
    }
    // Rows that were turned away count, or flow control would starve the learners.
    const i64 end = ring_.head() - ring_.floor() < i64(ring_.capacity) ? ring_.head() : kIdMask;
    if (count && (!receipt || receipt->take_count()))
      flow::count_write(ring_, count, end, write.paced);
    return kOk;
  }

  const size_t place;  // Of the score.
  u64 seed = 0;

 private:
  struct Claim {
    i64 id = kNoRow;
    u64 held = 0;
  };

  // A slot's score is never below its entry's, until a row is removed or has its score updated.
  struct Entry {
    u64 key, slot;
    auto operator<=>(const Entry&) const = default;
  };

  u64 key_of(const char* score) const {
    const u64 key = score_->key_at(score);
    return key + (key != ~u64{0});  // 0 is for holes.
  }

  Claim claim_unused(i64 floor) const {
    for (i64 word = ring_.control->filled.load();;) {
      const i64 id = std::max(word & kIdMask, floor);
      if (id - floor >= i64(ring_.capacity)) return {};
      if (!ring_.control->filled.compare_exchange_weak(word, id + 1)) continue;
      raise_to(ring_.control->cursor, id + 1);
      RB_STEP("ids taken");
      if (const u64 held = ring_.claim(ring_.slot_of(id), id)) return {id, held};
      word = ring_.control->filled.load();
    }
  }

  // Only if the slot still has that stamp. The first lap's ids may belong to writers under way.
  Claim claim_seen(i64 floor, u64 slot, u64 stamp) const {
    const i64 last = (ring_.at(slot).id_plus_one.load(kRelaxed) & kIdMask) - 1;
    const i64 id = (std::max<i64>(last, floor + slot) + ring_.capacity) & kIdMask;
    raise_to(ring_.control->cursor, id + 1);
    return {id, ring_.claim_from(slot, stamp, id)};
  }

  // The slot's stamp once no live writer holds it; nothing if one is stopped there.
  std::optional<u64> settled(u64 slot) const {
    for (;;) {
      const u64 now = ring_.at(slot).stamp.load(kAcquire);
      if (!stamp::held(now) || ring_.holder_is_dead(now)) return now;
      if (!ring_.outwait(slot, now)) return std::nullopt;
    }
  }

  Claim claim_by_chance(i64 floor, i64 number) const {
    if (const Claim claim = claim_unused(floor); claim.held) return claim;
    const u64 offered = std::max<u64>(number & kIdMask, ring_.capacity) + 1;
    const u64 slot = Random(seed + floor, number).below(offered);
    while (slot < ring_.capacity && floor == ring_.floor()) {
      const std::optional<u64> stamp = settled(slot);
      if (!stamp) break;
      if (const Claim claim = claim_seen(floor, slot, *stamp); claim.held) return claim;
    }
    return {};
  }

  // 0 for a hole. It counts only if the slot still has that stamp afterwards.
  u64 key_in(u64 slot, u64 stamp) const {
    const bool is_row =
        stamp::ready(stamp) && i64(ring_.at(slot).id_plus_one.load(kRelaxed)) > ring_.floor();
    return is_row ? key_of(ring_.row(slot) + score_->offset) : 0;
  }

  i64 era() const { return ring_.floor() + ring_.control->rescored.load(); }  // Both only rise.

  void list_slots() {
    if (!must_list()) return;
    const i64 now = era();
    worst_.resize(ring_.capacity);
    for (u64 slot = 0; slot < ring_.capacity; ++slot) {
      const u64 stamp = ring_.at(slot).stamp.load(kAcquire), key = key_in(slot, stamp);
      worst_[slot] = {ring_.unchanged({slot, stamp, 0}) ? key : 0, slot};
    }
    std::ranges::make_heap(worst_, std::greater{});
    era_ = now;
  }

  // Each writer has its own heap of the slots, and corrects an entry when it comes to the top. The
  // top is the table's worst row once it needs no correction.
  Claim claim_by_score(i64 floor, u64 key) {
    if (const Claim claim = claim_unused(floor); claim.held) return claim;
    const std::lock_guard lock(mutex_);
    list_slots();
    Claim claim;
    auto end = worst_.end();  // The slots of stopped writers are put aside, after it.
    while (!claim.held && floor == ring_.floor() && end != worst_.begin() &&
           worst_.front().key < key) {
      std::pop_heap(worst_.begin(), end, std::greater{});
      Entry& entry = end[-1];
      const std::optional<u64> stamp = settled(entry.slot);
      if (!stamp) {
        --end;
        continue;
      }
      const u64 found = key_in(entry.slot, *stamp);
      if (ring_.unchanged({entry.slot, *stamp, 0})) {
        if (found <= entry.key) claim = claim_seen(floor, entry.slot, *stamp);
        entry.key = claim.held ? key : found;
      }
      std::push_heap(worst_.begin(), end, std::greater{});
    }
    while (end != worst_.end()) std::push_heap(worst_.begin(), ++end, std::greater{});
    return claim.held ? claim : Claim{};
  }

  const Ring& ring_;
  const Tree* tree_;
  const std::optional<Number> score_;
  std::mutex mutex_;  // Between this process's threads, for the rest.
  std::vector<Entry> worst_;
  atomic<i64> era_ = -1;  // Of `worst_`.
};

}  // namespace rb

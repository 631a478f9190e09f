// The bytes that processes share. docs/format.md describes the same bytes for other readers.
// All-zero bytes are a valid, empty value of every structure here.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

// Names a point in the protocol. Tests build the kernels with a version that stops the process.
#ifndef RB_STEP
#define RB_STEP(name)
#endif

namespace rb {

using i64 = int64_t;
using u32 = uint32_t;
using u64 = uint64_t;
using std::atomic;

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kAcquire = std::memory_order_acquire;
constexpr auto kRelease = std::memory_order_release;

static_assert(atomic<u64>::is_always_lock_free && atomic<double>::is_always_lock_free);

constexpr u64 kMaxClients = 1024;

// What sleepers wait on. A sleeper that dies leaves `armed` set, which costs one needless wake.
struct Futex {
  atomic<u32> sequence;
  atomic<u32> armed;
};

enum Side { kReaders = 0, kWriters = 1 };

// The header's "control" section. Words are grouped by who writes them, 128 bytes apart, so that
// collectors and learners do not take each other's cache lines.
struct Control {
  // Rarely written.
  alignas(128) atomic<u64> closed;
  atomic<u64> finished;  // 1 after finish(); 2 while a server saves a table that it will delete.
  atomic<i64> floor;     // Rows with lower ids are dead. Always a multiple of the capacity.
  atomic<i64> min_size;
  atomic<double> samples_per_insert;  // 0 turns the limiter off.
  atomic<double> tolerance;
  atomic<u64> reserved;      // 1 once the data file has its full size.
  atomic<u64> clients_used;  // No client number this high has been taken.
  atomic<u64> opened;        // Boot tag << 32 | times opened; 0 once synced and closed.
  atomic<i64> load_end;  // The end of an unfinished load's ids. A loader that dies leaves it set.
  atomic<u64> snapshot_number;  // The newest of the server's snapshots that this table knows of.
  atomic<u64> updates_paused;   // 1 for a reader that updates outrun. Updaters clear a dead one's.
  atomic<u64> backed;           // In a lazy table, the slots that have memory.

  // Written by every write. Death between any two of them leaves ids that name no row.
  alignas(128) atomic<i64> cursor;  // The next row id.
  atomic<i64> head;                 // The highest published id, plus one.
  atomic<i64> write_count;
  atomic<i64> unlinked_head;  // As `head`, for rows written with no layout.
  atomic<i64> stream_count;   // A reservoir, which has no streams, counts the rows offered here.

  // Written by learners.
  alignas(128) atomic<i64> sample_count;
  atomic<i64> stale_updates;
  atomic<u64> aged_rows;
  atomic<double> age_sum;
  atomic<i64> update_count;  // Rises whenever fields are rewritten or streams cut.
  atomic<i64> mark_updates;  // Rows rewritten in a field that is short enough to mark episodes.

  alignas(128) atomic<double> balance;    // Samples that the learners owe the collectors.
  alignas(128) atomic<u64> max_priority;  // The bits of a double, plus one; 0 before any.
  alignas(128) Futex futexes[2];
  atomic<u64> blocked_us[2];  // By Side.

  // For a queue.
  alignas(128) atomic<i64> tail;  // The next id to hand out, unless the floor is higher.
  atomic<i64> void_end;           // No id this high is known to be a hole.
  atomic<i64> starved_at;         // The cursor at which a reader last ran short, plus one.
  atomic<u64> dropped;

  alignas(128)
      atomic<i64> evicted;  // Rows with lower ids are dead: their frames or values may be gone.

  alignas(128) atomic<i64> removed;  // Slots whose row was removed, and that no writer has taken.
  atomic<i64> removed_end;           // The highest id that was removed, plus one.
  atomic<i64> rescored;              // Rises when a row may have lost its place among the best.
  atomic<i64> filled;  // With `keep`, the next id of the first lap, unless the floor is higher.
};
static_assert(offsetof(Control, cursor) == 128 && offsetof(Control, futexes) == 640 &&
              offsetof(Control, tail) == 768 && offsetof(Control, removed) == 1024);

// One record for each client number. Its holder keeps a lock on that byte of the header file.
struct alignas(128) Client {
  // Generation << 32 | tree changes under way. The generation rises whenever the number is taken,
  // which disowns the last holder's claims. A dead holder's non-zero count asks for a tree repair.
  atomic<u64> state;

  // Meters, which each new holder resets. Times are by the wall clock, and pairs are by Side.
  atomic<u64> rows[2], blocked_us[2];
  atomic<i64> active_ms;  // When a call last succeeded.
  atomic<i64> waited;     // When a wait last woke, times two, plus its Side.
  char identity[72];      // Python's: when the holder joined, and its name.
};
static_assert(sizeof(Client) == 128);

// A stamp, from the top: version (32 bits), generation (19), client (10), linked (1), state (2).
// While the slot is held, the `linked` bit says instead that its row is being updated in place.
namespace stamp {
constexpr u64 kHeld = 1, kReady = 2, kRemoved = 3, kStateMask = 3, kLinked = 4;
constexpr u64 kOwnerMask = 0xfffffff8, kVersionStep = u64{1} << 32;

constexpr bool held(u64 stamp) { return (stamp & kStateMask) == kHeld; }
constexpr bool updating(u64 stamp) { return (stamp & (kStateMask | kLinked)) == (kHeld | kLinked); }
constexpr bool ready(u64 stamp) { return (stamp & kStateMask) == kReady; }
constexpr bool removed(u64 stamp) { return (stamp & kStateMask) == kRemoved; }
constexpr u64 client(u64 stamp) { return (stamp >> 3) % kMaxClients; }
constexpr u64 owner(u64 client, u64 generation) {
  return (generation << 13 | client << 3) & kOwnerMask;
}
constexpr u64 next_version(u64 stamp) { return (stamp & ~(kVersionStep - 1)) + kVersionStep; }
}  // namespace stamp

// The start of each slot; the row's bytes follow. Only the stamp's holder writes the id and the
// row. A holder that dies leaves the slot held: readers skip it and the next writer takes it.
struct Slot {
  atomic<u64> stamp;
  atomic<u64> id_plus_one;
};

constexpr i64 kNoRow = -1;

// Where a row stands in its stream; meaningful only if its stamp says `linked`.
struct Links {
  atomic<i64> stream;
  atomic<i64> step;
  atomic<i64> previous;  // A row id, or kNoRow.
  // A row id, kCut, or open_end(own id). The only word set without holding the slot: the marker
  // holds the row's own id, so a late compare-and-swap cannot touch the row that replaced it.
  atomic<i64> next;
};

constexpr i64 kCut = -1;  // The stream was ended here on purpose.
constexpr i64 open_end(i64 id) { return -2 - id; }

// Row ids stay below this, so sums of ids and counts cannot overflow even in a damaged file.
constexpr i64 kIdMask = (i64{1} << 62) - 1;

template <class T>
void raise_to(atomic<T>& word, T value) {
  T seen = word.load(kRelaxed);
  while (seen < value && !word.compare_exchange_weak(seen, value)) {
  }
}

// Why a call did nothing. Python turns these into waits and errors.
enum Status {
  kOk,
  kClosed,
  kFinished,
  kForked,      // This process has no client number yet.
  kHeldBack,    // Flow control: this side is ahead.
  kTooFew,      // Fewer rows than min_size.
  kStarved,     // Rows exist, but none can be drawn.
  kContended,   // Live writers hold the slots that the call needs.
  kNoMass,      // Every row that could be drawn has priority 0.
  kUnlinked,    // A window was asked of rows written with no layout.
  kMismatch,    // The arguments are not exactly what the kernel takes.
  kBadStreams,  // Stream ids repeat, or the number of envs changed.
  kBadPriority,
  kNoSuchRow,
  kFull,          // A queue has no room.
  kTooLarge,      // The batch is larger than the queue.
  kHeapFull,      // A queue's heap has no room.
  kHeapTooSmall,  // The batch is larger than a queue's heap.
  kUnbacked,      // A lazy table must take more memory first.
  kLeaseLost,
  kFilledBefore,  // A late field is there already.
};

}  // namespace rb

// Between arrays and the values of an arena: cutting, compressing, and the way back.
#pragma once

#include <utility>

#include "platform/thread_pool.h"
#include "storage/compression.h"
#include "storage/copy.h"

namespace rb {

// How each row of an array becomes `stack` values.
struct Encoding {
  size_t bytes;                 // Of a row.
  size_t stack = 1, outer = 1;  // As a field's frames.
  size_t item_bytes = 0;        // Unless it is 0, a row's length says how many items count.
  bool shared = false;          // Equal values are kept once.
  const Compressor* compressor = nullptr;
  std::vector<uint8_t> pad;  // One element of what follows those items, if that is not zeros.

  size_t value_bytes() const { return bytes / stack; }
};

// The rows of one array, and their references.
struct Coded {
  const Encoding& encoding;
  size_t rows, row_bytes;  // Rows of items may be read into less than their full width.
  char* data;
  const char* lengths;  // An i64 for each row of items.
  char* references;
  Bytes arena;  // When decoding.

  i64 length(size_t row) const { return load_unaligned<i64>(lengths + row * sizeof(i64)); }
  bool find(size_t place, Bytes& value) const {
    return find_value(arena, load_unaligned<i64>(references + place * sizeof(i64)), value);
  }

  // False unless the row's length agrees with it.
  bool find_items(size_t row, Bytes& value) const {
    return find(row, value) && value.size() <= row_bytes &&
           value.size() % encoding.item_bytes == 0 &&
           i64(value.size() / encoding.item_bytes) == length(row);
  }
};

// Calls `work(first, end)` for ranges that make up `count` jobs, of `bytes` bytes in all.
inline void share_out(size_t count, size_t bytes, size_t threads, const auto& work) {
  constexpr size_t kEachTask = 64 << 10;
  const size_t tasks = threads > 1 ? std::clamp<size_t>(bytes / kEachTask, 1, count + !count) : 1;
  ThreadPool::run(tasks, threads,
                  [&](size_t task) { work(count * task / tasks, count * (task + 1) / tasks); });
}

class Encoder {
 public:
  Encoder(Arena& arena, size_t threads) : arena_(arena), threads_(threads) {}

  // False if a length does not fit its row. The references are set by `finish` at the latest.
  bool add(const Coded& array) {
    const Encoding& encoding = array.encoding;
    const size_t bytes = encoding.value_bytes();
    char* reference = array.references;
    for (size_t row = 0; row < array.rows; ++row) {
      const char* const from = array.data + row * encoding.bytes;
      for (size_t index = 0; index < encoding.stack; ++index, reference += sizeof(i64)) {
        Bytes raw(from + index * bytes, bytes);
        if (encoding.item_bytes) {
          const u64 length = array.length(row);
          if (length > bytes / encoding.item_bytes) return false;
          raw = raw.substr(0, length * encoding.item_bytes);
        } else if (encoding.outer > 1) {
          if (!apart_ || apart_bytes_ != bytes) apart_.reset(new char[apart_bytes_ = bytes]);
          split_frame(encoding.stack, encoding.outer, bytes, from, index, apart_.get());
          raw = {apart_.get(), bytes};
        }
        encoding.compressor ? queue(encoding, raw, reference)
                            : set(reference, arena_.add(raw, encoding.shared));
      }
    }
    return true;
  }

  void finish() {
    const std::unique_ptr<char[]> room(new char[room_]);
    share_out(jobs_.size(), room_, threads_, [&](size_t first, size_t end) {
      char* to = first < end ? room.get() + jobs_[first].room_before : nullptr;
      for (Job& job : std::span(jobs_).subspan(first, end - first)) {
        job.compressed = {to, job.encoding.compressor->compress(job.raw, to)};
        to += job.compressed.size();
      }
    });
    for (Job& job : jobs_) {
      if (job.compressed.empty()) throw std::bad_alloc();
      job.reference = arena_.add(job.compressed, job.encoding.shared);
    }
    for (const auto& [reference, job] : waiting_) set(reference, jobs_[job].reference);
    jobs_.clear(), waiting_.clear(), by_hash_ = {}, kept_.clear(), room_ = 0;
  }

 private:
  static constexpr size_t kBytesAtOnce = 8 << 20;

  struct Job {
    const Encoding& encoding;
    Bytes raw, compressed;
    size_t room_before;
    i64 reference;
  };

  static void set(char* to, i64 reference) { std::memcpy(to, &reference, sizeof reference); }

  void queue(const Encoding& encoding, Bytes raw, char* reference) {
    size_t job = jobs_.size();
    if (encoding.shared) {
      i64& known = by_hash_[hash_bytes(raw.data(), raw.size())];
      const bool same = known && jobs_[known - 1].raw == raw &&
                        jobs_[known - 1].encoding.compressor == encoding.compressor;
      if (!same) known = job + 1;
      job = known - 1;
    }
    waiting_.emplace_back(reference, job);
    if (job < jobs_.size()) return;
    jobs_.push_back({encoding, raw, {}, room_, 0});
    if (raw.data() == apart_.get()) kept_.push_back(std::move(apart_));
    room_ += Compressor::most_bytes(raw.size());
    if (room_ >= kBytesAtOnce * threads_) finish();
  }

  Arena& arena_;
  const size_t threads_;
  std::vector<Job> jobs_;
  std::vector<std::pair<char*, size_t>> waiting_;  // A reference, and its job.
  WordMap by_hash_;                                // A job's place, plus one.
  std::unique_ptr<char[]> apart_;
  std::vector<std::unique_ptr<char[]>> kept_;
  size_t room_ = 0, apart_bytes_ = 0;
};

inline bool decode_items(const Coded& array) {
  const std::vector<uint8_t>& pad = array.encoding.pad;
  for (size_t row = 0; row < array.rows; ++row) {
    Bytes value;
    if (!array.find_items(row, value)) return false;
    char* const rest = std::ranges::copy(value, array.data + row * array.row_bytes).out;
    const size_t bytes = array.row_bytes - value.size();
    if (pad.empty() || bytes < pad.size()) {
      std::fill_n(rest, bytes, 0);
      continue;
    }
    std::ranges::copy(pad, rest);
    for (size_t done = pad.size(); done < bytes; done *= 2)
      std::memcpy(rest + done, rest, std::min(done, bytes - done));
  }
  return true;
}

// Decompresses each distinct value once. An empty one, which is padding, gives zeros.
class Decoder {
 public:
  explicit Decoder(size_t threads) : threads_(threads) {}

  // This and `finish` are false if a value is damaged.
  bool add(const Coded& array) {
    const Encoding& encoding = array.encoding;
    if (encoding.item_bytes) return decode_items(array);
    const size_t bytes = encoding.value_bytes(), count = array.rows * encoding.stack;
    if (encoding.outer > 1) interleaved_.emplace_back(&array, jobs_.size());
    jobs_.reserve(jobs_.size() + count), by_address_.expect(firsts_.size() + count);
    for (size_t place = 0; place < count; ++place) {
      Job& job = jobs_.emplace_back(Job{{}, encoding.compressor, bytes, nullptr, nullptr, 0});
      if (!array.find(place, job.value)) return false;
      if (!job.compressor && job.value.size() && job.value.size() != bytes) return false;
      if (encoding.outer == 1) job.to = array.data + place * bytes;
      i64& known = by_address_[reinterpret_cast<uintptr_t>(job.value.data())];
      Job* const first = known ? &jobs_[known - 1] : nullptr;
      if (first && first->compressor == job.compressor && first->bytes == bytes) {
        job.next = std::exchange(first->next, jobs_.size() - 1);
      } else {
        firsts_.push_back((known = jobs_.size()) - 1);
        spare_bytes_ += job.needs_room() * bytes;
      }
    }
    bytes_ += count * bytes;
    return true;
  }

  bool finish() {
    const std::unique_ptr<char[]> spare(new char[spare_bytes_]);
    char* unused = spare.get();
    for (size_t i = 0; spare_bytes_ && i < firsts_.size(); ++i) {
      Job& job = jobs_[firsts_[i]];
      if (job.needs_room()) job.to = std::exchange(unused, unused + job.bytes);
    }
    atomic<bool> whole = true;
    share_out(firsts_.size(), bytes_, threads_, [&](size_t first, size_t end) {
      for (size_t i = first; i < end; ++i) {
        if (!decode(jobs_[firsts_[i]])) whole = false;
      }
    });
    for (const auto& [array, first_job] : interleaved_) {
      if (whole) interleave(*array, jobs_.data() + first_job);
    }
    return whole;
  }

 private:
  struct Job {
    Bytes value;
    const Compressor* compressor;
    size_t bytes;
    char* to;         // Null for a frame that is interleaved with others.
    const char* raw;  // Where it is, once decoded.
    size_t next;      // Another job for the same value, or 0.

    bool needs_room() const { return !to && (compressor || value.empty()); }
  };

  bool decode(Job& first) {
    const auto [value, compressor, bytes, to, _, next] = first;
    if (value.empty()) std::fill_n(to, bytes, 0);
    if (value.size() && compressor && !compressor->decompress(value, to, bytes)) return false;
    const char* const raw = value.empty() || compressor ? to : value.data();
    for (Job* job = &first; job; job = job->next ? &jobs_[job->next] : nullptr) {
      job->raw = raw;
      if (job->to && job->to != raw) copy_to_cold(job->to, raw, bytes);
    }
    return true;
  }

  void interleave(const Coded& array, const Job* jobs) const {
    const Encoding& own = array.encoding;
    share_out(array.rows, array.rows * own.bytes, threads_, [&](size_t first, size_t end) {
      for (size_t row = first; row < end; ++row) {
        const auto frame = [&](size_t index) { return jobs[row * own.stack + index].raw; };
        join_frames(own.stack, own.outer, own.value_bytes(), frame, array.data + row * own.bytes);
      }
    });
  }

  const size_t threads_;
  size_t bytes_ = 0, spare_bytes_ = 0;
  std::vector<Job> jobs_;
  std::vector<size_t> firsts_;  // The first job for each distinct value.
  WordMap by_address_;          // The same, plus one.
  std::vector<std::pair<const Coded*, size_t>> interleaved_;  // With the first of its jobs.
};

}  // namespace rb

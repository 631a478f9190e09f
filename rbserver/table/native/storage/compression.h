// LZ4 and Zstandard, from the system's own libraries. Only a process that writes or reads a
// compressed field loads them: a server passes the bytes on.
#pragma once

#include <stdexcept>

#include "platform/os.h"
#include "storage/arena.h"

namespace rb {

// A compressed value is a u32 checksum of the rest, and an LZ4 block or a Zstandard frame.
class Compressor {
 public:
  // Null if the library is not installed.
  static const Compressor* named(std::string_view name);

  static size_t most_bytes(size_t raw) { return kChecksum + raw + raw / 128 + 256; }

  // `to` has room for `most_bytes`. Returns the size, or 0 if memory has run out.
  size_t compress(Bytes raw, char* to) const {
    const size_t size = squeeze(raw, to + kChecksum, most_bytes(raw.size()) - kChecksum);
    const u32 checksum = hash_bytes(to + kChecksum, size);
    std::memcpy(to, &checksum, kChecksum);
    return size ? kChecksum + size : 0;
  }

  // False unless the value is whole, and gives exactly `bytes` bytes.
  bool decompress(Bytes value, char* to, size_t bytes) const {
    if (value.size() <= kChecksum || value.size() > most_bytes(bytes)) return false;
    const Bytes rest = value.substr(kChecksum);
    return load_unaligned<u32>(value.data()) == u32(hash_bytes(rest.data(), rest.size())) &&
           expand(rest, to, bytes);
  }

 private:
  static constexpr size_t kChecksum = sizeof(u32);

  virtual size_t squeeze(Bytes raw, char* to, size_t room) const = 0;
  virtual bool expand(Bytes value, char* to, size_t bytes) const = 0;
};

class Lz4 : public Compressor {
 public:
  const os::Library library{"liblz4.so.1"};

 private:
  size_t squeeze(Bytes raw, char* to, size_t room) const override {
    return std::max(compress_(raw.data(), to, raw.size(), room), 0);
  }

  bool expand(Bytes value, char* to, size_t bytes) const override {
    return decompress_(value.data(), to, value.size(), bytes) == i64(bytes);
  }

  using Call = int(const char*, char*, int, int);
  Call* compress_ = library.function<Call>("LZ4_compress_default");
  Call* decompress_ = library.function<Call>("LZ4_decompress_safe");
};

class Zstd : public Compressor {
 public:
  const os::Library library{"libzstd.so.1"};

 private:
  static constexpr int kLevel = 3;
  using Free = size_t(void*);
  using Context = std::unique_ptr<void, Free*>;

  // An error is a size far above any room.
  size_t squeeze(Bytes raw, char* to, size_t room) const override {
    thread_local Context context(nullptr, free_compressor_);
    if (!context) context.reset(new_compressor_());
    const size_t size =
        context ? compress_(context.get(), to, room, raw.data(), raw.size(), kLevel) : 0;
    return size <= room ? size : 0;
  }

  bool expand(Bytes value, char* to, size_t bytes) const override {
    thread_local Context context(nullptr, free_decompressor_);
    if (!context) context.reset(new_decompressor_());
    return context && decompress_(context.get(), to, bytes, value.data(), value.size()) == bytes;
  }

  using Compress = size_t(void*, void*, size_t, const void*, size_t, int);
  using Decompress = size_t(void*, void*, size_t, const void*, size_t);
  void* (*new_compressor_)() = library.function<void*()>("ZSTD_createCCtx");
  void* (*new_decompressor_)() = library.function<void*()>("ZSTD_createDCtx");
  Free* free_compressor_ = library.function<Free>("ZSTD_freeCCtx");
  Free* free_decompressor_ = library.function<Free>("ZSTD_freeDCtx");
  Compress* compress_ = library.function<Compress>("ZSTD_compressCCtx");
  Decompress* decompress_ = library.function<Decompress>("ZSTD_decompressDCtx");
};

inline const Compressor* Compressor::named(std::string_view name) {
  const auto loaded = []<class Kind>(Kind*) -> const Compressor* {
    static const Kind one;
    return one.library ? &one : nullptr;
  };
  return name == "lz4" ? loaded((Lz4*)nullptr) : name == "zstd" ? loaded((Zstd*)nullptr) : nullptr;
}

}  // namespace rb

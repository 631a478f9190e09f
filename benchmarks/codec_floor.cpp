// A codec's own time: its library's call on each value, and nothing else. heap.py loads this.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

template <class Function>
static Function* find(const char* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_NOW), name));
}

extern "C" size_t decompress_each(bool zstd, const char* values, const int64_t* ends, int count,
                                  char* out, int bytes) {
  static auto* const lz4 =
      find<int(const char*, char*, int, int)>("liblz4.so.1", "LZ4_decompress_safe");
  static auto* const with_context = find<size_t(void*, void*, size_t, const void*, size_t)>(
      "libzstd.so.1", "ZSTD_decompressDCtx");
  static void* const context = find<void*()>("libzstd.so.1", "ZSTD_createDCtx")();
  size_t total = 0;
  for (int64_t i = 0, start = 0; i < count; start = ends[i++], out += bytes) {
    total += zstd ? with_context(context, out, bytes, values + start, ends[i] - start)
                  : lz4(values + start, out, ends[i] - start, bytes);
  }
  return total;
}

// TLS 1.3 with a pre-shared key, by the system's OpenSSL. Python's `ssl` would take the GIL back
// after every 16 KiB, and has no such keys before 3.13.
#pragma once

#include <cstring>
#include <memory>
#include <string>

#include "platform/sockets.h"

namespace rb {

// Its objects are opaque, and all of this is the same from OpenSSL 1.1.1 on.
struct OpenSsl {
  static const OpenSsl& loaded() {
    static const OpenSsl one;
    return one;
  }

  static os::Library newest() {
    for (const char* name : {"libssl.so.4", "libssl.so.3"}) {
      if (const os::Library found(name); found) return found;
    }
    return os::Library("libssl.so.1.1");
  }

  using ClientKey = unsigned(void*, const char*, char*, unsigned, unsigned char*, unsigned);
  using ServerKey = unsigned(void*, const char*, unsigned char*, unsigned);
  static constexpr int kSetMinVersion = 123, kSetMaxVersion = 124, kTls13 = 0x304;
  static constexpr int kVerifyPeer = 1, kWantRead = 2;

  const os::Library library = newest();
#define RB_FUNCTION(result, name, ...) \
  result (*const name)(__VA_ARGS__) = library.function<result(__VA_ARGS__)>(#name)
  RB_FUNCTION(const void*, TLS_method);
  RB_FUNCTION(void*, SSL_CTX_new, const void*);
  RB_FUNCTION(void*, SSL_new, void*);
  RB_FUNCTION(void, SSL_free, void*);
  RB_FUNCTION(long, SSL_ctrl, void*, int, long, void*);
  RB_FUNCTION(int, SSL_set_ciphersuites, void*, const char*);
  RB_FUNCTION(int, SSL_set_num_tickets, void*, size_t);
  RB_FUNCTION(void, SSL_set_verify, void*, int, void*);
  RB_FUNCTION(int, SSL_set_ex_data, void*, int, void*);
  RB_FUNCTION(void*, SSL_get_ex_data, const void*, int);
  RB_FUNCTION(void, SSL_set_psk_client_callback, void*, ClientKey*);
  RB_FUNCTION(void, SSL_set_psk_server_callback, void*, ServerKey*);
  RB_FUNCTION(void, SSL_set_connect_state, void*);
  RB_FUNCTION(void, SSL_set_accept_state, void*);
  RB_FUNCTION(void, SSL_set_bio, void*, void*, void*);
  RB_FUNCTION(int, SSL_do_handshake, void*);
  RB_FUNCTION(int, SSL_session_reused, const void*);
  RB_FUNCTION(int, SSL_key_update, void*, int);
  RB_FUNCTION(int, SSL_read, void*, void*, int);
  RB_FUNCTION(int, SSL_write, void*, const void*, int);
  RB_FUNCTION(int, SSL_pending, const void*);
  RB_FUNCTION(int, SSL_get_error, const void*, int);
  RB_FUNCTION(void, ERR_clear_error);
  RB_FUNCTION(int, BIO_new_bio_pair, void**, size_t, void**, size_t);
  RB_FUNCTION(int, BIO_free, void*);
  RB_FUNCTION(size_t, BIO_ctrl_pending, void*);
  RB_FUNCTION(int, BIO_nread0, void*, char**);
  RB_FUNCTION(int, BIO_nread, void*, char**, int);
  RB_FUNCTION(int, BIO_nwrite0, void*, char**);
  RB_FUNCTION(int, BIO_nwrite, void*, char**, int);
#undef RB_FUNCTION
  void* const context = library ? SSL_CTX_new(TLS_method()) : nullptr;  // Null if it is unusable.
};

// Records pass through a pair of rings, so that one system call moves several.
class Tls {
 public:
  static constexpr size_t kKeyBytes = 32;

  Tls(os::Socket& socket, std::string key, bool is_server) : socket_(socket), key_(std::move(key)) {
    require(open_.context && key_.size() == kKeyBytes);
    session_.reset(open_.SSL_new(open_.context));
    void *const session = session_.get(), *outer;
    require(session && open_.BIO_new_bio_pair(&inner_, kRingBytes, &outer, kRingBytes));
    outer_.reset(outer);
    open_.SSL_set_bio(session, inner_, inner_);
    require(open_.SSL_ctrl(session, OpenSsl::kSetMinVersion, OpenSsl::kTls13, nullptr) &&
            open_.SSL_ctrl(session, OpenSsl::kSetMaxVersion, OpenSsl::kTls13, nullptr) &&
            open_.SSL_set_ciphersuites(session, "TLS_AES_128_GCM_SHA256") &&
            open_.SSL_set_num_tickets(session, 0) && open_.SSL_set_ex_data(session, 0, &key_));
    if (is_server) {
      open_.SSL_set_psk_server_callback(session, key_of);
      open_.SSL_set_accept_state(session);
    } else {
      open_.SSL_set_verify(session, OpenSsl::kVerifyPeer, nullptr);  // No certificate is trusted.
      open_.SSL_set_psk_client_callback(session, named_key_of);
      open_.SSL_set_connect_state(session);
    }
  }

  // True once each side has proved that it has the key.
  bool shake_hands() {
    while (!is_secure_) {
      is_secure_ = attempt([&] { return open_.SSL_do_handshake(session_.get()); });
      require(flush() && (!is_secure_ || open_.SSL_session_reused(session_.get())));
      if (!is_secure_ && !fill()) return false;
    }
    return true;
  }

  // These two return the bytes moved, which are 0 in place of a wait.
  size_t write(std::span<const char> bytes) {
    require(is_secure_);
    if (open_.BIO_ctrl_pending(outer_.get()) + kRecordBytes + kSlack > kRingBytes && !flush())
      return 0;
    if (++records_ % kRecordsPerKey == 0) require(open_.SSL_key_update(session_.get(), 0));
    const int count = std::min(bytes.size(), kRecordBytes);
    require(open_.SSL_write(session_.get(), bytes.data(), count) == count);
    return count;
  }

  size_t read(std::span<char> into) {
    require(is_secure_);
    const int most = std::min(into.size(), kRecordBytes);
    while (has_more() || fill()) {
      if (const int count =
              attempt([&] { return open_.SSL_read(session_.get(), into.data(), most); }))
        return count;
    }
    return 0;
  }

  // Whether all that was written has gone to the socket.
  bool flush() {
    for (char* start; open_.BIO_ctrl_pending(outer_.get());) {
      const size_t ready = open_.BIO_nread0(outer_.get(), &start);
      const size_t sent = socket_.send({start, ready}, false);
      if (!sent) return false;
      open_.BIO_nread(outer_.get(), &start, sent);
    }
    return true;
  }

  bool has_more() const {
    return open_.SSL_pending(session_.get()) || open_.BIO_ctrl_pending(inner_);
  }

 private:
  static constexpr size_t kRecordBytes = 16 << 10, kSlack = 512;
  static constexpr size_t kRingBytes = 8 * (kRecordBytes + kSlack);
  static constexpr u64 kRecordsPerKey = 1 << 16;  // RFC 8446 allows AES-GCM about 2^24.

  static unsigned key_of(void* session, const char*, unsigned char* to, unsigned room) {
    const auto* key = static_cast<std::string*>(OpenSsl::loaded().SSL_get_ex_data(session, 0));
    return room < kKeyBytes ? 0 : key->copy(reinterpret_cast<char*>(to), kKeyBytes);
  }

  static unsigned named_key_of(void* session, const char*, char* name, unsigned name_room,
                               unsigned char* to, unsigned room) {
    constexpr char kName[] = "rbserver";
    if (name_room < sizeof kName) return 0;
    return std::memcpy(name, kName, sizeof kName), key_of(session, name, to, room);
  }

  void require(bool holds) const {
    if (holds) return;
    if (open_.library) open_.ERR_clear_error();  // Others in this process share that list.
    throw os::ConnectionEnded("its encryption failed");
  }

  // The call's result, or 0 if it needs more bytes.
  int attempt(auto call) const {
    open_.ERR_clear_error();
    const int result = call();
    require(result > 0 || open_.SSL_get_error(session_.get(), result) == OpenSsl::kWantRead);
    return std::max(result, 0);
  }

  bool fill() {
    char* start;
    const int room = open_.BIO_nwrite0(outer_.get(), &start);
    require(room > 0);
    const size_t count = socket_.receive({start, size_t(room)});
    return count && open_.BIO_nwrite(outer_.get(), &start, count);
  }

  const OpenSsl& open_ = OpenSsl::loaded();
  os::Socket& socket_;
  std::string key_;
  std::unique_ptr<void, int (*)(void*)> outer_{nullptr, open_.BIO_free};
  std::unique_ptr<void, void (*)(void*)> session_{nullptr, open_.SSL_free};
  void* inner_ = nullptr;  // The session owns it.
  bool is_secure_ = false;
  u64 records_ = 0;
};

}  // namespace rb

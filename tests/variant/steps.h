// Stops the process, once, when it reaches the step that the variable RB_STOP_AT names.
// RB_STOP_AFTER says how many times to pass that step first.
#include <csignal>
#include <cstdlib>
#include <cstring>

inline void stop_if_asked(const char* step) {
  static int passed = 0;
  const char *wanted = getenv("RB_STOP_AT"), *after = getenv("RB_STOP_AFTER");
  if (wanted && strcmp(wanted, step) == 0 && passed++ == (after ? atoi(after) : 0)) raise(SIGSTOP);
}

#define RB_STEP(name) stop_if_asked(name)

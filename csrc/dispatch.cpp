#include "dispatch.h"

namespace lamina {

const char* name_of(Level level) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(level)];
}

std::vector<Level> supported_levels() {
  std::vector<Level> levels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back(Level::avx512);
  }
  // Every CPU with these two also converts float16.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    levels.push_back(Level::avx2);
  }
#endif
  levels.push_back(Level::portable);
  return levels;
}

bool has_fast_int16(Level level) {
#if defined(__x86_64__)
  if (level == Level::avx512) return __builtin_cpu_supports("avx512vnni");
#endif
  return level == Level::avx2;
}

}  // namespace lamina

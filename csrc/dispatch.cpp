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

bool has_fast_bfloat16() {
#if defined(__x86_64__)
  // Intel's cores issue this instruction at no more than half the rate of a float32 multiply-add.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace lamina

#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

Level level_named(const std::string& name) {
  for (Level level : supported_levels()) {
    if (name == name_of(level)) return level;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

bool has_fast_int16(Level level) {
#if defined(__x86_64__)
  if (level == Level::avx512) return __builtin_cpu_supports("avx512vnni");
#endif
  return level == Level::avx2;
}

bool prefers_near_prefetch() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

bool has_amx() {
#if defined(__x86_64__) && defined(__linux__) && LAMINA_ASSEMBLES_AMX
  constexpr unsigned kTilesAndBFloat16 = 1 << 24 | 1 << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace lamina

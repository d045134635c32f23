#include "isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace lamina {

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(Isa::avx512);
  }
  // Every CPU with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back(Isa::avx2);
  }
#endif
  isas.push_back(Isa::portable);
  return isas;
}

Isa parse_isa(const std::string& name) {
  for (Isa isa : supported_isas()) {
    if (name == isa_name(isa)) return isa;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

bool has_fast_int16(Isa isa) { return isa == Isa::avx2 || has_vnni(isa); }

bool has_vnni([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  // CPUID is slow in a virtual machine, so it is asked once.
  static const bool has_avx_vnni = [] {
    constexpr unsigned kAvxVnni = 1 << 4;  // in EAX of leaf 7, subleaf 1
    unsigned eax, ebx, ecx, edx;
    return LAMINA_COMPILER_HAS_AMX && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & kAvxVnni;
  }();
  if (isa == Isa::avx512) return __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::avx2) return has_avx_vnni;
#endif
  return false;
}

#if defined(__aarch64__) && defined(__linux__)
bool has_arm_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool has_arm_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }  // HWCAP2_I8MM, which older headers lack
#elif defined(__aarch64__) && defined(__APPLE__)
bool has_arm_dot_product() { return true; }
bool has_arm_i8mm() {
  static const bool has_i8mm = [] {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
  }();
  return has_i8mm;
}
#else
bool has_arm_dot_product() { return false; }
bool has_arm_i8mm() { return false; }
#endif

bool prefers_near_prefetch() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

bool prefers_one_stream() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

bool has_amx() {
#if defined(__x86_64__) && defined(__linux__) && LAMINA_COMPILER_HAS_AMX
  constexpr unsigned kAmxTileAndBf16 = 1 << 24 | 1 << 22;  // in EDX of CPUID leaf 7
  constexpr int kRequestPermission = 0x1023;               // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;                            // XFEATURE_XTILEDATA
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return false;
  if ((edx & kAmxTileAndBf16) != kAmxTileAndBf16) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace lamina

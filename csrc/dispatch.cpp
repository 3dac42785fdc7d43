#include "dispatch.h"

#include <stdexcept>

#if defined(ROWMILL_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(ROWMILL_X86)
#include <cpuid.h>
#elif defined(ROWMILL_NEON_BYTES) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(ROWMILL_NEON_BYTES)
#include <sys/auxv.h>
#endif

namespace rowmill {
namespace {

#if defined(ROWMILL_X86)
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
};

Leaf cpuid(unsigned number, unsigned part = 0) {
  Leaf leaf;
#if defined(_MSC_VER)
  int words[4];
  __cpuidex(words, static_cast<int>(number), static_cast<int>(part));
  leaf = {unsigned(words[0]), unsigned(words[1]), unsigned(words[2]), unsigned(words[3])};
#else
  __cpuid_count(number, part, leaf.a, leaf.b, leaf.c, leaf.d);
#endif
  return leaf;
}

// The registers that the operating system saves when it switches threads.
unsigned saved_registers() {
#if defined(_MSC_VER)
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(unsigned word, std::initializer_list<int> bits) {
  for (const int bit : bits) {
    if (!(word >> bit & 1)) return false;
  }
  return true;
}

#if defined(ROWMILL_EMULATE_VNNI)
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

void add_x86(std::vector<const Kernels*>& usable) {
  enum { kFma = 12, kPopcnt = 23, kXsave = 27, kAvx = 28, kF16c = 29 };  // leaf 1, ecx
  enum { kAvx2Bit = 5, kF = 16, kDq = 17, kBw = 30, kVl = 31 };          // leaf 7, ebx
  enum { kVnni = 11 };                                                   // leaf 7, ecx
  enum { kXmm = 1, kYmm = 2, kMasks = 5, kZmm = 6, kHighZmm = 7 };       // saved registers
  if (cpuid(0).a < 7 || !has(cpuid(1).c, {kFma, kPopcnt, kXsave, kAvx, kF16c})) return;
  const Leaf features = cpuid(7);
  const unsigned saved = saved_registers();
  if (!has(saved, {kXmm, kYmm}) || !has(features.b, {kAvx2Bit})) return;
  if (has(saved, {kMasks, kZmm, kHighZmm}) && has(features.b, {kF, kDq, kBw, kVl})) {
    if (kEmulated || has(features.c, {kVnni})) usable.push_back(&kAvx512Vnni);
    usable.push_back(&kAvx512);
  }
#if defined(ROWMILL_AVX_VNNI)
  enum { kVexVnni = 4 };  // leaf 7, part 1, eax
  const bool vex_vnni = features.a >= 1 && has(cpuid(7, 1).a, {kVexVnni});
  if (kEmulated || vex_vnni) usable.push_back(&kAvxVnni);
#endif
  usable.push_back(&kAvx2);
}
#elif defined(ROWMILL_NEON_BYTES)
void add_neon_bytes(std::vector<const Kernels*>& usable) {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dot = true, i8mm = has("hw.optional.arm.FEAT_I8MM");  // every Arm Mac has the first
#else
  enum { kAsimdDp = 20, kI8mm = 13 };  // Linux's HWCAP_ASIMDDP and HWCAP2_I8MM
  const bool dot = getauxval(AT_HWCAP) >> kAsimdDp & 1, i8mm = getauxval(AT_HWCAP2) >> kI8mm & 1;
#endif
  if (dot && i8mm) usable.push_back(&kNeonI8mm);
  if (dot) usable.push_back(&kNeonDot);
}
#endif

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(ROWMILL_X86)
  add_x86(usable);
#elif defined(ROWMILL_NEON)
#if defined(ROWMILL_NEON_BYTES)
  add_neon_bytes(usable);
#endif
  usable.push_back(&kNeon);
#endif
  usable.push_back(&kPortable);
  return usable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

}  // namespace rowmill

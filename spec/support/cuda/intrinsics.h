// The device functions that need nothing from the emulator.
#pragma once

// clang-format off
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(int(x)); }
inline void __stwb(uint4 *address, uint4 value) { *address = value; }
// One thread runs at a time, and sees all earlier stores.
inline void __threadfence() {}
// clang-format on


// The operators and number types that src/copy/device/shape.rs encodes, and arithmetic with the host's bits.
// This text follows that of signal.cuh.

#define EACH(k, n) _Pragma("unroll") for (int k = 0; k < (n); k++)

enum Op { REPLACE, NEGATE, SUM, PRODUCT, MIN, MAX, AND, OR, XOR, BIT_AND, BIT_OR, BIT_XOR };
enum Number { SIGNED, UNSIGNED, HALF, BRAIN, SINGLE, DOUBLE, COMPLEX_SINGLE, COMPLEX_DOUBLE };

// These intrinsics are never fused into a multiply-add.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }

INLINE float widen(u32 number, u32 bits) {
    if (number != HALF) return __uint_as_float(number == BRAIN ? bits << 16 : bits);
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(bits)));
    return wide;
}

INLINE u32 narrow(u32 number, float wide) {
    const u32 bits = __float_as_uint(wide);
    if (number == SINGLE) return bits;
    if (number == BRAIN) return wide != wide ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(wide));
    return half;
}

template <class T>
INLINE bool takes_source(u32 op, T target, T source) {
    return source != source || (op == MIN ? source < target : source > target);
}

// The entry point of reduce.cu for an operator of the program's. It follows the program's source, which follows
// reduce.cu in the namespace `selvedge`. Whoever compiles it defines SELVEDGE_ELEMENT_BYTES.

namespace selvedge {

// Either argument may be a reference to a constant.
template <class E> __device__ E element_of(E (*)(E, E));
template <class E> __device__ E element_of(E (*)(const E&, E));
template <class E> __device__ E element_of(E (*)(E, const E&));
template <class E> __device__ E element_of(E (*)(const E&, const E&));

using Element = decltype(element_of(&::combine));
static_assert(sizeof(Element) == SELVEDGE_ELEMENT_BYTES, "the element has another size");

// Buffers need no alignment, and an element no default constructor.
union Bytes {
    Element element;
    u8 bytes[sizeof(Element)];

    __device__ Bytes(u64 address) {
        if (address % alignof(Element) == 0) element = *reinterpret_cast<const Element*>(address);
        else memcpy(bytes, reinterpret_cast<const u8*>(address), sizeof(Element));
    }

    __device__ void store(u64 address) const {
        if (address % alignof(Element) == 0) *reinterpret_cast<Element*>(address) = element;
        else memcpy(reinterpret_cast<u8*>(address), bytes, sizeof(Element));
    }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) selvedge_reduce(const Arguments arguments) {
    run_step(arguments, [&](const Work& work) {
        if (arguments.arithmetic.op == REPLACE) {
            return run_vectors(work, Arithmetic{REPLACE, UNSIGNED, 1, 0, 0, 1}, run_tiles<REPLACE, UNSIGNED>(work, 1));
        }
        const u32 count = work.job.bytes / sizeof(Element);
        for (u32 index = work.first * LANES + threadIdx.x % LANES; index < count; index += work.warps * LANES) {
            const u32 at = index * sizeof(Element);
            Bytes total(work.source(0) + at);
#pragma unroll 1
            for (u32 k = 1; k < work.job.sources; k++) {
                total.element = ::combine(total.element, Bytes(work.source(k) + at).element);
            }
#pragma unroll 1
            for (u32 k = 0; k < work.job.destinations; k++) total.store(work.destination(k) + at);
        }
    });
}

}  // namespace selvedge

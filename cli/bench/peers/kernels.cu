// The hand-written kernels of collectives and messages. They work on any GPU's memory that is mapped, a word a thread.

constexpr unsigned THREADS = 256;
constexpr int MOST_RANKS = 16;

// Each block has `len` floats, of which the first `4 * vectors` are moved in fours.
struct Blocks {
    float* to[MOST_RANKS];
    const float* from[MOST_RANKS];
    unsigned targets, sources, vectors, len;
};

template <class Word>
__device__ __forceinline__ Word& word(const void* block, unsigned index) {
    __builtin_assume(__isGlobal(block));
    return ((Word*)block)[index];
}

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
    a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w;
}

// All loads are in flight before the first addition.
template <class Word, int RANKS>
__device__ __forceinline__ void sum_word(const Blocks& blocks, unsigned index) {
    Word values[RANKS];
#pragma unroll
    for (int i = 0; i < RANKS; i++) {
        if (i == 0 || i < blocks.sources) values[i] = word<Word>(blocks.from[i], index);
    }
#pragma unroll
    for (int i = 1; i < RANKS; i++) {
        if (i < blocks.sources) values[0] += values[i];
    }
    for (unsigned i = 0; i < blocks.targets; i++) word<Word>(blocks.to[i], index) = values[0];
}

// Every target gets the sum of the sources. Registers limit occupancy, so the name has the most sources that it takes.
#define SUM(RANKS)                                                                                \
    extern "C" __global__ void sum_##RANKS(const __grid_constant__ Blocks blocks) {               \
        const unsigned thread = blockIdx.x * THREADS + threadIdx.x, single = thread + 3 * blocks.vectors; \
        if (thread < blocks.vectors) sum_word<float4, RANKS>(blocks, thread);                     \
        else if (single < blocks.len) sum_word<float, RANKS>(blocks, single);                     \
    }

SUM(2)
SUM(4)
SUM(8)
SUM(16)

// blockIdx.y picks a source and its target.
extern "C" __global__ void copy(const __grid_constant__ Blocks blocks) {
    const unsigned thread = blockIdx.x * THREADS + threadIdx.x, single = thread + 3 * blocks.vectors;
    const float *to = blocks.to[blockIdx.y], *from = blocks.from[blockIdx.y];
    if (thread < blocks.vectors) word<float4>(to, thread) = word<float4>(from, thread);
    else if (single < blocks.len) word<float>(to, single) = word<float>(from, single);
}

// Runs of words, with a gap of its own on each side. The name ends in the bytes of a word.
#define RUNS(Word, bytes)                                                                                    \
    extern "C" __global__ void runs_##bytes(void* to, const void* from, unsigned len, unsigned run, unsigned to_gap, \
                                            unsigned from_gap) {                                             \
        const unsigned index = blockIdx.x * THREADS + threadIdx.x, gaps = index / run;                       \
        if (index < len) word<Word>(to, index + gaps * to_gap) = word<Word>(from, index + gaps * from_gap);  \
    }

RUNS(unsigned long long, 8)
RUNS(uint4, 16)


// One step of a collective: waits for stamps, combines contiguous sources in order, stores the result to several
// destinations, and posts stamps. src/copy/device/reduce.rs lays out the same arguments.
//
// Whoever compiles it puts the two headers before it. With USER_OPERATOR defined it has no built-in operators and no
// entry point: operator.cuh adds one. After a change, run scripts/build-kernels.

enum : u32 {
    LANES = 32,
    MOST_THREADS = 256,
    MOST_JOBS = 16,
    // Of sources, and of destinations.
    MOST_PLACES = 17,
    // Loads that a thread has in flight.
    DEPTH = 4,
    VECTOR = 16,
    TILE = LANES * DEPTH * VECTOR,
};

// Each side is a run of the launch's addresses, and an offset from all of them.
struct Job {
    u32 source_offset, destination_offset, bytes;
    u8 first_source, sources, first_destination, destinations;
};

// With an `index_size`, the elements are pairs of a value and an index.
struct Arithmetic {
    u8 op, number, size, index_number, index_size;
    // Real numbers are divided by it before they are rounded.
    float divisor;
};

struct Arguments {
    // Sources lie in the slots of the round that it waits for, and destinations in those of the one that it posts.
    Signals waits, posts;
    Arithmetic arithmetic;
    u16 jobs, warps_per_job;
    u64 addresses[2 * MOST_PLACES];
    Job job[MOST_JOBS];
};

// One warp's part of a job: its `first` piece, and every `warps`th after it.
struct Work {
    const u64 *sources, *destinations;
    Job job;
    u32 first, warps;

    INLINE u64 source(u32 k) const { return sources[k] + job.source_offset; }
    INLINE u64 destination(u32 k) const { return destinations[k] + job.destination_offset; }
};

// ---------------------------------------------------------------------------------------------------- memory

struct Vector {
    u32 word[4];
};

INLINE Vector load(u64 address) {
    Vector v;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                 : "l"(address));
    return v;
}

INLINE void store(u64 address, Vector v) {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]),
                 "r"(v.word[3]), "l"(address)
                 : "memory");
}

template <class Unit>
INLINE Vector load_units(u64 address, u32 bytes) {
    Vector v{};
    EACH(k, VECTOR / sizeof(Unit)) {
        const u32 at = k * sizeof(Unit);
        if (at < bytes) v.word[at / 4] |= u32(reinterpret_cast<const Unit*>(address)[k]) << at % 4 * 8;
    }
    return v;
}

template <class Unit>
INLINE void store_units(u64 address, u32 bytes, Vector v) {
    EACH(k, VECTOR / sizeof(Unit)) {
        const u32 at = k * sizeof(Unit);
        if (at < bytes) reinterpret_cast<Unit*>(address)[k] = v.word[at / 4] >> at % 4 * 8;
    }
}

// Up to a vector's bytes, in the widest units that their alignment allows. The rest are zeros.
INLINE Vector load(u64 address, u32 bytes) {
    const u32 alignment = u32(address) | bytes;
    if (alignment % VECTOR == 0) return load(address);
    if (alignment % 4 == 0) return load_units<u32>(address, bytes);
    return alignment % 2 == 0 ? load_units<u16>(address, bytes) : load_units<u8>(address, bytes);
}

INLINE void store(u64 address, u32 bytes, Vector v) {
    const u32 alignment = u32(address) | bytes;
    if (alignment % VECTOR == 0) store(address, v);
    else if (alignment % 4 == 0) store_units<u32>(address, bytes, v);
    else if (alignment % 2 == 0) store_units<u16>(address, bytes, v);
    else store_units<u8>(address, bytes, v);
}

// ---------------------------------------------------------------------------------------------------- arithmetic

// The running result for one vector. Halves are kept as singles, and so fill all of it.
struct Total {
    u32 word[8];
};

INLINE Total widen_vector(u32 number, Vector v) {
    Total total{};
    if (number == HALF) {
        EACH(k, 8) total.word[k] = __float_as_uint(widen(HALF, v.word[k / 2] >> 16 * (k % 2)));
    } else if (number == BRAIN) {
        EACH(k, 8) total.word[k] = k % 2 ? v.word[k / 2] & 0xffff0000 : v.word[k / 2] << 16;
    } else {
        EACH(k, 4) total.word[k] = v.word[k];
    }
    return total;
}

INLINE u32 narrow_pair(u32 number, u32 low, u32 high) {
#if __CUDA_ARCH__ >= 800
    const float upper = __uint_as_float(high), lower = __uint_as_float(low);
    u32 pair;
    if (number == HALF) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
    return pair;
#else
    return narrow(number, __uint_as_float(low)) | narrow(number, __uint_as_float(high)) << 16;
#endif
}

INLINE Vector narrow_total(u32 number, const Total& total) {
    Vector v;
    if (number == HALF) {
        EACH(k, 4) v.word[k] = narrow_pair(HALF, total.word[2 * k], total.word[2 * k + 1]);
    } else if (number == BRAIN) {
        EACH(k, 4) v.word[k] = narrow_pair(BRAIN, total.word[2 * k], total.word[2 * k + 1]);
    } else {
        EACH(k, 4) v.word[k] = total.word[k];
    }
    return v;
}

template <class T>
INLINE T get(const Total& total, int k) {
    if constexpr (sizeof(T) == 8) {
        const u64 bits = total.word[2 * k] | u64(total.word[2 * k + 1]) << 32;
        if constexpr (T(0.5) != 0) return __longlong_as_double(bits);
        else return bits;
    } else if constexpr (T(0.5) != 0) {
        return __uint_as_float(total.word[k]);
    } else {
        return total.word[k * sizeof(T) / 4] >> k * sizeof(T) % 4 * 8;
    }
}

template <class T>
INLINE void set(Total& total, int k, T value) {
    if constexpr (sizeof(T) == 8) {
        u64 bits;
        if constexpr (T(0.5) != 0) bits = __double_as_longlong(value);
        else bits = value;
        total.word[2 * k] = bits, total.word[2 * k + 1] = bits >> 32;
    } else if constexpr (T(0.5) != 0) {
        total.word[k] = __float_as_uint(value);
    } else {
        const u32 at = k * sizeof(T) % 4 * 8, mask = ~0u >> (32 - 8 * sizeof(T)) << at;
        u32& word = total.word[k * sizeof(T) / 4];
        word = (word & ~mask) | (u32(value) << at & mask);
    }
}

// Sets the first N numbers `a` of a total to the expression, in which `b` is the next operand's.
#define MERGE(T, N, expression)                              \
    EACH(k, N) {                                             \
        const T a = get<T>(total, k), b = get<T>(next, k);   \
        set<T>(total, k, expression);                        \
    }

template <class T, int N>
INLINE void merge_reals(u32 op, Total& total, const Total& next) {
    if (op == SUM) MERGE(T, N, add(a, b))
    else if (op == PRODUCT) MERGE(T, N, multiply(a, b))
    else if (op == MIN) MERGE(T, N, takes_source(MIN, a, b) ? b : a)
    else MERGE(T, N, takes_source(MAX, a, b) ? b : a)
}

template <class T>
INLINE void multiply_complex(Total& total, const Total& next) {
    EACH(k, VECTOR / sizeof(T) / 2) {
        const T p = get<T>(total, 2 * k), q = get<T>(total, 2 * k + 1);
        const T r = get<T>(next, 2 * k), s = get<T>(next, 2 * k + 1);
        set<T>(total, 2 * k, add(multiply(p, r), -multiply(q, s)));
        set<T>(total, 2 * k + 1, add(multiply(p, s), multiply(q, r)));
    }
}

template <class T>
INLINE void merge_integers(u32 op, u32 number, Total& total, const Total& next) {
    enum { N = VECTOR / sizeof(T) };
    // These flips give MIN and MAX, of signed numbers too, the order of an unsigned MIN.
    const T flip = T(number == SIGNED ? T(1) << (8 * sizeof(T) - 1) : 0) ^ T(op == MAX ? ~0ull : 0);
    // A logical operator's result, by how many of its operands hold.
    const u32 results = op == AND ? 4 : op == OR ? 6 : 2;
    if (op == SUM) MERGE(T, N, a + b)
    else if (op == PRODUCT) MERGE(T, N, 1u * a * b)
    else if (op <= MAX) MERGE(T, N, T(b ^ flip) < T(a ^ flip) ? b : a)
    else MERGE(T, N, results >> ((a != 0) + (b != 0)) & 1)
}

// The field of a pair that starts at this byte.
INLINE u64 field(const Total& pair, u32 at, u32 size) {
    const u64 low = get<u64>(pair, 0), high = get<u64>(pair, 1);
    return (at == 8 ? high : at ? low >> 8 * at | high << (64 - 8 * at) : low) & ~0ull >> (64 - 8 * size);
}

// A key that is least for the real number that MIN or MAX prefers. All NaNs share the least, and both zeros share one.
INLINE u64 preference(u32 op, u32 number, u32 size, u64 bits) {
    const u64 sign = 1ull << (size * 8 - 1), magnitude = bits & (sign - 1);
    u64 key = number == SIGNED ? bits ^ sign : bits;
    if (number > UNSIGNED) {
        const u32 fraction = number == HALF ? 10 : number == BRAIN ? 7 : number == SINGLE ? 23 : 52;
        if (magnitude > sign - (1ull << fraction)) return 0;
        key = bits & sign ? sign - magnitude : sign + magnitude;
    }
    return op == MIN ? key : ~key;
}

// The indices settle a tie.
INLINE void pick(const Arithmetic& how, Total& total, const Total& next) {
    const auto value = [&](const Total& pair) {
        return preference(how.op, how.number, how.size, field(pair, 0, how.size));
    };
    const auto index = [&](const Total& pair) {
        return preference(MIN, how.index_number, how.index_size, field(pair, how.size, how.index_size));
    };
    if (value(next) < value(total) || (value(next) == value(total) && index(next) < index(total))) total = next;
}

INLINE void merge(const Arithmetic& how, Total& total, const Total& next) {
    const u32 op = how.op, number = how.number;
    if (how.index_size) pick(how, total, next);
    else if (number == SINGLE) merge_reals<float, 4>(op, total, next);
    else if (number == DOUBLE) merge_reals<double, 2>(op, total, next);
    else if (number == HALF || number == BRAIN) merge_reals<float, 8>(op, total, next);
    else if (number == COMPLEX_SINGLE) multiply_complex<float>(total, next);
    else if (number == COMPLEX_DOUBLE) multiply_complex<double>(total, next);
    else if (op >= BIT_AND) MERGE(u32, 4, op == BIT_AND ? a & b : op == BIT_OR ? a | b : a ^ b)
    else if (how.size == 4) merge_integers<u32>(op, number, total, next);
    else if (how.size == 8) merge_integers<u64>(op, number, total, next);
    else if (how.size == 2) merge_integers<u16>(op, number, total, next);
    else merge_integers<u8>(op, number, total, next);
}

INLINE void divide(u32 number, Total& total, float divisor) {
    if (number == DOUBLE) {
        EACH(k, 2) set(total, k, __ddiv_rn(get<double>(total, k), divisor));
    } else {
        EACH(k, 8) if (k < 4 || number != SINGLE) set(total, k, __fdiv_rn(get<float>(total, k), divisor));
    }
}

// ---------------------------------------------------------------------------------------------------- the loops

// The bytes of a job that whole tiles cover, if all its addresses are aligned for them.
INLINE u32 tiled_bytes(const Work& work) {
    if (work.job.bytes < TILE) return 0;
    u32 bits = 0;
#pragma unroll 1
    for (u32 k = 0; k < work.job.sources; k++) bits |= work.source(k);
#pragma unroll 1
    for (u32 k = 0; k < work.job.destinations; k++) bits |= work.destination(k);
    return bits % VECTOR ? 0 : work.job.bytes / TILE * TILE;
}

// The bulk of copies and of floating-point sums, a tile for each warp at a time. Gives the bytes that it has covered.
template <u32 OP, u32 NUMBER>
INLINE u32 run_tiles(const Work& work, float divisor) {
    const Arithmetic how{OP, NUMBER};
    const u32 end = tiled_bytes(work);
#pragma unroll 1
    for (u32 at = work.first * TILE + threadIdx.x % LANES * VECTOR; at < end; at += work.warps * TILE) {
        const u32 from = work.job.source_offset + at, to = work.job.destination_offset + at;
        Total totals[DEPTH];
        EACH(k, DEPTH) totals[k] = widen_vector(NUMBER, load(work.sources[0] + from + k * LANES * VECTOR));
#pragma unroll 1
        for (u32 source = 1; OP != REPLACE && source < work.job.sources; source++) {
            const u64 address = work.sources[source] + from;
            Vector next[DEPTH];
            EACH(k, DEPTH) next[k] = load(address + k * LANES * VECTOR);
            EACH(k, DEPTH) merge(how, totals[k], widen_vector(NUMBER, next[k]));
        }
        if (OP != REPLACE && divisor != 1) EACH(k, DEPTH) divide(NUMBER, totals[k], divisor);
        Vector results[DEPTH];
        EACH(k, DEPTH) results[k] = narrow_total(NUMBER, totals[k]);
#pragma unroll 1
        for (u32 destination = 0; destination < work.job.destinations; destination++) {
            const u64 address = work.destinations[destination] + to;
            EACH(k, DEPTH) store(address + k * LANES * VECTOR, results[k]);
        }
    }
    return end;
}

// Any operator and alignment, from byte `start` on: a vector or a pair for each thread at a time. Several sources are
// in flight, since a short reduction is nothing but their latency.
INLINE void run_vectors(const Work& work, const Arithmetic& how, u32 start) {
    const u32 step = how.index_size ? how.size + how.index_size : VECTOR;
    const u32 number = how.index_size ? UNSIGNED : how.number, thread = work.first * LANES + threadIdx.x % LANES;
#pragma unroll 1
    for (u32 at = start + thread * step; at < work.job.bytes; at += work.warps * LANES * step) {
        const u32 bytes = min(step, work.job.bytes - at);
        Total total{};
        Vector next[DEPTH]{};
#pragma unroll 1
        for (u32 source = 0; source < work.job.sources; source++) {
            if (source % DEPTH == 0) {
                EACH(k, DEPTH) if (source + k < work.job.sources) next[k] = load(work.source(source + k) + at, bytes);
            }
            const Total operand = widen_vector(number, next[0]);
            EACH(k, DEPTH - 1) next[k] = next[k + 1];
            if (source == 0) total = operand;
            else merge(how, total, operand);
        }
        if (how.divisor != 1) divide(number, total, how.divisor);
        const Vector result = narrow_total(number, total);
#pragma unroll 1
        for (u32 k = 0; k < work.job.destinations; k++) store(work.destination(k) + at, bytes, result);
    }
}

// ---------------------------------------------------------------------------------------------------- the kernel

template <class Run>
INLINE void run_step(const Arguments& arguments, Run run) {
    __shared__ u64 addresses[2 * MOST_PLACES];
    u32 awaited, posted;
    find_round(arguments.waits, awaited);
    // A launch that ends one round and starts the next would race with itself for their count.
    if (arguments.posts.state == arguments.waits.state) posted = awaited + 1;
    else find_round(arguments.posts, posted);
#pragma unroll 1
    for (u32 k = threadIdx.x; k < 2 * MOST_PLACES; k += blockDim.x) {
        addresses[k] = resolve_base(arguments.addresses[k], k < MOST_PLACES ? awaited : posted);
    }
    const u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / LANES, first = warp / arguments.jobs;
    const Job job = arguments.job[warp - first * arguments.jobs];
    __syncthreads();
    wait_for_stamps(arguments.waits, awaited);
    if (first < arguments.warps_per_job) {
        const u64* destinations = addresses + MOST_PLACES + job.first_destination;
        run(Work{addresses + job.first_source, destinations, job, first, arguments.warps_per_job});
    }
    post_stamps(arguments.posts, posted);
}

#ifndef USER_OPERATOR
extern "C" __global__ void __launch_bounds__(MOST_THREADS) selvedge_reduce(const Arguments arguments) {
    run_step(arguments, [&](const Work& work) {
        const Arithmetic how = arguments.arithmetic;
        u32 done = 0;
        if (how.op == REPLACE) done = run_tiles<REPLACE, UNSIGNED>(work, 1);
        else if (how.op == SUM && how.number == SINGLE) done = run_tiles<SUM, SINGLE>(work, how.divisor);
        else if (how.op == SUM && how.number == BRAIN) done = run_tiles<SUM, BRAIN>(work, how.divisor);
        else if (how.op == SUM && how.number == HALF) done = run_tiles<SUM, HALF>(work, how.divisor);
        else if (how.op == SUM && how.number == DOUBLE) done = run_tiles<SUM, DOUBLE>(work, how.divisor);
        run_vectors(work, how, done);
    });
}
#endif

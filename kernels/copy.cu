// Runs a batch of layout-to-layout copies in one launch. docs/kernels.md gives the overview, and
// src/copy/device/{shape,deal,table}.rs write the table that is read here.
//
// It includes nothing, so NVRTC needs no toolkit. Whoever compiles it puts the two headers before it, and defines:
//   ARGUMENT_WORDS   the size of the parameter block
//   TABLE_DRIVEN     which shapes are read from the table: 0 none, 1 plain nests, 2 all
// and in a specialised build:
//   HAS_WIDE_JOBS    whether the jobs have wide records
//   CONSTANT_WORDS   the first shapes, and
//   CONSTANT_SHAPES  a tree of BELOW(position, earlier, others), whose leaves are FROM_TABLE, or
//                    SHAPE(position, deepest chain, scalars in 16 bytes)
//
// After a change, run scripts/build-kernels.

#ifndef HAS_WIDE_JOBS
#define HAS_WIDE_JOBS (arguments.wide_jobs != 0)
#endif

enum : u32 {
    LANES = 32,
    WARPS = 4,
    // Loads that a thread issues before its first store.
    IN_FLIGHT = 4,
    // Shared memory of one warp: the largest tile with its padding.
    TILE_BYTES = 4352,
    GROUPS = 4,
    PAIR_BYTES = 32,
    NODE_WORDS = 3,
    // The blocks that must fit on a multiprocessor, which leave a thread 80 or 64 registers.
    BLOCKS = TABLE_DRIVEN == 2 ? 6 : 8,
};

enum Path { NEST, TREE, TILE };
enum Kind { STRIDE, LIST, WIDE_LIST, RUNS, SEQUENCE };

// ---------------------------------------------------------------------------------------------------- the table

// Pairs of jobs that have 2^shift threads each. A thread of the group finds its pair at this byte of the table:
// (thread >> shift) * PAIR_BYTES + offset.
struct Group {
    u32 shift;
    int offset;
};

struct Arguments {
    Signals signals;
    Group groups[GROUPS];
    const u64* table;       // Used only if it is in device memory.
    u32 wide_jobs, shapes;  // Positions in the table.
    u64 has_preamble;       // Whether it is a replay, waits for stamps, or has indirect bases.
    // The table, of which the bases come first and are always here.
    u64 words[ARGUMENT_WORDS - sizeof(Signals) / 8 - GROUPS - 3];
};

// Whoever loads the PTX sets the constant, and the driver's compiler then drops the other case.
INLINE bool is_table_in_memory() {
    u32 is_so;
    asm("mov.u32 %0, 0; // table in memory" : "=r"(is_so));
    return is_so;
}

// The table as data, counted from `origin`.
struct Table {
    enum { IS_CONSTANT = false, DEPTH = 1, SCALARS = 1 };
    const Arguments& arguments;
    u32 origin;

    template <class T, int N>
    INLINE void read_at_byte(u64 byte, T (&out)[N]) const {
        if (is_table_in_memory()) {
            EACH(k, N) out[k] = __ldg((const T*)((const u8*)arguments.table + byte) + k);
        } else {
            EACH(k, N) out[k] = ((const T*)((const u8*)arguments.words + byte))[k];
        }
    }

    template <int N>
    INLINE void read(u32 at, u64 (&out)[N]) const {
        read_at_byte(8ull * (origin + at), out);
    }

    INLINE u64 operator[](u32 at) const {
        u64 word[1];
        read(at, word);
        return word[0];
    }

    INLINE int list_entry(u32 list, u32 index) const {
        int entry[1];
        read_at_byte(8ull * (origin + list) + 4ull * index, entry);
        return entry[0];
    }
};

#ifdef CONSTANT_WORDS
__device__ const u64 constants[] = {CONSTANT_WORDS};

// A shape with one source, as constants: its loops unroll, and every read folds into the instruction that uses it.
// The loops' bounds are part of the type because NVRTC unrolls before it folds.
template <int MOST_NODES, int MOST_SCALARS>
struct Constants {
    enum { IS_CONSTANT = true, DEPTH = MOST_NODES, SCALARS = MOST_SCALARS };
    u32 origin;

    template <int N>
    INLINE void read(u32 at, u64 (&out)[N]) const {
        EACH(k, N) out[k] = constants[origin + at + k];
    }

    INLINE u64 operator[](u32 at) const { return constants[origin + at]; }
    // Shapes with lists are never constants.
    INLINE int list_entry(u32, u32) const { __builtin_unreachable(); }
};
#endif

// The first word of a shape. Its destination's chain follows, then one chain for each source.
struct Shape {
    u64 bits;
    INLINE u32 path() const { return u8(bits); }
    // The widest word that the strides and run lengths allow.
    INLINE u32 widest() const { return u8(bits >> 8); }
    // The size of the largest scalar, or 0 if there is no arithmetic.
    INLINE u32 scalar() const { return u8(bits >> 16); }
    INLINE u32 sources() const { return bits >> 32; }
};

// The nodes of one side, outermost first, which turn a position in the packed bytes into an offset.
struct Chain {
    u64 bits;
    INLINE u32 first() const { return u32(bits); }
    INLINE u32 depth() const { return u16(bits >> 32); }
    INLINE u32 op() const { return u8(bits >> 48); }
    INLINE u32 number() const { return bits >> 56 & 7; }
    // The bytes of one scalar.
    INLINE u32 scalar() const { return bits >> 59; }
};

struct Node {
    u64 words[NODE_WORDS];
    // The bytes of one repeat or, for RUNS and SEQUENCE, the number of parts.
    INLINE u64 size() const { return words[0] << 3 >> 3; }
    INLINE u32 kind() const { return words[0] >> 61; }
    // A STRIDE has a stride. The others have a list, whose entries count in so many bytes.
    INLINE u64 stride() const { return words[2]; }
    INLINE u32 list() const { return words[2] >> 32; }
    INLINE int scale() const { return int(words[2]); }

    // words[1] is (2^64 - 1) / size. The product is exact for 32-bit numbers, and at most one short for others.
    INLINE u32 divide(u32 n) const {
        const u32 next = n + 1;
        return (u64(u32(words[1] >> 32)) * next + __umulhi(u32(words[1]), next)) >> 32;
    }
    INLINE u64 divide(u64 n) const {
        const u64 quotient = __umul64hi(words[1], n + 1);
        return quotient + (n - quotient * size() >= size());
    }
};

INLINE u32 lane() { return threadIdx.x % LANES; }

// A job's record is four 32-bit numbers: the offsets of its destination and its source, its size, and these bits, of
// which the lowest five are its group's shift. A job that is both halves of its pair has all of the pair's threads.
enum : u32 { IS_HALF = 1 << 5, TO_BASE_SHIFT = 6, FROM_BASE_SHIFT = 14, SHAPE_SHIFT = 22 };

// Where one side of a job starts.
struct Place {
    u64 base;
    i64 offset;
};

// A place as a list or a wide record has it: the offset, above 10 bits that say from which base.
INLINE Place unpack_place(const Arguments& arguments, u64 bits) {
    return {arguments.words[u32(bits & 1023)], i64(bits) >> 10};
}

// What one thread has to do: of a job's words, number `first` and every `step()`th after it.
struct Work {
    Table table;
    u32 bits;          // Of the job's record.
    u32 shape;
    u32 first;
    u64 size;          // Packed bytes, or tiles.
    Place to, from;    // With several sources, the offset of `from` is the position of a list of places.
    u32 to_alignment;  // The low bits of the destination's base, which are known before an indirect one is read.
    u32 number;        // Of the round.

    INLINE u32 step() const { return 1u << bits % 32 >> (bits / IS_HALF % 2); }
    INLINE u64 address(Place place) const { return resolve_base(place.base, number) + place.offset; }
    INLINE u64 source(u32 k, u32 sources) const {
        return address(sources == 1 ? from : unpack_place(table.arguments, table[u32(from.offset) + k]));
    }
};

// The last of `count` entries whose key is at most `target`.
template <class Key, class Words>
INLINE u32 search(const Words& words, u32 first, u32 step, u32 count, Key target) {
    u32 low = 0;
#pragma unroll 1
    while (count > 1) {
        const u32 half = count / 2;
        if (Key(words[first + (low + half) * step]) <= target) low += half;
        count -= half;
    }
    return low;
}

// Two dependent loads, for any number of jobs: the job's record, and then its bases.
INLINE Work find_work(const Arguments& arguments) {
    const u32 thread = blockIdx.x * (WARPS * LANES) + threadIdx.x;
    // The groups come in falling order of shift, so no other group's formula gives a later pair than the right one's.
    int pair = 0;
    EACH(k, GROUPS) {
        const int own = (thread >> arguments.groups[k].shift) * PAIR_BYTES + arguments.groups[k].offset;
        pair = k ? max(pair, own) : own;
    }
    // The halves of a pair take alternate warps, so that the sectors which they share are fetched once.
    const u32 at = pair + (thread & LANES) / 2;
    const Table table{arguments, 0};
    u64 job[2];
    table.read_at_byte(at, job);
    const u32 bits = job[1] >> 32, in_pair = thread & ~__funnelshift_l(0, ~0u, bits);
    const u32 first = (bits & IS_HALF ? in_pair / 2 : in_pair) & -LANES | thread % LANES;
    Work work{table, bits, bits >> SHAPE_SHIFT, first, u32(job[1])};
    work.to = {arguments.words[u8(bits >> TO_BASE_SHIFT)], u32(job[0])};
    work.from = {arguments.words[u8(bits >> FROM_BASE_SHIFT)], u32(job[0] >> 32)};
    // If any job's numbers do not fit, each has a second record of twice the size.
    if (HAS_WIDE_JOBS) {
        u64 wide[4];
        table.read(arguments.wide_jobs + (at - arguments.groups[0].offset) / 4, wide);
        work.shape = u32(wide[0]), work.size = wide[1];
        work.to = unpack_place(arguments, wide[2]), work.from = unpack_place(arguments, wide[3]);
    }
    return work;
}

// ---------------------------------------------------------------------------------------------------- addresses

// Strides and index lists, under 2 GiB. All lanes take the same nodes.
template <int N, class Words>
INLINE void locate_in_nest(const Words& words, Chain chain, u64 origin, const u32 (&position)[N], u64 (&address)[N]) {
    u32 rest[N];
    EACH(k, N) rest[k] = position[k], address[k] = origin;
#pragma unroll(Words::DEPTH)
    for (u32 level = 0; level < (Words::IS_CONSTANT ? Words::DEPTH : chain.depth()); level++) {
        if (level >= chain.depth()) break;
        Node node;
        words.read(chain.first() + level * NODE_WORDS, node.words);
        u32 index[N];
        EACH(k, N) index[k] = Words::IS_CONSTANT ? rest[k] / u32(node.size()) : node.divide(rest[k]);
        EACH(k, N) rest[k] -= index[k] * u32(node.size());
        if (node.kind() == STRIDE) {
            EACH(k, N) address[k] += index[k] * node.stride();
        } else {
            EACH(k, N) address[k] += i64(words.list_entry(node.list(), index[k])) * node.scale();
        }
    }
    EACH(k, N) address[k] += rest[k];
}

// Any form and any size. Lanes part ways in a sequence.
template <class Words>
INLINE u64 locate_in_tree(const Words& words, Chain chain, u64 address, u64 rest) {
    u32 at = chain.first(), depth = chain.depth();
#pragma unroll 1
    while (depth) {
        Node node;
        words.read(at, node.words);
        if (node.kind() < RUNS) {
            u64 index = node.divide(rest);
            rest -= index * node.size();
            if (node.kind() == LIST) index = i64(words.list_entry(node.list(), u32(index)));
            if (node.kind() == WIDE_LIST) index = words[node.list() + u32(index)];
            address += index * (node.kind() == STRIDE ? node.stride() : node.scale());
            at += NODE_WORDS, depth--;
        } else {
            // Three arrays: where each part starts in the packed bytes, its offset, and in a sequence its chain.
            const u32 parts = u32(node.size());
            const u32 part = node.list() + search(words, node.list(), 1, parts, rest);
            rest -= words[part];
            address += words[part + parts];
            const Chain inner{node.kind() == SEQUENCE ? words[part + 2 * parts] : 0};
            at = inner.first(), depth = inner.depth();
        }
    }
    return address + rest;
}

template <class Words>
INLINE u64 locate(const Words& words, Shape shape, Chain chain, u64 origin, u64 position) {
    if (shape.path() == TREE) return locate_in_tree(words, chain, origin, position);
    const u32 narrow[1] = {u32(position)};
    u64 address[1];
    locate_in_nest(words, chain, origin, narrow, address);
    return address[0];
}

// The widest word that both the shape and the real addresses, or-ed together, allow.
INLINE u32 word_size(Shape shape, u64 addresses) {
    const u32 bits = u32(addresses) | shape.widest();
    return bits & -bits;
}

// ---------------------------------------------------------------------------------------------------- copies

// Up to 16 bytes, in the registers that a load fills. Any move from one of them would wait for the load.
struct Word {
    u32 x, y, z, w;
};

// An address, with loads and stores of SIZE aligned bytes. They are PTX because NVRTC 12.1 never finishes working out
// which memory the same accesses touch when they go through pointers.
#define DEFINE_ADDRESS(Name, Integer, AT, SPACE)                                                                     \
    struct Name {                                                                                                    \
        Integer at;                                                                                                  \
        template <int SIZE>                                                                                          \
        INLINE void load(Word& v) const {                                                                            \
            if (SIZE == 16) {                                                                                        \
                asm volatile("ld." SPACE ".v4.u32 {%0, %1, %2, %3}, [%4];"                                           \
                             : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : AT(at));                                 \
            } else if (SIZE == 8) asm volatile("ld." SPACE ".v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : AT(at)); \
            else asm volatile("ld." SPACE ".u%2 %0, [%1];" : "=r"(v.x) : AT(at), "n"(SIZE * 8));                     \
        }                                                                                                            \
        template <int SIZE>                                                                                          \
        INLINE void store(Word v) const {                                                                            \
            if (SIZE == 16) {                                                                                        \
                asm volatile("st." SPACE ".v4.u32 [%0], {%1, %2, %3, %4};"                                           \
                             ::AT(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));                                      \
            } else if (SIZE == 8) asm volatile("st." SPACE ".v2.u32 [%0], {%1, %2};" ::AT(at), "r"(v.x), "r"(v.y));  \
            else asm volatile("st." SPACE ".u%2 [%0], %1;" ::AT(at), "r"(v.x), "n"(SIZE * 8));                       \
        }                                                                                                            \
    }
DEFINE_ADDRESS(Global, u64, "l", "global");
DEFINE_ADDRESS(Shared, u32, "r", "shared");

extern __shared__ uint4 tiles[];

// Runs statements in which SIZE is `size` as a constant.
#define SIZED(size, ...) { constexpr u32 SIZE = size; __VA_ARGS__; }
#define WITH_WORD_SIZE(widest, size, ...)                       \
    if (widest >= 8 && size == 8) SIZED(8, __VA_ARGS__)         \
    else if (widest >= 4 && size == 4) SIZED(4, __VA_ARGS__)    \
    else if (widest >= 16 && size == 16) SIZED(16, __VA_ARGS__) \
    else if (widest >= 2 && size == 2) SIZED(2, __VA_ARGS__)    \
    else SIZED(1, __VA_ARGS__)

// The widest word for which there must be code.
template <class Words>
INLINE u32 widest(const Words& words) { return Words::IS_CONSTANT ? Shape{words[0]}.widest() : 16; }

// The words that a thread has in flight.
struct Moves {
    Word word[IN_FLIGHT];
    bool live[IN_FLIGHT];

    template <class Space, int SIZE, int FIRST = 0, class Addresses>
    INLINE void load(const Addresses& from) {
        EACH(k, IN_FLIGHT) if (k >= FIRST && live[k]) Space{from[k]}.template load<SIZE>(word[k]);
    }

    template <class Space, int SIZE, class Addresses>
    INLINE void store(const Addresses& to) const {
        EACH(k, IN_FLIGHT) if (live[k]) Space{to[k]}.template store<SIZE>(word[k]);
    }
};

template <class Words>
INLINE void locate_all(const Words& words, Chain chain, u64 origin, const u32 (&at)[IN_FLIGHT], u64 (&out)[IN_FLIGHT]) {
    locate_in_nest(words, chain, origin, at, out);
}

template <class Words>
INLINE void locate_all(const Words& words, Chain chain, u64 origin, const u64 (&at)[IN_FLIGHT], u64 (&out)[IN_FLIGHT]) {
    EACH(k, IN_FLIGHT) out[k] = k && at[k] == at[0] ? out[0] : locate_in_tree(words, chain, origin, at[k]);
}

template <class Words>
INLINE Word lead(const Words& words, Chain chain, u64 from, u32 position, u32 size) {
    u64 address[1];
    locate_in_nest(words, chain, from, {position}, address);
    Word word;
    WITH_WORD_SIZE(widest(words), size, Global{address[0]}.load<SIZE>(word))
    return word;
}

// Adjacent lanes take adjacent words, whatever their size turns out to be. Nothing is worked out for the destination
// until the loads are under way.
template <class Position, class Words>
INLINE void copy(const Words& words, Shape shape, const Work& work) {
    const Chain to_chain{words[1]}, from_chain{words[2]};
    const u64 from = work.from.base + work.from.offset;
    const u32 size = word_size(shape, from | work.to_alignment | work.to.offset);
    const Position end = work.size;
    Position first = work.first * size;
    if (first >= end) return;
    // In a nest the first word does not wait for the addresses of the others, which a small job does not have.
    constexpr bool LEADS = sizeof(Position) == 4;
    Word leader{};
    if (LEADS) leader = lead(words, from_chain, from, first, size);
#pragma unroll 1
    while (true) {
        Moves moves{{leader}};
        const Position step = work.step() * size;
        Position at[IN_FLIGHT];
        EACH(k, IN_FLIGHT) {
            moves.live[k] = k == 0 || first + k * step < end;
            // An idle slot repeats the first, so that it stays inside the index lists.
            at[k] = Words::IS_CONSTANT || moves.live[k] ? first + k * step : first;
        }
        u64 addresses[IN_FLIGHT];
        if (!LEADS || moves.live[1]) {
            locate_all(words, from_chain, from, at, addresses);
            WITH_WORD_SIZE(widest(words), size, moves.load<Global, SIZE, LEADS>(addresses))
        }
        locate_all(words, to_chain, work.address(work.to), at, addresses);
        WITH_WORD_SIZE(widest(words), size, moves.store<Global, SIZE>(addresses))
        first += IN_FLIGHT * step;
        if (first >= end) return;
        if (LEADS) leader = lead(words, from_chain, from, first, size);
    }
}

// Planes whose rows are adjacent elements in the source, and whose columns are in the destination. A warp reads a
// square tile by rows into shared memory, and writes it by columns. The chains lead to a plane.
template <class Words>
INLINE void transpose_tile(const Words& words, Shape shape, const Work& work, u32 tile) {
    u64 plane[5];
    words.read(3, plane);
    const u32 columns = u32(plane[0]), rows = u32(plane[1]);
    const u64 row_stride = plane[2], column_stride = plane[3];
    const u32 element_shift = u8(plane[4]), side_shift = u8(plane[4] >> 8), line_shift = element_shift + side_shift;
    const u32 element = 1 << element_shift, side = 1 << side_shift, line = 1 << line_shift;
    // The padding puts the elements of a column in different banks.
    const u32 pitch = line + max(element, 4u);
    const u32 mine = u32(__cvta_generic_to_shared(tiles)) + threadIdx.x / LANES * TILE_BYTES;

    const u32 across = (columns + side - 1) >> side_shift, down = (rows + side - 1) >> side_shift;
    const u32 band = tile / across, number[1] = {band / down};
    const u32 column = tile % across << side_shift, row = band % down << side_shift;
    const u32 width = min(columns - column, side), height = min(rows - row, side);

    u64 to[1] = {work.address(work.to)}, from[1] = {work.address(work.from)};
    const u32 size = word_size(shape, to[0] | from[0]);
    locate_in_nest(words, Chain{words[1]}, to[0] + column * column_stride + u64(row) * element, number, to);
    locate_in_nest(words, Chain{words[2]}, from[0] + row * row_stride + u64(column) * element, number, from);

#pragma unroll 1
    for (u32 first = lane() * size; first < height * line; first += IN_FLIGHT * LANES * size) {
        Moves moves{};
        u32 targets[IN_FLIGHT];
        u64 sources[IN_FLIGHT];
        EACH(k, IN_FLIGHT) {
            const u32 at = first + k * LANES * size, y = at >> line_shift, byte = at & (line - 1);
            moves.live[k] = y < height && byte < width * element;
            targets[k] = mine + y * pitch + byte, sources[k] = from[0] + y * row_stride + byte;
        }
        WITH_WORD_SIZE(widest(words), size, moves.load<Global, SIZE>(sources), moves.store<Shared, SIZE>(targets))
    }
    __syncwarp();
#pragma unroll 1
    for (u32 first = lane() * size; first < width * line; first += IN_FLIGHT * LANES * size) {
        Moves moves{};
        u64 targets[IN_FLIGHT];
        u32 sources[IN_FLIGHT];
        EACH(k, IN_FLIGHT) {
            const u32 at = first + k * LANES * size, x = at >> line_shift, byte = at & (line - 1);
            moves.live[k] = x < width && byte < height * element;
            targets[k] = to[0] + x * column_stride + byte;
            sources[k] = mine + (byte >> element_shift) * pitch + x * element + (byte & (element - 1));
        }
        WITH_WORD_SIZE(widest(words), size, moves.load<Shared, SIZE>(sources), moves.store<Global, SIZE>(targets))
    }
}

template <class Words>
INLINE void transpose(const Words& words, Shape shape, const Work& work) {
#pragma unroll 1
    for (u32 tile = work.first / LANES; tile < u32(work.size); tile += work.step() / LANES) {
        transpose_tile(words, shape, work, tile);
        __syncwarp();
    }
}

// ---------------------------------------------------------------------------------------------------- arithmetic

// Up to 16 bytes.
struct Value {
    u64 low, high;
};

// `alignment` is less than `size` only for scalars that are not aligned themselves.
INLINE Value load(u64 address, u32 size, u32 alignment) {
    Word word{};
    if (alignment < size) {
        Value value{0, 0};
#pragma unroll 1
        for (u32 k = size; k--;) {
            Global{address + k}.load<1>(word);
            value = {value.low << 8 | word.x, value.high << 8 | value.low >> 56};
        }
        return value;
    }
    WITH_WORD_SIZE(16, size, Global{address}.load<SIZE>(word))
    return {word.x | u64(word.y) << 32, word.z | u64(word.w) << 32};
}

INLINE void store(u64 address, u32 size, u32 alignment, Value value) {
    if (alignment < size) {
#pragma unroll 1
        for (u32 k = 0; k < size; k++) {
            Global{address + k}.store<1>({u32(value.low)});
            value = {value.low >> 8 | value.high << 56, value.high >> 8};
        }
        return;
    }
    const Word word{u32(value.low), u32(value.low >> 32), u32(value.high), u32(value.high >> 32)};
    WITH_WORD_SIZE(16, size, Global{address}.store<SIZE>(word))
}

INLINE u64 combine_integers(u32 op, u32 number, u32 bits, u64 a, u64 b) {
    // Flipping the sign bit gives signed numbers the order of unsigned ones.
    const u64 sign = number == SIGNED ? 1ull << (bits - 1) : 0;
    if (op == NEGATE) return -b;
    if (op == SUM) return a + b;
    if (op == PRODUCT) return a * b;
    if (op <= MAX) return takes_source(op, a ^ sign, b ^ sign) ? b : a;
    if (op <= XOR) a = a != 0, b = b != 0;
    return op == AND || op == BIT_AND ? a & b : op == OR || op == BIT_OR ? a | b : a ^ b;
}

INLINE u64 combine_scalars(u32 op, u32 number, u32 bits, u64 a, u64 b) {
    if (number <= UNSIGNED) return combine_integers(op, number, bits, a, b);
    if (op == NEGATE) return b ^ 1ull << (bits - 1);
    if (number == DOUBLE) {
        const double x = __longlong_as_double(a), y = __longlong_as_double(b);
        if (op >= MIN) return takes_source(op, x, y) ? b : a;
        return __double_as_longlong(op == SUM ? add(x, y) : multiply(x, y));
    }
    if (number == COMPLEX_SINGLE) {
        const float p = __uint_as_float(u32(a)), q = __uint_as_float(a >> 32);
        const float r = __uint_as_float(u32(b)), s = __uint_as_float(b >> 32);
        const u32 real = __float_as_uint(add(multiply(p, r), -multiply(q, s)));
        return real | u64(__float_as_uint(add(multiply(p, s), multiply(q, r)))) << 32;
    }
    const float x = widen(number, u32(a)), y = widen(number, u32(b));
    if (op >= MIN) return takes_source(op, x, y) ? b : a;
    return narrow(number, op == SUM ? add(x, y) : multiply(x, y));
}

// Complex numbers come here only to be multiplied: otherwise the table calls them pairs of reals.
template <class Words>
INLINE Value combine(Chain how, u32 size, Value a, Value b) {
    if (how.op() == REPLACE) return b;
    if (how.number() == COMPLEX_DOUBLE) {
        const double p = __longlong_as_double(a.low), q = __longlong_as_double(a.high);
        const double r = __longlong_as_double(b.low), s = __longlong_as_double(b.high);
        return {u64(__double_as_longlong(add(multiply(p, r), -multiply(q, s)))),
                u64(__double_as_longlong(add(multiply(p, s), multiply(q, r))))};
    }
    const u32 bits = how.scalar() * 8;
    const u64 mask = ~0ull >> (64 - bits);
    Value result{0, 0};
#pragma unroll(Words::SCALARS)
    for (u32 k = 0; k < (Words::IS_CONSTANT ? Words::SCALARS : 16); k++) {
        const u32 at = k * bits;
        if (at >= size * 8) break;
        const u64 x = (at < 64 ? a.low : a.high) >> at % 64 & mask, y = (at < 64 ? b.low : b.high) >> at % 64 & mask;
        const u64 z = (combine_scalars(how.op(), how.number(), bits, x, y) & mask) << at % 64;
        result = at < 64 ? Value{result.low | z, result.high} : Value{result.low, result.high | z};
    }
    return result;
}

// One thread owns each word of the destination and applies its sources in order, so no atomics are needed.
template <class Words>
INLINE void reduce(const Words& words, Shape shape, const Work& work) {
    const u64 to = work.address(work.to);
    const u32 sources = Words::IS_CONSTANT ? 1 : shape.sources();
    u64 addresses = to;
#pragma unroll 1
    for (u32 k = 0; k < sources; k++) addresses |= work.source(k, sources);
    const u32 alignment = word_size(shape, addresses), size = max(alignment, shape.scalar());
#pragma unroll 1
    for (u64 position = work.first * size; position < work.size; position += work.step() * size) {
        const u64 target = locate(words, shape, Chain{words[1]}, to, position);
        Value value{0, 0};
        if (Chain{words[2]}.op() > NEGATE) value = load(target, size, alignment);
#pragma unroll 1
        for (u32 k = 0; k < sources; k++) {
            const Chain chain{words[2 + k]};
            const u64 source = locate(words, shape, chain, work.source(k, sources), position);
            value = combine<Words>(chain, size, value, load(source, size, alignment));
        }
        store(target, size, alignment, value);
    }
}

// ---------------------------------------------------------------------------------------------------- the kernel

template <bool PLAIN, class Words>
INLINE void run(const Words& words, const Work& work) {
    const Shape shape{words[0]};
    if (!PLAIN && shape.scalar()) reduce(words, shape, work);
    else if (!PLAIN && shape.path() == TILE) transpose(words, shape, work);
    else if (!PLAIN && shape.path() == TREE) copy<u64>(words, shape, work);
    else copy<u32>(words, shape, work);
}

INLINE void run_warp(const Arguments& arguments, const Work& work) {
#define BELOW(at, earlier, others) \
    if (work.shape < at) { earlier } else { others }
#define SHAPE(at, depth, scalars) run<false>(Constants<depth, scalars>{at}, work);
#define FROM_TABLE run<TABLE_DRIVEN == 1>(Table{arguments, arguments.shapes + work.shape}, work);
#ifdef CONSTANT_WORDS
    CONSTANT_SHAPES
#else
    FROM_TABLE
#endif
}

extern "C" __global__ void __launch_bounds__(WARPS * LANES, BLOCKS) selvedge_copy(const Arguments arguments) {
    const Signals& signals = arguments.signals;
    Work work = find_work(arguments);
    work.number = signals.number, work.to_alignment = work.to.base;
    if (u32(arguments.has_preamble)) {
        if (!find_round(signals, work.number)) return;
        wait_for_stamps(signals, work.number);
        work.from.base = resolve_base(work.from.base, work.number);
        // Slots are aligned.
        if (i64(work.to.base) < 0) work.to_alignment = 0;
    }
    run_warp(arguments, work);
    post_stamps(signals, work.number);
}

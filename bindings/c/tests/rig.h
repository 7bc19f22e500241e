// What the C tests share. Every test runs on host memory, and on device memory that is stated or detected.
#ifndef RIG_H
#define RIG_H

#ifdef WITH_MPI
#include <mpi.h>
#endif
#include <selvedge.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) EXPECT((call) == SV_OK)
#define FAILS(call, code, text) EXPECT((call) == (code) && strstr(sv_last_error(), text))
// A list of ints, and its length.
#define INTS(...) (const int[]){__VA_ARGS__}, COUNT(((const int[]){__VA_ARGS__}))

typedef struct {
    sv_world *world;
    sv_endpoint *endpoint;
    // Null on the host.
    struct CUstream_st *stream;
    // What buffers state.
    sv_memory memory;
    int rank, size, left, right;
} rig;

void fail(const char *file, int line, const char *condition);

// A new array of ints in the rig's memory: first, first + 1, and so on.
sv_buffer counting(const rig *rig, int first, size_t count);
sv_buffer upload(const rig *rig, const int *values, size_t count);
void download(const rig *rig, sv_buffer buffer, int *values);
bool holds(const rig *rig, sv_buffer buffer, const int *values, size_t count);

// An operator that composes maps x -> a x + b, which are pairs of ints, and a check of its result.
sv_op make_composer(void);
bool holds_composed(const rig *rig, sv_buffer buffer, int shift);

void test_layouts(const rig *rig);
void test_messages(const rig *rig);
void test_operators(const rig *rig);
void test_topologies(const rig *rig);
void test_halos(const rig *rig);
void test_faults(const rig *rig);
void test_refusals(const rig *rig);

#endif

// Runs the C tests on any number of ranks, on the simulated driver. With the argument `graphs`, only that of graphs.
#include <stdio.h>
#include <stdlib.h>

#include "rig.h"

// The driver's calls, so that no CUDA toolkit is needed.
int cuInit(unsigned flags);
int cuCtxCreate_v4(void **context, void *parameters, unsigned flags, int device);
int cuCtxDestroy_v2(void *context);
int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuStreamCreate(struct CUstream_st **stream, unsigned flags);
int cuStreamSynchronize(struct CUstream_st *stream);
int cuStreamDestroy_v2(struct CUstream_st *stream);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemcpyAsync(void *to, const void *from, size_t bytes, struct CUstream_st *stream);
int cuStreamBeginCapture_v2(struct CUstream_st *stream, int mode);
int cuStreamEndCapture(struct CUstream_st *stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, struct CUstream_st *stream);
int cuGraphExecDestroy(void *executable);
int cuGraphDestroy(void *graph);

static void *context;
static bool only_graphs;

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: failed: %s\nThe last error was: %s\n", file, line, condition, sv_last_error());
    _Exit(1);
}

// Also checks that the library has left the thread's context as it was: none.
static void enter(void) {
    void *current;
    OK(cuCtxGetCurrent(&current));
    EXPECT(!current);
    OK(cuCtxSetCurrent(context));
}

static void copy(const rig *rig, void *to, const void *from, size_t bytes) {
    if (rig->memory == SV_HOST) {
        memcpy(to, from, bytes);
        return;
    }
    enter();
    OK(cuMemcpyAsync(to, from, bytes, rig->stream));
    OK(cuStreamSynchronize(rig->stream));
    OK(cuCtxSetCurrent(NULL));
}

sv_buffer upload(const rig *rig, const int *values, size_t count) {
    sv_buffer buffer = sv_buffer_in(NULL, count * sizeof(int), rig->memory);
    if (rig->memory == SV_HOST) {
        buffer.data = malloc(buffer.bytes);
    } else {
        enter();
        OK(cuMemAlloc_v2(&buffer.data, buffer.bytes));
        OK(cuCtxSetCurrent(NULL));
    }
    copy(rig, buffer.data, values, buffer.bytes);
    return buffer;
}

sv_buffer counting(const rig *rig, int first, size_t count) {
    int values[count];
    for (size_t at = 0; at < count; at++) values[at] = first + (int)at;
    return upload(rig, values, count);
}

void download(const rig *rig, sv_buffer buffer, int *values) { copy(rig, values, buffer.data, buffer.bytes); }

bool holds(const rig *rig, sv_buffer buffer, const int *values, size_t count) {
    int found[buffer.bytes / sizeof(int)];
    download(rig, buffer, found);
    if (count == COUNT(found) && !memcmp(found, values, sizeof found)) return true;
    for (size_t at = 0; at < COUNT(found); at++) fprintf(stderr, "%d%s", found[at], at + 1 < COUNT(found) ? " " : "\n");
    return false;
}

// Captures rounds and collectives in the strictest mode, with their memory detected, and replays them on new values.
static void test_graphs(const rig *rig) {
    enum { GLOBAL = 0, ARRAYS = 6 };
    sv_grid grid = {.axes = 1, .shape = {rig->size}, .ghosts = 1, .periodic = {true}};
    const uint64_t own = rig->rank, ghosts[] = {rig->left, rig->right};
    sv_halo *halo;
    sv_mesh *mesh;
    sv_topology *ring;
    sv_plan *plan;
    sv_buffer u[ARRAYS];
    void *graph, *executable;
    OK(sv_halo_create(rig->endpoint, &grid, 1, &(sv_field){.scalar = SV_INT32}, &halo));
    OK(sv_mesh_from_ids(rig->endpoint, SV_INT32, 1, 1, &own, 2, ghosts, &mesh));
    OK(sv_cartesian(rig->endpoint, 1, &(size_t){rig->size}, &(bool){true}, &ring));
    OK(sv_neighbor_exchange_init(ring, sv_blocks_same(4), sv_blocks_even(4), &plan));
    for (int array = 0; array < ARRAYS; array++) u[array] = sv_detect(counting(rig, -3, 3).data, 12);
    sv_buffer map = counting(rig, 0, 2), on_host = sv_host((int[3]){0}, 12);
    sv_op compose = make_composer();

    enter();
    OK(cuStreamBeginCapture_v2(rig->stream, GLOBAL));
    OK(sv_halo_start(halo, u[0]));
    OK(sv_halo_finish(halo, u[0]));
    OK(sv_mesh_exchange(mesh, u[1]));
    OK(sv_plan_run(plan, u[2], u[3]));
    OK(sv_allreduce(rig->endpoint, u[2], u[4], SV_INT32, SV_MAX));
    FAILS(sv_allreduce(rig->endpoint, u[2], on_host, SV_INT32, SV_MAX), SV_ERROR_INVALID, "its host buffer");
    FAILS(sv_broadcast(rig->endpoint, rig->rank ? u[5] : on_host, 0), SV_ERROR_MISMATCH, "in the capture");
    FAILS(sv_send(rig->endpoint, u[2], NULL, rig->right, 0), SV_ERROR_INVALID, "captur");
    OK(sv_broadcast(rig->endpoint, u[5], 0));
    OK(sv_allreduce(rig->endpoint, map, map, 0, compose));
    OK(sv_op_free(&compose));
    OK(cuStreamEndCapture(rig->stream, &graph));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuCtxSetCurrent(NULL));
    EXPECT(holds(rig, u[0], INTS(-3, -2, -1)));

    for (int step = 100; step <= 300; step += 100) {
        int here = step + 10 * rig->rank, left = step + 10 * rig->left, right = step + 10 * rig->right;
        for (int array = 0; array < ARRAYS; array++) copy(rig, u[array].data, (int[]){here, here + 1, here + 2}, 12);
        copy(rig, map.data, (int[]){rig->rank + 2, step}, 8);
        enter();
        OK(cuGraphLaunch(executable, rig->stream));
        OK(cuCtxSetCurrent(NULL));
        EXPECT(holds(rig, u[0], INTS(left + 1, here + 1, right + 1)));
        EXPECT(holds(rig, u[1], INTS(here, left, right)));
        EXPECT(holds(rig, u[3], INTS(left, right, here + 2)));
        int last = step + 10 * (rig->size - 1);
        EXPECT(holds(rig, u[4], INTS(last, last + 1, last + 2)));
        EXPECT(holds(rig, u[5], INTS(step, step + 1, step + 2)));
        EXPECT(holds_composed(rig, map, step));
    }
    enter();
    OK(cuGraphExecDestroy(executable));
    OK(cuGraphDestroy(graph));
    OK(cuCtxSetCurrent(NULL));
    OK(sv_plan_free(&plan));
    OK(sv_topology_free(&ring));
    OK(sv_mesh_free(&mesh));
    OK(sv_halo_free(&halo));
}

static void run(sv_memory memory, struct CUstream_st *stream) {
    rig rig = {.memory = memory, .stream = stream};
#ifdef WITH_MPI
    OK(sv_world_from_mpi(MPI_COMM_WORLD, &rig.world));
#else
    OK(sv_world_init(&rig.world));
#endif
    // Only the current context says whose the null stream is.
    if (memory != SV_HOST && !stream) enter();
    OK(memory == SV_HOST ? sv_endpoint_on_host(rig.world, &rig.endpoint)
                         : sv_endpoint_on_stream(rig.world, stream, &rig.endpoint));
    if (memory != SV_HOST && !stream) OK(cuCtxSetCurrent(NULL));
    OK(sv_endpoint_rank(rig.endpoint, &rig.rank, &rig.size));
    rig.left = (rig.rank + rig.size - 1) % rig.size;
    rig.right = (rig.rank + 1) % rig.size;

    if (only_graphs && stream) test_graphs(&rig);
    if (!only_graphs) {
        test_layouts(&rig);
        test_messages(&rig);
        test_operators(&rig);
        test_topologies(&rig);
        test_halos(&rig);
        test_faults(&rig);
        test_refusals(&rig);
    }
    OK(sv_endpoint_free(&rig.endpoint));
    OK(sv_world_free(&rig.world));
}

int main(int count, char **arguments) {
    only_graphs = count > 1 && !strcmp(arguments[1], "graphs");
    sv_world *world;
    FAILS(sv_world_from_fortran(0, &world), SV_ERROR_INVALID, sv_has_mpi() ? "not running" : "without MPI");
#ifdef WITH_MPI
    MPI_Init(NULL, NULL);
#endif
    run(SV_HOST, NULL);

    // A context of the program's own, which is not current during the calls and must survive them.
    struct CUstream_st *stream;
    OK(cuInit(0));
    OK(cuCtxCreate_v4(&context, NULL, 0, 0));
    OK(cuStreamCreate(&stream, 1));
    OK(cuCtxSetCurrent(NULL));
    run(SV_DEVICE, stream);
    enter();
    OK(cuStreamDestroy_v2(stream));
    OK(cuCtxDestroy_v2(context));

    // What CUDA's runtime uses unless told otherwise.
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    run(SV_DETECT, NULL);
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return 0;
}

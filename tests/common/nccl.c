// Stands in for libnccl.so.2 between the processes of an MPI job: it copies floats to the host, and calls MPI.
// With TEST_NCCL_FAULT at `init` it refuses rank 1, and at `sum` it takes maxima for sums.
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char internal[128]; } Id;
typedef struct { int rank, size; } Comm;
typedef struct { float *host, *device; size_t count; void *stream; } Transfer;

static const char SECRET[] = "made by rank 0";
static Transfer transfers[256];
static MPI_Request requests[256];
static int pending, depth;

static int has_fault(const char *name) {
    const char *fault = getenv("TEST_NCCL_FAULT");
    return fault && !strcmp(fault, name);
}

static void copy(const char *call, void *to, const void *from, size_t count, void *stream) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*start)(void *, const void *, size_t, void *) = dlsym(driver, call);
    int (*synchronize)(void *) = dlsym(driver, "cuStreamSynchronize");
    if (start(to, from, count * sizeof(float), stream) || synchronize(stream)) abort();
}

int ncclGroupStart(void) {
    depth++;
    return 0;
}

// Waits for MPI, and gives each buffer that it wrote back to the device.
int ncclGroupEnd(void) {
    if (--depth) return 0;
    for (int i = 0; i < pending; i++) {
        Transfer *done = &transfers[i];
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        if (done->device) copy("cuMemcpyHtoDAsync_v2", done->device, done->host, done->count, done->stream);
        free(done->host);
    }
    return pending = 0;
}

// A host copy of a buffer, which lasts until the group ends.
static float *stage(float *device, size_t count, int is_result, void *stream) {
    assert(pending < 256);
    float *host = malloc(count * sizeof(float));
    copy("cuMemcpyDtoHAsync_v2", host, device, count, stream);
    requests[pending] = MPI_REQUEST_NULL;
    transfers[pending++] = (Transfer){host, is_result ? device : NULL, count, stream};
    return host;
}

#define IN(count) stage(send, count, 0, stream)
#define OUT(count) stage(receive, count, 1, stream)
#define SUM (assert(op == 0), has_fault("sum") ? MPI_MAX : MPI_SUM)
#define GROUP(...) { assert(type == 7); ncclGroupStart(); __VA_ARGS__; return ncclGroupEnd(); }

int ncclGetVersion(int *version) {
    *version = 20000;
    return 0;
}

const char *ncclGetErrorString(int code) {
    return code ? "the stand-in refuses" : "no error";
}

int ncclGetUniqueId(Id *id) {
    strcpy(id->internal + sizeof(Id) - sizeof(SECRET), SECRET);
    return 0;
}

int ncclCommInitRank(Comm **comm, int size, Id id, int rank) {
    static Comm world;
    MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world.size);
    assert(rank == world.rank && size == world.size && !strcmp(id.internal + sizeof(Id) - sizeof(SECRET), SECRET));
    *comm = &world;
    return rank == 1 && has_fault("init");
}

int ncclCommDestroy(Comm *comm) {
    assert(!depth);
    return comm->size = 0;
}

int ncclSend(float *send, size_t count, int type, int peer, Comm *comm, void *stream)
    GROUP(float *host = IN(count); MPI_Isend(host, count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &requests[pending - 1]))

int ncclRecv(float *receive, size_t count, int type, int peer, Comm *comm, void *stream)
    GROUP(float *host = OUT(count); MPI_Irecv(host, count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &requests[pending - 1]))

int ncclBroadcast(float *send, float *receive, size_t count, int type, int root, Comm *comm, void *stream)
    GROUP(assert(send == receive); MPI_Bcast(OUT(count), count, MPI_FLOAT, root, MPI_COMM_WORLD))

int ncclReduce(float *send, float *receive, size_t count, int type, int op, int root, Comm *comm, void *stream)
    GROUP(MPI_Reduce(IN(count), OUT(count), count, MPI_FLOAT, SUM, root, MPI_COMM_WORLD))

int ncclAllReduce(float *send, float *receive, size_t count, int type, int op, Comm *comm, void *stream)
    GROUP(MPI_Allreduce(IN(count), OUT(count), count, MPI_FLOAT, SUM, MPI_COMM_WORLD))

int ncclReduceScatter(float *send, float *receive, size_t count, int type, int op, Comm *comm, void *stream)
    GROUP(MPI_Reduce_scatter_block(IN(count * comm->size), OUT(count), count, MPI_FLOAT, SUM, MPI_COMM_WORLD))

int ncclAllGather(float *send, float *receive, size_t count, int type, Comm *comm, void *stream)
    GROUP(MPI_Allgather(IN(count), count, MPI_FLOAT, OUT(count * comm->size), count, MPI_FLOAT, MPI_COMM_WORLD))

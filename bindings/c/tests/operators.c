// The mean, and an operator in CUDA source.
#include "rig.h"

#define IS_INVALID(call, text) FAILS(call, SV_ERROR_INVALID, text)

sv_op make_composer(void) {
    sv_op op;
    OK(sv_op_create("struct Map { int a, b; };\n"
                    "__device__ Map combine(Map f, Map g) { return {g.a * f.a, g.a * f.b + g.b}; }",
                    2 * sizeof(int), &op));
    return op;
}

// The ranks' maps are x -> (rank + 2) x + shift, so their composition is known by its values at 0 and 1.
bool holds_composed(const rig *rig, sv_buffer buffer, int shift) {
    int at[] = {0, 1};
    for (int rank = 0; rank < rig->size; rank++)
        for (int x = 0; x < 2; x++) at[x] = (rank + 2) * at[x] + shift;
    return holds(rig, buffer, INTS(at[1] - at[0], at[0]));
}

static void mean(const rig *rig) {
    float values[] = {rig->rank, 8}, found[2];
    int words[2];
    sv_buffer buffer = upload(rig, memcpy(words, values, sizeof words), 2);
    IS_INVALID(sv_allreduce(rig->endpoint, buffer, buffer, SV_INT32, SV_MEAN), "the mean needs floating-point");
    OK(sv_allreduce(rig->endpoint, buffer, buffer, SV_FLOAT, SV_MEAN));
    download(rig, buffer, words);
    memcpy(found, words, sizeof found);
    EXPECT(found[0] == (rig->size - 1) / 2.0f && found[1] == 8);
}

static void only_over_ranks(const rig *rig, sv_op op) {
    sv_halo *halo, *reverse;
    sv_grid grid = {.axes = 1, .shape = {rig->size}, .ghosts = 1};
    OK(sv_halo_create(rig->endpoint, &grid, 1, &(sv_field){.scalar = SV_FLOAT}, &halo));
    IS_INVALID(sv_halo_reverse(halo, op, &reverse), "only for reductions over ranks");
    OK(sv_halo_free(&halo));
}

static void unmade(void) {
    sv_op op = SV_SUM;
    IS_INVALID(sv_op_free(&op), "101 is not an sv_op that sv_op_create has made");
    IS_INVALID(sv_op_create(NULL, 4, &op), "`source` is null");
    EXPECT(op == SV_OP_NULL);
    OK(sv_op_free(&op));
    const char *bad = "__device__ int combine(int a, int b) {\nreturn first +\nlast; }";
    IS_INVALID(sv_op_create(bad, 4, &op), "operator.cu(2)");
    EXPECT(strstr(sv_last_error(), "\"last\" is undefined") && strstr(sv_last_error(), "2 errors detected"));
}

static void own(const rig *rig) {
    sv_op op = make_composer(), copy = op;
    sv_buffer map = upload(rig, INTS(rig->rank + 2, 5)), result = counting(rig, 0, 2), odd = counting(rig, 0, 3);
    int on_host[] = {rig->rank + 2, 7};
    sv_buffer staged = sv_host(on_host, sizeof on_host);
    sv_endpoint *host;
    OK(sv_allreduce(rig->endpoint, map, result, 0, op));
    EXPECT(holds_composed(rig, result, 5));
    OK(sv_allreduce(rig->endpoint, staged, staged, SV_INT64, op));
    EXPECT(holds_composed(rig, upload(rig, on_host, 2), 7));

    IS_INVALID(sv_allreduce(rig->endpoint, map, map, SV_INT32, op), "elements of 8 bytes, but the stated type");
    IS_INVALID(sv_allreduce(rig->endpoint, odd, odd, 0, op), "cannot cut 12 bytes");
    OK(sv_endpoint_host_view(rig->endpoint, &host));
    IS_INVALID(sv_allreduce(host, staged, staged, 0, op), "a CUDA operator");
    OK(sv_endpoint_free(&host));
    only_over_ranks(rig, op);

    if (rig->rank == 0) OK(sv_op_free(&op));
    IS_INVALID(sv_allreduce(rig->endpoint, map, map, 0, op), "SV_OP_NULL");
    IS_INVALID(sv_allreduce(rig->endpoint, map, map, 0, copy), "has been freed");
    IS_INVALID(sv_allreduce(rig->endpoint, map, map, 0, copy + 1000), "is not an sv_op");
    OK(sv_op_free(&op));
    IS_INVALID(sv_op_free(&copy), "has been freed");
}

void test_operators(const rig *rig) {
    mean(rig);
    only_over_ranks(rig, SV_MEAN);
    if (rig->memory != SV_DEVICE) return;
    // Compiling takes time, and is each process's own affair.
    if (rig->rank == 0) unmade();
    own(rig);
}

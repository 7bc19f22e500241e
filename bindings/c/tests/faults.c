#include "rig.h"

#define IS_NULL(call, name) FAILS(call, SV_ERROR_INVALID, "`" name "` is null")

static void null_handles(const rig *rig) {
    sv_buffer buffer = counting(rig, 0, 4);
    sv_layout *layout = (sv_layout *)&buffer;
    sv_endpoint *endpoint;
    sv_request *request = NULL;
    sv_halo *halo;
    IS_NULL(sv_layout_contiguous(NULL, 1, &layout), "element");
    EXPECT(!layout);
    OK(sv_layout_free(&layout));
    IS_NULL(sv_layout_free(NULL), "handle");
    IS_NULL(sv_layout_bytes(1, NULL), "result");
    IS_NULL(sv_layout_struct(1, NULL, NULL, NULL, &layout), "lengths");
    IS_NULL(sv_pack(NULL, 1, buffer, buffer, NULL), "layout");
    IS_NULL(sv_endpoint_on_host(NULL, &endpoint), "world");
    IS_NULL(sv_send(NULL, buffer, NULL, 0, 0), "endpoint");
    IS_NULL(sv_allreduce(NULL, buffer, buffer, SV_INT32, SV_SUM), "endpoint");
    IS_NULL(sv_wait(&request, NULL), "request");
    IS_NULL(sv_wait_all(1, &request, NULL), "request");
    IS_NULL(sv_neighbor_exchange(NULL, buffer, sv_blocks_even(4), buffer, sv_blocks_even(4)), "topology");
    IS_NULL(sv_neighbor_exchange(NULL, buffer, sv_blocks_layouts(1, &layout), buffer, sv_blocks_even(4)), "layouts");
    IS_NULL(sv_plan_run(NULL, buffer, buffer), "plan");
    IS_NULL(sv_halo_create(rig->endpoint, NULL, 0, NULL, &halo), "grid");
    IS_NULL(sv_halo_exchange(NULL, buffer), "halo");
    IS_NULL(sv_mesh_exchange(NULL, buffer), "mesh");
}

static void bad_buffers(const rig *rig) {
    sv_layout *layout;
    sv_buffer good = counting(rig, 0, 4);
    OK(sv_layout_bytes(16, &layout));
#define PACK(array) sv_pack(layout, 1, array, good, rig->stream)
    FAILS(PACK(counting(rig, 0, 3)), SV_ERROR_OUT_OF_BOUNDS, "has 12 bytes");
    FAILS(PACK(sv_host(NULL, 16)), SV_ERROR_INVALID, "its data is null");
    FAILS(PACK(sv_host(&good, -16)), SV_ERROR_INVALID, "negative length, -16");
    FAILS(PACK(sv_buffer_in(&good, 16, 9)), SV_ERROR_INVALID, "memory 9");
    FAILS(PACK(sv_bottom(SV_HOST)), SV_ERROR_INVALID, "needs a layout of addresses");
    FAILS(PACK(sv_bottom(SV_DETECT)), SV_ERROR_INVALID, "must be stated");
    FAILS(sv_send(rig->endpoint, sv_bottom(SV_HOST), NULL, 0, 0), SV_ERROR_INVALID, "needs a layout of addresses");
    EXPECT(holds(rig, good, INTS(0, 1, 2, 3)));
    OK(sv_layout_free(&layout));
}

static void bad_numbers(const rig *rig) {
    sv_layout *layout;
    sv_halo *halo;
    sv_buffer buffer = counting(rig, 0, 4);
    sv_field field = {.scalar = SV_FLOAT};
    FAILS(sv_layout_bytes(-1, &layout), SV_ERROR_LIMIT, "");
    FAILS(sv_balanced_dims(4, -1, (size_t[]){0}), SV_ERROR_LIMIT, "the number of `dims`");
    FAILS(sv_send(rig->endpoint, buffer, NULL, -5, 0), SV_ERROR_INVALID, "rank -5");
    FAILS(sv_send(rig->endpoint, buffer, NULL, rig->size, 0), SV_ERROR_INVALID, "ranks");
    FAILS(sv_send(rig->endpoint, buffer, NULL, 0, SV_ANY_TAG), SV_ERROR_INVALID, "the tag is -1");
    FAILS(sv_allreduce(rig->endpoint, buffer, buffer, SV_SUM, SV_INT32), SV_ERROR_INVALID, "3 is not an sv_op");
    FAILS(sv_allreduce(rig->endpoint, sv_host((void *)1, 4), buffer, SV_INT32, SV_SUM), SV_ERROR_INVALID, "MPI_IN_PLACE");
    FAILS(sv_halo_create(rig->endpoint, &(sv_grid){.axes = 7}, 1, &field, &halo), SV_ERROR_INVALID, "not 7");
    sv_grid differing = {.axes = 1, .shape = {50 + rig->rank}, .ghosts = 1};
    if (rig->size > 1) FAILS(sv_halo_create(rig->endpoint, &differing, 1, &field, &halo),
        SV_ERROR_MISMATCH, "disagree");
}

void test_faults(const rig *rig) {
    null_handles(rig);
    bad_buffers(rig);
    bad_numbers(rig);
}

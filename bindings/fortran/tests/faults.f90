! Arguments that are refused. Where one rank errs, the others hear of it, and the handle stays usable.
program faults
  use rig
  implicit none
  logical :: errs
  type(sv_topology) :: ring

  call open_world()
  errs = rank == 1
  call sv_cartesian(endpoint, [ranks], [.true.], ring)
  call shapes()
  call types()
  call numbering()
  call constructors()
  call sv_free(ring)
  call close_world()

contains

  ! Each rank has 4 x 4 x 4 cells.
  subroutine cube(fields, halo)
    type(sv_field), intent(in) :: fields(:)
    type(sv_halo), intent(out) :: halo
    call sv_halo_create(endpoint, [4, 4, 4 * ranks], fields, halo, periodic=[.true., .true., .true.], dims=[1, 1, 0])
  end subroutine

  subroutine shapes()
    type(sv_halo) :: halo
    type(sv_mesh) :: mesh
    real(8), target :: wide(8, 8, 8), q(6, 6, 6, 5), first(5, 6, 6, 6), turned(4, 6, 9), nodes(2, 3)
    real(8), target :: whole(4, 4 * ranks, 4)
    real(8), allocatable, target :: unmade(:, :, :)
    wide = rank
    q = rank
    first = rank
    call cube([sv_field(SV_DOUBLE)], halo)
    if (errs) call sv_halo_exchange(halo, sv_array(wide), code)
    if (.not. errs) call sv_halo_exchange(halo, sv_array(q(:, :, :, 1)), code)
    call refused("has shape (8, 8, 8), but its tile with the ghosts has (6, 6, 6)")
    call sv_halo_exchange(halo, sv_array(q), code)
    call refused("has shape (6, 6, 6, 5), but its tile with the ghosts has (6, 6, 6)")
    call sv_halo_start(halo, sv_array(turned), code)
    call refused("has shape (4, 6, 9), but")
    call sv_halo_exchange(halo, sv_array(unmade), code)
    call refused("it is not allocated")
    call unsized(halo, q)
    call sv_halo_gather(halo, 1, 0, sv_array(q(:, :, :, 1)), sv_array(whole), code)
    call refused("the whole array of field 1 has shape (4, ")
    call expect("nothing is written", [nint(wide) == rank, nint(q) == rank])
    call sv_halo_exchange(halo, sv_array(q(:, :, :, 2)))
    call expect("the halo is usable", [nint(q(1, 1, 1, 2)) == left])
    call sv_free(halo)

    call cube([sv_field(SV_DOUBLE, components=5)], halo)
    call sv_halo_exchange(halo, sv_array(q), code)
    call refused("has shape (6, 6, 6, 5), but its tile with the ghosts has (5, 6, 6, 6)")
    call sv_halo_exchange(halo, sv_array(first))
    call expect("components come first", nint(first(:, 1, 1, 6)) == right)
    call sv_free(halo)

    call sv_mesh_from_ids(endpoint, SV_DOUBLE, 3, [int(rank, 8)], [int(left, 8)], mesh)
    call sv_mesh_exchange(mesh, sv_array(nodes), code)
    call refused("has shape (2, 3), but the mesh has (3, 2)")
    call sv_free(mesh)
  end subroutine

  subroutine unsized(halo, u)
    type(sv_halo), intent(in) :: halo
    real(8), target :: u(6, 6, *)
    call sv_halo_exchange(halo, sv_component(u, u(1, 1, 1)), code)
    call refused("its last extent is unknown")
    call sv_halo_exchange(halo, sv_any_array(u(:, :, 1:5)), code)
    call refused("has shape (6, 6, 5), but")
  end subroutine

  subroutine types()
    type(sv_halo) :: halo
    type(sv_plan) :: plan
    type(sv_mesh) :: mesh
    type(sv_request) :: request
    type(sv_buffer) :: sent, received
    type(sv_blocks) :: one
    real(8), target :: x(2), y(2)
    integer(8), target :: i(2), j(2), u(6, 6, 6)
    logical, target :: flag
    integer, target :: count
    x = 0.1d0
    i = 1
    flag = .true.
    call sv_allreduce(endpoint, sv_array(x), sv_array(y), merge(SV_FLOAT, SV_DOUBLE, errs), SV_SUM, code)
    call refused("holds real(8) (SV_DOUBLE), but the stated type is real(4) (SV_FLOAT)")
    call sv_allreduce(endpoint, sv_array(i), sv_array(y), SV_SUM, ierror=code)
    call refused("the send array holds integer(8)")
    call sv_allreduce(endpoint, sv_array(flag), sv_array(flag), SV_SUM, ierror=code)
    call refused("logical(4), which cannot be merged by Sum")
    call sv_allreduce(endpoint, sv_array(c_loc(x), 16_c_size_t), sv_array(c_loc(y), 16_c_size_t), SV_SUM, ierror=code)
    call refused("must be stated")
    call sv_allreduce(endpoint, sv_array(c_loc(x), 16_c_size_t, scalar=SV_DOUBLE), sv_array(y), SV_MAX)
    call expect("an address with a type", nint(10 * y) == 1)
    call sv_allreduce(endpoint, sv_array(i), sv_array(i), SV_MEAN, ierror=code)
    call refused("the mean needs floating-point numbers")
    call cube([sv_field(SV_DOUBLE)], halo)
    call sv_halo_exchange(halo, sv_array(u), code)
    call refused("field 1 holds integer(8) (SV_INT64), but the stated type is real(8)")
    call sv_free(halo)
    call sv_broadcast(endpoint, merge(sv_array(flag), sv_array(count), errs), 0, code)
    call refused("logical(4)")

    sent = merge(sv_array(i), sv_array(x), errs)
    received = merge(sv_array(j), sv_array(y), errs)
    one = sv_blocks_even(1, 8)
    y = 0
    j = 0
    call sv_broadcast(endpoint, received, 0, code)
    call both_types()
    call sv_mesh_from_lists(endpoint, merge(SV_INT64, SV_DOUBLE, errs), 1, [right], [1], [left], [2], mesh, code)
    call both_types()
    call sv_neighbor_exchange(ring, sent, one, received, one, code)
    call both_types()
    call sv_start_neighbor_exchange(ring, sent, one, received, one, request)
    call sv_wait(request, ierror=code)
    call both_types()
    call sv_neighbor_exchange_init(ring, one, one, plan)
    call sv_plan_run(plan, sent, received, code)
    call both_types()
    call sv_plan_start(plan, sent)
    call sv_plan_finish(plan, received, code)
    call both_types()
    call expect("nothing is written", [nint(10 * y) == 0, j == 0])
    call sv_plan_run(plan, merge(sv_array(c_loc(x), 16_c_size_t), sv_array(x), errs), sv_array(y))
    call expect("an address meets any type", nint(10 * y) == 1)
    call sv_free(plan)
    call sv_neighbor_exchange(ring, sv_array(x), sv_blocks_even(2, merge(4, 8, errs)), sv_array(y), one, code)
    call expect("blocks of another element", [code /= SV_OK])
    if (errs) call refused("elements of 4 bytes, but the array's have 8")
  end subroutine

  subroutine both_types()
    call refused("F64")
    call refused("I64")
  end subroutine

  subroutine numbering()
    type(sv_halo) :: halo
    type(sv_mesh) :: mesh
    type(sv_tile) :: tile
    type(sv_layout) :: element, layout
    type(sv_field) :: field
    real(8), target :: u(6, 6, 6)
    call cube([sv_field(SV_DOUBLE), sv_field(SV_DOUBLE, staggered=[.true., .false., .false.])], halo)
    call sv_halo_tile(halo, 2, tile)
    call expect("staggered", tile%shape == [7, 6, 6])
    call sv_halo_exchange(halo, [sv_array(u)], [merge(3, 1, errs)], code)
    call refused("there is no field 3: the halo has 2")
    call sv_halo_exchange(halo, [sv_array(c_loc(u), 8_c_size_t)], [0], code)
    call refused("there is no field 0")
    call sv_halo_exchange(halo, [sv_array(u), sv_array(u)], [1, 1], code)
    call refused("[1, 1] names field 1 twice")
    call sv_halo_exchange(halo, [sv_array(u)], pack([1, 2], [.true., errs]), code)
    call refused("there are 1 arrays for 2 fields")
    call sv_halo_tile(halo, 3, tile, code)
    call refused("there is no field 3")
    call sv_free(halo)
    field = sv_field(SV_DOUBLE, ghosts_per_side=reshape([0, 0, 1, 2, -1, -1], [2, 3]), &
                     padding=reshape([1, 0, 0, 0, 0, 0], [2, 3]))
    call cube([field], halo)
    call sv_halo_tile(halo, 1, tile)
    call expect("lists of sides", tile%shape == [5, 7, 6])
    call sv_free(halo)

    call sv_halo_create(endpoint, [4 * ranks], [sv_field(SV_FLOAT)], halo, owned=sv_box([4 * rank], [4 * rank + 3]), &
                        ierror=code)
    call refused("the owned cells (0:3) are no box")
    call sv_halo_create(endpoint, [4 * ranks], [sv_field(SV_FLOAT)], halo, &
                        owned=sv_box([4 * rank + 1], [4 * rank + 3]), ierror=code)
    call refused("no rank owns the cells (4:4)")
    call sv_halo_create(endpoint, [ranks, 1], [sv_field(SV_FLOAT, walls=sv_negating_wall([2]))], halo, ierror=code)
    call refused("a wall of field 1 on axis 1 flips component 2, but there are 1")
    call sv_mesh_from_lists(endpoint, SV_FLOAT, 1, [right], [2], [left], [2], mesh, code)
    call refused("node 2 is sent")
    call sv_mesh_from_lists(endpoint, SV_FLOAT, 1, [right], [0], [left], [2], mesh, code)
    call refused("has node 0, but nodes count from 1")
    call sv_layout_of(SV_FLOAT, element)
    call sv_layout_subarray(element, [4, 4], [4, 2], [1, 1], layout, code)
    call refused("on axis 1, 4 elements from the start 1")
    call sv_layout_contiguous(element, -2, layout, code)
    call refused("as -2 is")
    call sv_free(element)
  end subroutine

  subroutine constructors()
    type(sv_halo) :: halo
    type(sv_mesh) :: mesh
    type(sv_topology) :: topology
    type(sv_plan) :: plan
    type(sv_endpoint) :: pair(2)
    call sv_halo_create(endpoint, [8], [sv_field(SV_FLOAT)], halo, periodic=pack([.true., .true.], [.true., errs]), &
                        ierror=code)
    call refused("on rank 1: the lengths of shape and periodic")
    call sv_halo_create(endpoint, [8], [sv_field(SV_FLOAT)], halo, ghosts=merge(-1, 1, errs), ierror=code)
    call refused("`ghosts` cannot be negative, as -1 is")
    call sv_halo_create(endpoint, [8, 8], [sv_field(SV_FLOAT, staggered=[.true.])], halo, ierror=code)
    call refused("`staggered` of field 1 is for 1 axes, but the grid has 2")
    call sv_mesh_from_lists(endpoint, SV_FLOAT, 1, [right], pack([1, 1], [.true., errs]), [left], [2], mesh, code)
    call refused("the lengths of destinations and sent")
    call sv_cartesian(endpoint, [ranks], pack([.true., .true.], [.true., errs]), topology, code)
    call refused("the lengths of dims and periodic")
    call sv_dist_graph(endpoint, [left], [right], topology, [1], [merge(-1, 1, errs)], code)
    call refused("a weight cannot be negative")
    call sv_neighbor_exchange_init(ring, sv_blocks_even(merge(-1, 1, errs), 4), sv_blocks_even(1, 4), plan, code)
    call refused("as -1 is")
    if (errs) call sv_endpoints(world, pair, [c_null_ptr], code)
    if (errs) call refused("the lengths of endpoints and streams")
    if (.not. errs) call sv_endpoints(world, pair, ierror=code)
    if (.not. errs) call refused("process 1 could not make its endpoints")
    call sv_barrier(endpoint)
  end subroutine
end program

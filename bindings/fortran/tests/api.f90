! The Fortran module on any number of ranks, with the integer handles of the module `mpi`.
program api
  use, intrinsic :: iso_c_binding
  use rig
  implicit none
  type(sv_layout) :: one
  integer :: i

  call open_world()
  call sv_layout_from_mpi(MPI_INTEGER, one)
  call layouts()
  call sections()
  call messages()
  call topologies()
  call alltoallw()
  call halos()
  call meshes()

  call sv_free(one)
  call close_world()

contains

  ! Packs a layout out of 0, 1, 2 and so on, and frees it.
  subroutine packs(what, layout, values)
    character(*), intent(in) :: what
    type(sv_layout), intent(inout) :: layout
    integer, intent(in) :: values(:)
    integer, target :: array(24), packed(size(values))
    type(sv_bounds) :: bounds
    array = [(i, i=0, 23)]
    call sv_pack(layout, 1, sv_array(array), sv_array(packed))
    call sv_layout_bounds(layout, bounds)
    call expect(what, [packed == values, bounds%size == 4 * size(values)])
    call sv_free(layout)
  end subroutine

  subroutine layouts()
    type(sv_layout) :: made, spaced
    integer(c_int64_t), parameter :: bytes(2) = [20, 4]
    integer, target :: first(2), second(3), packed(3)
    integer(MPI_ADDRESS_KIND) :: addresses(2)
    integer :: datatype
    call sv_layout_subarray(one, [4, 6], [2, 2], [1, 2], made)
    call packs("subarray", made, [9, 10, 13, 14])
    call sv_layout_darray(one, 1, [4, 2], [SV_DISTRIBUTE_BLOCK, SV_DISTRIBUTE_NONE], [0, 0], [2, 1], made)
    call packs("darray", made, [2, 3, 6, 7])
    call sv_layout_vector(one, 3, 2, 4, made)
    call packs("vector", made, [0, 1, 4, 5, 8, 9])
    call sv_layout_hvector(one, 2, 1, bytes(1), made)
    call packs("hvector", made, [0, 5])
    call sv_layout_indexed(one, [2, 1], [5, 1], made)
    call packs("indexed", made, [5, 6, 1])
    call sv_layout_hindexed(one, [2, 1], bytes, made)
    call packs("hindexed", made, [5, 6, 1])
    call sv_layout_indexed_block(one, 2, [5, 1], made)
    call packs("indexed_block", made, [5, 6, 1, 2])
    call sv_layout_struct([2, 1], bytes, [one, one], made)
    call packs("struct", made, [5, 6, 1])
    call sv_layout_resized(one, 0_c_int64_t, bytes(1), spaced)
    call sv_layout_contiguous(spaced, 3, made)
    call packs("resized", made, [0, 5, 10])
    call sv_free(spaced)
    call sv_layout_indexed(one, [2, 1], [5], made, code)
    call refused("must be the same, but are 2 1")

    first = 0
    second = 0
    packed = [7, 8, 9]
    call MPI_Get_address(first, addresses(1), code)
    call MPI_Get_address(second, addresses(2), code)
    call MPI_Type_create_hindexed(2, [2, 1], addresses, MPI_INTEGER, datatype, code)
    call sv_layout_from_mpi(datatype, made)
    call MPI_Type_free(datatype, code)
    call sv_unpack(made, 1, sv_array(packed), sv_bottom(SV_HOST))
    call expect("bottom", [first == [7, 8], second == [9, 0, 0]])
    call sv_free(made)
  end subroutine

  subroutine sections()
    real(c_double), target :: u(3, 4)
    complex(c_double_complex), target :: z(2)
    type(sv_buffer) :: plane, empty, pair
    plane = sv_array(u(:, 2:3))
    empty = sv_array(u(:, 2:1))
    pair = sv_array(z, SV_DEVICE)
    call expect("sections", [c_associated(plane%data, c_loc(u(1, 2))), plane%bytes == 48, plane%memory == SV_DETECT, &
                             empty%bytes == 0, empty%memory == SV_DETECT, pair%bytes == 32, pair%memory == SV_DEVICE])
    call sv_send(endpoint, plane, rank, 0, sv_layout(), code)
    call refused("`layout` is null")
  end subroutine

  subroutine messages()
    integer, target :: sent(2), received(2)
    complex(8), target :: z
    type(sv_request) :: requests(2)
    type(sv_status) :: status, statuses(2)
    integer :: line, source, destination
    logical :: done
    sent = 10 * rank + [1, 2]
    received = 0
    call sv_send(endpoint, sv_array(sent), right, 5, one)
    call sv_probe(endpoint, SV_ANY_SOURCE, 5, status)
    call MPI_Cart_create(MPI_COMM_WORLD, 1, [ranks], [.false.], .false., line, code)
    call MPI_Cart_shift(line, 0, ranks, source, destination, code)
    call MPI_Comm_free(line, code)
    call sv_receive(endpoint, sv_array(received), source, 5, status=statuses(1))
    call expect("the null peer", [statuses(1)%source == MPI_PROC_NULL, SV_NULL_RANK == MPI_PROC_NULL, received == 0])
    call sv_receive(endpoint, sv_array(received(2)), MPI_ANY_SOURCE, MPI_ANY_TAG)
    call sv_barrier(endpoint)
    call expect("send", [received == [0, 10 * left + 1], status%source == left, status%bytes == 4])
    call sv_send_receive(endpoint, sv_array(sent), left, 1, sv_array(received), right, 1)
    call expect("send_receive", received == 10 * right + [1, 2])
    call sv_start_receive(endpoint, sv_array(received), left, 2, requests(1))
    call sv_test(requests(1), done)
    call sv_barrier(endpoint)
    call sv_start_send(endpoint, sv_array(sent), right, 2, requests(2))
    call sv_wait_all(requests, statuses)
    call expect("requests", [received == 10 * left + [1, 2], .not. done, statuses(1)%tag == 2])
    call sv_wait(requests(1), ierror=code)
    call refused("`request` is null")
    call sv_allreduce(endpoint, sv_array(sent), sv_array(received), SV_INT32, SV_MAX)
    call sv_broadcast(endpoint, sv_array(sent), 0)
    call expect("collectives", [received == 10 * (ranks - 1) + [1, 2], sent == [1, 2]])
    z = cmplx(rank, 3, 8)
    call sv_allreduce(endpoint, sv_array(z), sv_array(z), SV_MEAN)
    call expect("the mean", [abs(z - cmplx((ranks - 1) / 2d0, 3, 8)) < 1d-14])
  end subroutine

  subroutine topologies()
    type(sv_topology) :: grid, ring
    type(sv_plan) :: plan
    integer, target :: sent(3), received(3)
    integer :: dims(2), place(2), source, destination, last
    dims = [0, 2]
    call sv_balanced_dims(6, dims)
    call sv_cartesian(endpoint, [1, ranks], [.false., .true.], grid)
    call sv_cartesian_shift(grid, 1, 1, source, destination)
    call sv_cartesian_coordinates(grid, right, place)
    call sv_cartesian_rank(grid, [0, -1], last)
    call expect("grid", [dims == [3, 2], source == left, destination == right, place == [0, right], last == ranks - 1])
    call sv_cartesian_sub(grid, [.false., .true.], ring)
    sent = 10 * rank + [1, 2, 3]
    received = 0
    call sv_neighbor_exchange(ring, sv_array(sent), sv_blocks_same(1, 4), sv_array(received), sv_blocks_even(1, 4))
    call expect("allgather", received == [10 * left + 1, 10 * right + 1, 0])
    call sv_neighbor_exchange_init(ring, sv_blocks_counted([1, 2], [0, 1], 4), &
                                   sv_blocks_counted([2, 1], [0, 2], 4), plan)
    call sv_plan_start(plan, sv_array(sent))
    call sv_plan_finish(plan, sv_array(received))
    call sv_plan_run(plan, sv_array(sent), sv_array(received))
    call expect("alltoallv", received == [10 * left + 2, 10 * left + 3, 10 * right + 1])
    call sv_free(plan)
    call sv_free(ring)
    call sv_free(grid)
  end subroutine

  ! Every rank sends a row to rank 0, so degrees differ from each other, and from the number of ranks.
  subroutine alltoallw()
    type(sv_topology) :: funnel
    type(sv_request) :: request
    type(sv_layout), allocatable :: out(:), in(:)
    integer, allocatable :: sources(:), destinations(:)
    integer, target :: sent(2, 3), received(ranks, 3)
    call sv_dist_graph_general(endpoint, [rank], [0], funnel)
    call sv_topology_neighbors(funnel, sources, destinations)
    allocate (out(size(destinations)), in(size(sources)))
    call sv_layout_subarray(one, [2, 3], [1, 3], [1, 0], out(1))
    do i = 1, size(in)
      call sv_layout_subarray(one, [ranks, 3], [1, 3], [sources(i), 0], in(i))
    end do
    sent = reshape(10 * rank + [1, 2, 3, 4, 5, 6], [2, 3])
    received = 0
    call sv_start_neighbor_alltoallw(funnel, sv_array(sent), out, sv_array(received), in, request)
    call sv_free(out(1))
    do i = 1, size(in)
      call sv_free(in(i))
    end do
    deallocate (out, in)
    sent = -1
    call sv_wait(request)
    do i = 1, ranks
      call expect("alltoallw", received(i, :) == merge(10 * (i - 1) + [2, 4, 6], 0, rank == 0))
    end do
    call sv_neighbor_alltoallw(funnel, sv_array(sent), [one, one], sv_array(received), [(one, i=1, &
                               size(sources))], code)
    call refused("there are 1 destinations, but 2 layouts")
    call sv_free(funnel)
  end subroutine

  ! Each rank owns a column of two cells, between walls. The columns form a ring.
  subroutine halos()
    type(sv_halo) :: halo
    type(sv_tile) :: tile
    type(sv_field) :: fields(2)
    integer, target :: u(4, 3), whole(2, ranks)
    real(c_double), target :: v(2, 4, 1)
    fields(1) = sv_field(SV_INT32, walls=sv_wall(SV_WALL_NEGATE))
    fields(1)%walls_per_side(2, 1) = sv_constant_wall([7])
    fields(2) = sv_field(SV_DOUBLE, components=2, walls=sv_negating_wall([2]))
    fields(2)%ghosts_per_side(:, 2) = 0
    call sv_halo_create(endpoint, [2, ranks], fields, halo, periodic=[.false., .true.], dims=[1, 0])
    call sv_halo_tile(halo, 1, tile)
    call expect("tile", [tile%shape == [4, 3], tile%owned%first == [1, rank + 1], tile%owned%last == [2, rank + 1], &
                         tile%interior%first == 2, tile%dims == [1, ranks]])
    u = 0
    u(2:3, 2) = 10 * rank + [1, 2]
    v = reshape([0, 0, 1, 2, 3, 4, 0, 0], shape(v))
    call sv_halo_exchange(halo, [sv_array(u), sv_array(v)])
    call expect("halo", [u(:, 1) == [-10 * left - 1, 10 * left + 1, 10 * left + 2, 7], u(2, 3) == 10 * right + 1, &
                         nint(v) == reshape([1, -2, 1, 2, 3, 4, 3, -4], shape(v))])
    u(3, 2) = 100 + rank
    call sv_halo_start(halo, [sv_array(u)], fields=[1])
    call sv_halo_finish(halo, sv_array(u))
    call sv_halo_gather(halo, 1, 0, sv_array(u), sv_array(whole))
    call expect("one field", [u(3, 3) == 100 + right, rank /= 0 .or. whole(2, ranks) == 100 + left])
    call sv_free(halo)
    call sv_halo_create(endpoint, [ranks], [sv_field(SV_DOUBLE, walls=sv_constant_wall([1.0]))], halo, ierror=code)
    call expect("a constant of another type", [code == SV_ERROR_INVALID])
  end subroutine

  subroutine meshes()
    type(sv_mesh) :: mesh
    integer, target :: u(2)
    u = [rank + 1, 0]
    call sv_mesh_from_ids(endpoint, SV_INT32, 1, [int(rank, c_int64_t)], [int(left, c_int64_t)], mesh)
    call sv_mesh_exchange(mesh, sv_array(u))
    call expect("mesh", u == [rank + 1, left + 1])
    call sv_free(mesh)
    call sv_mesh_from_lists(endpoint, SV_INT32, 1, [right, MPI_PROC_NULL], [1, 1], [left], [2], mesh)
    call sv_mesh_reverse(mesh, SV_SUM, sv_array(u))
    call sv_mesh_start(mesh, sv_array(u))
    call sv_mesh_finish(mesh, sv_array(u))
    call expect("mesh lists", u == 2 * [rank + 1, left + 1])
    call rounds(mesh)
    call sv_free(mesh)
  end subroutine

  subroutine rounds(mesh)
    type(sv_mesh), intent(in) :: mesh
    type(sv_halo) :: halo
    type(sv_topology) :: ring
    type(sv_plan) :: plan
    type(sv_request) :: requests(4)
    integer, target :: u(3), v(2), w(2), word(1)
    integer :: index, ends(4)
    logical :: done(3)
    u = rank
    v = rank
    w = rank
    call sv_halo_create(endpoint, [ranks], [sv_field(SV_INT32)], halo, periodic=[.true.])
    call sv_cartesian(endpoint, [ranks], [.true.], ring)
    call sv_neighbor_exchange_init(ring, sv_blocks_counted([1, 1], [0, 1], 4), &
                                   sv_blocks_counted([1, 1], [0, 1], 4), plan)
    call sv_halo_start(halo, sv_array(u))
    call sv_mesh_start(mesh, sv_array(v))
    call sv_plan_start(plan, sv_array(w))
    call sv_halo_request(halo, requests(1))
    call sv_mesh_request(mesh, requests(2))
    call sv_plan_request(plan, requests(3))
    call sv_start_receive(endpoint, sv_array(word), left, 9, requests(4))
    call sv_send(endpoint, sv_array(w(1:1)), right, 9)
    ends = 0
    do
      call sv_wait_any(requests, index)
      if (index == 0) exit
      ends(index) = ends(index) + 1
    end do
    call sv_halo_test(halo, done(1))
    call sv_mesh_test(mesh, done(2))
    call sv_plan_test(plan, done(3))
    call sv_halo_finish(halo, sv_array(u))
    call sv_mesh_finish(mesh, sv_array(v))
    call sv_plan_finish(plan, sv_array(w))
    call expect("rounds", [ends == 1, done, u == [left, rank, right], v == [rank, left], w == [left, right], &
                           word == left])
    call sv_free(halo)
    call sv_free(plan)
    call sv_free(ring)
  end subroutine
end program

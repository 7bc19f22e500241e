! Captures rounds and collectives on sections of a device array in a CUDA graph, and replays them. It also has the
! operators in CUDA source, which need a stream too. It runs on the simulated driver.
program graphs
  use rig
  implicit none
  interface
    integer(c_int) function init(flags) bind(c, name="cuInit")
      import
      integer(c_int), value :: flags
    end function
    integer(c_int) function retain(context, device) bind(c, name="cuDevicePrimaryCtxRetain")
      import
      type(c_ptr) :: context
      integer(c_int), value :: device
    end function
    integer(c_int) function enter(context) bind(c, name="cuCtxSetCurrent")
      import
      type(c_ptr), value :: context
    end function
    integer(c_int) function new_stream(stream, flags) bind(c, name="cuStreamCreate")
      import
      type(c_ptr) :: stream
      integer(c_int), value :: flags
    end function
    integer(c_int) function synchronize(stream) bind(c, name="cuStreamSynchronize")
      import
      type(c_ptr), value :: stream
    end function
    integer(c_int) function new_memory(address, bytes) bind(c, name="cuMemAlloc_v2")
      import
      type(c_ptr) :: address
      integer(c_size_t), value :: bytes
    end function
    integer(c_int) function copy(to, from, bytes, stream) bind(c, name="cuMemcpyAsync")
      import
      type(c_ptr), value :: to, from, stream
      integer(c_size_t), value :: bytes
    end function
    integer(c_int) function begin_capture(stream, mode) bind(c, name="cuStreamBeginCapture_v2")
      import
      type(c_ptr), value :: stream
      integer(c_int), value :: mode
    end function
    integer(c_int) function end_capture(stream, graph) bind(c, name="cuStreamEndCapture")
      import
      type(c_ptr), value :: stream
      type(c_ptr) :: graph
    end function
    integer(c_int) function instantiate(executable, graph, flags) bind(c, name="cuGraphInstantiateWithFlags")
      import
      type(c_ptr) :: executable
      type(c_ptr), value :: graph
      integer(c_long_long), value :: flags
    end function
    integer(c_int) function launch(executable, stream) bind(c, name="cuGraphLaunch")
      import
      type(c_ptr), value :: executable, stream
    end function
    integer(c_int) function free_executable(executable) bind(c, name="cuGraphExecDestroy")
      import
      type(c_ptr), value :: executable
    end function
    integer(c_int) function free_graph(graph) bind(c, name="cuGraphDestroy")
      import
      type(c_ptr), value :: graph
    end function
  end interface
  integer, parameter :: global_mode = 0
  type(c_ptr) :: context, stream, address, graph, executable
  type(sv_endpoint) :: gpu
  type(sv_halo) :: halo
  type(sv_mesh) :: mesh
  type(sv_topology) :: ring
  type(sv_plan) :: plan
  integer, pointer :: u(:, :)
  integer, target :: host(8, 3)
  integer :: wanted(8, 3), step, leftmost

  call open_world()
  call ok(init(0))
  call ok(retain(context, 0))
  call ok(enter(context))
  call ok(new_stream(stream, 1))
  call ok(new_memory(address, c_sizeof(host)))
  call c_f_pointer(address, u, shape(host))
  call sv_endpoint_on_stream(world, stream, gpu)
  call sv_halo_create(gpu, [ranks], [sv_field(SV_INT32)], halo, periodic=[.true.])
  call sv_mesh_from_ids(gpu, SV_INT32, 1, [int(rank, 8)], int([left, right], 8), mesh)
  call sv_cartesian(gpu, [ranks], [.true.], ring)
  call sv_neighbor_exchange_init(ring, sv_blocks_same(1, 4), sv_blocks_even(1, 4), plan)
  ! The first that is not 0, in order of rank.
  call sv_op_create("__device__ int combine(int a, int b) { return a ? a : b; }", 4, leftmost)
  call operators()

  call ok(begin_capture(stream, global_mode))
  call sv_halo_start(halo, sv_array(u(1, :)))
  call sv_halo_finish(halo, sv_array(u(1, :)))
  call sv_mesh_exchange(mesh, sv_array(u(2, :), SV_DEVICE))
  call sv_plan_start(plan, sv_array(u(3, :)))
  call sv_plan_finish(plan, sv_array(u(4, 3:1:-1)))
  call sv_allreduce(gpu, sv_array(u(5, :)), sv_array(u(6, :)), SV_MAX)
  call sv_allreduce(gpu, sv_array(u(5, :)), sv_array(host(6, :)), SV_MAX, ierror=code)
  call refused("a replay would not move its host buffer")
  call sv_allreduce(gpu, sv_array(u(7, :)), sv_array(u(7, :)), leftmost)
  call sv_free(leftmost)
  call sv_broadcast(gpu, sv_array(u(8, :)), ranks - 1)
  call ok(end_capture(stream, graph))
  call ok(instantiate(executable, graph, 0_c_long_long))

  do step = 1, 3
    host = values(rank)
    call ok(copy(address, c_loc(host), c_sizeof(host), stream))
    call ok(launch(executable, stream))
    call ok(copy(c_loc(host), address, c_sizeof(host), stream))
    call ok(synchronize(stream))
    wanted = values(rank)
    associate (below => values(left), above => values(right), lowest => values(0), highest => values(ranks - 1))
      wanted(6, :) = highest(5, :)
      wanted(7, :) = lowest(7, :)
      wanted(8, :) = highest(8, :)
      wanted(1, [1, 3]) = [below(1, 2), above(1, 2)]
      wanted(2, [2, 3]) = [below(2, 1), above(2, 1)]
      wanted(4, [3, 2]) = [below(3, 1), above(3, 1)]
    end associate
    call expect("a replay", [host == wanted])
  end do

  call ok(free_executable(executable))
  call ok(free_graph(graph))
  call sv_free(plan)
  call sv_free(ring)
  call sv_free(mesh)
  call sv_free(halo)
  call sv_free(gpu)
  call close_world()

contains

  subroutine ok(result)
    integer(c_int), intent(in) :: result
    call expect("a driver call", [result == 0])
  end subroutine

  subroutine operators()
    type :: map
      integer :: a, b
    end type
    character(*), parameter :: line = new_line("a")
    character(200) :: source
    type(map), target :: maps(3)
    integer, target :: whole(2)
    real(8), target :: wide(2)
    integer :: compose, copied, at(0:1), k

    source = "struct Map { int a, b; };" // line // &
             "__device__ Map combine(Map f, Map g) { return {g.a * f.a, g.a * f.b + g.b}; }"
    call sv_op_create(source, storage_size(maps) / 8, compose)
    maps = map(rank + 2, 5)
    call sv_allreduce(gpu, sv_component(maps(::2), maps(1)), sv_component(maps(::2), maps(1)), compose)
    at = [0, 1]
    do k = 0, ranks - 1
      at = (k + 2) * at + 5
    end do
    call expect("records", [maps(::2)%a == at(1) - at(0), maps(::2)%b == at(0), maps(2)%a == rank + 2])

    call sv_allreduce(gpu, sv_array(whole), sv_array(whole), compose, ierror=code)
    call refused("takes elements of 8 bytes, but the send array holds integer(4)")
    call sv_allreduce(gpu, sv_array(wide), sv_array(wide), SV_INT64, compose, code)
    call refused("holds real(8) (SV_DOUBLE), but the stated type is integer(8)")
    copied = compose
    call sv_free(compose)
    call sv_allreduce(gpu, sv_array(wide), sv_array(wide), compose, ierror=code)
    call refused("SV_OP_NULL")
    call sv_allreduce(gpu, sv_array(wide), sv_array(wide), copied, ierror=code)
    call refused("has been freed")
    call sv_op_create(source, -8, compose, code)
    call refused("cannot be negative")
    ! Compiling takes time, and is each process's own affair.
    if (rank > 0) return
    call sv_op_create("__device__ int combine(int a, int b) {" // line // "return first + last; }", 4, compose, code)
    call refused("operator.cu(2)")
    call refused("2 errors detected")
  end subroutine

  function values(owner)
    integer, intent(in) :: owner
    integer :: values(8, 3), k
    values = reshape([(1000 * step + 100 * owner + k, k=1, size(values))], shape(values))
  end function
end program


! Point-to-point calls, requests, and collectives over all ranks with their operators.
module selvedge_messages
  use selvedge_base
  implicit none
  private
  public :: sv_send, sv_receive, sv_send_receive, sv_probe, sv_start_send, sv_start_receive
  public :: sv_wait, sv_test, sv_wait_all, sv_wait_any, sv_cancel, sv_barrier, sv_broadcast, sv_allreduce
  public :: sv_op_create, sv_free

  interface sv_free
    module procedure free_op
  end interface

contains

  subroutine sv_send(endpoint, buffer, destination, tag, layout, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: buffer
    integer, intent(in) :: destination, tag
    type(sv_layout), intent(in), optional :: layout
    integer, intent(out), optional :: ierror
    if (is_unmade(layout, ierror)) return
    call check(c_sv_send(endpoint%handle, handed(buffer), handle_of(layout), destination, tag), ierror)
  end subroutine

  subroutine sv_receive(endpoint, buffer, source, tag, layout, status, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: buffer
    integer, intent(in) :: source, tag
    type(sv_layout), intent(in), optional :: layout
    type(sv_status), intent(out), optional :: status
    integer, intent(out), optional :: ierror
    if (is_unmade(layout, ierror)) return
    call check(c_sv_receive(endpoint%handle, handed(buffer), handle_of(layout), source, tag, status), ierror)
  end subroutine

  subroutine sv_send_receive(endpoint, send, destination, send_tag, receive, source, receive_tag, &
                             send_layout, receive_layout, status, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: send, receive
    integer, intent(in) :: destination, send_tag, source, receive_tag
    type(sv_layout), intent(in), optional :: send_layout, receive_layout
    type(sv_status), intent(out), optional :: status
    integer, intent(out), optional :: ierror
    if (is_unmade(send_layout, ierror)) return
    if (is_unmade(receive_layout, ierror)) return
    call check(c_sv_send_receive(endpoint%handle, handed(send), handle_of(send_layout), destination, send_tag, &
                                 handed(receive), handle_of(receive_layout), source, receive_tag, status), ierror)
  end subroutine

  subroutine sv_probe(endpoint, source, tag, status, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    integer, intent(in) :: source, tag
    type(sv_status), intent(out) :: status
    integer, intent(out), optional :: ierror
    call check(c_sv_probe(endpoint%handle, source, tag, status), ierror)
  end subroutine

  subroutine sv_start_send(endpoint, buffer, destination, tag, request, layout, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: buffer
    integer, intent(in) :: destination, tag
    type(sv_request), intent(out) :: request
    type(sv_layout), intent(in), optional :: layout
    integer, intent(out), optional :: ierror
    if (is_unmade(layout, ierror)) return
    call check(c_sv_start_send(endpoint%handle, handed(buffer), handle_of(layout), destination, tag, &
                               request%handle), ierror)
  end subroutine

  subroutine sv_start_receive(endpoint, buffer, source, tag, request, layout, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: buffer
    integer, intent(in) :: source, tag
    type(sv_request), intent(out) :: request
    type(sv_layout), intent(in), optional :: layout
    integer, intent(out), optional :: ierror
    if (is_unmade(layout, ierror)) return
    call check(c_sv_start_receive(endpoint%handle, handed(buffer), handle_of(layout), source, tag, &
                                  request%handle), ierror)
  end subroutine

  ! Whether a layout is given but null. That is an error, where C would take it for the whole buffer.
  logical function is_unmade(layout, ierror)
    type(sv_layout), intent(in), optional :: layout
    integer, intent(out), optional :: ierror
    is_unmade = present(layout) .and. .not. c_associated(handle_of(layout))
    if (is_unmade) call refuse("the argument `layout` is null", ierror)
  end function

  subroutine sv_wait(request, status, ierror)
    type(sv_request), intent(inout) :: request
    type(sv_status), intent(out), optional :: status
    integer, intent(out), optional :: ierror
    call check(c_sv_wait(request%handle, status), ierror)
  end subroutine

  subroutine sv_test(request, done, status, ierror)
    type(sv_request), intent(inout) :: request
    logical, intent(out) :: done
    type(sv_status), intent(out), optional :: status
    integer, intent(out), optional :: ierror
    logical(c_bool) :: ended
    call check(c_sv_test(request%handle, ended, status), ierror)
    done = ended
  end subroutine

  subroutine sv_wait_all(requests, statuses, ierror)
    type(sv_request), intent(inout) :: requests(:)
    type(sv_status), intent(out), optional :: statuses(:)
    integer, intent(out), optional :: ierror
    type(c_ptr) :: handles(size(requests))
    if (present(statuses)) then
      if (differ("requests and statuses", [size(requests), size(statuses)], ierror)) return
    end if
    handles = requests%handle
    call check(c_sv_wait_all(as_size(size(handles)), handles, statuses), ierror)
    requests%handle = handles
  end subroutine

  ! The index counts from 1, and is 0 if all the requests are null.
  subroutine sv_wait_any(requests, index, status, ierror)
    type(sv_request), intent(inout) :: requests(:)
    integer, intent(out) :: index
    type(sv_status), intent(out), optional :: status
    integer, intent(out), optional :: ierror
    type(c_ptr) :: handles(size(requests))
    integer(c_size_t) :: ended
    handles = requests%handle
    call check(c_sv_wait_any(as_size(size(handles)), handles, ended, status), ierror)
    requests%handle = handles
    index = merge(int(ended) + 1, 0, ended < size(handles))
  end subroutine

  subroutine sv_cancel(request, ierror)
    type(sv_request), intent(in) :: request
    integer, intent(out), optional :: ierror
    call check(c_sv_cancel(request%handle), ierror)
  end subroutine

  subroutine sv_barrier(endpoint, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    integer, intent(out), optional :: ierror
    call check(c_sv_barrier(endpoint%handle), ierror)
  end subroutine

  subroutine sv_broadcast(endpoint, buffer, root, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: buffer
    integer, intent(in) :: root
    integer, intent(out), optional :: ierror
    call check(c_sv_broadcast(endpoint%handle, handed(buffer), root), ierror)
  end subroutine

  ! The type may be left out, since the arrays have one. The operator then takes its place, or is named.
  subroutine sv_allreduce(endpoint, send, receive, scalar, op, ierror)
    type(sv_endpoint), intent(in) :: endpoint
    type(sv_buffer), target, intent(in) :: send, receive
    integer, intent(in), optional :: scalar, op
    integer, intent(out), optional :: ierror
    integer :: stated, merged
    stated = 0
    merged = 0
    if (present(scalar)) stated = scalar
    if (present(op)) merged = op
    if (.not. present(op) .and. stated >= SV_SUM) then
      merged = stated
      stated = 0
    end if
    if (stated >= SV_SUM) then
      call refuse("the type comes before the operator. Without a type, write `ierror=`", ierror, endpoint)
    else
      call check(c_sv_allreduce(endpoint%handle, handed(send), handed(receive), stated, merged), ierror)
    end if
  end subroutine

  ! `element` is in bytes.
  subroutine sv_op_create(source, element, op, ierror)
    character(*), intent(in) :: source
    integer, intent(in) :: element
    integer, intent(out) :: op
    integer, intent(out), optional :: ierror
    op = SV_OP_NULL
    if (negative("the size of an element", [element], ierror)) return
    call check(c_sv_op_create(trim(source) // c_null_char, as_size(element), op), ierror)
  end subroutine

  subroutine free_op(op, ierror)
    integer, intent(inout) :: op
    integer, intent(out), optional :: ierror
    call check(c_sv_op_free(op), ierror)
  end subroutine
end module

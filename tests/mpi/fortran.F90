! The calls in which a Fortran rank may meet a C rank, through mpi_f08 if F08 is defined.
program fortran
  use, intrinsic :: iso_c_binding
#ifdef F08
  use mpi_f08
  type(MPI_Comm) :: node
  type(MPI_Win) :: window
#else
  include 'mpif.h'
  integer :: node, window
#endif
  integer :: me, ranks, total, unit, code
  integer(MPI_ADDRESS_KIND) :: bytes = 4
  type(c_ptr) :: base
  integer, pointer, volatile :: word

  call MPI_Init(code)
  call MPI_Comm_rank(MPI_COMM_WORLD, me, code)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, code)
  call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, node, code)
  total = me + 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, node, code)
  if (total /= ranks * (ranks + 1) / 2) error stop 'a wrong sum'
  total = me
  call MPI_Bcast(total, 1, MPI_INTEGER, 0, MPI_COMM_WORLD, code)
  if (total /= 0) error stop 'a wrong broadcast'
  call MPI_Barrier(MPI_COMM_WORLD, code)

  call MPI_Win_allocate_shared(bytes, 4, MPI_INFO_NULL, node, base, window, code)
  call c_f_pointer(base, word)
  word = me
  call MPI_Win_fence(0, window, code)
  call MPI_Win_shared_query(window, ranks - 1, bytes, unit, base, code)
  call c_f_pointer(base, word)
  if (word /= ranks - 1) error stop 'the window is not shared'
  call MPI_Win_free(window, code)
  call MPI_Comm_free(node, code)
  call MPI_Finalize(code)
end program

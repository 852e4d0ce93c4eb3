//! The functions that Open MPI calls on the module.

pub mod peers;
pub mod progress;
pub mod rdma;
pub mod send;

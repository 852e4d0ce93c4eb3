//! Keeps the library loaded once Open MPI has opened it, so that its count of starts outlives an
//! MPI session.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}

//! Sets the shared library's link options and, with the feature `header`, generates the header.

fn main() {
    let major = env!("CARGO_PKG_VERSION_MAJOR");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnearwire.so.{major}");
    // The service thread may be running our code when the application calls `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "header")]
    generate_header();
}

#[cfg(feature = "header")]
fn generate_header() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=cbindgen.toml");
    let config = cbindgen::Config::from_file("cbindgen.toml").expect("cbindgen.toml is not valid");
    let header = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    let folder = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    header.expect("cbindgen cannot read the source").write_to_file(format!("{folder}/nearwire.h"));
}

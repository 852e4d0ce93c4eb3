//! The committed header against the one that the build has just generated.

#[test]
fn the_header_is_current() {
    let fresh = concat!(env!("OUT_DIR"), "/nearwire.h");
    let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/include/nearwire.h");
    let read = |path| std::fs::read_to_string(path).unwrap();
    assert!(read(fresh) == read(committed), "the header is stale; run: cp {fresh} {committed}");
}

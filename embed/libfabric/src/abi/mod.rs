//! libfabric's constants and layouts, under their C names, as far as release 1.17 had them.
//!
//! Later releases only add fields at the ends. A test compiles every number here against the real
//! headers.
#![allow(non_camel_case_types, reason = "these are the names in libfabric's headers")]

/// Declares constants, and lists them in `FACTS`.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const FACTS: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)*)*];
    };
}

/// Declares structs, and lists the place and size of each field in `FACTS`.
macro_rules! structs {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $($(#[$meta])* #[repr(C)] pub struct $name { $(pub $field: $type),* })*

        #[cfg(test)]
        pub(super) const FACTS: &[(&str, u64)] = &[$($(
            (
                concat!("offsetof(struct ", stringify!($name), ", ", stringify!($field), ")"),
                std::mem::offset_of!($name, $field) as u64,
            ),
            (
                concat!("sizeof(((struct ", stringify!($name), " *)0)->", stringify!($field), ")"),
                size_of::<$type>() as u64,
            ),
        )*)*];
    };
}

mod constants;
mod objects;
mod values;

pub use constants::*;
pub use objects::*;
pub use values::*;

/// libfabric's `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::process::Command;

    use super::*;

    /// Checks the headers that the compiler finds. `CPATH` puts another release's first.
    #[test]
    fn the_layouts_are_those_of_the_headers() {
        let mut source = String::new();
        for header in ["fabric", "fi_cm", "fi_rma", "fi_tagged", "providers/fi_prov"] {
            writeln!(source, "#include <rdma/{header}.h>").unwrap();
        }
        let facts = [constants::FACTS, objects::FACTS, values::FACTS].concat();
        for (what, value) in facts.iter().filter(|(what, _)| *what != "FI_OPT_CUDA_API_PERMITTED") {
            let what = what.replace("r#", "");
            writeln!(source, "_Static_assert(({what}) == {value}ull, \"{what}\");").unwrap();
        }
        let newer = format!("FI_OPT_CUDA_API_PERMITTED == {FI_OPT_CUDA_API_PERMITTED}");
        source += "#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(1, 18)\n";
        writeln!(source, "_Static_assert({newer}, \"{newer}\");\n#endif").unwrap();
        // Entries of these formats are the first bytes of a tagged one.
        for (format, size) in ["", "msg_", "data_", "tagged_"].into_iter().zip(ENTRY_SIZES) {
            writeln!(source, "_Static_assert(sizeof(struct fi_cq_{format}entry) == {size}, \"\");")
                .unwrap();
        }
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        let output = Command::new("cc").args(["-fsyntax-only", "-w"]).arg(file.path()).output();
        let output = output.expect("a C compiler is needed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

//! The Open MPI that has loaded us: its version, and its symbols.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::abi::{self, BaseComponent, Class, Convertor, List, Module, Proc, Trigger};
use crate::library::{Library, Series};
use crate::modex::Modex;

pub struct Host {
    pub series: Series,
    pub modex: Modex,
    pub triggers: *const Trigger,
    /// The modules of every BTL.
    pub modules: *const List,
    pub uses_threads: *mut bool,
    pub yields: *const bool,
    pub dump: abi::Function,
    pub pack: unsafe extern "C" fn(*mut Convertor, *mut libc::iovec, *mut u32, *mut usize) -> i32,
    pub set_bit: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
    pub local_proc: unsafe extern "C" fn() -> *const Proc,
    pub register_parameters: unsafe extern "C" fn(*mut BaseComponent, *mut Module) -> c_int,
    pub find_parameter:
        unsafe extern "C" fn(*const c_char, *const c_char, *const c_char, *const c_char) -> c_int,
    pub locate_parameter:
        unsafe extern "C" fn(c_int, *mut *mut c_void, *mut c_void, *mut c_void) -> c_int,
}

// SAFETY: it holds only the addresses of Open MPI's globals, which any thread may use.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

static HOST: OnceLock<Result<Host, String>> = OnceLock::new();

// SAFETY: it has only numbers and raw pointers.
static mut MODULE: Module = unsafe { std::mem::zeroed() };

/// The module that Open MPI knows us by.
pub fn module() -> *mut Module {
    &raw mut MODULE
}

/// The host, or why we cannot work in it.
pub fn find() -> Result<&'static Host, &'static str> {
    HOST.get_or_init(|| Host::load(&Library::find())).as_ref().map_err(String::as_str)
}

impl Host {
    fn load(library: &Library) -> Result<Self, String> {
        // SAFETY: each symbol has this type in the headers of both series. The first is the
        // component that opened us, whose layout the loader has checked against ours; the others
        // are used only once the series is known.
        unsafe {
            let loader: *const *const BaseComponent =
                library.get(c"opal_dl_base_selected_component")?;
            let version = (*loader).as_ref().map_or([0; 3], |it| it.project_version);
            let series = series_of(version)?;
            check_sizes(library, series).map_err(|what| {
                let [major, minor, patch] = version;
                format!(
                    "this build of Open MPI {major}.{minor}.{patch} has an unknown layout \
                     ({what}); use one that was configured without --enable-debug"
                )
            })?;
            Ok(Self {
                series,
                modex: Modex::load(library, series)?,
                triggers: library.get(c"mca_btl_base_active_message_trigger")?,
                modules: library.get(c"mca_btl_base_modules_initialized")?,
                uses_threads: library.get(c"opal_uses_threads")?,
                yields: library.get(c"opal_progress_yield_when_idle")?,
                dump: library.get(c"mca_btl_base_dump")?,
                pack: library.get(c"opal_convertor_pack")?,
                set_bit: library.get(c"opal_bitmap_set_bit")?,
                local_proc: library.get(c"opal_proc_local_get")?,
                register_parameters: library.get(c"mca_btl_base_param_register")?,
                find_parameter: library.get(c"mca_base_var_find")?,
                locate_parameter: library.get(c"mca_base_var_get_value")?,
            })
        }
    }

    /// This process's name.
    pub fn name(&self) -> abi::Name {
        // SAFETY: it returns a process that lives as long as Open MPI is initialised.
        unsafe { (*(self.local_proc)()).name }
    }
}

fn series_of([major, minor, patch]: [c_int; 3]) -> Result<Series, String> {
    match (major, minor) {
        (4, 1) => Ok(Series::V4),
        (5, 0) => Ok(Series::V5),
        _ => Err(format!("it knows Open MPI 4.1 and 5.0, and this is {major}.{minor}.{patch}")),
    }
}

/// Open MPI's loader checks no layouts, but each of its classes knows its own size.
fn check_sizes(library: &Library, series: Series) -> Result<(), String> {
    let check = |class: &CStr, known: &[usize]| {
        // SAFETY: the symbol is an `opal_class_t`, which is the same in every build.
        let size = unsafe { (*library.get::<*const Class>(class)?).size };
        let name = class.to_string_lossy();
        let odd = || format!("{} has {size} bytes", name.trim_end_matches("_class"));
        known.contains(&size).then_some(()).ok_or_else(odd)
    };
    check(c"opal_list_item_t_class", &[size_of::<abi::ListItem>()])?;
    check(c"mca_btl_base_descriptor_t_class", &[size_of::<abi::Descriptor>()])?;
    check(c"opal_convertor_t_class", &abi::CONVERTOR_SIZES)?;
    match series {
        Series::V4 => check(c"opal_value_t_class", &[size_of::<abi::OpalValue>()]),
        Series::V5 => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_series_are_declined_by_name() {
        assert_eq!(series_of([4, 1, 8]), Ok(Series::V4));
        assert_eq!(series_of([5, 0, 0]), Ok(Series::V5));
        for (version, text) in [([4, 0, 7], "4.0.7"), ([5, 1, 0], "5.1.0"), ([6, 0, 1], "6.0.1")] {
            assert!(series_of(version).is_err_and(|why| why.ends_with(text)));
        }
    }

    #[test]
    fn a_process_without_open_mpi_is_declined() {
        assert!(find().is_err_and(|why| why.contains("has no opal_dl_base_selected_component")));
    }
}

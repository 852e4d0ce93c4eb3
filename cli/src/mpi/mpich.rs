//! The settings for MPICH and Intel MPI, which take the provider.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::programs::{self, Contents};
use super::recognise::{Family, Installation};
use super::settings::Settings;
use super::{Route, plugins};

pub fn configure(mpi: &Installation, via: Option<Route>, settings: &mut Settings) -> Result<()> {
    ensure!(via != Some(Route::Btl), "only Open MPI loads a BTL; {} takes --via ofi", mpi.family);
    if mpi.family == Family::Intel {
        settings.require("I_MPI_FABRICS", "ofi")?;
        settings.require("I_MPI_OFI_PROVIDER", "nearwire")?;
    } else {
        // A build without the netmod would ignore every setting, so it must be seen to have it.
        let library = mpi.library.as_ref().context(
            "cannot find MPICH's library, to check that it was built with ch4:ofi; put its \
             mpiexec in PATH",
        )?;
        let contents = Contents::of(library)?;
        check_device(library, &contents)?;
        check_libfabric(library)?;
        settings.require("MPIR_CVAR_CH4_NETMOD", "ofi")?;
        settings.require("MPIR_CVAR_NOLOCAL", "1")?;
        // Otherwise a build for GPUs copies their buffers through the host. One for Intel's GPUs
        // must go on doing so, since nearwire would take those for host memory.
        if !contents.has("zeMemGetAllocProperties") {
            settings.suggest("MPIR_CVAR_CH4_OFI_ENABLE_HMEM", "1");
        }
    }
    select_provider(settings)
}

/// Leaves libfabric no provider but ours.
pub fn select_provider(settings: &mut Settings) -> Result<()> {
    settings.prepend("FI_PROVIDER_PATH", &plugins::folder(Route::Ofi)?, "")?;
    settings.require("FI_PROVIDER", "nearwire")
}

/// Fails if the libfabric that this library links or embeds cannot load a provider.
pub fn check_libfabric(library: &Path) -> Result<()> {
    let linked = programs::libraries(library, "libfabric");
    let libfabric = linked.first().map_or(library, |it| it);
    let contents = Contents::of(libfabric)?;
    let is_libfabric = !linked.is_empty() || contents.has("FI_LOG_LEVEL");
    // Only a libfabric with dlopen names a provider's entry point.
    ensure!(
        !is_libfabric || contents.has("fi_prov_ini"),
        "the libfabric in {} was built without dlopen, so it cannot load nearwire's provider",
        libfabric.display()
    );
    Ok(())
}

/// The device's name, such as `ch3:nemesis` or `ch4:ucx ofi`, is a string in the library.
fn check_device(library: &Path, contents: &Contents) -> Result<()> {
    let has_ofi = |netmods: &str| netmods.split([' ', ',', ':']).any(|it| it == "ofi");
    ensure!(
        contents.after("ch4:").any(has_ofi),
        "the MPICH in {} was built without ch4:ofi, so it cannot load nearwire; use one that was \
         configured --with-device=ch4:ofi, such as conda-forge's or PyPI's",
        library.display()
    );
    Ok(())
}

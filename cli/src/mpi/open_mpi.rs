//! The route and the settings for Open MPI.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::ompi_info::Info;
use super::recognise::Installation;
use super::settings::{Merged, Settings};
use super::{Route, mpich, plugins};

/// The oldest release that was seen to keep a datatype's lower bound in its OFI MTL. 4.1.4 drops it.
const SOUND_MTL: [u32; 3] = [4, 1, 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gpu {
    Nvidia,
    Amd,
}

impl Gpu {
    /// Goes by the drivers' device files, since starting a driver can take seconds.
    fn of_this_machine() -> Option<Self> {
        let files = [("/dev/nvidiactl", Self::Nvidia), ("/dev/kfd", Self::Amd)];
        files.into_iter().find_map(|(file, gpu)| Path::new(file).exists().then_some(gpu))
    }

    fn is_known_to(self, info: &Info) -> bool {
        match self {
            Self::Nvidia => info.parameter("opal", "opal_built_with_cuda_support") == Some("true"),
            Self::Amd => info.components("accelerator").contains(&"rocm"),
        }
    }
}

pub fn configure(mpi: &Installation, via: Option<Route>, settings: &mut Settings) -> Result<Route> {
    let ompi_info = mpi.tool("ompi_info").context(
        "cannot find Open MPI's ompi_info, which tells what it can load; install it beside mpirun, \
         and put that in PATH",
    )?;
    let info = Info::ask(&ompi_info)?;
    let gpu = Gpu::of_this_machine();
    let route = choose(&info, via, gpu, || check_provider(mpi, &info))?;

    if route == Route::Ofi && info.release() < SOUND_MTL {
        settings.warnings_without_layer.push(format!(
            "this job takes the provider, and with any libfabric provider Open MPI {} may send the \
             wrong bytes of a derived datatype; use 4.1.8 or later, or choose with --via",
            info.version
        ));
    }

    settings.filed = info.filed();
    if gpu == Some(Gpu::Nvidia) && Gpu::Nvidia.is_known_to(&info) {
        // conda-forge's build has CUDA, but its parameter file turns it off.
        settings.suggest("OMPI_MCA_opal_cuda_support", "1");
    }
    if info.components("osc").contains(&"ucx") {
        // It would take windows past nearwire, and prints an error for each where it cannot.
        settings.merge("OMPI_MCA_osc", |given| Merged::Agrees(without(given, "ucx")))?;
    }
    // The atomics of `rdma` take unsigned types, and in 4.1 complex ones, for signed integers.
    if accumulates_by_copying(&info) {
        settings.suggest("OMPI_MCA_osc_rdma_network_max_amo", "0");
    } else if info.components("osc").contains(&"rdma") {
        settings.suggest("OMPI_MCA_osc_rdma_acc_use_amo", "0");
    }
    match route {
        Route::Btl => select_btl(&info, settings),
        Route::Ofi => select_provider(&info, settings),
    }?;
    Ok(route)
}

/// Whether `rdma` must get, combine and put. Its other way without atomics is to swap an aligned
/// word, which before 5.0 it also tries on an element that lies in two.
fn accumulates_by_copying(info: &Info) -> bool {
    info.release() < [5, 0, 0]
        && info.get("mca:osc:rdma:param:osc_rdma_network_max_amo:value").is_some()
}

/// Has `mpirun` pass nearwire's and libfabric's variables to other machines, as it does its own.
pub fn forward(settings: &mut Settings) -> Result<()> {
    let given = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names: Vec<_> = (given.filter(|name| name.starts_with("NEARWIRE_")))
        .chain(settings.variables().map(|(name, _)| name.to_owned()))
        .filter(|name| !name.starts_with("OMPI_") && settings.line.values_of(name).is_empty())
        .collect();
    names.sort();
    names.dedup();

    // mpirun refuses -x beside this list.
    const LIST: &str = "OMPI_MCA_mca_base_env_list";
    if settings.is_given(LIST) {
        let separator = env::var(format!("{LIST}_delimiter")).unwrap_or_else(|_| ";".to_owned());
        let names = names.join(&separator);
        return settings.merge(LIST, |given| match given {
            "" => Merged::Agrees(names.clone()),
            _ => Merged::Agrees(format!("{names}{separator}{given}")),
        });
    }
    let options: Vec<_> = names.iter().flat_map(|name| ["-x", name]).collect();
    settings.line.add_options(&options);
    Ok(())
}

fn choose(
    info: &Info,
    via: Option<Route>,
    gpu: Option<Gpu>,
    provider: impl Fn() -> Result<()>,
) -> Result<Route> {
    let version = &info.version;
    let cannot = |what| format!("this Open MPI {version} cannot load nearwire's {what}");
    // Without the GPU's support, ob1 copies small messages with the CPU.
    let btl_serves_gpu = gpu.is_none_or(|gpu| gpu.is_known_to(info));
    match (via, check_btl(info)) {
        (Some(Route::Btl), btl) => btl.map(|()| Route::Btl).with_context(|| cannot("BTL")),
        (Some(Route::Ofi), _) => {
            provider().map(|()| Route::Ofi).with_context(|| cannot("provider"))
        }
        (None, Ok(())) if btl_serves_gpu || provider().is_err() => Ok(Route::Btl),
        (None, Ok(())) => Ok(Route::Ofi),
        (None, Err(btl)) => provider().map(|()| Route::Ofi).map_err(|provider| {
            anyhow!(
                "this Open MPI {version} can load neither nearwire's BTL ({btl}) nor its provider \
                 ({provider})"
            )
        }),
    }
}

fn check_btl(info: &Info) -> Result<()> {
    ensure!(info.get("option:dlopen") != Some("no"), "it was built without dlopen");
    ensure!(matches!(info.release(), [4, 1, _] | [5, 0, _]), "the BTL is for Open MPI 4.1 and 5.0");
    Ok(())
}

fn check_provider(mpi: &Installation, info: &Info) -> Result<()> {
    ensure!(info.components("mtl").contains(&"ofi"), "it was built without libfabric");
    let component = info.get("path:pkglibdir").map(|it| Path::new(it).join("mca_mtl_ofi.so"));
    // With neither to look at, MPI_Init is left to fail.
    let user = component.filter(|it| it.exists()).or_else(|| mpi.library.clone());
    user.map_or(Ok(()), |it| mpich::check_libfabric(&it))
}

fn offer_btl(info: &Info, settings: &mut Settings) -> Result<()> {
    let stock = info.parameter("mca", "mca_base_component_path").unwrap_or_default();
    settings.prepend("OMPI_MCA_mca_base_component_path", &plugins::folder(Route::Btl)?, stock)
}

fn select_btl(info: &Info, settings: &mut Settings) -> Result<()> {
    offer_btl(info, settings)?;
    if info.release() >= [5, 0, 0] {
        // Unless this is set, mpirun copies that path to it, and PMIx warns of each file there.
        // This adds no folder to PMIx's own. An empty value crashes mpirun when it starts ssh.
        settings.suggest("PMIX_MCA_mca_base_component_path", "::");
    }
    select_only(settings, "pml", "ob1")?;
    // Only a component that is asked for by name is missed, on a machine that lacks the plug-in.
    // smcuda is left out since it would be missed too, where there is no CUDA driver.
    let mut installed = info.components("btl");
    installed.retain(|name| *name != "smcuda");
    settings.merge("OMPI_MCA_btl", |given| with_nearwire(given, &installed))
}

fn select_provider(info: &Info, settings: &mut Settings) -> Result<()> {
    select_only(settings, "pml", "cm")?;
    select_only(settings, "mtl", "ofi")?;
    select_only(settings, "mtl_ofi_provider_include", "nearwire")?;
    // BTLs are left with the windows of one machine, where a network's only get in the way.
    let mut local = info.components("btl");
    local.retain(|name| ["self", "sm", "vader"].contains(name));
    if accumulates_by_copying(info) && check_btl(info).is_ok() {
        // Ours then carries nothing, and only makes swaps wait for those accumulates.
        offer_btl(info, settings)?;
        settings.merge("OMPI_MCA_btl", |given| with_nearwire(given, &local))?;
    } else {
        settings.merge("OMPI_MCA_btl", |given| Merged::Agrees(allowed(given, &local).join(",")))?;
    }
    mpich::select_provider(settings)
}

fn select_only(settings: &mut Settings, parameter: &str, component: &str) -> Result<()> {
    settings.merge(&format!("OMPI_MCA_{parameter}"), |given| match admits(given, component) {
        true => Merged::Agrees(component.to_owned()),
        false => Merged::Conflicts(component.to_owned()),
    })
}

/// Whether a selection, which lists what to use or, after `^`, what to leave out, allows this.
fn admits(selection: &str, component: &str) -> bool {
    let listed = selection.trim_start_matches('^').split(',').any(|name| name == component);
    selection.is_empty() || listed != selection.starts_with('^')
}

/// Leaves a component out of a selection, unless that asks for it by name.
fn without(selection: &str, component: &str) -> String {
    match selection {
        "" => format!("^{component}"),
        _ if selection.starts_with('^') && admits(selection, component) => {
            format!("{selection},{component}")
        }
        _ => selection.to_owned(),
    }
}

/// The components that a selection lists, or else those of `installed` that it does not leave out.
fn allowed<'a>(selection: &'a str, installed: &[&'a str]) -> Vec<&'a str> {
    match selection.is_empty() || selection.starts_with('^') {
        true => installed.iter().copied().filter(|name| admits(selection, name)).collect(),
        false => selection.split(',').collect(),
    }
}

/// A list of nearwire and the BTLs that a selection allows.
fn with_nearwire(selection: &str, installed: &[&str]) -> Merged {
    let mut names = allowed(selection, installed);
    if !names.contains(&"nearwire") {
        names.insert(0, "nearwire");
    }
    match selection.starts_with('^') && !admits(selection, "nearwire") {
        true => Merged::Conflicts(names.join(",")),
        false => Merged::Agrees(names.join(",")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_provider_is_the_default_only_where_the_btl_cannot_serve_the_gpu() {
        let cuda = "mca:opal:base:param:opal_built_with_cuda_support:value:true";
        let rocm = "mca:accelerator:rocm:version:\"component:5.0.7\"";
        let cases = [
            ("", None, true, Route::Btl),
            ("", Some(Gpu::Nvidia), true, Route::Ofi),
            ("", Some(Gpu::Nvidia), false, Route::Btl),
            (cuda, Some(Gpu::Nvidia), true, Route::Btl),
            (cuda, Some(Gpu::Amd), true, Route::Ofi),
            (rocm, Some(Gpu::Amd), true, Route::Btl),
        ];
        for (support, gpu, has_libfabric, route) in cases {
            let info = Info::parse(format!("ompi:version:full:5.0.7\n{support}")).unwrap();
            let provider = || has_libfabric.then_some(()).context("none");
            assert_eq!(choose(&info, None, gpu, provider).unwrap(), route, "{support} {gpu:?}");
        }
    }
}

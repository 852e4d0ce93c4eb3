//! The MPIs in `PATH`, the route that `nearwire mpi` would take for each, and the plug-ins.

use std::ffi::OsString;
use std::path::Path;

use super::errands::Errand;
use super::probe::Prober;
use super::report::{Finding, Level, Mpi, Plugin, Report};
use crate::mpi::{self, Installation, Route};

/// An MPI that cannot be used is no fault of a machine on which nobody wants it.
const LEVEL: Level = Level::Note;

pub fn survey(prober: &Prober) -> (Vec<Mpi>, Vec<Finding>) {
    let (mut mpis, mut findings, mut files) = (Vec::<Mpi>::new(), Vec::new(), Vec::new());
    for launcher in mpi::launchers_in_path() {
        let file = launcher.canonicalize().ok();
        if files.contains(&file) {
            continue;
        }
        files.push(file);
        let about = |finding: Finding| {
            Finding { level: finding.level.min(Level::Warning), ..finding }
                .during(launcher.display())
        };
        let mut mpi = match prober.once::<Mpi>(&Errand::IdentifyMpi(launcher.clone().into())) {
            Ok(mpi) if mpis.iter().any(|known| is_same(known, &mpi)) => continue,
            Ok(mpi) => mpi,
            Err(why) => {
                findings.push(about(why));
                continue;
            }
        };
        match prober.once::<(String, Vec<String>)>(&Errand::ChooseRoute(launcher.clone().into())) {
            Ok((route, warnings)) => {
                mpi.route = Some(route);
                findings
                    .extend(warnings.iter().map(|it| about(Finding::new(LEVEL, "mpi-remark", it))));
            }
            Err(why) => findings.push(about(why)),
        }
        if let (Some(library), Some(_)) = (&mpi.library, &mpi.route) {
            let tried = prober.once::<()>(&Errand::TryLayer(library.clone()));
            mpi.layer = Some(tried.is_ok());
            findings.extend(tried.err().map(about));
        }
        mpis.push(mpi);
    }
    (mpis, findings)
}

fn is_same(one: &Mpi, other: &Mpi) -> bool {
    let folder = |mpi: &Mpi| Path::new(&mpi.launcher).parent()?.canonicalize().ok();
    (&one.name, &one.version, &one.library) == (&other.name, &other.version, &other.library)
        && (one.library.is_some() || folder(one) == folder(other))
}

/// A probe's errand.
pub fn identify(launcher: &Path) -> Result<Mpi, Finding> {
    let unknown = |why: &str| Finding::new(LEVEL, "unknown-mpi", why);
    let mpi = Installation::of_launcher(launcher).map_err(|why| unknown(&format!("{why:#}")))?;
    let mpi = mpi.ok_or_else(|| unknown("its --version names no MPI that nearwire knows"))?;
    Ok(Mpi {
        name: mpi.family.to_string(),
        version: mpi.version,
        launcher: launcher.display().to_string(),
        library: mpi.library.map(|library| library.display().to_string()),
        route: None,
        layer: None,
    })
}

/// A probe's errand: the route, and what `nearwire mpi` would warn of.
pub fn choose_route(launcher: OsString) -> Result<(&'static str, Vec<String>), Finding> {
    let rehearsed = mpi::rehearse(launcher).map(|(route, warnings)| (route.name(), warnings));
    rehearsed.map_err(|why| Finding::of_error(LEVEL, "no-route", &why))
}

pub fn find_plugins(report: &mut Report) {
    for route in [Route::Btl, Route::Ofi] {
        let path = mpi::plugin_file(route).ok().map(|file| file.display().to_string());
        report.plugins.push(Plugin { route: route.name(), path });
    }
    let path = mpi::layer_file().ok().map(|file| file.display().to_string());
    report.plugins.push(Plugin { route: "layer", path });
}

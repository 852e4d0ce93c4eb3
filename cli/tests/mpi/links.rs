//! Where the plug-ins are found, and where their links go.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use crate::rig::{BTL, OPEN_MPI, PROVIDER, Rig};

fn provider_folder(rig: &Rig) -> PathBuf {
    rig.run("-- mpirun", &[]).folder("FI_PROVIDER_PATH", "libnearwire-fi.so", PROVIDER)
}

fn make(folder: &Path, mode: u32) {
    fs::create_dir_all(folder).unwrap();
    fs::set_permissions(folder, Permissions::from_mode(mode)).unwrap();
}

fn mode(folder: &Path) -> u32 {
    fs::metadata(folder).unwrap().permissions().mode() & 0o777
}

#[test]
fn links_go_beside_the_plugins_for_every_user() {
    let rig = Rig::open_mpi(OPEN_MPI);
    let folder = || {
        let ended = rig.shell("umask 077; nearwire mpi -- mpirun", &[]);
        ended.folder("OMPI_MCA_mca_base_component_path", "mca_btl_nearwire.so", BTL)
    };
    assert_eq!(folder(), rig.path("lib/nearwire/nearwire-mpi"));
    assert_eq!(mode(&folder()), 0o755);

    fs::rename(rig.path("lib/nearwire").join(BTL), rig.path("bin").join(BTL)).unwrap();
    assert_eq!(folder(), rig.path("bin/nearwire-mpi"));
    fs::remove_file(rig.path("bin").join(BTL)).unwrap();
    rig.run("-- mpirun", &[]).refused("the plug-in libnearwire_btl.so is in neither");
}

#[test]
fn a_folder_that_others_could_change_is_passed_over() {
    let rig = Rig::mpich("ch4:ofi");
    make(&rig.path("lib/nearwire/nearwire-mpi"), 0o777);
    let cached = provider_folder(&rig);
    assert!(cached.starts_with(rig.home().join(".cache/nearwire")), "{cached:?}");
    assert_eq!(mode(&cached), 0o700);
    assert_eq!(provider_folder(&rig), cached);

    make(&rig.home().join(".cache"), 0o777);
    let temporary = provider_folder(&rig);
    assert_eq!(temporary.parent().unwrap().parent().unwrap(), rig.home());

    fs::remove_dir_all(&temporary).unwrap();
    symlink(&cached, &temporary).unwrap();
    rig.run("-- mpirun", &[]).refused("it is not a folder");
}

#[test]
fn a_link_to_another_file_is_passed_over() {
    let rig = Rig::mpich("ch4:ofi");
    let beside = rig.path("lib/nearwire/nearwire-mpi");
    make(&beside, 0o755);
    symlink(Path::new("..").join(BTL), beside.join("libnearwire-fi.so")).unwrap();
    assert_ne!(provider_folder(&rig), beside);
}

#[test]
fn jobs_that_start_together_share_the_links() {
    let rig = Rig::mpich("ch4:ofi");
    let ended = rig.shell("for job in 1 2 3 4 5 6; do nearwire mpi --print & done; wait", &[]);
    // Each names the provider's folder, and the layer's.
    let lines = ended.sorted_lines();
    assert_eq!(lines.iter().filter(|it| it.contains("/nearwire-mpi")).count(), 2 * 6, "{lines:?}");
}

#[test]
#[ignore = "needs root"]
fn as_root_what_another_user_owns_is_not_used() {
    let (rig, stranger) = (Rig::mpich("ch4:ofi"), Some(54321));
    let beside = provider_folder(&rig);
    chown(&beside, stranger, None).unwrap();
    assert_ne!(provider_folder(&rig), beside);

    chown(rig.path("lib/nearwire").join(PROVIDER), stranger, None).unwrap();
    rig.run("-- mpirun", &[]).refused("belongs to neither you");
}

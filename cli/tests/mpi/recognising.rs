//! Which MPI a command uses, and which route that MPI can take.

use std::fs;
use std::process::Command;

use crate::rig::{OPEN_MPI, Rig};

#[test]
fn each_mpi_is_known_by_its_launcher() {
    let ended = Rig::open_mpi(OPEN_MPI).run("-- timeout 60 mpirun -n 2 program", &[]);
    assert_eq!(ended.got("OMPI_MCA_pml"), "ob1");
    assert_eq!(ended.got("NEARWIRE_REQUIRED"), "1");

    let ended = Rig::mpich("ch4:ucx ofi").run("mpirun -n 2 program --print", &[]);
    assert_eq!(ended.got("MPIR_CVAR_NOLOCAL"), "1");
    assert_eq!(ended.got("MPIR_CVAR_CH4_NETMOD"), "ofi");
    assert_eq!(ended.got("FI_PROVIDER"), "nearwire");
    assert_eq!(ended.got("ARGUMENTS"), "-n 2 program --print");

    let rig = Rig::new();
    rig.launcher("Intel(R) MPI Library for Linux* OS");
    assert_eq!(rig.run("-- mpirun program", &[]).got("I_MPI_FABRICS"), "ofi");
}

#[test]
fn another_launcher_needs_a_linked_program_or_a_name() {
    let rig = Rig::mpich("ch4:ofi");
    rig.run("-- srun script.py", &[]).refused("add --mpi");
    assert_eq!(rig.run("--mpi MPICH -- srun script.py", &[]).got("MPIR_CVAR_NOLOCAL"), "1");

    let build = r#"
        echo 'const char *sign = "I_MPI_FABRICS";' | cc -x c -shared -fPIC -o libmpi.so -
        echo 'extern char *sign; int main() { return !sign; }' |
            cc -x c -o bin/program - -L. -lmpi '-Wl,-rpath,$ORIGIN/..'"#;
    let built = Command::new("sh").args(["-ec", build]).current_dir(rig.path("")).status();
    assert!(built.unwrap().success());
    assert_eq!(rig.run("-- srun -n 2 program", &[]).got("I_MPI_FABRICS"), "ofi");

    // Another MPI's settings would be ignored, and the job would run without nearwire.
    rig.run("--mpi mpich -- srun program", &[]).refused("the command uses Intel MPI");
    rig.run("--mpi openmpi -- mpirun script.py", &[]).refused("the command uses MPICH");
    rig.run("-- mpirun program", &[]).refused("the program is linked with Intel MPI");
    assert_eq!(rig.run("--mpi intel -- mpirun program", &[]).got("I_MPI_FABRICS"), "ofi");
}

#[test]
fn an_open_mpi_that_cannot_load_the_btl_takes_the_provider() {
    for (info, why) in [
        (OPEN_MPI.replace("dlopen:yes", "dlopen:no"), "built without dlopen"),
        (OPEN_MPI.replace("full:4.1.4", "full:6.0.0rc1"), "for Open MPI 4.1 and 5.0"),
    ] {
        let rig = Rig::open_mpi(&info);
        assert_eq!(rig.run("-- mpirun", &[]).got("OMPI_MCA_pml"), "cm");
        rig.run("--via btl -- mpirun", &[]).refused(why);

        let rig = Rig::open_mpi(&info.replace("mtl:ofi", "mtl:psm2"));
        rig.run("-- mpirun", &[]).refused("can load neither");
        rig.run("--via ofi -- mpirun", &[]).refused("built without libfabric");
    }
}

#[test]
fn a_user_who_did_not_ask_for_an_old_open_mpis_mtl_is_warned_of_it() {
    let old = OPEN_MPI.replace("dlopen:yes", "dlopen:no");
    let rig = Rig::open_mpi(&old);
    assert!(rig.run("--no-layer -- mpirun", &[]).stderr.contains("4.1.4 may send the wrong bytes"));
    assert_eq!(rig.run("--no-layer --via ofi -- mpirun", &[]).stderr, "");
    assert_eq!(rig.run("-- mpirun", &[]).stderr, "", "the layer repairs it");
    let new = Rig::open_mpi(&old.replace("4.1.4", "4.1.8"));
    assert_eq!(new.run("--no-layer -- mpirun", &[]).stderr, "");
}

#[test]
fn an_mpich_that_cannot_load_the_provider_is_refused() {
    for device in ["ch3:nemesis", "ch4:ucx\0ofi"] {
        Rig::mpich(device).run("-- mpirun", &[]).refused("built without ch4:ofi");
    }
    let embedded = "ch4:ofi\0FI_LOG_LEVEL";
    Rig::mpich(embedded).run("-- mpirun", &[]).refused("cannot load nearwire's provider");

    let rig = Rig::mpich(&format!("{embedded}\0fi_prov_ini"));
    assert_eq!(rig.run("-- mpirun", &[]).got("FI_PROVIDER"), "nearwire");
    rig.run("--via btl -- mpirun", &[]).refused("only Open MPI loads a BTL");
    fs::remove_file(rig.path("mpi/lib/libmpi.so.12")).unwrap();
    rig.run("-- mpirun", &[]).refused("cannot find MPICH's library");
}

#[test]
fn the_status_is_the_launchers() {
    let rig = Rig::mpich("ch4:ofi");
    assert_eq!(rig.run("-- mpirun", &[("STATUS", "42")]).status, 42);
    assert_eq!(rig.run("-- no-such-launcher", &[]).status, 127);
    assert_eq!(rig.run("--mpi mpich -- /etc/passwd", &[]).status, 126);
    assert_eq!(rig.run("", &[]).status, 2);
}

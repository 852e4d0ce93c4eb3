//! What becomes of the user's own settings.

use crate::rig::{LAYER, OPEN_MPI, Rig};

#[test]
fn a_sites_defaults_are_extended_or_replaced_without_a_word() {
    let rig = Rig::open_mpi(OPEN_MPI);
    let btl = rig.run("-- mpirun", &[]);
    assert_eq!(btl.got("OMPI_MCA_btl"), "nearwire,self,tcp");
    assert!(btl.got("OMPI_MCA_mca_base_component_path").ends_with("-mpi:/stock:/home/components"));
    let ofi = rig.run("--via ofi -- mpirun", &[]);
    assert_eq!(ofi.got("OMPI_MCA_mtl"), "ofi");
    assert_eq!(ofi.got("OMPI_MCA_btl"), "self");
    assert_eq!(btl.stderr + &ofi.stderr, "");
}

#[test]
fn lists_are_extended() {
    let rig = Rig::open_mpi(OPEN_MPI);
    for (given, merged) in [
        ("self,uct", "nearwire,self,uct"),
        ("self,nearwire", "self,nearwire"),
        ("^tcp", "nearwire,self,openib"),
    ] {
        let ended = rig.run("-- mpirun", &[("OMPI_MCA_btl", given), ("OMPI_MCA_pml", "^ucx")]);
        assert_eq!((&*ended.got("OMPI_MCA_btl"), &*ended.stderr), (merged, ""));
        let ended = rig.run(&format!("-- mpirun --mca btl {given} program"), &[]);
        assert!(ended.got("ARGUMENTS").ends_with(&format!("--mca btl {merged} program")));
    }
    for (given, merged) in [("", "^ucx"), ("^pt2pt", "^pt2pt,ucx"), ("ucx,sm", "ucx,sm")] {
        assert_eq!(rig.run("-- mpirun", &[("OMPI_MCA_osc", given)]).got("OMPI_MCA_osc"), merged);
    }
    let path = rig.run("--via ofi -- mpirun", &[("FI_PROVIDER_PATH", "@/a:/b")]);
    let links = rig.path("lib/nearwire/nearwire-mpi");
    assert_eq!(path.got("FI_PROVIDER_PATH"), format!("@{}:/a:/b", links.display()));
}

#[test]
fn each_series_accumulates_in_the_way_that_it_gets_right() {
    let rdma = r#"mca:osc:rdma:version:"component:4.1.4"
mca:osc:rdma:param:osc_rdma_network_max_amo:value:32"#;
    let info = format!("{OPEN_MPI}{rdma}");
    let old = Rig::open_mpi(&info).run("--via ofi -- mpirun", &[]);
    assert_eq!(old.got("OMPI_MCA_osc_rdma_network_max_amo"), "0");
    assert_eq!(old.got("OMPI_MCA_btl"), "nearwire,self");
    let new = Rig::open_mpi(&info.replace("4.1.4", "5.0.7")).run("--via ofi -- mpirun", &[]);
    assert_eq!(new.got("OMPI_MCA_osc_rdma_acc_use_amo"), "0");
    assert_eq!(new.got("OMPI_MCA_btl"), "self");
}

#[test]
fn mpich_passes_on_the_gpu_buffers_that_nearwire_can_serve() {
    const NAME: &str = "MPIR_CVAR_CH4_OFI_ENABLE_HMEM";
    let cuda = Rig::mpich("ch4:ofi\0cudaPointerGetAttributes");
    assert_eq!(cuda.run("-- mpirun", &[]).got(NAME), "1");
    assert_eq!(cuda.run("-- mpirun", &[(NAME, "0")]).got(NAME), "0");
    let level_zero = Rig::mpich("ch4:ofi\0zeMemGetAllocProperties").run("-- mpirun", &[]);
    assert_eq!(level_zero.got("FI_PROVIDER"), "nearwire");
    assert!(!level_zero.sorted_lines().iter().any(|line| line.starts_with(NAME)));
}

#[test]
fn a_variable_that_rules_nearwire_out_is_replaced_and_named() {
    let ended = Rig::mpich("ch4:ofi").run("-- mpirun", &[("FI_PROVIDER", "cxi")]);
    assert_eq!(ended.got("FI_PROVIDER"), "nearwire");
    let said = "nearwire: FI_PROVIDER is \"cxi\" in the environment; this job uses \"nearwire\"\n";
    assert_eq!(ended.stderr, said);

    let ended = Rig::open_mpi(OPEN_MPI).run("-- mpirun", &[("OMPI_MCA_btl", "^nearwire,openib")]);
    assert_eq!(ended.got("OMPI_MCA_btl"), "nearwire,self,tcp");
    assert!(ended.stderr.contains("OMPI_MCA_btl is \"^nearwire,openib\""), "{}", ended.stderr);

    let own_file = OPEN_MPI.replace("/etc/openmpi/", "/home/me/.openmpi/");
    let ended = Rig::open_mpi(&own_file).run("--via ofi -- mpirun", &[]);
    assert!(ended.stderr.contains("\"^ofi\" in /home/me/.openmpi/"), "{}", ended.stderr);
}

#[test]
fn what_would_win_over_the_settings_is_refused() {
    let rig = Rig::open_mpi(OPEN_MPI);
    for options in ["--mca pml ucx", "-gmca pml ^ob1", "-x OMPI_MCA_pml=cm"] {
        rig.run(&format!("-- mpirun {options}"), &[]).refused("the command sets OMPI_MCA_pml");
    }
    rig.run("--print -- mpirun --mca btl self", &[]).refused("mpirun --mca btl nearwire,self");
    let fixed = Rig::open_mpi(&OPEN_MPI.replace("params.conf", "params-override.conf"));
    fixed.run("-- mpirun", &[]).refused("fixes OMPI_MCA_btl");

    let rig = Rig::mpich("ch4:ofi");
    for options in ["-genv FI_PROVIDER tcp", "-n 2 env FI_PROVIDER=tcp program"] {
        rig.run(&format!("-- mpirun {options}"), &[]).refused("the command sets FI_PROVIDER");
    }
    rig.run("-- mpirun -genvnone", &[]).refused("-genvnone keeps");
    rig.run("--mpi mpich -- srun --export=HOME", &[]).refused("--export=HOME keeps");
    let none = [("SLURM_EXPORT_ENV", "NONE")];
    rig.run("--mpi mpich -- srun", &none).refused("SLURM_EXPORT_ENV=NONE keeps");
    assert_eq!(
        rig.run("--mpi mpich -- srun --export ALL,A=1", &none).got("FI_PROVIDER"),
        "nearwire"
    );
}

#[test]
fn open_mpi_is_told_to_pass_the_settings_to_other_machines() {
    let rig = Rig::open_mpi(OPEN_MPI);
    let options = "-x LD_LIBRARY_PATH -x LD_PRELOAD -x NEARWIRE_REQUIRED -x NEARWIRE_STATS";
    let ended = rig.run("-- mpirun -n 1 a : -n 1 b", &[("NEARWIRE_STATS", "1")]);
    assert_eq!(ended.got("ARGUMENTS"), format!("{options} -n 1 a : {options} -n 1 b"));

    let ended = rig.run("--no-layer -- mpirun a", &[("OMPI_MCA_mca_base_env_list", "A=1;B")]);
    assert_eq!(ended.got("OMPI_MCA_mca_base_env_list"), "NEARWIRE_REQUIRED;A=1;B");
    assert_eq!(ended.got("ARGUMENTS"), "a");
}

#[test]
fn a_shell_that_takes_the_printed_settings_has_those_of_a_run() {
    let rig = Rig::mpich("ch4:ofi");
    let given = [("FI_PROVIDER_PATH", "/a'; exit 9; '`false`")];
    let take = r#"eval "$(nearwire mpi --print)""#;
    let printed = rig.shell(&format!("{take}; {take}; mpirun"), &given);
    let run = rig.run("-- mpirun", &given);
    for name in ["FI_PROVIDER_PATH", "FI_PROVIDER", "MPIR_CVAR_NOLOCAL", "NEARWIRE_REQUIRED"] {
        assert_eq!(printed.got(name), run.got(name));
    }
    assert_eq!(printed.stderr, "");
}

#[test]
fn the_layer_follows_the_users_preloads_unless_it_is_left_out() {
    let rig = Rig::mpich("ch4:ofi");
    let preloads = |options, given| rig.run(options, &[("LD_PRELOAD", given)]).got("LD_PRELOAD");
    let both = format!("libm.so.6:{LAYER}");
    assert_eq!(preloads("-- mpirun", "libm.so.6"), both);
    assert_eq!(preloads("-- mpirun", &both), both);
    assert_eq!(preloads("--no-layer -- mpirun", "libm.so.6"), "libm.so.6");

    // The rig's path has a space, so the loader must find the layer by its name.
    let ended = rig.run("-- mpirun sh -c 'LD_PRELOAD=tool ./program'", &[]);
    assert!(ended.got("ARGUMENTS").ends_with(&format!("LD_PRELOAD={LAYER}:tool ./program")));
    assert_eq!(ended.stderr, "");
}

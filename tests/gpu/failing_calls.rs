//! Each driver call of a transfer fails in turn, on each route and on either side.

use std::sync::Arc;

use nearwire::sim::{Call, Live, SimDriver};
use nearwire::{ErrorKind, Result, Rung, Status, from, to};

use crate::buf::Mem;
use crate::rig::{PATIENCE, Rig, eventually};
use crate::routes::{self, Route, SETTINGS};
use crate::support::{Rank, ranks};

/// A code that says nothing more about the driver, and one that ruins the context.
const PASSING: u32 = 999;
const STICKY: u32 = 700;

/// The calls that find out what a buffer is and whether it is ready. No rung can do without them.
const GROUNDWORK: [Call; 5] =
    [Call::Query, Call::LocateStream, Call::Devices, Call::PrimaryContext, Call::Enter];

fn fresh(rank: &Rank) -> Rig<'_> {
    Rig::simulated(rank, SimDriver::builder().lateness(1))
}

/// What both sides must agree on.
fn summary(result: &Result<Status>) -> String {
    match result {
        Ok(status) => format!("delivered by {}", status.rung()),
        Err(error) => format!("{:?} in {:?}, {:?}", error.kind(), error.call(), error.code()),
    }
}

/// Checks that an error is the injected one, and that no lower rung could have got round it.
fn check_error(result: &Result<Status>, failed: &[Call], rung: Rung, code: u32, case: &str) {
    let Err(error) = result else { return };
    assert_eq!((error.kind(), error.code()), (ErrorKind::Driver, Some(code)), "{case}: {error}");
    if let (PASSING, [call]) = (code, failed) {
        assert_eq!(error.call(), Some(call.name()), "{case}");
        assert!(rung == Rung::Staged || GROUNDWORK.contains(call), "{case}: {error}");
    }
}

fn check_for_leaks(rig: Rig, case: &str) {
    let sim = Arc::clone(rig.sim.as_ref().unwrap());
    drop(rig);
    // The service thread may be in the middle of a chore.
    eventually(&format!("{case} left nothing, but {:?}", sim.live()), || {
        sim.live() == Live::default()
    });
}

/// Returns whether the transfer got as far as the `n`th call. A `warm` one follows another.
fn fail_one(
    rank: &Rank,
    (route, warm): (Route, bool),
    (victim, n): (usize, u64),
    code: u32,
) -> bool {
    let rig = fresh(rank);
    let (mut endpoint, buf) = (rig.open(SETTINGS), route.end(&rig));
    let part = buf.all();
    if warm {
        rig.pass(&mut endpoint, part, n + 2000);
    }
    if rig.rank == 0 {
        part.fill(n)
    } else {
        part.blank()
    }
    if rig.rank == victim {
        rig.sim().fail_nth(n, code);
    }
    let mut result = match rig.rank {
        0 => endpoint.send(&part.raw(), to(1).timeout(PATIENCE)),
        _ => endpoint.recv(&mut part.raw(), from(0).timeout(PATIENCE)),
    };
    let outcomes = rig.gather(&summary(&result));
    rig.sim().clear_faults();
    let failed = rig.sim().failed_calls();
    let struck = rig.gather(&format!("{failed:?}")).swap_remove(victim);
    let case = format!("{route:?}, call {n} {struck} of rank {victim}");
    check_error(&result, &failed, route.rung, code, &case);
    let ruined = code == STICKY && !failed.is_empty();

    // An eager send has completed, so its message must stay for the next receive.
    if route.len == routes::UPLOAD.len && outcomes[0].starts_with("delivered") {
        if result.is_err() {
            let spare = rig.alloc(Mem::Host, route.len);
            spare.all().blank();
            endpoint.recv(&mut spare.all().raw(), from(0).timeout(PATIENCE)).expect(&case);
            spare.all().check(n);
        }
    } else {
        assert_eq!(outcomes[0], outcomes[1], "{case}");
    }
    result = result.inspect(|status| assert!(struck != "[]" || status.rung() == route.rung));
    assert!(result.is_ok() || struck != "[]", "{case}: {result:?}");
    if rig.rank == 1 && result.is_ok() && !ruined {
        part.check(n);
    }

    let host = rig.alloc(Mem::Host, route.len);
    rig.pass(&mut endpoint, if ruined { host.all() } else { part }, n + 1000);
    drop((endpoint, buf));
    check_for_leaks(rig, &case);
    struck != "[]"
}

fn fail_each(route: Route, warm: bool) {
    ranks(2, |rank| {
        for code in [PASSING, STICKY] {
            let calls = [0, 1].map(|victim| {
                (0..).take_while(|n| fail_one(rank, (route, warm), (victim, *n), code)).count()
            });
            let least = if warm { 4 } else { 8 };
            assert!(calls[0] + calls[1] >= least, "only {calls:?} calls were made to fail");
        }
    });
}

macro_rules! each_route {
    ($($name:ident: $route:ident,)*) => {$(
        #[test]
        fn $name() {
            fail_each(routes::$route, false);
        }
    )*};
}

each_route! {
    when_either_side_may_copy: EITHER,
    in_a_pull: PULL,
    in_a_push: PUSH,
    in_a_small_pull: SMALL_PULL,
    in_a_pull_of_vmm_pieces: VMM_PULL,
    in_a_push_to_vmm_pieces: VMM_PUSH,
    in_a_pull_from_a_pool: POOL_PULL,
    in_a_push_to_a_pool: POOL_PUSH,
    in_a_bounce: BOUNCE,
    in_staging_to_the_host: TO_HOST,
    in_staging_from_the_host: FROM_HOST,
    in_staging_between_devices: STAGED,
    in_an_eager_upload: UPLOAD,
}

#[test]
fn in_a_pull_from_memory_that_is_open() {
    fail_each(routes::EITHER, true);
}

#[test]
fn in_a_small_pull_from_memory_that_is_open() {
    fail_each(routes::SMALL_PULL, true);
}

#[test]
fn in_a_local_copy() {
    ranks(1, |rank| {
        let fail_one = |n: &u64| {
            let rig = fresh(rank);
            let mut endpoint = rig.open(SETTINGS);
            let [out, into] = [Mem::Device, Mem::Pool].map(|mem| rig.alloc(mem, 300_001));
            let mut pass = |seed| {
                out.all().fill(seed);
                into.all().blank();
                let mut receive = endpoint.irecv(into.all().raw(), from(0).timeout(PATIENCE));
                let sent = endpoint.send(&out.all().raw(), to(0).timeout(PATIENCE));
                let got = endpoint.wait(&mut receive).inspect(|_| into.all().check(seed));
                assert_eq!(summary(&sent), summary(&got), "call {n}");
                got
            };
            rig.sim().fail_nth(*n, PASSING);
            let result = pass(1);
            rig.sim().clear_faults();
            let failed = rig.sim().failed_calls();
            let case = format!("call {n} {failed:?}");
            check_error(&result, &failed, Rung::Local, PASSING, &case);
            assert_eq!(pass(2).unwrap().rung(), Rung::Local, "{case}");
            drop((endpoint, out, into));
            check_for_leaks(rig, &case);
            !failed.is_empty()
        };
        assert!((0..).take_while(fail_one).count() >= 8);
    });
}

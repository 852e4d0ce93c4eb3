//! What has been carried, and what was refused.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use nearwire::{Counters, Rung};

use crate::endpoint::nw_endpoint;
use crate::error::{NW_AGAIN, NW_OK, Out, Result, c_text, given, invalid};
use crate::link::nw_link;
use crate::status::{NW_RUNG_NONE, peer_or_any, rung_number};

/// What one rung has done, or all of them.
#[derive(Debug)]
#[repr(C)]
pub struct nw_counts {
    /// Messages sent.
    pub sent: u64,
    /// Messages received.
    pub received: u64,
    /// How often the system or the driver would not allow it.
    pub refused: u64,
    /// For later releases.
    pub reserved: [u64; 5],
}

/// A rung that was not allowed. The message went by a lower one.
#[derive(Debug)]
#[repr(C)]
pub struct nw_refusal {
    /// The NW_RUNG_*.
    pub rung: c_int,
    /// What `call` returned.
    pub code: u32,
    /// The peer that it was refused for, or NW_ANY_PEER if it was for all.
    pub peer: i64,
    /// How often it has happened.
    pub count: u64,
    /// For later releases.
    pub reserved: [u64; 2],
    /// The driver call or system call that failed, or "" if none did.
    pub call: [c_char; 64],
    /// Why, cut short if need be.
    pub message: [c_char; 512],
}

fn counts(counters: &Counters, number: c_int, out: Out<nw_counts>) -> Result {
    let (sent, received, refused) = match Rung::ALL.iter().find(|it| rung_number(**it) == number) {
        Some(&rung) => {
            let refusals = counters.refusals().iter().filter(|it| it.rung() == rung);
            (
                counters.sent_by(rung),
                counters.received_by(rung),
                refusals.map(|it| it.count()).sum(),
            )
        }
        None if number == NW_RUNG_NONE => {
            (counters.sent(), counters.received(), counters.refused())
        }
        None => return Err(invalid(format!("there is no rung {number}"))),
    };
    given(out, "counts")?.write(nw_counts { sent, received, refused, reserved: [0; 5] });
    Ok(NW_OK)
}

fn refusal(counters: &Counters, index: usize, out: Out<nw_refusal>) -> Result {
    let out = given(out, "refusal")?;
    let Some(refusal) = counters.refusals().get(index) else { return Ok(NW_AGAIN) };
    out.write(nw_refusal {
        rung: rung_number(refusal.rung()),
        code: refusal.cause().code().unwrap_or(0),
        peer: peer_or_any(refusal.peer()),
        count: refusal.count(),
        reserved: [0; 2],
        call: c_text(refusal.cause().call().unwrap_or("")),
        message: c_text(&refusal.cause().to_string()),
    });
    Ok(NW_OK)
}

/// Gives the counts of one rung, or with NW_RUNG_NONE of all.
#[unsafe(no_mangle)]
pub extern "C" fn nw_get_counts(
    endpoint: Option<&mut nw_endpoint>,
    rung: c_int,
    counts: Option<&mut MaybeUninit<nw_counts>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| self::counts(&endpoint.counters()?, rung, counts))
}

/// Gives a refusal by its index, from zero; NW_AGAIN past the last. There is one for each rung,
/// peer and failed call, up to 256.
#[unsafe(no_mangle)]
pub extern "C" fn nw_get_refusal(
    endpoint: Option<&mut nw_endpoint>,
    index: usize,
    refusal: Option<&mut MaybeUninit<nw_refusal>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| self::refusal(&endpoint.counters()?, index, refusal))
}

/// As nw_get_counts().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_get_counts(
    link: Option<&mut nw_link>,
    rung: c_int,
    counts: Option<&mut MaybeUninit<nw_counts>>,
) -> c_int {
    nw_link::call(link, |state| self::counts(&state.link.counters()?, rung, counts))
}

/// As nw_get_refusal().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_get_refusal(
    link: Option<&mut nw_link>,
    index: usize,
    refusal: Option<&mut MaybeUninit<nw_refusal>>,
) -> c_int {
    nw_link::call(link, |state| self::refusal(&state.link.counters()?, index, refusal))
}

//! Completion queues. Reading an empty one is what moves work on.

use std::ffi::{CStr, c_char, c_int};

use super::{block, check_wait, close, closed_by, enter, give_text, poll, status};
use crate::abi::*;
use crate::domain::Domain;
use crate::failure::Result;
use crate::queue::{Entry, Queue};

static CQ: fi_ops = closed_by(close::<fid_cq>);
static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror,
};

pub unsafe extern "C" fn open(
    domain: Object,
    attr: *mut fi_cq_attr,
    out: Out,
    context: Context,
) -> c_int {
    let make = |domain: &mut Domain| {
        // SAFETY: the contract.
        let attr = unsafe { attr.as_mut() }.ok_or(FI_EINVAL)?;
        check_wait(attr.wait_obj)?;
        attr.format = match attr.format {
            0 => FI_CQ_FORMAT_CONTEXT,
            format @ FI_CQ_FORMAT_CONTEXT..=FI_CQ_FORMAT_TAGGED => format,
            _ => return Err(FI_ENOSYS),
        };
        let queue = Queue::new(ENTRY_SIZES[(attr.format - FI_CQ_FORMAT_CONTEXT) as usize]);
        let fid = fid { fclass: FI_CLASS_CQ, context, ops: &CQ };
        Ok((domain.shared.queues.insert(queue), fid_cq { fid, ops: &OPS }))
    };
    // SAFETY: the contract.
    unsafe { super::open(domain, out, make) }
}

/// # Safety
/// `to` must have room for `count` entries of the queue's format.
#[inline(always)]
unsafe fn take(domain: &mut Domain, index: usize, to: Bytes, count: usize) -> Result<usize> {
    if domain.shared.queues[index].is_empty() || count == 0 {
        domain.progress();
    }
    let queue = &mut domain.shared.queues[index];
    if queue.is_empty() {
        return Err(FI_EAGAIN);
    }
    let (size, mut taken) = (queue.entry_size, 0);
    while taken < count
        && let Some(entry) = queue.pop()
    {
        // SAFETY: the caller's promise, and each format is the start of the tagged one.
        unsafe {
            let to = to.byte_add(taken * size);
            match size == size_of::<Entry>() {
                true => to.cast::<Entry>().write_unaligned(entry),
                false => to.copy_from_nonoverlapping((&raw const entry).cast(), size),
            }
        }
        taken += 1;
    }
    if taken == 0 && count != 0 { Err(FI_EAVAIL) } else { Ok(taken) }
}

#[inline(always)]
fn counted(result: Result<usize>) -> isize {
    result.map_or_else(|code| -code as isize, |count| count as isize)
}

unsafe extern "C" fn read(cq: Object, to: Bytes, count: usize) -> isize {
    // SAFETY: the contract.
    counted(unsafe { poll(cq, |domain, index| take(domain, index, to, count)) })
}

unsafe extern "C" fn sread(cq: Object, to: Bytes, count: usize, _: Bytes, millis: c_int) -> isize {
    // SAFETY: the contract.
    let take = |domain: &mut Domain, index| match unsafe { take(domain, index, to, count) } {
        Err(FI_EAGAIN) if std::mem::take(&mut domain.shared.queues[index].signalled) => Ok(None),
        result => result.map(Some),
    };
    // SAFETY: the contract.
    counted(unsafe { block(cq, millis, take) }.and_then(|taken| taken.ok_or(FI_EAGAIN)))
}

/// The provider does not offer `FI_SOURCE`.
unsafe fn without_sources(taken: isize, sources: *mut u64) -> isize {
    if !sources.is_null() {
        // SAFETY: the contract: there is room for a source for each entry.
        (0..taken).for_each(|at| unsafe { sources.offset(at).write(FI_ADDR_NOTAVAIL) });
    }
    taken
}

unsafe extern "C" fn readfrom(cq: Object, to: Bytes, count: usize, sources: *mut u64) -> isize {
    // SAFETY: the contract.
    unsafe { without_sources(read(cq, to, count), sources) }
}

unsafe extern "C" fn sreadfrom(
    cq: Object,
    to: Bytes,
    count: usize,
    sources: *mut u64,
    condition: Bytes,
    millis: c_int,
) -> isize {
    // SAFETY: the contract.
    unsafe { without_sources(sread(cq, to, count, condition, millis), sources) }
}

unsafe extern "C" fn signal(cq: Object) -> c_int {
    let set = |domain: &mut Domain, index: usize| {
        domain.shared.queues[index].signalled = true;
        Ok(())
    };
    // SAFETY: the contract.
    status(unsafe { enter(cq, set) })
}

/// The error's data is its text.
unsafe extern "C" fn readerr(cq: Object, to: *mut fi_cq_err_entry, _: u64) -> isize {
    let take = |domain: &mut Domain, index: usize| {
        // SAFETY: the contract.
        let to = unsafe { to.as_mut() }.ok_or(FI_EINVAL)?;
        let queue = &mut domain.shared.queues[index];
        let (entry, failure, olen) = queue.pop_failure().ok_or(FI_EAGAIN)?;
        let text = queue.describe(&failure);
        let (err_data, err_data_size) = match to.err_data_size {
            0 => (text.as_mut_ptr().cast(), 0),
            // SAFETY: the contract: the caller has brought that much room.
            room => (to.err_data, unsafe { give_text(&text[..text.len() - 1], to.err_data, room) }),
        };
        let (Entry { op_context, flags, len, buf, data, tag }, err) = (entry, failure.code);
        *to = fi_cq_err_entry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen,
            err,
            prov_errno: err,
            err_data,
            err_data_size,
        };
        Ok(1)
    };
    // SAFETY: the contract.
    counted(unsafe { enter(cq, take) })
}

unsafe extern "C" fn strerror(
    _: Object,
    _: c_int,
    data: *const c_char,
    to: *mut c_char,
    room: usize,
) -> *const c_char {
    let text = if data.is_null() { c"an operation of nearwire's failed".as_ptr() } else { data };
    // SAFETY: the contract: the data is what `readerr` gave, which ends in a zero.
    match unsafe { give_text(CStr::from_ptr(text).to_bytes(), to, room) } {
        0 => text,
        _ => to,
    }
}

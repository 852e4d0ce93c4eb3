//! The objects that the provider hands out, and their tables of functions.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use super::values::*;

/// The type of a C function.
macro_rules! c {
    (($($argument:ty),*) -> $result:ty) => { unsafe extern "C" fn($($argument),*) -> $result };
}

/// A function that the provider lacks. It ignores its arguments, which 64-bit Linux allows, and
/// returns an error that reads the same as an `int`.
pub type Absent = extern "C" fn() -> isize;

/// A table of nothing but such functions, which is longer than any of libfabric's.
#[repr(C)]
pub struct AbsentOps(pub usize, pub [Absent; 32]);

/// Any object: they all begin with a `fid`.
pub type Object = *mut fid;
/// Where a new object goes.
pub type Out = *mut Object;
pub type Context = usize;
pub type Bytes = *mut c_void;
/// A local buffer's registration, which the provider has no use for.
pub type Desc = *mut c_void;

structs! {
    fi_provider {
        version: u32,
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: c!((u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int),
        fabric: c!((*const fi_fabric_attr, Out, Context) -> c_int),
        cleanup: Option<extern "C" fn()>,
    }

    fid { fclass: usize, context: Context, ops: &'static fi_ops }
    fid_fabric { fid: fid, ops: &'static fi_ops_fabric, api_version: u32 }
    fid_eq { fid: fid, ops: &'static fi_ops_eq }
    fid_domain { fid: fid, ops: &'static fi_ops_domain, mr: &'static fi_ops_mr }
    fid_av { fid: fid, ops: &'static fi_ops_av }
    fid_cq { fid: fid, ops: &'static fi_ops_cq }
    fid_cntr { fid: fid, ops: &'static fi_ops_cntr }
    fid_mr { fid: fid, mem_desc: usize, key: u64 }
    fid_ep {
        fid: fid,
        ops: &'static fi_ops_ep,
        cm: &'static fi_ops_cm,
        msg: &'static fi_ops_msg,
        rma: &'static fi_ops_rma,
        tagged: &'static fi_ops_tagged,
        atomic: &'static AbsentOps,
        collective: &'static AbsentOps,
    }

    fi_ops {
        size: usize,
        close: c!((Object) -> c_int),
        bind: c!((Object, Object, u64) -> c_int),
        control: c!((Object, c_int, Bytes) -> c_int),
        ops_open: c!((Object, *const c_char, u64, *mut *const c_void, Context) -> c_int),
    }
    fi_ops_fabric {
        size: usize,
        domain: c!((Object, *const fi_info, Out, Context) -> c_int),
        passive_ep: Absent,
        eq_open: c!((Object, Bytes, Out, Context) -> c_int),
        wait_open: Absent,
        trywait: Absent,
    }
    fi_ops_eq {
        size: usize,
        read: Absent,
        readerr: Absent,
        write: Absent,
        sread: Absent,
        strerror: extern "C" fn() -> *const c_char,
    }
    fi_ops_domain {
        size: usize,
        av_open: c!((Object, *mut fi_av_attr, Out, Context) -> c_int),
        cq_open: c!((Object, *mut fi_cq_attr, Out, Context) -> c_int),
        endpoint: c!((Object, *const fi_info, Out, Context) -> c_int),
        scalable_ep: Absent,
        cntr_open: c!((Object, *const fi_cntr_attr, Out, Context) -> c_int),
        poll_open: Absent,
        stx_ctx: Absent,
        srx_ctx: Absent,
        query_atomic: Absent,
        query_collective: Absent,
    }
    fi_ops_mr {
        size: usize,
        reg: c!((Object, Bytes, usize, u64, u64, u64, u64, Out, Context) -> c_int),
        regv: c!((Object, *const iovec, usize, u64, u64, u64, u64, Out, Context) -> c_int),
        regattr: c!((Object, *const fi_mr_attr, u64, Out) -> c_int),
    }
    fi_ops_av {
        size: usize,
        insert: c!((Object, Bytes, usize, *mut u64, u64, *mut c_int) -> c_int),
        insertsvc: Absent,
        insertsym: Absent,
        remove: c!((Object, *const u64, usize, u64) -> c_int),
        lookup: c!((Object, u64, Bytes, *mut usize) -> c_int),
        straddr: c!((Object, Bytes, *mut c_char, *mut usize) -> *const c_char),
    }
    fi_ops_cq {
        size: usize,
        read: c!((Object, Bytes, usize) -> isize),
        readfrom: c!((Object, Bytes, usize, *mut u64) -> isize),
        readerr: c!((Object, *mut fi_cq_err_entry, u64) -> isize),
        sread: c!((Object, Bytes, usize, Bytes, c_int) -> isize),
        sreadfrom: c!((Object, Bytes, usize, *mut u64, Bytes, c_int) -> isize),
        signal: c!((Object) -> c_int),
        strerror: c!((Object, c_int, *const c_char, *mut c_char, usize) -> *const c_char),
    }
    fi_ops_cntr {
        size: usize,
        read: c!((Object) -> u64),
        readerr: c!((Object) -> u64),
        add: c!((Object, u64) -> c_int),
        set: c!((Object, u64) -> c_int),
        wait: c!((Object, u64, c_int) -> c_int),
        adderr: c!((Object, u64) -> c_int),
        seterr: c!((Object, u64) -> c_int),
    }
    fi_ops_ep {
        size: usize,
        cancel: c!((Object, Context) -> isize),
        getopt: c!((Object, c_int, c_int, Bytes, *mut usize) -> c_int),
        setopt: c!((Object, c_int, c_int, Bytes, usize) -> c_int),
        tx_ctx: Absent,
        rx_ctx: Absent,
        rx_size_left: Absent,
        tx_size_left: Absent,
    }
    fi_ops_cm {
        size: usize,
        setname: Absent,
        getname: c!((Object, Bytes, *mut usize) -> c_int),
        getpeer: Absent,
        connect: Absent,
        listen: Absent,
        accept: Absent,
        reject: Absent,
        shutdown: Absent,
        join: Absent,
    }
    fi_ops_msg {
        size: usize,
        recv: c!((Object, Bytes, usize, Desc, u64, Context) -> isize),
        recvv: c!((Object, *const iovec, Desc, usize, u64, Context) -> isize),
        recvmsg: c!((Object, *const fi_msg, u64) -> isize),
        send: c!((Object, Bytes, usize, Desc, u64, Context) -> isize),
        sendv: c!((Object, *const iovec, Desc, usize, u64, Context) -> isize),
        sendmsg: c!((Object, *const fi_msg, u64) -> isize),
        inject: c!((Object, Bytes, usize, u64) -> isize),
        senddata: c!((Object, Bytes, usize, Desc, u64, u64, Context) -> isize),
        injectdata: c!((Object, Bytes, usize, u64, u64) -> isize),
    }
    fi_ops_tagged {
        size: usize,
        recv: c!((Object, Bytes, usize, Desc, u64, u64, u64, Context) -> isize),
        recvv: c!((Object, *const iovec, Desc, usize, u64, u64, u64, Context) -> isize),
        recvmsg: c!((Object, *const fi_msg_tagged, u64) -> isize),
        send: c!((Object, Bytes, usize, Desc, u64, u64, Context) -> isize),
        sendv: c!((Object, *const iovec, Desc, usize, u64, u64, Context) -> isize),
        sendmsg: c!((Object, *const fi_msg_tagged, u64) -> isize),
        inject: c!((Object, Bytes, usize, u64, u64) -> isize),
        senddata: c!((Object, Bytes, usize, Desc, u64, u64, u64, Context) -> isize),
        injectdata: c!((Object, Bytes, usize, u64, u64, u64) -> isize),
    }
    fi_ops_rma {
        size: usize,
        read: c!((Object, Bytes, usize, Desc, u64, u64, u64, Context) -> isize),
        readv: c!((Object, *const iovec, Desc, usize, u64, u64, u64, Context) -> isize),
        readmsg: c!((Object, *const fi_msg_rma, u64) -> isize),
        write: c!((Object, Bytes, usize, Desc, u64, u64, u64, Context) -> isize),
        writev: c!((Object, *const iovec, Desc, usize, u64, u64, u64, Context) -> isize),
        writemsg: c!((Object, *const fi_msg_rma, u64) -> isize),
        inject: c!((Object, Bytes, usize, u64, u64, u64) -> isize),
        writedata: c!((Object, Bytes, usize, Desc, u64, u64, u64, u64, Context) -> isize),
        injectdata: c!((Object, Bytes, usize, u64, u64, u64, u64) -> isize),
    }
}

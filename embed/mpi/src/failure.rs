//! The layer's own errors, as MPI errors that name the call.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Mutex;

use nearwire::ErrorKind;

use crate::abi::SUCCESS;
use crate::call::{Call, Role};
use crate::layer::Layer;
use crate::lock;
use crate::symbols::mpi;

/// Open MPI's `MPI_MAX_ERROR_STRING`, which is the lesser, without the zero.
const LONGEST_TEXT: usize = 255;

/// What the MPI has returned, having told its handlers, or else a failure that they have yet to see.
pub type Outcome<T = i32> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure(Box<(i32, String)>);

impl Failure {
    #[cold]
    pub fn new(class: i32, text: impl Into<String>) -> Self {
        Self(Box::new((class, text.into())))
    }

    #[cold]
    pub fn of(layer: &Layer, why: &nearwire::Error) -> Self {
        let is_buffer = matches!(why.kind(), ErrorKind::BadBuffer | ErrorKind::InvalidInput);
        Self::new(
            if is_buffer { layer.abi.err_buffer } else { layer.abi.err_other },
            why.to_string(),
        )
    }

    /// Calls the handler of the call's object, and gives the code to return.
    #[cold]
    pub fn raise(self, layer: &Layer, call: &Call) -> i32 {
        let (abi, (class, text)) = (layer.abi, *self.0);
        let name = call.entry.name.trim_end_matches("_c");
        let mut text = format!("nearwire: {name}: {text}");
        text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        let code = code_for(class, text);
        let comm = Some(call.handle(abi, Role::Comm)).filter(|it| abi.is_like(*it, abi.comm_null));
        match () {
            () if call.has(Role::Win) => mpi!(Win_call_errhandler(call.word(Role::Win), code)),
            () if call.has(Role::File) => mpi!(File_call_errhandler(call.word(Role::File), code)),
            () => mpi!(Comm_call_errhandler(comm.unwrap_or(abi.world), code)),
        };
        code
    }
}

/// An MPI has only so many codes, so a text keeps its own, and late ones get only their class.
fn code_for(class: i32, text: String) -> i32 {
    static CODES: Mutex<BTreeMap<String, i32>> = Mutex::new(BTreeMap::new());
    let (mut codes, mut code) = (lock(&CODES), class);
    if let Some(code) = codes.get(&text) {
        return *code;
    }
    if codes.len() < 1000 && mpi!(Add_error_code(class, &raw mut code)) == SUCCESS {
        let string = CString::new(&*text).unwrap_or_default();
        mpi!(Add_error_string(code, string.as_ptr()));
        codes.insert(text, code);
    }
    code
}

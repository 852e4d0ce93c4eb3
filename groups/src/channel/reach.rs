//! Whether a channel's GPU can use a buffer, and at what address.

use nearwire::Result;
use nearwire::extension::driver_error;
use nearwire_ipc::driver::Span;
use nearwire_ipc::{Buffer, Entered, Error, Gpus, Kind, Place, Side};
use nearwire_layout::{End, Form};

pub struct Reach<'a> {
    gpus: &'a Gpus,
    place: Place,
    driver: &'a Entered<'a>,
    /// The last allocation that was found on the GPU. It lives, as all of a call's buffers do.
    known: Span,
    /// Whether the CPU may be able to touch one of the buffers so far.
    pub on_host: bool,
}

impl<'a> Reach<'a> {
    pub fn new(gpus: &'a Gpus, place: Place, driver: &'a Entered<'a>) -> Self {
        Self { gpus, place, driver, known: Span::default(), on_host: false }
    }

    /// A kernel's fault would ruin the application's context, so every byte is accounted for.
    pub fn end(&mut self, (address, cursor): End, len: u64) -> Result<End> {
        if len == 0 {
            return Ok((address, cursor));
        }
        let whole = self.range(address, cursor.span(len));
        let found = match cursor.shape().map(|shape| &shape.form) {
            Some(Form::Pieces(pieces)) if whole.is_err() => {
                let mut start = 0;
                let mut pieces = pieces.iter().map(|piece| {
                    let len = piece.end - std::mem::replace(&mut start, piece.end);
                    (address + piece.limit - len, len)
                });
                let check = |(at, len)| match self.range(at, len)? == at {
                    true => Ok(()),
                    false => {
                        Err(Error::bad_buffer("a piece has another address on the GPU".into()))
                    }
                };
                pieces.try_for_each(check).map(|()| address)
            }
            _ => whole,
        };
        Ok((found.map_err(driver_error)?, cursor))
    }

    fn range(&mut self, address: u64, len: u64) -> Result<u64, Error> {
        if self.known.holds(address, len) {
            return Ok(address);
        }
        let buffer = self.gpus.classify(address, len)?;
        let is_plain = matches!(buffer.kind(), Kind::Device | Kind::Pool);
        self.on_host |= !is_plain;
        let found = match self.driver.programs() {
            _ if buffer.kind() == Kind::Host => None,
            _ if is_plain && buffer.place() == Some(self.place) => {
                self.known = buffer.extent();
                Some(address)
            }
            Some(programs) => programs.reach(self.place.context(), Side::of(&buffer, 0), len),
            None => Some(address),
        };
        found.ok_or_else(|| self.out_of_reach(&buffer))
    }

    #[cold]
    fn out_of_reach(&self, buffer: &Buffer) -> Error {
        let what = match buffer.place() {
            None => "ordinary host memory, or have been freed".to_owned(),
            Some(place) if place.gpu() != self.place.gpu() => format!("on GPU {}", place.ordinal()),
            Some(_) => "in another context, or not mapped for reading and writing".to_owned(),
        };
        let (gpu, len, address) = (self.place.ordinal(), buffer.len(), buffer.address());
        Error::bad_buffer(format!(
            "GPU {gpu} cannot reach the {len} bytes at {address:#x}, which are {what}"
        ))
    }
}

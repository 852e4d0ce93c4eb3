//! What a record's body is taken from.

use nearwire_shm::{Full, Mailbox, Mapped};

use crate::memory::HostBytes;

/// Bytes that go straight into the lane or the staging buffers.
pub trait Body: Copy {
    fn len(self) -> usize;
    fn first(self, len: usize) -> Self;
    fn to_vec(self) -> Vec<u8>;
    /// See [`Mailbox::send`].
    fn send(
        self,
        mailbox: &mut Mailbox<Mapped>,
        lane: usize,
        kind: u8,
        head: &[u8],
    ) -> Result<bool, Full>;
    /// See [`Mailbox::send_staged`].
    fn send_staged(
        self,
        mailbox: &mut Mailbox<Mapped>,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
    ) -> Result<(), Full>;
}

impl Body for &[u8] {
    #[inline(always)]
    fn len(self) -> usize {
        self.len()
    }

    fn first(self, len: usize) -> Self {
        &self[..len]
    }

    fn to_vec(self) -> Vec<u8> {
        self.to_vec()
    }

    #[inline(always)]
    fn send(
        self,
        mailbox: &mut Mailbox<Mapped>,
        lane: usize,
        kind: u8,
        head: &[u8],
    ) -> Result<bool, Full> {
        mailbox.send(lane, kind, head, self)
    }

    #[inline(always)]
    fn send_staged(
        self,
        mailbox: &mut Mailbox<Mapped>,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
    ) -> Result<(), Full> {
        mailbox.send_staged(lane, kinds, head, self)
    }
}

impl Body for HostBytes {
    #[inline(always)]
    fn len(self) -> usize {
        self.len()
    }

    fn first(self, len: usize) -> Self {
        self.slice(0, len)
    }

    fn to_vec(self) -> Vec<u8> {
        self.to_vec()
    }

    #[inline]
    fn send(
        self,
        mailbox: &mut Mailbox<Mapped>,
        lane: usize,
        kind: u8,
        head: &[u8],
    ) -> Result<bool, Full> {
        if let Some(span) = self.span() {
            return mailbox.send(lane, kind, head, span.bytes());
        }
        let space = mailbox.reserve(lane, head.len(), self.len())?;
        let is_staged = space.is_staged();
        match is_staged {
            // Only whole lines can pass the caches, which halves the time to a far core.
            true => self.in_tiles(|at, tile| mailbox.fill(&space, at, tile)),
            false => self.read_at(0, space.body()),
        }
        mailbox.commit(space, kind, head);
        Ok(is_staged)
    }

    #[inline]
    fn send_staged(
        self,
        mailbox: &mut Mailbox<Mapped>,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
    ) -> Result<(), Full> {
        match self.span() {
            Some(span) => mailbox.send_staged(lane, kinds, head, span.bytes()),
            None => {
                mailbox.send_packed(lane, kinds, head, self.len(), |to, at| self.read_at(at, to))
            }
        }
    }
}

//! What the fuzz targets need to make an endpoint or a link misbehave.

use nearwire_shm::Mapped;

use super::{Core, Link};
use crate::Endpoint;

impl Core {
    fn forge(&mut self, peer: usize, kind: u8, head: &[u8], body: &[u8]) {
        if let Ok(lane) = self.reach(peer) {
            self.post(lane, kind, head, body);
        }
    }

    fn own_inbox(&self) -> Mapped {
        self.inbox
    }
}

macro_rules! hooks {
    ($type:ty, |$it:ident| $core:expr) => {
        #[doc(hidden)]
        impl $type {
            /// Sends any record at all.
            pub fn forge(&mut self, peer: usize, kind: u8, head: &[u8], body: &[u8]) {
                let $it = self;
                $core.into_iter().for_each(|core| core.forge(peer, kind, head, body));
            }

            /// Its inbox, which is mapped until it is dropped.
            pub fn inbox(&mut self) -> Mapped {
                let $it = self;
                $core.map_or(Mapped::EMPTY, |core| core.own_inbox())
            }
        }
    };
}

hooks!(Link, |link| link.core.get_mut());
hooks!(Endpoint, |endpoint| endpoint.core());

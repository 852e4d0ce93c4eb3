//! What the fuzz targets need to make an endpoint or a link misbehave.

use nearwire_shm::Mapped;

use super::Link;
use crate::Endpoint;

macro_rules! hooks {
    ($type:ty, |$it:ident| $core:expr) => {
        #[doc(hidden)]
        impl $type {
            /// Sends any record at all.
            pub fn forge(&mut self, peer: usize, kind: u8, head: &[u8], body: &[u8]) {
                let $it = self;
                if let Ok(core) = $core
                    && let Ok(lane) = core.peers.reach(peer)
                {
                    core.records.post(lane, kind, head, body);
                }
            }

            /// Its inbox, which is mapped until it is dropped.
            pub fn inbox(&mut self) -> Mapped {
                let $it = self;
                $core.map_or(Mapped::EMPTY, |core| core.peers[core.env.rank].inbox)
            }
        }
    };
}

hooks!(Link, |link| link.core.get_mut());
hooks!(Endpoint, |endpoint| endpoint.own_engine().map(|it| &mut it.core).ok_or(()));

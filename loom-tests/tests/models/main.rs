//! Loom models of the shipped mailbox, claim words and protocols of groups. They use only the public kit.

#[allow(dead_code, reason = "the models use a part of each")]
#[path = "../../../groups/src"]
mod shipped {
    pub mod blame;
    pub mod book;
    pub mod collective {
        pub mod rounds;
    }
    pub mod protocol {
        pub mod words;
    }
}

mod chunks;
mod doorbell;
mod groups;
mod kit;
mod lane;
mod offers;
mod sleep;
mod staging;
mod stop;
mod support;
mod watch;

use shipped::protocol;

//! What can be timed.

use clap::ValueEnum;

/// A pattern of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Half a round trip
    Lat,
    /// The same, with the buffer written before each send: by a kernel on a GPU
    Work,
    /// Windows of 64 messages, each with its own part of the buffer
    Bw,
    /// One step in which every rank writes its buffer and swaps with both neighbours in a ring
    Halo,
    /// Half a round trip of 8-byte pieces that lie 64 bytes apart on both sides
    Column,
    /// A step of halo that is enqueued on a channel
    StreamHalo,
    /// The same, replayed from a graph
    GraphHalo,
    /// A kernel and a sum of doubles, enqueued on a channel
    StreamAllreduce,
    /// This and the next four write the source, and then run that collective on doubles
    Barrier,
    /// From each rank in turn
    Bcast,
    /// A sum into a second buffer
    Allreduce,
    /// Of SIZE bytes from each rank
    Allgather,
    /// Of SIZE bytes for each pair
    Alltoall,
}

impl Mode {
    /// Its name on the command line.
    pub fn name(self) -> String {
        self.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
    }

    /// Whether it is between two ranks only.
    pub fn is_pair(self) -> bool {
        matches!(self, Self::Lat | Self::Work | Self::Bw | Self::Column)
    }

    /// Whether it needs a channel.
    pub fn is_streamed(self) -> bool {
        matches!(self, Self::StreamHalo | Self::GraphHalo | Self::StreamAllreduce)
    }

    /// Whether it is a collective.
    pub fn is_collective(self) -> bool {
        self as u8 >= Self::StreamAllreduce as u8
    }
}

//! Publish and subscribe with no copy: the payload is written into a loaned sample and read where
//! it lies. The service's settings, the busy wait and the loan ahead of time are those of
//! iceoryx2's own latency benchmark.

use anyhow::{Context, Result};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample_mut::SampleMut;
use nearwire::{Endpoint, from, to};

use crate::{Transport, read, write};

type Loan = SampleMut<ipc::Service, [u64], ()>;

pub struct Ports {
    next: Option<Loan>,
    publisher: Publisher<ipc::Service, [u64], ()>,
    subscriber: Subscriber<ipc::Service, [u64], ()>,
    words: usize,
    _node: Node<ipc::Service>,
}

impl Ports {
    pub fn new(words: usize, control: &mut Endpoint) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let (peer, ours, mut theirs) = (1 - control.rank(), [std::process::id()], [0_u32]);
        control.send(&ours, to(peer))?;
        control.recv(&mut theirs, from(peer))?;

        let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled);
        let node = node.create::<ipc::Service>()?;
        let service = |[sender]: [u32; 1]| {
            let name = ServiceName::new(&format!("touchbench/{sender}/{words}"))?;
            let builder = node.service_builder(&name).publish_subscribe::<[u64]>();
            let builder = builder.max_publishers(1).max_subscribers(1).history_size(0);
            anyhow::Ok(builder.subscriber_max_buffer_size(1).enable_safe_overflow(true))
        };
        let outgoing = service(ours)?.create()?;
        control.barrier()?;
        let subscriber = service(theirs)?.open()?.subscriber_builder().create()?;
        let publisher = outgoing.publisher_builder().initial_max_slice_len(words).create()?;
        // A sample that is sent before its subscriber exists is lost.
        control.barrier()?;
        let mut ports = Self { next: None, publisher, subscriber, words, _node: node };
        ports.next = Some(ports.loan()?);
        Ok(ports)
    }

    fn loan(&self) -> Result<Loan> {
        // SAFETY: it is mapped memory, any bits are a `u64`, and it is written before it is read.
        Ok(unsafe { self.publisher.loan_slice_uninit(self.words)?.assume_init() })
    }
}

impl Transport for Ports {
    fn send(&mut self, round: u64) -> Result<()> {
        let mut sample = self.next.take().context("an earlier loan failed")?;
        write(sample.payload_mut(), round);
        sample.send()?;
        self.next = Some(self.loan()?);
        Ok(())
    }

    fn receive(&mut self, round: u64) -> Result<()> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                return read(sample.payload(), round);
            }
        }
    }
}

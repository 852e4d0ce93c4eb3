//! Matching, against a model that is two lists searched from the front.

use nearwire::sim::{Rank, Simulation};
use nearwire::{Endpoint, ErrorKind, Match, Message, Request, from, from_any, to};
use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Endpoint 0 receives from all three, itself included.
const ENDPOINTS: usize = 3;
const EAGER_LIMIT: usize = 2000;
const TAGS: &[u64] = &[0, 1, 2, 3, 1 << 63, u64::MAX];

#[derive(Clone, Copy, Debug)]
struct Sent {
    source: usize,
    space: u32,
    tag: u64,
    len: usize,
    synchronous: bool,
}

#[derive(Clone, Copy, Debug)]
struct Wanted {
    source: Option<usize>,
    space: u32,
    tag: u64,
    ignore: u64,
}

impl Wanted {
    fn takes(&self, sent: &Sent) -> bool {
        self.source.is_none_or(|source| source == sent.source)
            && self.space == sent.space
            && self.tag | self.ignore == sent.tag | self.ignore
    }

    fn to_match(self) -> Match {
        self.source.map_or(from_any(), from).space(self.space).tag_ignoring(self.tag, self.ignore)
    }
}

#[derive(Clone, Debug)]
enum Action {
    Send(Sent),
    Receive(Wanted),
    Peek(Wanted),
    Probe(Wanted),
    ReceiveProbed(Index),
    CancelReceive(Index),
    CancelSend(Index),
}

fn action() -> impl Strategy<Value = Action> {
    let space = || select(&[0, 0, 0, u32::MAX][..]);
    let len = select(&[0, 8, EAGER_LIMIT, EAGER_LIMIT + 1][..]);
    let sent = (0..ENDPOINTS, space(), select(TAGS), len, prop::bool::weighted(0.2)).prop_map(
        |(source, space, tag, len, synchronous)| Sent { source, space, tag, len, synchronous },
    );
    let ignore = select(&[0, 0, 0, 1, 2, 1 << 63, u64::MAX, u64::MAX][..]);
    let wanted = (prop::option::of(0..ENDPOINTS), space(), select(TAGS), ignore)
        .prop_map(|(source, space, tag, ignore)| Wanted { source, space, tag, ignore });
    prop_oneof![
        6 => sent.prop_map(Action::Send),
        5 => wanted.clone().prop_map(Action::Receive),
        1 => wanted.clone().prop_map(Action::Peek),
        1 => wanted.prop_map(Action::Probe),
        1 => any::<Index>().prop_map(Action::ReceiveProbed),
        1 => any::<Index>().prop_map(Action::CancelReceive),
        1 => any::<Index>().prop_map(Action::CancelSend),
    ]
}

/// How an operation stands: pending, or ended with the number of its message.
type Standing = Option<Result<usize, ErrorKind>>;

/// The model's view of each operation, beside the real one.
struct Pair {
    endpoints: Vec<Endpoint>,
    sends: Vec<(Sent, Standing, Request<Vec<u8>>)>,
    receives: Vec<(Standing, Request<Vec<u8>>)>,
    unexpected: Vec<usize>,
    posted: Vec<(usize, Wanted)>,
    probed: Vec<(usize, Message)>,
}

impl Pair {
    fn waiting(&self, wanted: &Wanted) -> Option<usize> {
        self.unexpected.iter().position(|send| wanted.takes(&self.sends[*send].0))
    }

    fn join(&mut self, send: usize, receive: usize) {
        (self.sends[send].1, self.receives[receive].0) = (Some(Ok(send)), Some(Ok(send)));
    }

    fn post(&mut self, wanted: Match) -> usize {
        self.receives.push((None, self.endpoints[0].irecv(vec![0; EAGER_LIMIT + 1], wanted)));
        self.receives.len() - 1
    }

    fn act(&mut self, action: &Action) {
        match *action {
            Action::Send(sent) => {
                // Each endpoint is its own peer 0, and the receiver is peer 1 of the others.
                let (send, to) =
                    (self.sends.len(), to(sent.source.min(1)).space(sent.space).tag(sent.tag));
                let to = if sent.synchronous { to.synchronous() } else { to }.data(send as u32);
                let request = self.endpoints[sent.source].isend(vec![send as u8; sent.len], to);
                let eager = sent.len <= EAGER_LIMIT && !sent.synchronous;
                self.sends.push((sent, eager.then_some(Ok(send)), request));
                match self.posted.iter().position(|(_, wanted)| wanted.takes(&sent)) {
                    Some(at) => {
                        let (receive, _) = self.posted.remove(at);
                        self.join(send, receive);
                    }
                    None => self.unexpected.push(send),
                }
            }
            Action::Receive(wanted) => {
                let receive = self.post(wanted.to_match());
                match self.waiting(&wanted).map(|at| self.unexpected.remove(at)) {
                    Some(send) => self.join(send, receive),
                    None => self.posted.push((receive, wanted)),
                }
            }
            Action::Peek(wanted) => {
                let found = self.endpoints[0].try_peek(wanted.to_match()).unwrap();
                let expected = self.waiting(&wanted).map(|at| self.unexpected[at]);
                assert_eq!(found.map(|it| it.data() as usize), expected);
            }
            Action::Probe(wanted) => {
                let found = self.endpoints[0].try_probe(wanted.to_match()).unwrap();
                let expected = self.waiting(&wanted).map(|at| self.unexpected.remove(at));
                assert_eq!(found.map(|it| it.status().data() as usize), expected);
                self.probed.extend(expected.zip(found));
            }
            Action::ReceiveProbed(which) if !self.probed.is_empty() => {
                let (send, message) = self.probed.remove(which.index(self.probed.len()));
                let receive = self.post(message.claimed());
                match self.sends[send].1 {
                    Some(Err(_)) => self.receives[receive].0 = Some(Err(ErrorKind::Withdrawn)),
                    _ => self.join(send, receive),
                }
            }
            Action::CancelReceive(which) if !self.receives.is_empty() => {
                let receive = which.index(self.receives.len());
                let (standing, request) = &mut self.receives[receive];
                self.endpoints[0].cancel(request).unwrap();
                standing.get_or_insert(Err(ErrorKind::Cancelled));
                self.posted.retain(|(other, _)| *other != receive);
            }
            Action::CancelSend(which) if !self.sends.is_empty() => {
                let send = which.index(self.sends.len());
                let (sent, standing, request) = &mut self.sends[send];
                self.endpoints[sent.source].cancel(request).unwrap();
                if standing.get_or_insert(Err(ErrorKind::Cancelled)).is_err() {
                    self.unexpected.retain(|other| *other != send);
                }
            }
            _ => {}
        }
    }

    fn settle_and_compare(&mut self) {
        (0..4 * ENDPOINTS).for_each(|turn| self.endpoints[turn % ENDPOINTS].progress().unwrap());
        let sends =
            self.sends.iter_mut().map(|(sent, standing, request)| (sent.source, standing, request));
        let receives = self.receives.iter_mut().map(|(standing, request)| (0, standing, request));
        for (endpoint, standing, request) in sends.chain(receives) {
            let real = self.endpoints[endpoint].test(request);
            assert_eq!(
                real.map(|it| it.map(|it| it.data() as usize).map_err(|it| it.kind())),
                *standing
            );
        }
    }
}

fn compare(rank: &Rank, actions: &[Action]) {
    let builder = rank.builder().set("eager_limit", EAGER_LIMIT.to_string());
    let mut endpoints: Vec<_> = (0..ENDPOINTS).map(|_| builder.clone().open().unwrap()).collect();
    let [receiver, others @ ..] = &mut endpoints[..] else { unreachable!() };
    for (number, other) in (1..).zip(others) {
        assert_eq!(receiver.connect(&other.address()).unwrap(), number);
        assert_eq!(other.connect(&receiver.address()).unwrap(), 1);
    }
    let (sends, receives, unexpected, posted, probed) = Default::default();
    let mut pair = Pair { endpoints, sends, receives, unexpected, posted, probed };
    for action in actions {
        pair.act(action);
        pair.settle_and_compare();
    }
    for (standing, request) in pair.receives {
        let Some(Ok(send)) = standing else { continue };
        let (status, sent) = (request.result().unwrap().unwrap(), pair.sends[send].0);
        assert_eq!((status.peer(), status.tag(), status.len()), (sent.source, sent.tag, sent.len));
        assert_eq!(request.into_buffer().unwrap()[..sent.len], vec![send as u8; sent.len]);
    }
}

proptest! {
    #![proptest_config(crate::config(400))]

    #[test]
    fn matching_agrees_with_the_model(actions in prop::collection::vec(action(), 1..120)) {
        Simulation::new(1).run(0, |rank| compare(rank, &actions)).unwrap();
    }
}

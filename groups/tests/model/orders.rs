//! The ways to put messages into calls.

use crate::case::Message;

/// Every one that would complete with no buffering.
pub fn legal(messages: &[Message]) -> Vec<Vec<Message>> {
    let ends = || (0..messages.len()).flat_map(|index| [(index, 0), (index, 1)]);
    let mut orders = vec![messages.to_vec()];
    for (index, end) in ends() {
        let rank = messages[index].ranks[end];
        let calls = ends().filter(|it| messages[it.0].ranks[it.1] == rank).count();
        let with = |order: &Vec<Message>, call| {
            let mut order = order.clone();
            order[index].calls[end] = Some(call);
            order
        };
        orders = orders.iter().flat_map(|it| (0..calls).map(move |call| with(it, call))).collect();
    }
    orders.retain(|it| has_no_empty_call(it) && completes(it));
    orders
}

fn ends(order: &[Message]) -> impl Iterator<Item = (usize, Option<usize>)> {
    order.iter().flat_map(|it| it.ranks.into_iter().zip(it.calls))
}

fn has_no_empty_call(order: &[Message]) -> bool {
    let has = |rank, call| ends(order).any(|end| end == (rank, Some(call)));
    ends(order).all(|(rank, call)| (0..call.unwrap()).all(|earlier| has(rank, earlier)))
}

/// A message moves once it is its pair's oldest, and both ranks have reached its calls.
fn completes(order: &[Message]) -> bool {
    let mut left = order.to_vec();
    while let Some(index) = (0..left.len()).find(|&index| {
        let is_reached = |(rank, call)| ends(&left).all(|it| it.0 != rank || it.1 >= call);
        ends(&left[index..=index]).all(is_reached)
            && left[..index].iter().all(|it| it.ranks != left[index].ranks)
    }) {
        left.remove(index);
    }
    left.is_empty()
}

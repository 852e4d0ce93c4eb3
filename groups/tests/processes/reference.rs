//! Reductions, one element at a time and with none of the library's code.

use half::{bf16, f16};
use nearwire_groups::{Op, Type};

use crate::support::pattern;

fn is_signed(element: Type) -> bool {
    matches!(element, Type::I8 | Type::I16 | Type::I32 | Type::I64)
}

fn is_integer(element: Type) -> bool {
    is_signed(element) || matches!(element, Type::U8 | Type::U16 | Type::U32 | Type::U64)
}

fn integer(element: Type, bytes: &[u8]) -> i128 {
    let size = element.size();
    let mut wide = [if is_signed(element) && bytes[size - 1] > 127 { 255 } else { 0 }; 16];
    wide[..size].copy_from_slice(&bytes[..size]);
    i128::from_le_bytes(wide)
}

/// A complex number's part has the type of a real one.
fn real(element: Type, bytes: &[u8]) -> f64 {
    match element {
        Type::F16 => f16::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        Type::Bf16 => bf16::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        Type::F32 | Type::Complex64 => f32::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        _ => f64::from_le_bytes(*bytes.first_chunk().unwrap()),
    }
}

fn bytes_of(element: Type, value: f64) -> Vec<u8> {
    let (wide, narrow) = if value.is_nan() { (f64::NAN, f32::NAN) } else { (value, value as f32) };
    match element {
        Type::F16 => f16::from_f32(narrow).to_le_bytes().to_vec(),
        Type::Bf16 => bf16::from_f32(narrow).to_le_bytes().to_vec(),
        Type::F32 | Type::Complex64 => narrow.to_le_bytes().to_vec(),
        _ => wide.to_le_bytes().to_vec(),
    }
}

/// Terms that tie, cancel, round and overflow.
pub fn terms((op, element): (Op, Type), seed: u64, len: usize) -> Vec<u8> {
    let (mut bytes, choices) = (pattern(seed, len), pattern(!seed, len));
    let step = if matches!(element, Type::Complex64 | Type::Complex128) {
        element.size() / 2
    } else {
        op.item_size(element)
    };
    for (item, choice) in bytes.chunks_mut(step).zip(choices.chunks(step)) {
        let plain = match (is_integer(element), choice[0] % 16) {
            (_, 0..3) => continue,
            (true, 3..9) => vec![0; element.size()],
            (true, _) => [&[choice[0] / 64], &vec![0; element.size() - 1][..]].concat(),
            (false, 3) => bytes_of(
                element,
                [0.0, -0.0, f64::INFINITY, f64::NAN, 1e-7, 6e4, 1.0, 1e-40]
                    [choice[0] as usize / 32],
            ),
            (false, _) => bytes_of(element, f64::from(item[0] as i8) / 37.0),
        };
        item[..plain.len()].copy_from_slice(&plain);
    }
    bytes
}

fn reduce_integers(op: Op, element: Type, items: &[&[u8]]) -> Vec<u8> {
    let values = || items.iter().map(|it| integer(element, it));
    let truths = values().filter(|it| *it != 0).count();
    let result = match op {
        Op::Sum => values().sum(),
        Op::Product => values().fold(1, i128::wrapping_mul),
        Op::Min => values().min().unwrap(),
        Op::Max => values().max().unwrap(),
        Op::And => values().fold(-1, |a, b| a & b),
        Op::Or => values().fold(0, |a, b| a | b),
        Op::Xor => values().fold(0, |a, b| a ^ b),
        Op::LogicalAnd => (truths == items.len()).into(),
        Op::LogicalOr => (truths > 0).into(),
        _ => (truths % 2 == 1).into(),
    };
    result.to_le_bytes()[..element.size()].to_vec()
}

fn reduce_floats(op: Op, element: Type, items: &[&[u8]]) -> Vec<u8> {
    // One operation on two of `f32` rounds the same by way of `f64`.
    let round = |it: f64| {
        if matches!(element, Type::F64 | Type::Complex128) { it } else { f64::from(it as f32) }
    };
    let is_complex = matches!(element, Type::Complex64 | Type::Complex128);
    let read = |it: &&[u8]| {
        (real(element, it), if is_complex { real(element, &it[it.len() / 2..]) } else { 0.0 })
    };
    let combine = |(a, b): (f64, f64), (c, d): (f64, f64)| match op {
        Op::Sum | Op::Average => (round(a + c), round(b + d)),
        Op::Product if is_complex => {
            (round(round(a * c) - round(b * d)), round(round(a * d) + round(b * c)))
        }
        Op::Product => (round(a * c), 0.0),
        _ if a.is_nan() || c.is_nan() => (f64::NAN, 0.0),
        Op::Min => (if c < a { c } else { a }, 0.0),
        _ => (if c > a { c } else { a }, 0.0),
    };
    let (re, im) = items.iter().map(read).reduce(combine).unwrap();
    let divisor = if op == Op::Average { items.len() as f64 } else { 1.0 };
    [re, im][..1 + usize::from(is_complex)]
        .iter()
        .flat_map(|it| bytes_of(element, round(it / divisor)))
        .collect()
}

fn reduce_located(op: Op, element: Type, items: &[&[u8]]) -> Vec<u8> {
    let sign = if op == Op::MinLocation { 1 } else { -1 };
    let key = |it: &&[u8]| {
        let index = integer(Type::I32, &it[it.len() / 2..]);
        if is_integer(element) {
            return (true, 0.0, sign * integer(element, it), index);
        }
        let value = real(element, it) * sign as f64;
        (!value.is_nan(), if value.is_nan() { 0.0 } else { value }, 0, index)
    };
    items.iter().min_by(|a, b| key(a).partial_cmp(&key(b)).unwrap()).unwrap().to_vec()
}

/// In their order.
pub fn reduce((op, element): (Op, Type), terms: &[&[u8]]) -> Vec<u8> {
    let size = op.item_size(element);
    let one = |at: usize| {
        let items: Vec<_> = terms.iter().map(|term| &term[at..at + size]).collect();
        match op {
            Op::MinLocation | Op::MaxLocation => reduce_located(op, element, &items),
            _ if is_integer(element) => reduce_integers(op, element, &items),
            _ => reduce_floats(op, element, &items),
        }
    };
    (0..terms[0].len()).step_by(size).flat_map(one).collect()
}

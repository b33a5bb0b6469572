//! C's `long double`, in whichever format the C compiler gives it. Numbers are compared by value, so the padding
//! of x87's 80 bits counts for nothing.

use std::cmp::Ordering;
use std::ffi::c_int;

use crate::arithmetic::{Element, Operator};

/// Whether the type has the 16 bytes that the protocol gives it.
pub(crate) const IS_WIDE: bool = !env!("WIDE_LONG_DOUBLE").is_empty();

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct LongDouble(u128);

// SAFETY: these are the functions of `long_double.c`, which take any bits and touch only what they are given.
unsafe extern "C" {
    safe fn ripstop_long_double_set_one(out: &mut LongDouble);
    safe fn ripstop_long_double_add(left: &mut LongDouble, right: &LongDouble);
    safe fn ripstop_long_double_subtract(left: &mut LongDouble, right: &LongDouble);
    safe fn ripstop_long_double_multiply(left: &mut LongDouble, right: &LongDouble);
    safe fn ripstop_long_double_compare(left: &LongDouble, right: &LongDouble) -> c_int;
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let sign = ripstop_long_double_compare(self, other);
        (sign < 2).then(|| sign.cmp(&0))
    }
}

impl Element for LongDouble {
    fn one() -> Self {
        let mut one = LongDouble(0);
        ripstop_long_double_set_one(&mut one);
        one
    }

    fn from_bits(bits: u128) -> Self {
        LongDouble(bits)
    }

    fn to_bits(self) -> u128 {
        self.0
    }

    fn add(mut self, other: Self) -> Self {
        ripstop_long_double_add(&mut self, &other);
        self
    }

    fn subtract(mut self, other: Self) -> Self {
        ripstop_long_double_subtract(&mut self, &other);
        self
    }

    fn multiply(mut self, other: Self) -> Self {
        ripstop_long_double_multiply(&mut self, &other);
        self
    }
}

/// [`Operator::evaluate`] for a complex number, which is too long to be an [`Element`].
pub(crate) fn evaluate_complex(operator: Operator, values: [[LongDouble; 2]; 3]) -> [LongDouble; 2] {
    use Operator::*;
    let [old @ [a, b], new @ [c, d], other] = values;
    let zero = LongDouble(0);
    let [was_set, is_set] = [old, new].map(|number| number != [zero; 2]);
    let truth = |value| [if value { LongDouble::one() } else { zero }, zero];
    match operator {
        Sum => [a.add(c), b.add(d)],
        Difference => [a.subtract(c), b.subtract(d)],
        Product => [a.multiply(c).subtract(b.multiply(d)), a.multiply(d).add(b.multiply(c))],
        LogicalOr => truth(was_set || is_set),
        LogicalAnd => truth(was_set && is_set),
        LogicalXor => truth(was_set != is_set),
        Write => new,
        SwapIfEqual if other == old => new,
        SwapIfUnequal if other != old => new,
        _ => old,
    }
}

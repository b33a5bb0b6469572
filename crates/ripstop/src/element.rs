//! The numbers that atomics and windows work on.

use ripstop_memory::{Atomic, Datatype, Operator};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result};

/// An integer of 8 to 128 bits, `f32` or `f64`.
pub trait Element: Number + Copy + Send + Sync + Unpin + 'static {}

/// Seals [`Element`].
pub trait Number: FromBytes + IntoBytes + Immutable {
    const DATATYPE: Datatype;
}

macro_rules! elements {
    ($($type:ty: $datatype:ident),*) => {$(
        impl Element for $type {}

        impl Number for $type {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

elements!(i8: I8, i16: I16, i32: I32, i64: I64, i128: I128, f32: F32);
elements!(u8: U8, u16: U16, u32: U32, u64: U64, u128: U128, f64: F64);

/// How an update combines an element at the target with an operand. Each element changes atomically.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Their sum; integers wrap.
    Sum,
    /// Their product; integers wrap.
    Product,
    /// The smaller.
    Min,
    /// The larger.
    Max,
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// The operand.
    Replace,
}

impl From<Op> for Operator {
    #[inline]
    fn from(op: Op) -> Operator {
        match op {
            Op::Sum => Operator::Sum,
            Op::Product => Operator::Product,
            Op::Min => Operator::Min,
            Op::Max => Operator::Max,
            Op::And => Operator::BitAnd,
            Op::Or => Operator::BitOr,
            Op::Xor => Operator::BitXor,
            Op::Replace => Operator::Write,
        }
    }
}

#[inline]
pub(crate) fn atomic<T: Element>(operator: Operator) -> Result<Atomic> {
    Atomic::new(operator, T::DATATYPE).ok_or(Error::Invalid("bitwise operations need integers"))
}

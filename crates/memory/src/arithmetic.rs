//! What each atomic operator does to each type of element.

use crate::long_double;

macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// Every value, at the index of its number on the wire.
            pub const ALL: &[$name] = &[$($name::$variant,)*];
        }
    };
}

numbered! {
    /// The type of an atomic's elements. A complex number is its real part, then its imaginary part.
    #[allow(missing_docs)]
    Datatype {
        I8, U8, I16, U16, I32, U32, I64, U64, I128, U128, F32, F64, ComplexF32, ComplexF64, LongDouble,
        ComplexLongDouble,
    }
}

numbered! {
    /// How an atomic changes a target element, given an operand and perhaps a comparand.
    Operator {
        /// The smaller of the two.
        Min,
        /// The larger of the two.
        Max,
        /// Their sum; integers wrap.
        Sum,
        /// Their product; integers wrap.
        Product,
        /// 1 if either is not zero, else 0.
        LogicalOr,
        /// 1 if neither is zero, else 0.
        LogicalAnd,
        /// Bitwise or.
        BitOr,
        /// Bitwise and.
        BitAnd,
        /// 1 if exactly one is zero, else 0.
        LogicalXor,
        /// Bitwise exclusive or.
        BitXor,
        /// No change, and no operand.
        Read,
        /// The operand.
        Write,
        /// The operand, if comparand == target.
        SwapIfEqual,
        /// The operand, if comparand != target.
        SwapIfUnequal,
        /// The operand, if comparand <= target.
        SwapIfAtMost,
        /// The operand, if comparand < target.
        SwapIfLess,
        /// The operand, if comparand >= target.
        SwapIfAtLeast,
        /// The operand, if comparand > target.
        SwapIfGreater,
        /// The operand's bits where the comparand has ones.
        SwapMasked,
        /// The target less the operand; integers wrap.
        Difference,
    }
}

impl Datatype {
    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        use Datatype::*;
        match self {
            I8 | U8 => 1,
            I16 | U16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 => 8,
            I128 | U128 | ComplexF64 | LongDouble => 16,
            ComplexLongDouble => 32,
        }
    }

    /// Bit operators need integers, and complex numbers have no order.
    #[inline]
    pub(crate) fn supports(self, operator: Operator) -> bool {
        use {Datatype::*, Operator::*};
        match operator {
            _ if !long_double::IS_WIDE && matches!(self, LongDouble | ComplexLongDouble) => false,
            BitOr | BitAnd | BitXor | SwapMasked => self as u8 <= U128 as u8,
            Min | Max | SwapIfAtMost | SwapIfLess | SwapIfAtLeast | SwapIfGreater => {
                !matches!(self, ComplexF32 | ComplexF64 | ComplexLongDouble)
            }
            _ => true,
        }
    }
}

impl Operator {
    /// The input values per element: none, an operand, or an operand and a comparand.
    pub const fn inputs(self) -> usize {
        use Operator::*;
        match self {
            Read => 0,
            SwapIfEqual | SwapIfUnequal | SwapIfAtMost | SwapIfLess | SwapIfAtLeast | SwapIfGreater
            | SwapMasked => 2,
            _ => 1,
        }
    }

    /// The element's new value. All three are bit patterns of `T`.
    #[inline(always)]
    pub(crate) fn evaluate<T: Element>(self, target: u128, operand: u128, comparand: u128) -> u128 {
        use Operator::*;
        let [old, new, other] = [target, operand, comparand].map(T::from_bits);
        let swap_if = |condition| if condition { operand } else { target };
        let truth = |value| if value { T::one().to_bits() } else { 0 };
        let zero = T::from_bits(0);
        match self {
            Min => swap_if(new < old),
            Max => swap_if(new > old),
            Sum => old.add(new).to_bits(),
            Difference => old.subtract(new).to_bits(),
            Product => old.multiply(new).to_bits(),
            LogicalOr => truth(old != zero || new != zero),
            LogicalAnd => truth(old != zero && new != zero),
            LogicalXor => truth((old != zero) != (new != zero)),
            BitOr => target | operand,
            BitAnd => target & operand,
            BitXor => target ^ operand,
            Read => target,
            Write => operand,
            SwapIfEqual => swap_if(other == old),
            SwapIfUnequal => swap_if(other != old),
            SwapIfAtMost => swap_if(other <= old),
            SwapIfLess => swap_if(other < old),
            SwapIfAtLeast => swap_if(other >= old),
            SwapIfGreater => swap_if(other > old),
            SwapMasked => (operand & comparand) | (target & !comparand),
        }
    }
}

/// A number held in the low bytes of a `u128`; the bytes above it mean nothing.
pub(crate) trait Element: Copy + PartialOrd {
    fn one() -> Self;
    fn from_bits(bits: u128) -> Self;
    fn to_bits(self) -> u128;
    fn add(self, other: Self) -> Self;
    fn subtract(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Element for $integer {
            fn one() -> Self { 1 }
            fn from_bits(bits: u128) -> Self { bits as Self }
            fn to_bits(self) -> u128 { self as u128 }
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            fn subtract(self, other: Self) -> Self { self.wrapping_sub(other) }
            fn multiply(self, other: Self) -> Self { self.wrapping_mul(other) }
        }
    )*};
}
integers!(i8 u8 i16 u16 i32 u32 i64 u64 i128 u128);

/// The derived order is never used: [`Datatype::supports`] rules those operators out.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Complex<T>(T, T);

macro_rules! floats {
    ($($float:ident in $bits:ident),*) => {$(
        impl Element for $float {
            fn one() -> Self { 1.0 }
            fn from_bits(bits: u128) -> Self { $float::from_bits(bits as $bits) }
            fn to_bits(self) -> u128 { $float::to_bits(self).into() }
            fn add(self, other: Self) -> Self { self + other }
            fn subtract(self, other: Self) -> Self { self - other }
            fn multiply(self, other: Self) -> Self { self * other }
        }

        impl Element for Complex<$float> {
            fn one() -> Self { Complex(1.0, 0.0) }
            fn from_bits(bits: u128) -> Self {
                Complex(Element::from_bits(bits), Element::from_bits(bits >> $bits::BITS))
            }
            fn to_bits(self) -> u128 { Element::to_bits(self.0) | Element::to_bits(self.1) << $bits::BITS }
            fn add(self, other: Self) -> Self { Complex(self.0 + other.0, self.1 + other.1) }
            fn subtract(self, other: Self) -> Self { Complex(self.0 - other.0, self.1 - other.1) }
            fn multiply(self, other: Self) -> Self {
                Complex(self.0 * other.0 - self.1 * other.1, self.0 * other.1 + self.1 * other.0)
            }
        }
    )*};
}
floats!(f32 in u32, f64 in u64);

//! Applying an operator to memory, one indivisible step per element.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::arithmetic::{Complex, Datatype, Element, Operator};
use crate::long_double::{LongDouble, evaluate_complex};
use crate::span::{Span, SpanMut};

const _: () = assert!(cfg!(target_endian = "little"), "elements travel in the host's byte order");

/// Serialises updates that the processor cannot make in one step: wide or misaligned elements.
static WIDE: Mutex<()> = Mutex::new(());

/// Holds up wide and misaligned updates. A thread that forks does so, lest its child inherit one under way.
pub fn pause_wide_atomics() -> MutexGuard<'static, ()> {
    WIDE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An operator and a type of element that it is defined for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    operator: Operator,
    datatype: Datatype,
}

impl Atomic {
    /// `None` if the operator means nothing for the type.
    #[inline]
    pub fn new(operator: Operator, datatype: Datatype) -> Option<Self> {
        datatype.supports(operator).then_some(Atomic { operator, datatype })
    }

    /// The operator.
    pub fn operator(self) -> Operator {
        self.operator
    }

    /// The type of the elements.
    pub fn datatype(self) -> Datatype {
        self.datatype
    }

    /// Updates every whole element of `target`. `inputs` holds the operands and then the comparands.
    /// The old values go to `previous`, as far as it has room.
    pub fn apply(self, target: SpanMut<'_>, inputs: Span<'_>, previous: SpanMut<'_>) {
        let apply = match self.datatype {
            Datatype::I8 => apply::<i8>,
            Datatype::U8 => apply::<u8>,
            Datatype::I16 => apply::<i16>,
            Datatype::U16 => apply::<u16>,
            Datatype::I32 => apply::<i32>,
            Datatype::U32 => apply::<u32>,
            Datatype::I64 => apply::<i64>,
            Datatype::U64 => apply::<u64>,
            Datatype::I128 => apply::<i128>,
            Datatype::U128 => apply::<u128>,
            Datatype::F32 => apply::<f32>,
            Datatype::F64 => apply::<f64>,
            Datatype::ComplexF32 => apply::<Complex<f32>>,
            Datatype::ComplexF64 => apply::<Complex<f64>>,
            Datatype::LongDouble => apply::<LongDouble>,
            Datatype::ComplexLongDouble => apply_to_pairs,
        };
        apply(self.operator, target, inputs, previous);
    }

    /// The same for one element of up to 8 bytes in writable memory, whose old bits it returns. If the operator and the type are
    /// constants, the commonest cases come to one instruction.
    #[inline(always)]
    pub fn apply_to_one(self, target: SpanMut<'_>, inputs: Span<'_>) -> u64 {
        use Datatype::*;
        let is_whole =
            target.len() == self.datatype.size() && target.as_ptr().addr().is_multiple_of(target.len());
        macro_rules! instruction {
            ($atomic:ty, $bits:ty) => {{
                // SAFETY: the span was found to be one aligned element, of this size.
                let cell = unsafe { <$atomic>::from_ptr(target.as_ptr().cast()) };
                let [operand, comparand] =
                    [0, target.len()].map(|at| load::<$bits>(inputs.skip(at)) as $bits);
                match self.operator {
                    Operator::Sum => return cell.fetch_add(operand, Ordering::AcqRel).into(),
                    Operator::Write => return cell.swap(operand, Ordering::AcqRel).into(),
                    Operator::SwapIfEqual => {
                        let (Ok(old) | Err(old)) =
                            cell.compare_exchange(comparand, operand, Ordering::AcqRel, Ordering::Acquire);
                        return old.into();
                    }
                    _ => {}
                }
            }};
        }
        match self.datatype {
            I32 | U32 if is_whole => instruction!(AtomicU32, u32),
            I64 | U64 if is_whole => instruction!(AtomicU64, u64),
            _ => {}
        }
        let mut old = [0; 8];
        self.apply(target, inputs, old.as_mut_slice().into());
        u64::from_le_bytes(old)
    }
}

fn apply<T: Element>(operator: Operator, target: SpanMut<'_>, inputs: Span<'_>, previous: SpanMut<'_>) {
    let size = size_of::<T>();
    let native = size <= 8 && target.as_ptr().addr().is_multiple_of(size);
    let _serial = (!native).then(pause_wide_atomics);
    for offset in (0..target.len() / size).map(|index| index * size) {
        let operand = load::<T>(inputs.skip(offset));
        let comparand = load::<T>(inputs.skip(target.len() + offset));
        // A value that stays is not written back, so a read works on read-only memory.
        let update = |old| Some(operator.evaluate::<T>(old, operand, comparand)).filter(|&new| new != old);
        let element = target.skip(offset);
        macro_rules! exchange {
            ($atomic:ty) => {{
                // SAFETY: the element lies within the span and is aligned to its size.
                let cell = unsafe { <$atomic>::from_ptr(element.as_ptr().cast()) };
                let step = |old| update(u128::from(old)).map(|new| new as _);
                let (Ok(old) | Err(old)) = cell.fetch_update(Ordering::AcqRel, Ordering::Relaxed, step);
                // Only a relaxed load is allowed on read-only memory.
                fence(Ordering::Acquire);
                u128::from(old)
            }};
        }
        let old = match size {
            1 if native => exchange!(AtomicU8),
            2 if native => exchange!(AtomicU16),
            4 if native => exchange!(AtomicU32),
            8 if native => exchange!(AtomicU64),
            _ => {
                let old = load::<T>(element.as_span());
                if let Some(new) = update(old) {
                    store::<T>(element, new);
                }
                old
            }
        };
        store::<T>(previous.skip(offset), old);
    }
}

/// The same for complex numbers of two `long double`s.
fn apply_to_pairs(operator: Operator, target: SpanMut<'_>, inputs: Span<'_>, previous: SpanMut<'_>) {
    const PART: usize = size_of::<LongDouble>();
    let load_pair =
        |from: Span<'_>| [0, PART].map(|at| LongDouble::from_bits(load::<LongDouble>(from.skip(at))));
    let _serial = pause_wide_atomics();
    for offset in (0..target.len() / (2 * PART)).map(|index| index * 2 * PART) {
        let old = load_pair(target.as_span().skip(offset));
        let [operand, comparand] = [0, target.len()].map(|at| load_pair(inputs.skip(at + offset)));
        let new = evaluate_complex(operator, [old, operand, comparand]);
        for (at, old, new) in
            [0, 1].map(|part| (offset + part * PART, old[part].to_bits(), new[part].to_bits()))
        {
            if new != old {
                store::<LongDouble>(target.skip(at), new);
            }
            store::<LongDouble>(previous.skip(at), old);
        }
    }
}

/// The element at the start of `from`, or zero if there is none.
#[inline]
fn load<T>(from: Span<'_>) -> u128 {
    let mut bytes = [0; 16];
    if from.len() >= size_of::<T>() {
        SpanMut::from(&mut bytes[..size_of::<T>()]).copy_from(from);
    }
    u128::from_le_bytes(bytes)
}

#[inline]
fn store<T>(to: SpanMut<'_>, bits: u128) {
    if to.len() >= size_of::<T>() {
        to.copy_from(Span::from(&bits.to_le_bytes()[..size_of::<T>()]));
    }
}

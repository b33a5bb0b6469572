//! Lists of what is about to be ended. Ending frees memory, so it must work when there is none to be had.

/// A batch of this many is small enough for the driver's reserve of memory.
const BATCH_MIN: usize = 256;

/// All the items if there is the memory, and otherwise the first of them, sorted by `order`. The caller ends
/// those and asks again, until there are none.
pub(crate) fn batch<T>(items: impl Iterator<Item = T>, order: impl FnMut(&T) -> u64) -> Vec<T> {
    let mut batch = Vec::new();
    for item in items {
        if batch.len() >= BATCH_MIN && batch.try_reserve(1).is_err() {
            break;
        }
        batch.push(item);
    }
    batch.sort_unstable_by_key(order);
    batch
}

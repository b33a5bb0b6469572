//! Every way of copying, at the lengths and alignments where it changes its method.

use ripstop_memory::{Span, SpanMut};

#[test]
fn a_copy_moves_just_what_fits() {
    let source: Vec<u8> = (1..=255).collect();
    for copy in [SpanMut::copy_from, SpanMut::copy_uncached_from] {
        for (offset, room, len) in (0..64).flat_map(|offset| (0..200).map(move |len| (offset, 150, len))) {
            let memory: &'static mut [u8] = vec![0; 256].leak();
            let whole = SpanMut::from(memory);
            let copied = copy(whole.skip(offset).take(room), Span::from(&source[3..][..len]));
            let mut expected = vec![0; 256];
            expected[offset..][..copied].copy_from_slice(&source[3..][..copied]);
            assert_eq!((copied, whole.as_span().to_vec()), (len.min(room), expected));
        }
    }
}

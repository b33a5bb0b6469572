//! Every way of copying, at the lengths and alignments where it changes its method.

use ripstop_memory::{Span, SpanMut};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (1 + index % 251) as u8).collect()
}

fn lens() -> impl Iterator<Item = usize> {
    (0..200).chain(1020..1160).chain((64 << 10) - 1..=(64 << 10) + 1)
}

#[test]
fn a_copy_moves_just_what_fits() {
    for copy in [SpanMut::copy_from, SpanMut::copy_cold_from, SpanMut::copy_uncached_from] {
        for (source, room) in lens().map(|len| (pattern(3 + len), len)).chain([(pattern(200), 150)]) {
            let whole = SpanMut::from(vec![0; room + 128].leak());
            for offset in 0..64 {
                whole.copy_from(Span::from(&vec![0; room + 128][..]));
                assert_eq!(copy(whole.skip(offset).take(room), Span::from(&source[3..])), room);
                let mut expected = vec![0; room + 128];
                expected[offset..][..room].copy_from_slice(&source[3..][..room]);
                assert_eq!(whole.as_span().to_vec(), expected);
            }
        }
    }
}

#[test]
fn a_copy_may_overlap_its_source() {
    for (len, (from, to)) in lens().flat_map(|len| [(len, (0, 5)), (len, (5, 0))]) {
        let copy = if len % 2 == 0 { SpanMut::copy_cold_from } else { SpanMut::copy_from };
        let (mut memory, mut expected) = (pattern(len + 5), pattern(len + 5));
        let whole = SpanMut::from(&mut memory[..]);
        copy(whole.skip(to), whole.as_span().skip(from).take(len));
        expected.copy_within(from..from + len, to);
        assert_eq!(memory, expected);
    }
}

#[test]
fn an_update_brings_every_change_and_tells_few_from_many() {
    let len = 3 * 4096 + 77;
    let update = |changes: &mut dyn Iterator<Item = usize>| {
        let (mut source, mut place) = (pattern(len), pattern(len + 64));
        changes.for_each(|index| source[index] = 0);
        let were_few = SpanMut::from(&mut place[..]).update_from(Span::from(&source[..]));
        assert_eq!((&place[..len], &place[len..]), (&source[..], &pattern(len + 64)[len..]));
        were_few
    };
    for index in (0..len).step_by(85).chain([255, 256, 2047, 2048, len - 1]) {
        assert!(update(&mut [index].into_iter()));
    }
    assert!(!update(&mut (0..len).step_by(300)));
}

#[test]
fn an_uncached_append_keeps_what_came_before() {
    for (len, before) in lens().flat_map(|len| [(len, 0), (len, 1), (len, 63)]) {
        let mut bytes = vec![0; before];
        Span::from(&pattern(len)[..]).append_uncached_to(&mut bytes);
        assert_eq!(bytes, [vec![0; before], pattern(len)].concat());
    }
}

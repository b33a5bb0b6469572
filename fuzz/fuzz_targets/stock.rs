#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ripstop_hostile::stock(input));

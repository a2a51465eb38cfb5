#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| bitmend::internals::fuzz::gguf(input));

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    nearwire_fuzz::handshake(bytes);
});

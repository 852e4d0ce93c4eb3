//! Addresses and keys, with the GPU handles in them: what is accepted must be written back alike.

use nearwire::Address;
use nearwire::link::Key;

pub fn names(bytes: &[u8]) {
    if let Ok(address) = Address::from_bytes(bytes) {
        let padding = bytes.strip_prefix(address.as_bytes()).expect("an address changed");
        assert!(padding.iter().all(|byte| *byte == 0));
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
    let text = String::from_utf8_lossy(bytes);
    if let Ok(address) = text.parse::<Address>() {
        assert!(text.trim().to_lowercase().starts_with(&address.to_string()));
    }
    if let Ok(key) = Key::from_bytes(bytes) {
        let written = key.to_bytes();
        assert!(written.len() <= bytes.len().min(Key::MAX_BYTES));
        let again = Key::from_bytes(&written).expect("a key cannot be read back");
        assert_eq!(format!("{again:?}"), format!("{key:?}"));
    }
}

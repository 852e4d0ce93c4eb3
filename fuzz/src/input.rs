//! Reads choices from the fuzzer's bytes. Past their end every byte is zero.

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `len` bytes.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len.min(self.0.len()));
        self.0 = rest;
        taken
    }

    pub fn byte(&mut self) -> u8 {
        self.bytes(1).first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Up to `limit` bytes, behind their count.
    pub fn chunk(&mut self, limit: usize) -> &'a [u8] {
        let len = self.below(limit + 1);
        self.bytes(len)
    }

    /// A number near `old`, near a limit, or anywhere. Ids and addresses differ from run to run,
    /// so only a change relative to the true value can be replayed.
    pub fn change(&mut self, old: u64) -> u64 {
        match self.below(6) {
            0 => old ^ 1 << self.below(64),
            1 => old.wrapping_add(self.byte() as i8 as u64),
            2 => old.wrapping_add((self.byte() as i8 as u64) << self.below(64)),
            3 => self.byte() as i8 as u64,
            4 => u64::MAX >> self.below(64),
            _ => (0..8).fold(0, |number, _| number << 8 | u64::from(self.byte())),
        }
    }

    /// Changes one field of one, two, four or eight bytes, at any offset.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        let at = self.below(bytes.len().max(1));
        let len = self.pick(&[8, 4, 2, 1]).min(bytes.len() - at);
        let (field, mut word) = (&mut bytes[at..at + len], [0; 8]);
        word[..len].copy_from_slice(field);
        field.copy_from_slice(&self.change(u64::from_le_bytes(word)).to_le_bytes()[..len]);
    }
}
